"""Training at every stage on the device, against plain PyTorch in one process on the host."""

import copy
from collections.abc import Iterable
from functools import cache, partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from anyzero.engine.initialization import initialize
from anyzero.tools.conformance.check import Checks
from anyzero.tools.conformance.expectations import expect
from anyzero.tools.conformance.subject import Subject
from anyzero.zero.full_values import safe_get_full_fp32_param

checks = Checks(
    "training",
    needs="devices.placement devices.synchronize devices.deferred_work devices.selection "
    "dtypes.fp32 memory.pool streams pinning ops.builders ops.adam ops.norm collectives",
    on_all_ranks=True,
)

MEMBER = "initialize"
TOLERANCES = {"fp32": 1e-3, "bf16": 0.1}
"""As a share of how far the weights move, and of each gradient norm."""

_STEPS, _ACCUMULATION, _BATCH, _CLIPPING = 3, 2, 4, 0.5
_FEATURES, _WIDTH = 7, 13


class _Block(nn.Module):
    """A residual block of two layers."""

    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(_WIDTH, 2 * _WIDTH + 1), nn.Linear(2 * _WIDTH + 1, _WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        change: torch.Tensor = self.down(self.up(x).tanh())
        return x + change


class _Autoencoder(nn.Module):
    """The model that every stage trains.

    Its sizes divide by nothing, and its decoder is tied to its encoder.
    """

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.norm = nn.Linear(_FEATURES, _WIDTH), nn.LayerNorm(_WIDTH)
        self.blocks = nn.Sequential(*(_Block() for _ in range(3)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        decoded = self.norm(self.blocks(self.encoder(x))) @ self.encoder.weight
        return F.mse_loss(decoded.float(), x.float())


def _start(seed: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.default_generator.manual_seed(seed)
    model = _Autoencoder()
    groups: list[dict[str, Any]] = [
        {"params": [p for p in model.parameters() if p.dim() > 1]},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    # With eps as large as the gradients, Adam does not hide a wrongly scaled one.
    return model, torch.optim.AdamW(groups, lr=0.02, eps=1e-2, weight_decay=0.1)


def _batch(step: int, micro_step: int, rank: int, dtype: torch.dtype) -> torch.Tensor:
    generator = torch.Generator().manual_seed((rank * _STEPS + step) * _ACCUMULATION + micro_step)
    return torch.randn(_BATCH, _FEATURES, generator=generator).to(dtype)


def _flat(weights: Iterable[Any]) -> torch.Tensor:
    return torch.cat([weight.detach().cpu().flatten() for weight in weights])


@cache
def _plain_training(dtype: torch.dtype, ranks: int) -> tuple[torch.Tensor, float, list[float]]:
    """The final weights, how far they moved, and each step's gradient norm."""
    model, optimizer = _start(seed=0)
    masters = list(model.parameters())
    first, norms = _flat(masters), []
    for step in range(_STEPS):
        working = copy.deepcopy(model).to(dtype)
        totals = [torch.zeros_like(master) for master in masters]
        for micro_step, rank in product(range(_ACCUMULATION), range(ranks)):
            loss = working(_batch(step, micro_step, rank, dtype))
            gradients = torch.autograd.grad(loss, list(working.parameters()))
            totals = [total + gradient for total, gradient in zip(totals, gradients, strict=True)]
        for master, total in zip(masters, totals, strict=True):
            master.grad = total / (_ACCUMULATION * ranks)
        norms.append(float(nn.utils.clip_grad_norm_(masters, _CLIPPING)))
        optimizer.step()
    last = _flat(masters)
    return last, float((last - first).norm()), norms


def trains(stage: int, precision: str, subject: Subject) -> str:
    dtype, limit = subject.require(precision), TOLERANCES[precision]
    wanted, moved, wanted_norms = _plain_training(dtype, subject.ranks)
    subject.join()
    subject.focus(MEMBER, f"stage {stage} in {precision}")
    model, optimizer = _start(seed=subject.rank)  # the others must be given rank 0's weights
    config = {
        "train_micro_batch_size_per_gpu": _BATCH,
        "gradient_accumulation_steps": _ACCUMULATION,
        "gradient_clipping": _CLIPPING,
        "bf16": {"enabled": precision == "bf16"},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
    }
    engine = initialize(model=model, optimizer=optimizer, config=config)[0]
    for step, wanted_norm in enumerate(wanted_norms):
        for micro_step in range(_ACCUMULATION):
            engine.backward(engine(subject.put(_batch(step, micro_step, subject.rank, dtype))))
            engine.step()
        norm = engine.get_global_grad_norm() or 0.0
        problem = f"step {step} had the gradient norm {norm:.6g}, and not {wanted_norm:.6g}"
        expect(MEMBER, abs(norm - wanted_norm) <= limit * wanted_norm, problem)
    found = _flat([safe_get_full_fp32_param(parameter) for parameter in model.parameters()])
    engine.destroy()
    error = float((found - wanted).norm()) / moved
    summary = f"off plain PyTorch by {error:.1e} of the distance trained"
    expect(MEMBER, error <= limit, f"the weights are {summary}")
    return summary


for _precision, _stage in product(TOLERANCES, range(4)):
    _add = checks.add(f"stage{_stage}.{_precision}", MEMBER, f"dtypes.{_precision}")
    _add(partial(trains, _stage, _precision))
