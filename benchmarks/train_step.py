"""Time one training workload under one engine, and print a line of JSON.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/train_step.py ENGINE --stage 3

An engine's overhead is its step time minus that of `floor`, which is bare forward and backward. The
floor drifts on a shared machine, so the two take turns in one process, after peak memory has been
read, and the overhead is the median of the paired differences.

It runs on the selected accelerator. DeepSpeed's environment needs no anyzero, given --dtype.
"""

import argparse
import time
from functools import partial
from importlib.metadata import version
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from engines import ENGINES, floor_step
from harness import (
    PeakMemory,
    Report,
    join_ranks,
    milliseconds,
    random_tokens,
    report_from,
    workload_parser,
)
from workload import LanguageModel


def measure(args: argparse.Namespace) -> Report:
    accelerator, device = join_ranks("deepspeed" if args.engine == "deepspeed" else "anyzero")
    peak = PeakMemory(accelerator)
    torch.manual_seed(0)
    model = LanguageModel(args.width, args.layers)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    start = time.perf_counter()
    step = ENGINES[args.engine](model, args, device)
    setup_ms = 1e3 * (time.perf_counter() - start)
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
        "version": version("torch" if args.engine not in ("anyzero", "deepspeed") else args.engine),
        "torch": torch.__version__,
        "dtype": args.dtype,
        "device": device.type,
        "simd": torch.backends.cpu.get_cpu_capability(),
        "parameters": parameters,
        "setup_ms": round(setup_ms),
        "step_ms": round(median(whole for whole, _ in pairs)),
        "floor_ms": round(median(bare for _, bare in pairs)),
        "overhead_ms": round(median(whole - bare for whole, bare in pairs)),
        "peak_mib": max(training for training, _ in peaks),
        "setup_peak_mib": max(setup for _, setup in peaks),
        "loss": round(loss, 4),
    }


if __name__ == "__main__":
    parser = workload_parser(__doc__)
    parser.add_argument("engine", choices=ENGINES)
    report_from(measure, parser)
