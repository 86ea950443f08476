"""What the benchmarks' ranks have in common: their options, clocks and memory figures."""

import argparse
import json
import os
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from engines import Step
from workload import VOCABULARY

Report = dict[str, Any]

SIZES = {"width": 768, "layers": 12, "batch": 2, "length": 32, "steps": 11, "warmup": 2}


def preferred_dtype() -> str:
    """Emulated bf16 is about a hundred times slower than fp32, and would hide everything else."""
    from anyzero import get_accelerator

    return "bf16" if get_accelerator().preferred_dtype() == torch.bfloat16 else "fp32"


class PeakMemory:
    """The device's peak. On the host it is resident memory, with shared pages split among ranks."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._from_proc = accelerator.device_name() == "cpu" and Path("/proc/self/status").exists()

    def mebibytes(self) -> int:
        if not self._from_proc:
            return int(self._accelerator.max_memory_allocated()) >> 20
        private = kibibytes("status", "VmHWM") - kibibytes("status", "RssShmem")
        return (private + kibibytes("smaps_rollup", "Pss_Shmem")) >> 10

    def reset(self) -> None:
        if self._from_proc:
            Path("/proc/self/clear_refs").write_text("5")
        else:
            self._accelerator.reset_peak_memory_stats()


def kibibytes(file: str, field: str) -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def join_ranks(library_name: str = "anyzero") -> tuple[Any, torch.device]:
    """The accelerator, and this rank's device. The ranks divide the cores among them."""
    library = import_module(library_name)
    library.init_distributed()
    accelerator = library.get_accelerator()
    accelerator.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    torch.set_num_threads(max(1, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    return accelerator, torch.device(accelerator.current_device_name())


def random_tokens(args: argparse.Namespace, device: torch.device) -> torch.Tensor:
    data = torch.Generator().manual_seed(dist.get_rank())
    return torch.randint(VOCABULARY, (args.batch, args.length + 1), generator=data).to(device)


def milliseconds(step: Step, tokens: torch.Tensor, accelerator: Any) -> float:
    dist.barrier()
    start = time.perf_counter()
    step(tokens).item()
    accelerator.synchronize()
    dist.barrier()
    return 1e3 * (time.perf_counter() - start)


def bytes_on_loopback() -> int:
    dist.barrier()
    sent: int = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    dist.barrier()
    return sent


def workload_parser(description: str | None, **sizes: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--stage", type=int, default=3, choices=range(4))
    parser.add_argument("--dtype", choices=["bf16", "fp32"], help="default: the device's best")
    parser.add_argument("--zero", default="{}", help="extra zero_optimization keys, as JSON")
    for name, default in (SIZES | sizes).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser


def report_from(
    measure: Callable[[argparse.Namespace], Report], parser: argparse.ArgumentParser
) -> None:
    """Measure on every rank, and print rank 0's report as a line of JSON."""
    args = parser.parse_args()
    if "dtype" in args:
        args.dtype = args.dtype or preferred_dtype()
    report = measure(args)
    if dist.get_rank() == 0:
        print(json.dumps(report))
    dist.destroy_process_group()
