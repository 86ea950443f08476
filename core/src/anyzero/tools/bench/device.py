"""Measure what each rank's device computes and copies, while the others do the same."""

from functools import partial

import torch

from anyzero.hal.accelerator import Accelerator
from anyzero.tools.bench.clock import Clock
from anyzero.zero.plan.policy import DTYPES

_WIDTHS = (256, 1024, 4096, 8192)
_LONG_ENOUGH_SECONDS = 0.005  # for a product's launch not to count
_FP32 = 4


def device_speeds(accelerator: Accelerator, clock: Clock) -> dict[str, float]:
    """In large matrix products: in fp32, and in the dtype that the device is best at."""
    wanted = {torch.float32, accelerator.preferred_dtype()}
    device, speeds = accelerator.current_device_name(), {}
    for name, dtype in DTYPES.items():
        for width in _WIDTHS if dtype in wanted else ():
            # Zeros would draw less power, and so run at a higher clock.
            left = torch.randn(width, width).to(device, dtype)
            seconds = clock.time(partial(torch.mm, left, left, out=torch.empty_like(left)))
            speeds[name] = 2 * width**3 / seconds
            if seconds > _LONG_ENOUGH_SECONDS:
                break
    return speeds


def memory_figures(accelerator: Accelerator, clock: Clock, nbytes: int) -> dict[str, float]:
    """Fields of `Cluster`, from copies of that many bytes."""
    source = torch.ones(nbytes // _FP32, device=accelerator.current_device_name())
    copy, scalar = torch.empty_like(source), source[:1].clone()
    figures = {
        "memory_bandwidth": 2 * source.nbytes / clock.time(partial(copy.copy_, source)),
        "launch_latency": clock.time(partial(scalar.add_, 1)),
    }
    if not source.is_cpu:
        on_host = accelerator.pin_empty_like(source)

        def there_and_back() -> None:
            on_host.copy_(source, non_blocking=True)
            accelerator.synchronize()
            copy.copy_(on_host, non_blocking=True)
            accelerator.synchronize()

        figures["host_bandwidth"] = 2 * source.nbytes / clock.time(there_and_back)
    return figures
