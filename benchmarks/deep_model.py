"""Time forward and backward through thousands of tiny blocks, against the bare model's, as JSON.

The blocks do almost no arithmetic, so the ratio shows the engine's Python for each unit, which is
what bounds a fast device. It should not grow with the depth.

torchrun --nproc-per-node 1 --master-addr 127.0.0.1 benchmarks/deep_model.py
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

import anyzero
from engines import DTYPES, zero_config
from harness import Report, join_ranks, report_from, workload_parser


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = x + self.linear(x).tanh()
        return output


def measure(args: argparse.Namespace) -> Report:
    accelerator, device = join_ranks()
    bare, model = (nn.Sequential(*(Block(args.width) for _ in range(args.layers))) for _ in "12")
    bare.to(device, DTYPES[args.dtype])
    engine, *_ = anyzero.initialize(model=model, config=zero_config(args))
    x = torch.ones(args.batch, args.width, dtype=DTYPES[args.dtype], device=device)

    def milliseconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        accelerator.synchronize()
        return 1e3 * (time.perf_counter() - start)

    rounds = []
    for _ in range(args.warmup + args.steps):
        passes = milliseconds(lambda: engine.backward(engine(x).mean()))
        step = milliseconds(engine.step)
        rounds.append((passes, step, milliseconds(lambda: bare(x).mean().backward())))
        bare.zero_grad()
    passes, step, floor = map(statistics.median, zip(*rounds[args.warmup :], strict=True))
    return {
        "blocks": args.layers,
        "passes_ms": round(passes),
        "bare_ms": round(floor),
        "ratio": round(passes / floor, 1),
        "extra_us_per_block": round(1e3 * (passes - floor) / args.layers),
        "step_ms": round(step),
    }


if __name__ == "__main__":
    parser = workload_parser(__doc__, width=8, layers=5000, steps=5)
    parser.set_defaults(zero='{"stage3_param_persistence_threshold": 0}')
    report_from(measure, parser)
