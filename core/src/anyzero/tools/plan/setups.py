"""The stages and tiers that there are to choose from, and the config for each."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from anyzero.config import parse_config
from anyzero.errors import ConfigError
from anyzero.hal import ops
from anyzero.tools.plan.activations import Batch
from anyzero.tools.plan.adapters import Lora
from anyzero.tools.plan.narrow_state import WIDE, NarrowState
from anyzero.tools.plan.quantised_collectives import EXACT, QuantisedCollectives
from anyzero.tools.plan.trace import Trace, trace_of
from anyzero.zero.offload.places import Place
from anyzero.zero.plan.policy import DTYPES
from anyzero.zero.plan.precision import compute_dtypes
from anyzero.zero.plan.storage import weight_format

_OPTIMIZERS: dict[str, type[ops.OpBuilder[Any]]] = {
    "AdamW": ops.AdamBuilder,
    "Adam": ops.AdamBuilder,
    "Lion": ops.LionBuilder,
    "Adagrad": ops.AdagradBuilder,
    "SGD": ops.SgdBuilder,
}
_ONE_BIT = {"OneBitAdam": 2, "ZeroOneAdam": 3, "OneBitLamb": 3}
"""Each with its tensors of state. They run only at stage 0."""


class Setup(NamedTuple):
    """A stage, and where the optimizer's state and the weights are kept."""

    stage: int
    optimizer: Place = Place.DEVICE
    weights: Place = Place.DEVICE

    def __str__(self) -> str:
        places = {"the optimizer": self.optimizer, "the weights": self.weights}
        away = [f"{what} on {at.value}" for what, at in places.items() if at is not Place.DEVICE]
        return f"stage {self.stage} with {' and '.join(away) or 'no offload'}"


def fastest_first(device_is_host: bool = False) -> list[Setup]:
    places = [place for place in Place if not (device_is_host and place is Place.HOST)]
    setups = [Setup(0), *(Setup(stage, place) for stage, place in product((1, 2), places))]
    setups += [Setup(3, *pair) for pair in product(places, places)]
    return sorted(setups, key=_slowness)


def _slowness(setup: Setup) -> tuple[int, ...]:
    """On disk the optimizer costs most, being most of the bytes. On the host the weights do,
    since they travel for every micro-batch."""
    on_disk = setup.optimizer is Place.DISK, setup.weights is Place.DISK
    return *on_disk, setup.weights is Place.HOST, setup.optimizer is Place.HOST, setup.stage


@dataclass(frozen=True)
class Training:
    """The choices that a plan takes as given, such as the dtype and the optimizer."""

    dtype: str = "bf16"
    optimizer: str = "AdamW"
    accumulation: int = 1
    narrow: NarrowState = field(default=WIDE, kw_only=True)
    batch: Batch | None = None
    lora: Lora | None = None
    collectives: QuantisedCollectives = EXACT

    @staticmethod
    def named(dtype: str, optimizer: str, accumulation: int) -> "Training":
        return Training(
            _one_of(DTYPES, dtype, "--dtype"),
            _one_of([*_OPTIMIZERS, *_ONE_BIT], optimizer, "--optimizer"),
            accumulation,
        )

    @property
    def is_one_bit(self) -> bool:
        return self.optimizer in _ONE_BIT

    @property
    def state_tensors(self) -> int:
        if self.is_one_bit:
            return _ONE_BIT[self.optimizer]
        return len(_OPTIMIZERS[self.optimizer]().load().state_names)

    def stored_bytes(self, nbytes: float, trained_bytes: float) -> float:
        """The least that weights of that size take between uses, with the frozen ones encoded."""
        if not (self.lora and self.lora.base_format):
            return nbytes
        format, itemsize = weight_format(self.lora.base_format), DTYPES[self.dtype].itemsize
        share = format.block_bytes / format.block_size / itemsize
        return trained_bytes + share * (nbytes - trained_bytes)

    def trace(self, model: nn.Module, batch: Batch, device_is_host: bool) -> Trace:
        """Run the model, which is on the meta device. It stays in the dtypes that it trains in."""
        return trace_of(
            model,
            compute_dtypes(model, parse_config(self.config(Setup(0)))),
            batch.size,
            batch.length,
            recomputes=batch.recomputes,
            device_is_host=device_is_host,
        )

    def config(self, setup: Setup, nvme_path: Path | None = None) -> dict[str, Any]:
        zero: dict[str, Any] = {"stage": setup.stage, **self.collectives.keys(setup.stage)}
        for key, place in ("offload_optimizer", setup.optimizer), ("offload_param", setup.weights):
            if place is not Place.DEVICE:
                zero[key] = {"device": place.value}
            if place is Place.DISK:
                zero[key]["nvme_path"] = str(nvme_path or Path())
        if self.lora and self.lora.base_format:
            zero["zero_quantized_nontrainable_weights"] = True
            zero["nontrainable_weights_format"] = self.lora.base_format
        momentum = {"momentum": 0.9} if self.optimizer == "SGD" else {}
        config = {
            "train_micro_batch_size_per_gpu": self.batch.size if self.batch else 1,
            "gradient_accumulation_steps": self.accumulation,
            **({} if self.dtype == "fp32" else {self.dtype: {"enabled": True}}),
            "optimizer": {"type": self.optimizer, "params": {"lr": 1e-4, **momentum}},
            "zero_optimization": zero,
        }
        return self.narrow.add_keys(config, self.dtype)

    def trainer_config(self, setup: Setup, nvme_path: Path | None = None) -> dict[str, Any]:
        """A Trainer refuses a value that differs from its own arguments, so those are "auto"."""
        config = self.config(setup, nvme_path)
        batch = "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps"
        config |= dict.fromkeys([*batch.split(), "gradient_clipping"], "auto")
        adams = ["betas", "eps"] if "Adam" in self.optimizer else []
        config |= {dtype: config.get(dtype, {}) | {"enabled": "auto"} for dtype in ("bf16", "fp16")}
        config["optimizer"]["params"] |= dict.fromkeys(["lr", "weight_decay", *adams], "auto")
        if setup.stage == 3:  # or `save_model` would write no weights
            config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
        return config

    def __str__(self) -> str:
        text = f"{self.dtype}, {self.optimizer}"
        if self.narrow != WIDE:
            text += f", {self.narrow}"
        if self.accumulation > 1:
            text += f", {self.accumulation} micro-batches a step"
        if any(self.collectives):
            text += f", {self.collectives}"
        return f"{text}, {self.lora}" if self.lora else text


def _one_of(names: Iterable[str], given: str, option: str) -> str:
    for name in names:
        if name.lower() == given.lower():
            return name
    raise ConfigError(f"{option} is {given!r}. Use one of {', '.join(names)}.")
