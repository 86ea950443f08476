"""Count the bytes that a step really sends, over those of the plan's model. It prints JSON.

    torchrun --nproc-per-node 4 --master-addr 127.0.0.1 benchmarks/traffic.py

Shared memory is switched off, and the count is the loopback interface's, so run nothing else.
With --quantised, it gives the bytes of ZeRO++'s collectives over those of exact ones.
"""

import argparse
import json
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from anyzero.tools.plan.cluster import Group
from anyzero.tools.plan.traffic import rings_of
from engines import DTYPES, Step, zero_step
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

QUANTISED = {"zero_quantized_weights": True, "zero_quantized_gradients": True}


def new_step(
    stage: int, zero: dict[str, Any], args: argparse.Namespace, device: torch.device
) -> tuple[LanguageModel, Step, torch.Tensor]:
    """A model that has been warmed up, its step, and a batch."""
    args.stage, args.zero = stage, json.dumps(zero)
    model = LanguageModel(args.width, args.layers)
    step, tokens = zero_step(model, args, device), random_tokens(args, device)
    for _ in range(args.warmup):
        step(tokens)
    return model, step, tokens


def bytes_of(action: Callable[[torch.Tensor], object], tokens: torch.Tensor) -> int:
    before = bytes_on_loopback()
    action(tokens)
    return bytes_on_loopback() - before


def ratio(stage: int, group: int, args: argparse.Namespace, device: torch.device) -> float:
    with torch.device("meta"):
        numel = sum(p.numel() for p in LanguageModel(args.width, args.layers).parameters())
    ranks, model_bytes = dist.get_world_size(), numel * DTYPES[args.dtype].itemsize
    _, step, tokens = new_step(stage, {"zero_hpz_partition_size": group}, args, device)
    expected = ranks * model_bytes * rings_of(stage, Group(ranks), group).sent
    return round(bytes_of(step, tokens) / expected, 3)


def quantised_ratios(args: argparse.Namespace, device: torch.device) -> Report:
    """A forward at stage 3 is all gathers, and a step at stage 0 is all reductions.

    At stages 1 and 2, a step has one of each.
    """
    sent: dict[str, list[int]] = {"gathers": [], "reductions": [], "stage 2": [], "stage 3": []}
    for zero in {}, QUANTISED:
        model, step, tokens = new_step(3, zero, args, device)
        sent["gathers"].append(bytes_of(torch.no_grad()(model), tokens))
        sent["stage 3"].append(bytes_of(step, tokens))
        at_stage_2 = zero | {"allow_rounded_parameters": bool(zero)}
        sent["stage 2"].append(bytes_of(*new_step(2, at_stage_2, args, device)[1:]))
        only_gradients = zero | {"zero_quantized_weights": False}
        sent["reductions"].append(bytes_of(*new_step(0, only_gradients, args, device)[1:]))
    return {name: round(quantised / exact, 4) for name, (exact, quantised) in sent.items()}


def measure(args: argparse.Namespace) -> Report:
    os.environ.update(WITHOUT_SHARED_MEMORY)
    device, ranks = join_ranks()[1], dist.get_world_size()
    if args.quantised:
        return quantised_ratios(args, device)
    report = {f"stage {stage}": ratio(stage, ranks, args, device) for stage in range(4)}
    return report | {"stage 3 in groups of 2": ratio(3, 2, args, device)}


if __name__ == "__main__":
    parser = workload_parser(__doc__, batch=1, length=4)
    parser.add_argument("--quantised", action="store_true")
    report_from(measure, parser)
