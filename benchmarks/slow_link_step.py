"""Time one engine's step over loopback, first as it is and then limited. slow_link.py runs this."""

import argparse
import subprocess
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist

from engines import ENGINES
from harness import (
    Report,
    bytes_on_loopback,
    join_ranks,
    milliseconds,
    random_tokens,
    report_from,
    workload_parser,
)
from workload import LanguageModel

# The burst is what an idle link may catch up by. The queue is long enough to drop nothing.
BUCKET = ["burst", "512kb", "latency", "100ms"]


def network_namespace() -> str:
    return str(Path("/proc/self/ns/net").readlink())


def measure(args: argparse.Namespace) -> Report:
    if network_namespace() == args.outer_namespace:
        raise SystemExit("This would limit the host's own loopback. Run slow_link.py.")
    accelerator, device = join_ranks("deepspeed" if args.engine == "deepspeed" else "anyzero")
    torch.manual_seed(0)
    step = ENGINES[args.engine](LanguageModel(args.width, args.layers), args, device)
    tokens = random_tokens(args, device)

    def step_ms() -> float:
        return median(milliseconds(step, tokens, accelerator) for _ in range(args.steps))

    for _ in range(args.warmup):
        step(tokens)
    before = bytes_on_loopback()
    free_ms = step_ms()
    step_bytes = (bytes_on_loopback() - before) / args.steps
    megabits = args.megabits or 8e-3 * step_bytes / free_ms
    if dist.get_rank() == 0:
        limit = ["tc", "qdisc", "add", "dev", "lo", "root", "tbf", "rate", f"{megabits:f}mbit"]
        subprocess.run([*limit, *BUCKET], check=True)
    milliseconds(step, tokens, accelerator)  # TCP takes a while to learn the new rate
    return {
        "engine": args.engine,
        "megabits": round(megabits, 3),
        "step_mib": round(step_bytes / 2**20, 1),
        "bytes_ms": round(8e-3 * step_bytes / megabits, 1),
        "free_ms": round(free_ms, 1),
        "limited_ms": round(step_ms(), 1),
    }


if __name__ == "__main__":
    parser = workload_parser(__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("--outer-namespace", required=True, help="the one that is left alone")
    parser.add_argument("--megabits", type=float, help="default: the bytes take one step's time")
    report_from(measure, parser)
