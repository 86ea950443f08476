"""Naming, selecting and waiting for devices. The other parts of an accelerator build on this."""

from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import torch


class Devices:
    def __init__(self, device_type: str, module: Any) -> None:
        """`module` is the vendor's device module, shaped like `torch.cuda`, or a stand-in."""
        self.device_type = device_type
        self.module = module

    def device_name(self, device_index: int | None = None) -> str:
        return self.device_type if device_index is None else f"{self.device_type}:{device_index}"

    def device(self, device_index: int | None = None) -> torch.device:
        return torch.device(self.device_name(device_index))

    def device_count(self) -> int:
        return int(self.module.device_count())

    def is_available(self) -> bool:
        return self.device_count() > 0

    def ranks_can_share_device(self) -> bool:
        """Whether more local ranks than devices may run, as they can on host memory."""
        return self.device_type == "cpu"

    def set_device(self, device_index: int) -> None:
        self.module.set_device(device_index)

    def current_device(self) -> int:
        return int(self.module.current_device())

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self.device_type

    def synchronize(self, device_index: int | None = None) -> None:
        self.module.synchronize(device_index)

    def mark_step(self) -> None:
        """Submit the queued work, on devices that only run it when told."""

    def lazy_call(self, callback: Callable[[], object]) -> None:
        callback()

    def visible_devices_envs(self) -> list[str]:
        """The variables that restrict which devices a process sees."""
        return []

    def set_visible_devices_envs(
        self, current_env: MutableMapping[str, str], local_accelerator_ids: Iterable[int | str]
    ) -> None:
        visible = ",".join(map(str, local_accelerator_ids))
        current_env.update(dict.fromkeys(self.visible_devices_envs(), visible))

    def export_envs(self) -> list[str]:
        """Prefixes of the variables that a launcher should pass on to other hosts."""
        return []
