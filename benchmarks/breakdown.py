"""Divide anyzero's step into its parts, and print rank 0's medians as a line of JSON.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/breakdown.py --timeline FILE

The clock is the host's, so on a device with streams it shows what the host spends on launching.
Agreement includes the wait for a rank whose compute was slower.
"""

import argparse
from pathlib import Path
from statistics import median
from typing import Any

import torch.distributed as dist

from engines import zero_step
from harness import Report, join_ranks, milliseconds, random_tokens, report_from, workload_parser
from timeline import METHODS, Timeline, write_trace
from workload import LanguageModel


def measure(args: argparse.Namespace) -> Report:
    accelerator, device = join_ranks()
    tokens, timeline, steps = random_tokens(args, device), Timeline(), []
    with timeline.recording():
        step = zero_step(LanguageModel(args.width, args.layers), args, device)
        for _ in range(args.warmup):
            step(tokens)
        timeline.take_milliseconds()
        timeline.spans.clear()
        for _ in range(args.steps):
            milliseconds(step, tokens, accelerator)
            steps.append(timeline.take_milliseconds())
    if args.timeline:
        spans: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(spans, timeline.spans)
        if dist.get_rank() == 0:
            write_trace(spans, args.timeline)
    return {category: round(median(step[category] for step in steps), 1) for category in METHODS}


if __name__ == "__main__":
    parser = workload_parser(__doc__)
    parser.add_argument("--timeline", type=Path, help="write a trace that ui.perfetto.dev opens")
    report_from(measure, parser)
