"""Held-out loss after the demo's training, with each way of using fewer bits. It prints JSON.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/accuracy.py

Every twentieth passage of the demo's text is held out. An exact run is repeated with three seeds,
which draw the first weights and the batches. A feature's run has the first of those seeds.
"""

import argparse
import sys
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.optim.lr_scheduler import OneCycleLR

import anyzero
from harness import Report, join_ranks, report_from

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from demo import BATCH, CONTEXT, LEARNING_RATE
from gpt import Gpt
from training import zero_config

PASSAGE, HELD_OUT_EVERY, SEEDS = 16 * (CONTEXT + 1), 20, 3
Weights = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Run:
    """How one training differs from the demo's."""

    sections: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Keys for the config's sections."""
    optimizer: str = "AdamW"
    params: dict[str, Any] = field(default_factory=dict)
    learning_rate: float = LEARNING_RATE
    stage: int = 3
    fine_tunes: bool = False
    """It starts from the demo's result, with the blocks' matrices frozen."""
    against: str = "exact"
    """The exact run that a feature's is compared with."""


def zero(**keys: Any) -> dict[str, dict[str, Any]]:
    return {"zero_optimization": keys}


def one_bit(optimizer: str, **params: Any) -> Run:
    return Run(optimizer=optimizer, params={"bias_correction": True, **params}, stage=0)


def frozen(element: str) -> Run:
    keys = zero(zero_quantized_nontrainable_weights=True, nontrainable_weights_format=element)
    return replace(FINE_TUNING, sections=keys, against="exact fine-tuning")


FINE_TUNING = Run(fine_tunes=True, learning_rate=1e-3)
LAMB = Run(optimizer="Lamb", learning_rate=2e-2, stage=0)
NARROW_MASTERS = {"bf16": {"enabled": True, "bf16_master_weights_and_grads": True}}

EXACT = {"exact": Run(), "exact fine-tuning": FINE_TUNING, "exact LAMB": LAMB}
FEATURES = {
    "int8-gathers": Run(zero(zero_quantized_weights=True)),
    "int4-reductions": Run(zero(zero_quantized_gradients=True)),
    "both-with-loco": Run(
        zero(zero_quantized_weights=True, zero_quantized_gradients=True, zeropp_loco_param={})
    ),
    "bf16-state": Run(NARROW_MASTERS | {"data_types": {"optimizer_state_dtype": "bf16"}}),
    "fp8-state": Run(NARROW_MASTERS | {"data_types": {"optimizer_state_dtype": "fp8"}}),
    "int8-frozen": frozen("int8"),
    "int4-frozen": frozen("int4"),
    "OneBitAdam": one_bit("OneBitAdam", freeze_step=200),
    "ZeroOneAdam": one_bit(
        "ZeroOneAdam",
        var_freeze_step=200,
        var_update_scaler=32,
        local_step_scaler=100,
        local_step_clipper=4,
    ),
    "OneBitLamb": replace(
        one_bit("OneBitLamb", freeze_step=200),
        learning_rate=LAMB.learning_rate,
        against="exact LAMB",
    ),
}


def split_text() -> tuple[torch.Tensor, torch.Tensor]:
    """The passages to train on, and the windows that are held out."""
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    passages = text.unfold(0, PASSAGE, PASSAGE)
    is_held_out = torch.arange(len(passages)) % HELD_OUT_EVERY == 0
    return passages[~is_held_out], passages[is_held_out].view(-1, CONTEXT + 1)


def engine_for(run: Run, seed: int, steps: int, trained: Weights) -> anyzero.Engine:
    torch.manual_seed(seed)
    model = Gpt(width=128, layers=4, heads=4, context=CONTEXT)
    if run.fine_tunes:
        model.load_state_dict(trained)
        for parameter in model.blocks.parameters():
            parameter.requires_grad = parameter.dim() == 1
    config = zero_config(run.stage, BATCH, run.learning_rate)
    config["optimizer"]["type"] = run.optimizer
    config["optimizer"]["params"] |= run.params
    for name, keys in deepcopy(run.sections).items():
        config[name] = config.get(name, {}) | keys
    engine, *_ = anyzero.initialize(
        model=model,
        config=config,
        lr_scheduler=lambda optimizer: OneCycleLR(
            optimizer, run.learning_rate, steps, pct_start=0.15, cycle_momentum=False
        ),
    )
    return engine


def held_out_loss(run: Run, seed: int, steps: int, trained: Weights) -> float:
    """The first exact run leaves its weights in `trained`."""
    engine, (passages, held_out) = engine_for(run, seed, steps, trained), split_text()

    def loss_of(tokens: torch.Tensor) -> torch.Tensor:
        tokens = tokens.to(engine.device)
        return F.cross_entropy(engine(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    windows = passages.unfold(1, CONTEXT + 1, 1)
    generator = torch.Generator().manual_seed(1000 * seed + engine.global_rank)
    for _ in range(steps):
        rows, starts = (torch.randint(n, [BATCH], generator=generator) for n in windows.shape[:2])
        engine.backward(loss_of(windows[rows, starts]))
        engine.step()
    with torch.no_grad():
        loss = loss_of(held_out).item()
    if run == EXACT["exact"] and not trained:
        with anyzero.zero.GatheredParameters(list(engine.parameters())):
            trained |= {name: value.clone() for name, value in engine.module.state_dict().items()}
    engine.destroy()
    if dist.get_rank() == 0:
        print(f"{loss:.4f} with seed {seed}: {run}", file=sys.stderr, flush=True)
    return round(loss, 4)


def measure(args: argparse.Namespace) -> Report:
    join_ranks()
    features = {name: FEATURES[name] for name in args.features}
    trained: Weights = {}
    needed = {run.against for run in features.values()}
    needed |= {"exact"} if any(run.fine_tunes for run in features.values()) else set()
    exact = {
        name: [held_out_loss(run, seed, args.steps, trained) for seed in range(args.seeds)]
        for name, run in EXACT.items()
        if name in needed
    }
    report: Report = {
        name: {"losses": losses, "spread": f"{(max(losses) - min(losses)) / fmean(losses):.2%}"}
        for name, losses in exact.items()
    }
    for name, run in features.items():
        loss = held_out_loss(run, 0, args.steps, trained)
        report[name] = {"loss": loss, "over exact": f"{loss / exact[run.against][0] - 1:+.2%}"}
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--features", nargs="*", choices=FEATURES, default=list(FEATURES))
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=SEEDS, help="of each exact run")
    report_from(measure, parser)
