"""Make `sim` a torch device type. This is permanent, and must precede the first backward pass."""

from functools import cache
from multiprocessing.util import Finalize

import torch
from torch.utils import backend_registration

from anyzero.errors import AcceleratorError
from anyzero_sim import runtime
from anyzero_sim.device_module import DEVICE_TYPE, DeviceModule
from anyzero_sim.findings import warn_of_untaken_faults
from anyzero_sim.settings import Settings


@cache
def register() -> DeviceModule:
    """Return the device module, which is `torch.sim` from then on."""
    settings, native = Settings.from_environment(), runtime.load()
    try:
        backend_registration.rename_privateuse1_backend(DEVICE_TYPE)
    except RuntimeError as error:
        raise AcceleratorError(
            f"The simulator needs torch's one slot for an outside device, and it is taken: {error}"
        ) from error
    native.switch_on(
        settings.devices,
        settings.capacity,
        *(name in settings.capabilities for name in ("streams", "pinning", "fp64", "bf16")),
    )
    module = DeviceModule(settings)
    torch._register_device_module(DEVICE_TYPE, module)
    backend_registration.generate_methods_for_privateuse1_backend()
    # torch skips waits on an accelerator that it has not initialised, and this call does that.
    torch.accelerator.current_device_index()
    module.manual_seed_all(torch.initial_seed())
    # Unlike atexit, this also runs in a process that multiprocessing forked.
    Finalize(None, warn_of_untaken_faults, exitpriority=0)
    return module
