"""Count a rank's live tensors at each stage, over the ZeRO paper's formula. It prints JSON.

    torchrun --nproc-per-node 8 --master-addr 127.0.0.1 benchmarks/state_memory.py

They are counted after a backward, from the process's storages, and the largest rank is shown.
"""

import argparse
import gc
from typing import Any

import torch
import torch.distributed as dist

import anyzero
from engines import step_of, zero_config
from harness import Report, join_ranks, random_tokens, report_from, workload_parser
from workload import LanguageModel

# Bytes for each parameter: the optimizer's state, then the gradient, then the weight.
BYTES = {"bf16": (12, 2, 2), "fp32": (8, 4, 4)}


def live_bytes() -> int:
    gc.collect()
    tensors = (item for item in gc.get_objects() if issubclass(type(item), torch.Tensor))
    with torch._C.DisableTorchFunctionSubclass():  # a sharded parameter would refuse
        storages = [tensor.untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def ratio_at(stage: int, args: argparse.Namespace, tokens: torch.Tensor) -> float:
    args.stage, ranks = stage, dist.get_world_size()
    model = LanguageModel(args.width, args.layers)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    engine, *_ = anyzero.initialize(model=model, config=zero_config(args))
    step_of(engine)(tokens)
    engine.backward(engine(tokens))
    counts: list[Any] = [None] * ranks
    dist.all_gather_object(counts, live_bytes())
    sharded, whole = BYTES[args.dtype][:stage], BYTES[args.dtype][stage:]
    return round(int(max(counts)) / (parameters * (sum(whole) + sum(sharded) / ranks)), 3)


def measure(args: argparse.Namespace) -> Report:
    tokens = random_tokens(args, join_ranks()[1])
    return {f"stage {stage}": ratio_at(stage, args, tokens) for stage in range(4)}


if __name__ == "__main__":
    report_from(measure, workload_parser(__doc__, batch=1, length=4))
