"""Train a small model for many steps, and print rank 0's resident memory along the way as JSON.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/long_run.py
"""

import argparse
import gc

from engines import zero_step
from harness import Report, join_ranks, kibibytes, random_tokens, report_from, workload_parser
from workload import LanguageModel


def measure(args: argparse.Namespace) -> Report:
    device = join_ranks()[1]
    step = zero_step(LanguageModel(args.width, args.layers), args, device)
    tokens, report = random_tokens(args, device), {}
    for number in range(1, args.steps + 1):
        step(tokens)
        if number in (10, 100, args.steps // 2, args.steps):
            mebibytes = round(kibibytes("status", "VmRSS") / 1024, 1)
            report[f"step {number}"] = {"mib": mebibytes, "objects": len(gc.get_objects())}
    return report


if __name__ == "__main__":
    parser = workload_parser(__doc__, width=64, layers=4, length=8, steps=1000)
    parser.set_defaults(zero='{"stage3_param_persistence_threshold": 1000}')
    report_from(measure, parser)
