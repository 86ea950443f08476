"""Numbers that grow with the steps: a curriculum's difficulty, and the tokens that a layer keeps.

Both classes have the members of DeepSpeed's, which scripts also make for themselves.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from anyzero.config import validate
from anyzero.config.data_schema import RandomLtd, Schedule
from anyzero.errors import ConfigError


def _ramp(least: float, most: float, progress: float, multiple_of: int) -> Any:
    value = math.floor(progress * (most - least) + least)
    return min(value - value % multiple_of, most)


def _require(check: Callable[[], None]) -> None:
    try:
        check()
    except ValueError as error:
        raise ConfigError(str(error).replace("Input", "The schedule's config", 1) + ".") from None


class CurriculumScheduler:
    """The difficulty of each step."""

    def __init__(self, config: Mapping[str, Any] | Schedule) -> None:
        schedule = config if isinstance(config, Schedule) else validate(Schedule, config)
        _require(schedule.check)
        keys = {"min_difficulty", "max_difficulty", "schedule_type", "schedule_config"}
        self.state = schedule.model_dump(include=keys, exclude_unset=True)
        self.state["current_difficulty"] = schedule.min_difficulty
        self.custom_get_difficulty: Callable[[int], Any] | None = None
        self.first_step = True

    def get_difficulty(self, global_steps: int) -> Any:
        state = self.state
        if state["schedule_type"] == "custom":
            if self.custom_get_difficulty is None:
                raise ConfigError(
                    'A curriculum whose schedule_type is "custom" needs a function. Pass it to '
                    "engine.set_custom_curriculum_learning_schedule before the first batch."
                )
            return self.custom_get_difficulty(global_steps)
        shape = state["schedule_config"]
        if state["schedule_type"] == "fixed_discrete":
            if global_steps > shape["max_step"][-1]:
                return shape["difficulty"][-1]
            stages = zip(shape["max_step"], shape["difficulty"], strict=False)
            return next(difficulty for last, difficulty in stages if global_steps <= last)
        degree = shape["root_degree"] if state["schedule_type"] == "fixed_root" else 1
        progress = (global_steps / shape["total_curriculum_step"]) ** (1 / degree)
        bounds = state["min_difficulty"], state["max_difficulty"]
        return _ramp(*bounds, progress, shape["difficulty_step"])

    def difficulty_after(self, previous: Any, global_steps: int) -> Any:
        """That of the step, unless the previous one had reached the maximum already."""
        is_growing = previous < self.state["max_difficulty"]
        return self.get_difficulty(global_steps) if is_growing else previous

    def update_difficulty(self, global_steps: int) -> Any:
        difficulty = self.difficulty_after(self.get_current_difficulty(), global_steps)
        self.set_current_difficulty(difficulty)
        return difficulty

    def get_current_difficulty(self) -> Any:
        return self.state["current_difficulty"]

    def set_current_difficulty(self, difficulty: Any) -> None:
        self.state["current_difficulty"] = difficulty

    def set_custom_get_difficulty(self, schedule_function: Callable[[int], Any]) -> None:
        self.custom_get_difficulty = schedule_function

    def get_state(self) -> dict[str, Any]:
        return self.state

    def set_state(self, state: dict[str, Any]) -> None:
        self.state = state


class RandomLTDScheduler:
    """How many tokens the layers that drop some keep, and how many all layers have seen."""

    _SAVED = "consumed_layer_tokens", "current_steps", "current_value", "min_value", "max_value"

    def __init__(self, config: Mapping[str, Any] | RandomLtd) -> None:
        section = config if isinstance(config, RandomLtd) else validate(RandomLtd, config)
        _require(section.check_schedule)
        self.model_layer_num = section.total_layer_num
        self.random_ltd_layer_num = section.random_ltd_layer_num
        self.global_batch_size = section.global_batch_size or 0
        self.config_schedule = section.random_ltd_schedule.model_dump()
        self.reset_to_init()

    def reset_to_init(self) -> None:
        self.state: dict[str, Any] = self.config_schedule | {
            "current_value": self.config_schedule["min_value"],
            "current_steps": -1,
            "consumed_layer_tokens": 0,
        }

    def get_value(self, global_steps: int) -> Any:
        state, shape = self.state, self.state["schedule_config"]
        progress = global_steps / shape["require_steps"]
        return _ramp(state["min_value"], state["max_value"], progress, shape["seq_per_step"])

    def update_seq(self, global_steps: int) -> None:
        state, dropping = self.state, self.random_ltd_layer_num
        if state["current_value"] < state["max_value"]:
            state["current_value"] = self.get_value(global_steps)
        if global_steps != state["current_steps"]:
            tokens = state["current_value"] * dropping
            tokens += state["max_value"] * (self.model_layer_num - dropping)
            state["consumed_layer_tokens"] += self.global_batch_size * tokens
            state["current_steps"] = global_steps

    def get_total_layer_tokens(self, train_iters: int) -> Any:
        for step in range(train_iters):
            self.update_seq(step)
        return self.state["consumed_layer_tokens"]

    def get_current_seq(self) -> Any:
        return self.state["current_value"]

    def set_current_seq(self, seq_length: int) -> None:
        self.state["current_value"] = seq_length

    def get_random_ltd_layer_num(self) -> int:
        return self.random_ltd_layer_num

    def get_state(self) -> dict[str, Any]:
        return self.state

    def set_state(self, state: dict[str, Any]) -> None:
        self.state = state

    def state_dict(self) -> dict[str, Any]:
        return {key: self.state[key] for key in self._SAVED}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.state |= {key: state_dict[key] for key in self._SAVED}
