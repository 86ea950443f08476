"""Count the bytes that 1-bit optimizers and sparse gradients send at stage 0. It prints JSON.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/gradient_bytes.py

Each figure is a ratio to the same model's dense bf16 gradients. Shared memory is switched off, and
the count is the loopback interface's, so run nothing else.
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import anyzero
from harness import Report, bytes_on_loopback, join_ranks, report_from
from launching import WITHOUT_SHARED_MEMORY

WARM_UP, STEPS = 4, 4
ONE_BIT: dict[str, tuple[str, dict[str, int]]] = {
    "OneBitAdam": ("OneBitAdam", {"freeze_step": 1}),
    "OneBitLamb": ("OneBitLamb", {"freeze_step": 1}),
    "ZeroOneAdam": ("ZeroOneAdam", {"var_freeze_step": 1}),
    "ZeroOneAdam, meeting every 4 steps": (
        "ZeroOneAdam",
        {"var_freeze_step": 1, "local_step_scaler": 1, "local_step_clipper": STEPS},
    ),
}


def bytes_of_steps(args: argparse.Namespace, device: torch.device, **config: Any) -> int:
    """What is sent does not depend on the layers, so the model is only a table."""
    model = nn.Embedding(args.rows, args.width)
    config = {"optimizer": {"type": "AdamW"}, "bf16": {"enabled": True}, **config}
    engine, *_ = anyzero.initialize(
        model=model, config={"train_micro_batch_size_per_gpu": 1, **config}
    )
    generator, counts = torch.Generator().manual_seed(dist.get_rank()), []
    for steps in (WARM_UP, STEPS):
        for _ in range(steps):
            ids = torch.randint(args.rows, [args.lookups], generator=generator).to(device)
            engine.backward(engine(ids).float().square().mean())
            engine.step()
        counts.append(bytes_on_loopback())
    engine.destroy()
    return counts[1] - counts[0]


def measure(args: argparse.Namespace) -> Report:
    os.environ.update(WITHOUT_SHARED_MEMORY)
    device = join_ranks()[1]
    dense = bytes_of_steps(args, device)
    sent = {
        name: bytes_of_steps(args, device, optimizer={"type": kind, "params": params})
        for name, (kind, params) in ONE_BIT.items()
    }
    sent["sparse_gradients"] = bytes_of_steps(args, device, sparse_gradients=True)
    ratios = {name: round(count / dense, 4) for name, count in sent.items()}
    return {"dense bytes in a step": dense // STEPS, **ratios}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--lookups", type=int, default=512, help="of each rank, in a step")
    report_from(measure, parser)
