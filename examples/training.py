"""What the examples share: a config, a training loop and its reports."""

import argparse
import time
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

import anyzero

LossFunction = Callable[[torch.Tensor], torch.Tensor]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def zero_config(stage: int, batch: int, lr: float) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": batch,
        "optimizer": {"type": "AdamW", "params": {"lr": lr, "betas": [0.9, 0.95]}},
        # Emulated bf16 is far slower than fp32, so ask whether the device really has it.
        "bf16": {"enabled": anyzero.get_accelerator().preferred_dtype() == torch.bfloat16},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 1000},
    }


def console_of(engine: anyzero.Engine) -> Console:
    """Only rank 0 prints, and no text is read as markup."""
    return Console(quiet=engine.global_rank != 0, markup=False, highlight=False, emoji=False)


def train(
    engine: anyzero.Engine, loss_of: LossFunction, corpus: torch.Tensor, length: int, steps: int
) -> None:
    """Train on random windows of `length` tokens. Each rank draws its own."""
    console = console_of(engine)
    windows = corpus.unfold(0, length, 1)
    generator = torch.Generator().manual_seed(engine.global_rank)
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
    losses, start = [], time.perf_counter()
    with Progress(*columns, TimeRemainingColumn(), console=console) as progress:
        task = progress.add_task("", total=steps)
        for step in range(1, steps + 1):
            rows = torch.randint(
                len(windows), [engine.train_micro_batch_size_per_gpu()], generator=generator
            )
            loss = loss_of(windows[rows].to(engine.device))
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
            speed = step * engine.train_batch_size() * length / (time.perf_counter() - start)
            status = f"loss {fmean(losses[-10:]):.3f}  {speed:,.0f} tokens/s"
            progress.update(task, advance=1, description=status)
    tenth = max(1, steps // 10)
    console.print(
        f"Loss: {fmean(losses[:tenth]):.3f} over the first tenth of the steps, "
        f"{fmean(losses[-tenth:]):.3f} over the last."
    )


def memory_table(engine: anyzero.Engine, parameters: int) -> Table:
    held = engine.footprint()
    size = next(engine.parameters()).element_size()
    masters = 0 if size == 4 else 4
    rows = {
        "Weights": (held.weights, size),
        "Gradients": (held.gradients, size),
        "Optimizer": (held.optimizer, 8 + masters),
        "Total": (held.model_state, 2 * size + 8 + masters),
    }
    table = Table("Bytes per rank")
    for heading in (f"Stage {engine.zero_optimization_stage()}", "Unsharded"):
        table.add_column(heading, justify="right")
    for name, (ours, unsharded_per_parameter) in rows.items():
        table.add_row(name, f"{ours:,}", f"{unsharded_per_parameter * parameters:,}")
    return table
