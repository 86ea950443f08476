"""All that an engine knows of its data: the batch sizes, the loader and the schedules."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from anyzero.config import BatchSizes, Config
from anyzero.engine.data._torch_private import terms_of_cross_entropy
from anyzero.engine.data.loader import ResumableLoader, Source
from anyzero.engine.data.schedules import CurriculumScheduler, RandomLTDScheduler
from anyzero.engine.data.token_dropping import TokenDropper
from anyzero.errors import ConfigError, warn
from anyzero.zero.reduce.accumulation import AccumulationState


class Feed:
    """One engine's data. With none of its features on, it only holds the batch sizes."""

    def __init__(
        self,
        config: Config,
        sizes: BatchSizes,
        rank: int,
        accumulation: AccumulationState,
        optimizer: Optimizer | None,
    ) -> None:
        """`rank` counts only the ranks that have different samples."""
        self._config, self._sizes, self._rank = config, sizes, rank
        self._accumulation, self._optimizer = accumulation, optimizer
        self.loader: ResumableLoader | None = None
        self.plain_loader: Iterable[Any] | None = None
        """The `DataLoader` of `training_data=`, if the config asks for none that resumes."""
        legacy, dropping = config.curriculum_learning, config.data_efficiency.random_ltd
        self.difficulty = CurriculumScheduler(legacy) if legacy.enabled else None
        self.kept_tokens = RandomLTDScheduler(dropping) if dropping else None
        self.has_schedules = bool(self.difficulty or self.kept_tokens)
        self.has_state = self.has_schedules or config.data_efficiency.is_sampling
        self._rate_scaling = "none"
        self._droppers: list[TokenDropper] = []
        self._waiting_state: dict[str, Any] | None = None
        """A checkpoint's position, for a loader that the script makes after `initialize`."""
        self._has_checked_loss = config.data_efficiency.dynamic_batching is None

    @property
    def sizes(self) -> BatchSizes:
        return self.loader.sizes if self.loader else self._sizes

    @sizes.setter
    def sizes(self, sizes: BatchSizes) -> None:
        self._sizes = sizes
        if self.loader:
            self.loader.sizes = sizes

    @property
    def any_loader(self) -> Any:
        return self.loader or self.plain_loader

    def attach(self, source: Source, is_pipeline: bool) -> ResumableLoader:
        """Make the loader whose position the engine's steps move."""
        parts = self._config, self.sizes, self._rank, self._accumulation, self._optimizer
        loader = ResumableLoader(source, *parts, is_pipeline)
        if self._waiting_state:
            loader.check_state(self._waiting_state)
            loader.load_state_dict(self._waiting_state)
        self.loader, self._rate_scaling, self.has_state = loader, source.rate_scaling, True
        self._waiting_state = None
        return loader

    def drop_tokens_in(self, layers: list[nn.Module], is_in_use: Callable[[], bool]) -> None:
        """Start random-LTD, in those of the layers that the config names."""
        section = self._config.data_efficiency.random_ltd
        if section is None or self.kept_tokens is None:
            raise ConfigError("The config must switch on data_efficiency.data_routing.random_ltd.")
        if self._droppers:
            raise ConfigError("This engine's layers drop tokens already.")
        if max(section.random_ltd_layer_id, default=-1) >= len(layers):
            raise ConfigError(
                f"random_ltd_layer_id is {section.random_ltd_layer_id}, but the model has only "
                f"{len(layers)} layers of that class. They are counted from 0."
            )
        for index in sorted(set(section.random_ltd_layer_id)):
            key = self._config.data_efficiency.seed, self._rank, index
            seed = partial(_seed_of_micro_batch, self._accumulation, key)
            dropper = TokenDropper(layers[index], section, self.kept_tokens, seed, is_in_use)
            self._droppers.append(dropper)

    # ---- In each step ----------------------------------------------------------------------------

    def follow_schedules(self, steps: int) -> dict[str, Any]:
        """Before a forward in training, after that many steps. Returns arguments for the model."""
        if self.kept_tokens:
            if self.kept_tokens.random_ltd_layer_num and not self._droppers:
                warn("random_ltd has no effect until the script calls convert_to_random_ltd.")
            self.kept_tokens.global_batch_size = self.sizes.total
            self.kept_tokens.update_seq(steps)
        if self.difficulty:
            difficulty = self.difficulty.update_difficulty(steps + 1)
            if self._config.curriculum_learning.curriculum_type == "seqlen":
                return {"curriculum_seqlen": difficulty}
        return {}

    def check_loss(self, loss: torch.Tensor) -> None:
        """Once, compare the tokens that a micro-batch is weighted by with those of its loss."""
        if self._has_checked_loss or not (self.loader and (hand := self.loader.current_hand())):
            return
        self._has_checked_loss = True
        expected = hand.terms[self._accumulation.place]
        if expected and (found := terms_of_cross_entropy(loss)) not in (None, expected):
            warn(
                f"dynamic_batching weights this micro-batch by {expected} tokens, but its loss is "
                f"the mean of {found}, so the gradient is not quite that of the mean over all "
                "tokens. Set dynamic_batching.shifted_labels to whether the loss leaves out each "
                "sample's first token, and give the samples labels, with -100 where none counts."
            )

    def check_step(self) -> int:
        """Before an update: how many samples it stands for."""
        if self.loader and (samples := self.loader.check_step()) is not None:
            return samples
        if not self.loader and self._config.data_efficiency.is_sampling:
            warn("data_efficiency.data_sampling has no effect: pass training_data= to initialize.")
        return self._accumulation.micro_batches * self.sizes.micro * self.sizes.ranks

    @contextmanager
    def scaled_rates(self, samples: int) -> Iterator[None]:
        """For an update: a batch by token count may have its rates scaled by its samples."""
        if self._rate_scaling == "none" or self._optimizer is None:
            yield
            return
        factor = samples / self.sizes.total
        rates = [(group, group["lr"]) for group in self._optimizer.param_groups]
        try:
            for group, rate in rates:
                group["lr"] = rate * (math.sqrt(factor) if self._rate_scaling == "sqrt" else factor)
            yield
        finally:
            for group, rate in rates:
                group["lr"] = rate

    def note_step(self) -> None:
        if self.loader:
            self.loader.note_step()

    # ---- Checkpoints -----------------------------------------------------------------------------

    def state_dict(self) -> dict[str, Any]:
        return {
            "loader": self.loader.state_dict() if self.loader else self._waiting_state,
            "difficulty": self.difficulty.get_current_difficulty() if self.difficulty else None,
            "kept_tokens": self.kept_tokens.state_dict() if self.kept_tokens else None,
        }

    def check_state(self, state: dict[str, Any] | None) -> None:
        if self.loader and state and state["loader"]:
            self.loader.check_state(state["loader"])
        elif self.loader:
            warn("The checkpoint has no place in the data, so the loader stays where it is.")

    def load_state_dict(self, state: dict[str, Any], own: dict[str, Any] | None = None) -> None:
        """Ranks may differ in their `own` passes, as when only rank 0 looks at a batch."""
        place = state["loader"]
        if place and own and own["loader"]:
            place = place | {"passes": own["loader"]["passes"]}
        if not self.loader:
            self._waiting_state = place
        elif place:
            self.loader.load_state_dict(place)
        if self.difficulty and state["difficulty"] is not None:
            self.difficulty.set_current_difficulty(state["difficulty"])
        if self.kept_tokens and state["kept_tokens"]:
            self.kept_tokens.load_state_dict(state["kept_tokens"])


def _seed_of_micro_batch(accumulation: AccumulationState, key: tuple[int, ...]) -> int:
    return hash((*key, accumulation.micro_steps))
