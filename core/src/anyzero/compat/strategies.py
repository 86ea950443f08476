"""What anyzero changes in Lightning's classes, which come in two packages."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from anyzero.compat.standing_in import stand_in_here
from anyzero.engine.engine import Engine
from anyzero.errors import AcceleratorError
from anyzero.hal.accelerator import get_accelerator
from anyzero.hal.accelerator.interface import device_for

if TYPE_CHECKING:
    _Stock = Any
else:
    _Stock = object


class SelectedDevices:
    """A Lightning accelerator for whichever backend anyzero selects."""

    def setup_device(self, device: torch.device) -> None:
        if device.index is not None:
            get_accelerator().set_device(device.index)

    def teardown(self) -> None:
        get_accelerator().empty_cache()

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return get_accelerator().memory_stats(torch.device(device).index)

    @staticmethod
    def parse_devices(devices: Any) -> int:
        if not str(devices).lstrip("-").isdigit() or int(devices) < -1 or not int(devices):
            raise AcceleratorError(
                f"devices={devices!r} must be a number of ranks, or -1 or 'auto' for all. "
                "Choose among the devices with the backend's visible-devices variable."
            )
        return get_accelerator().device_count() if int(devices) == -1 else int(devices)

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        accelerator, ranks = get_accelerator(), SelectedDevices.parse_devices(devices)
        return [accelerator.device(device_for(accelerator, rank, ranks)) for rank in range(ranks)]

    @staticmethod
    def auto_device_count() -> int:
        return get_accelerator().device_count()

    @staticmethod
    def is_available() -> bool:
        return get_accelerator().is_available()

    @staticmethod
    def name() -> str:
        return "anyzero"


class OnAnyBackend(_Stock):  # type: ignore[misc]
    """The base that frees a `DeepSpeedStrategy` from CUDA. It takes that class's arguments."""

    def __init__(self, *args: Any, allow_pickle: bool = True, **kwargs: Any) -> None:
        """Lightning's checkpoints can hold any object, so by default they may be unpickled."""
        stand_in_here()
        super().__init__(*args, **kwargs)
        self._allow_pickle = allow_pickle

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        allowed = self._allow_pickle and not kwargs.get("weights_only")
        # The stock method calls the engine, and has no way to pass it one more argument.
        # A Trainer's strategy holds its engine as `model`. Fabric's is given it, in a dict.
        engines = _engines_in([getattr(self, "model", None), *args, *kwargs.values()])
        for engine in engines:
            vars(engine)["load_checkpoint"] = partial(engine.load_checkpoint, allow_pickle=allowed)
        try:
            return super().load_checkpoint(*args, **kwargs)
        finally:
            for engine in engines:
                del vars(engine)["load_checkpoint"]

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return through_host_if_needed(super().reduce, tensor, *args, **kwargs)

    def all_gather(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return through_host_if_needed(super().all_gather, tensor, *args, **kwargs)

    def _get_process_group_backend(self) -> str:
        return self._process_group_backend or get_accelerator().communication_backend_name()

    def _join_ranks(self) -> None:
        """In place of the stock checks, which pass only CUDA devices."""
        self.accelerator.setup_device(self.root_device)
        self._init_deepspeed_distributed()
        if self.root_device != (ours := torch.device(get_accelerator().current_device_name())):
            raise AcceleratorError(
                f"Lightning chose the device {self.root_device} for this rank, and anyzero chose "
                f"{ours}. Pass accelerator=AnyzeroAccelerator() and a number as devices=. Choose "
                "a backend with DS_ACCELERATOR, and its devices with its visible-devices variable."
            )


def _engines_in(arguments: Iterable[object]) -> set[Engine]:
    """The engines inside these modules, and inside the modules that are values of these dicts."""
    candidates: list[object] = []
    for argument in arguments:
        candidates += argument.values() if isinstance(argument, Mapping) else [argument]
    modules = [found for found in candidates if isinstance(found, torch.nn.Module)]
    return {inner for module in modules for inner in module.modules() if isinstance(inner, Engine)}


def through_host_if_needed(call: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Lightning calls `torch.distributed` itself, and a device with no library has only gloo."""
    if isinstance(tensor, torch.Tensor) and dist.is_initialized() and dist.get_backend() == "gloo":
        return call(tensor.cpu(), *args, **kwargs).to(tensor.device)
    return call(tensor, *args, **kwargs)
