"""The device's random number generator."""

from typing import Any

import torch

from anyzero.hal.accelerator.devices import Devices


class Rng(Devices):
    def random(self) -> Any:
        return torch.random

    def manual_seed(self, seed: int) -> None:
        self.module.manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        self.module.manual_seed_all(seed)

    def initial_seed(self) -> int:
        return int(self.module.initial_seed())

    def default_generator(self, device_index: int) -> torch.Generator:
        generator: torch.Generator = self.module.default_generators[device_index]
        return generator

    def get_rng_state(self, device_index: int | None = None) -> torch.Tensor:
        state: torch.Tensor = self.module.get_rng_state(self.device(device_index))
        return state

    def set_rng_state(self, new_state: torch.Tensor, device_index: int | None = None) -> None:
        self.module.set_rng_state(new_state, self.device(device_index))
