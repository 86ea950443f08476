"""The private torch names that the accelerator relies on."""

import torch
from torch.autograd import profiler


def is_profiling() -> bool:
    """Whether a profiler of torch's is recording, in any thread or, from C++, in this one."""
    return profiler._is_profiler_enabled or torch._C._autograd._profiler_enabled()
