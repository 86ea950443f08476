"""The `offload_optimizer` and `offload_param` sections of `zero_optimization`."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field

from anyzero.config.section import Amount, AmountHint, OptionalLocation, Section, SwitchHint

_OffloadT = TypeVar("_OffloadT", bound="Offload")


class Offload(Section):
    lowest_stage: ClassVar[int]

    device: Literal["none", "cpu", "nvme"] = "none"
    """Where it waits between uses: on the device, in host memory or in files."""
    nvme_path: OptionalLocation = None
    """The folder for those files."""
    pin_memory: bool = True
    """Lock the host memory, so that copies can overlap with compute."""
    buffer_count: AmountHint = None
    buffer_size: AmountHint = None

    @property
    def enabled(self) -> bool:
        return self.device != "none"

    def in_effect(self: _OffloadT, stage: int, old_switch: bool, old_pin: bool | None) -> _OffloadT:
        if stage < self.lowest_stage:
            return type(self)()
        old: dict[str, Any] = {"device": "cpu"} if old_switch else {}
        if old_pin is not None:
            old["pin_memory"] = old_pin
        return self.model_copy(update={k: old[k] for k in old.keys() - self.model_fields_set})


class OptimizerOffload(Offload):
    lowest_stage = 1

    ratio: Annotated[Amount, Field(le=1)] = 1.0
    """The share of the optimizer's state that is offloaded."""
    cpuadam_cores_perc: AmountHint = None
    fast_init: SwitchHint = None
    pipeline_read: SwitchHint = None
    pipeline_write: SwitchHint = None
    super_offload: SwitchHint = None


class ParameterOffload(Offload):
    lowest_stage = 3

    max_in_cpu: AmountHint = None
