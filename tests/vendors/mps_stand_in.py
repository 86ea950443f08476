"""`torch.mps`, and what the rest of torch does differently on a Mac."""

import torch

from tests.vendors.stand_in import refuse_helper_threads, simulator

WITHOUT = "streams,pinning,fp64,graphs"


class Mps:
    def __init__(self, sim):
        self._sim = sim

    def device_count(self):
        return 1

    def synchronize(self):
        refuse_helper_threads()
        self._sim.synchronize()

    def manual_seed(self, seed):
        self._sim.manual_seed(seed)

    def get_rng_state(self, device="mps"):
        return self._sim.get_rng_state()

    def set_rng_state(self, new_state, device="mps"):
        self._sim.set_rng_state(new_state)

    def empty_cache(self):
        self._sim.empty_cache()

    def current_allocated_memory(self):
        return self._sim.memory_allocated()

    def driver_allocated_memory(self):
        return self._sim.memory_reserved() + (1 << 20)  # Metal's own buffers

    def recommended_max_memory(self):
        return self._sim.mem_get_info()[1]

    def _get_default_mps_generator(self):
        return self._sim.default_generators[0]


class Backend:
    """Laid over `torch.backends.mps`."""

    def __init__(self, macos):
        self._macos = macos

    def is_macos_or_newer(self, major, minor):
        return self._macos >= (major, minor)

    def get_name(self):
        return "Apple M3"


def _forbid_resizing():
    resize = torch.UntypedStorage.resize_

    def resize_only_on_the_host(storage, size):
        if storage.device.type != "cpu":
            raise RuntimeError("UntypedStorage.resize_: got unexpected device type mps")
        return resize(storage, size)

    torch.UntypedStorage.resize_ = resize_only_on_the_host


def _forbid_unawaited_uploads():
    """Metal reads the host's memory later, and nothing keeps that memory alive until it has."""
    to, copy = torch.Tensor.to, torch.Tensor.copy_

    def check(source, result, options):
        is_upload = source.is_cpu and not result.is_cpu
        assert not (is_upload and options.get("non_blocking")), "its source may be freed too soon"
        return result

    torch.Tensor.to = lambda self, *args, **options: check(
        self, to(self, *args, **options), options
    )
    torch.Tensor.copy_ = lambda self, source, **options: check(
        source, copy(self, source, **options), options
    )


def create(macos=(15, 0)):
    from anyzero_mps.accelerator import MpsAccelerator

    module = Mps(simulator())
    torch.backends.mps = Backend(macos)
    _forbid_resizing()
    _forbid_unawaited_uploads()
    return MpsAccelerator("sim", module)


def create_old():
    """macOS 13, and a torch with neither statistics for this allocator nor a way to swap memory."""
    from anyzero_mps import _torch_private

    def refuse(*arguments):
        raise RuntimeError("Allocator for mps is not a DeviceAllocator.")

    accelerator = create(macos=(13, 6))
    accelerator.module._sim.memory_allocated = _figure("allocated_bytes.all.current")
    accelerator.module._sim.memory_reserved = _figure("reserved_bytes.all.current")
    torch.accelerator.memory_stats = torch.accelerator.reset_peak_memory_stats = refuse
    _torch_private.can_swap_memory = lambda: False
    return accelerator


def _figure(key):
    statistics = torch.accelerator.memory_stats
    return lambda: statistics().get(key, 0)
