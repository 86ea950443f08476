"""Count the bytes that a step really sends, over those of the plan's model. It prints JSON.

    torchrun --nproc-per-node 4 --master-addr 127.0.0.1 benchmarks/traffic.py

Shared memory is switched off, and the count is the loopback interface's, so run nothing else.
"""

import argparse
import json
import os

import torch
import torch.distributed as dist

from anyzero.tools.plan.cluster import Group
from anyzero.tools.plan.traffic import rings_of
from engines import DTYPES, zero_step
from harness import (
    Report,
    bytes_on_loopback,
    join_ranks,
    random_tokens,
    report_from,
    workload_parser,
)
from launching import WITHOUT_SHARED_MEMORY
from workload import LanguageModel


def ratio(stage: int, group: int, args: argparse.Namespace, device: torch.device) -> float:
    args.stage, args.zero = stage, json.dumps({"zero_hpz_partition_size": group})
    model, ranks = LanguageModel(args.width, args.layers), dist.get_world_size()
    model_bytes = sum(p.numel() for p in model.parameters()) * DTYPES[args.dtype].itemsize
    step, tokens = zero_step(model, args, device), random_tokens(args, device)
    for _ in range(args.warmup):
        step(tokens)
    before = bytes_on_loopback()
    step(tokens)
    expected = ranks * model_bytes * rings_of(stage, Group(ranks), group).sent
    return round((bytes_on_loopback() - before) / expected, 3)


def measure(args: argparse.Namespace) -> Report:
    os.environ.update(WITHOUT_SHARED_MEMORY)
    device, ranks = join_ranks()[1], dist.get_world_size()
    report = {f"stage {stage}": ratio(stage, ranks, args, device) for stage in range(4)}
    return report | {"stage 3 in groups of 2": ratio(3, 2, args, device)}


if __name__ == "__main__":
    report_from(measure, workload_parser(__doc__, batch=1, length=4))
