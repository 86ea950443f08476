"""The members of DeepSpeed's engine that concern its data."""

from collections.abc import Callable, Mapping
from typing import Any

from anyzero.engine.data.curriculum import Curriculum
from anyzero.engine.data.loader import ResumableLoader
from anyzero.engine.data.schedules import CurriculumScheduler, RandomLTDScheduler
from anyzero.engine.engine import Engine
from anyzero.errors import ConfigError


class DataMembers:
    """One is made for each look-up."""

    def __init__(self, engine: Engine) -> None:
        self._feed, self._settings = engine._feed, engine._settings
        self._efficiency = engine._settings.data_efficiency

    @property
    def training_dataloader(self) -> Any:
        return self._feed.any_loader

    def elasticity_enabled(self) -> bool:
        return self._settings.elasticity.enabled

    def data_efficiency_enabled(self) -> bool:
        return self._efficiency.enabled

    def data_efficiency_config(self) -> Any:
        return self._efficiency.model_dump(mode="json")

    def data_sampling_enabled(self) -> bool:
        return self._efficiency.is_sampling

    def data_sampling_config(self) -> Any:
        return self.data_efficiency_config()["data_sampling"]

    # ---- The curriculum that draws samples -------------------------------------------------------

    def curriculum_learning_enabled(self) -> bool:
        return self._efficiency.curriculum is not None

    def curriculum_learning_config(self) -> Any:
        return self.data_sampling_config()["curriculum_learning"]

    def set_custom_curriculum_learning_schedule(
        self, schedule_func_dict: Mapping[str, Callable[[int], Any]]
    ) -> None:
        """Give each `custom` metric its function from the step, counted from 1, to a difficulty."""
        if found := self._curriculum():
            schedulers = found[1].schedulers
            if unknown := set(schedule_func_dict) - set(schedulers):
                raise ConfigError(f"The curriculum has {list(schedulers)}, and not {unknown}.")
            for name, function in schedule_func_dict.items():
                schedulers[name].set_custom_get_difficulty(function)

    def set_data_post_process_func(self, post_process_func: Callable[[Any, Any], Any]) -> None:
        """Under a curriculum, pass each micro-batch and the step's difficulties through it."""
        if found := self._curriculum():
            loader, order = found
            loader.post_process = lambda batch, end: post_process_func(batch, order.describe(end))

    def _curriculum(self) -> tuple[ResumableLoader, Curriculum] | None:
        """Scripts make those two calls whether or not their config has a curriculum."""
        loader = self._feed.loader
        return (loader, loader.order) if loader and isinstance(loader.order, Curriculum) else None

    # ---- The older curriculum, which only has a difficulty ---------------------------------------

    def curriculum_enabled_legacy(self) -> bool:
        return self._settings.curriculum_learning.enabled

    def curriculum_params_legacy(self) -> Any:
        section = self._settings.curriculum_learning
        return section.enabled and section.model_dump(exclude={"enabled"}, exclude_unset=True)

    @property
    def curriculum_scheduler_legacy(self) -> CurriculumScheduler | None:
        return self._feed.difficulty

    # ---- Random-LTD ------------------------------------------------------------------------------

    def random_ltd_enabled(self) -> bool:
        return self._efficiency.random_ltd is not None

    def random_ltd_config(self) -> Any:
        return self.data_efficiency_config()["data_routing"]["random_ltd"]

    @property
    def random_ltd_scheduler(self) -> RandomLTDScheduler | None:
        return self._feed.kept_tokens
