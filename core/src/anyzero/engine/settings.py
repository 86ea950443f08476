"""The engine's methods that tell, or change, how it is set up."""

from dataclasses import replace

from anyzero.config import BatchSizes, Config
from anyzero.errors import ConfigError
from anyzero.zero.reduce.accumulation import AccumulationState


class SettingsMethods:
    world_size: int
    _batch_sizes: BatchSizes
    _cadence: AccumulationState
    _settings: Config

    @property
    def micro_steps(self) -> int:
        return self._cadence.micro_steps

    @micro_steps.setter
    def micro_steps(self, count: int) -> None:
        self._cadence.micro_steps = count

    def is_gradient_accumulation_boundary(self) -> bool:
        return self._cadence.at_boundary

    def train_batch_size(self) -> int:
        return self._batch_sizes.total

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._batch_sizes.micro

    def gradient_accumulation_steps(self) -> int:
        return self._batch_sizes.accumulation_steps

    def get_batch_info(self) -> tuple[int, int, int]:
        sizes = self._batch_sizes
        return sizes.total, sizes.micro, sizes.accumulation_steps

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Change the number of accumulation steps to suit. Call it between two updates."""
        at_once = self._batch_sizes.micro * self.world_size
        steps, rest = divmod(train_batch_size, at_once)
        if rest or steps < 1:
            raise ConfigError(
                f"train_batch_size must be a multiple of the micro-batch size times the ranks, "
                f"which is {at_once}, and {train_batch_size} is not."
            )
        self._cadence.set_accumulation_steps(steps)
        self._batch_sizes = BatchSizes(train_batch_size, self._batch_sizes.micro, steps)

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        """The number of accumulation steps stays, so the whole batch changes."""
        total = micro_batch_size * self.gradient_accumulation_steps() * self.world_size
        self._batch_sizes = replace(self._batch_sizes, total=total, micro=micro_batch_size)

    def zero_optimization_stage(self) -> int:
        return self._settings.zero_optimization.stage

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def gradient_clipping(self) -> float:
        return self._settings.gradient_clipping

    def fp16_enabled(self) -> bool:
        return self._settings.fp16.enabled

    def bfloat16_enabled(self) -> bool:
        return self._settings.bf16.enabled
