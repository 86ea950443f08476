"""Time one training workload under one engine, and print a line of JSON.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/train_step.py ENGINE --stage 3

An engine's overhead is its step time minus that of `floor`, which is bare forward and backward. The
floor drifts on a shared machine, so the two take turns in one process, after peak memory has been
read, and the overhead is the median of the paired differences.

It runs on the selected accelerator. DeepSpeed's environment needs no anyzero, given --dtype.
"""

import argparse
import json
import os
import time
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from engines import ENGINES, Step, floor_step
from workload import VOCABULARY, LanguageModel

SIZES = {"width": 768, "layers": 12, "batch": 2, "length": 128, "steps": 7, "warmup": 2}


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


def measure(args: argparse.Namespace) -> dict[str, Any]:
    accelerator, device = join_ranks("deepspeed" if args.engine == "deepspeed" else "anyzero")
    peak = PeakMemory(accelerator)
    torch.manual_seed(0)
    model = LanguageModel(args.width, args.layers)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    step = ENGINES[args.engine](model, args, device)
    tokens = random_tokens(args, device)
    timed = partial(milliseconds, tokens=tokens, accelerator=accelerator)

    for _ in range(args.warmup):
        step(tokens)
    setup_peak = peak.mebibytes()
    peak.reset()
    step(tokens)
    loss = step(tokens).item()
    peaks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(peaks, (peak.mebibytes(), setup_peak))

    floor = floor_step(LanguageModel(args.width, args.layers), args, device)
    floor(tokens)
    pairs = [(timed(step), timed(floor)) for _ in range(args.steps)]
    return {
        "engine": args.engine,
        "stage": args.stage,
        "dtype": args.dtype,
        "device": device.type,
        "simd": torch.backends.cpu.get_cpu_capability(),
        "parameters": parameters,
        "step_ms": round(median(whole for whole, _ in pairs)),
        "floor_ms": round(median(bare for _, bare in pairs)),
        "overhead_ms": round(median(whole - bare for whole, bare in pairs)),
        "peak_mib": max(training for training, _ in peaks),
        "setup_peak_mib": max(setup for _, setup in peaks),
        "loss": round(loss, 4),
    }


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


def main() -> None:
    parser = workload_parser(__doc__)
    parser.add_argument("engine", choices=ENGINES)
    args = parser.parse_args()
    args.dtype = args.dtype or preferred_dtype()
    report = measure(args)
    if dist.get_rank() == 0:
        print(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
