"""The pipeline's workload on an unmodified Llama: cut into stages, or sharded over the ranks."""

from argparse import Namespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import anyzero
from parallel_workloads import Step, start_engine, tokens_of, whole_model


def micro_batches_of(args: Namespace, size: int) -> list[dict[str, Tensor]]:
    """The whole step's sequences, that many at a time."""
    return [{"input_ids": tokens, "labels": tokens} for tokens in tokens_of(args)[0].split(size)]


def unmodified_pipeline(args: Namespace, schedule: str) -> tuple[Any, Step]:
    """The engine and its step. Each sequence is a micro-batch."""
    keys = {
        "pipeline": {"split": True, "stages": dist.get_world_size(), "schedule": schedule},
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": args.batch,
    }
    engine, batches = (
        start_engine(anyzero, args, whole_model(args), keys),
        micro_batches_of(args, 1),
    )
    return engine, lambda: engine.train_batch(iter(batches))


def sharded_step(args: Namespace, size: int) -> Step:
    """Stage 3, with micro-batches of that many sequences."""
    batches = micro_batches_of(args, size)[dist.get_rank() :: dist.get_world_size()]
    keys = {
        "zero_optimization": {"stage": 3},
        "train_micro_batch_size_per_gpu": size,
        "gradient_accumulation_steps": len(batches),
    }
    engine = start_engine(anyzero, args, whole_model(args), keys)

    def step() -> Tensor:
        total = torch.zeros(())
        for batch in batches:
            total += engine.backward(engine(**batch).loss).detach()
            engine.step()
        return total

    return step
