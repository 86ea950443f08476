"""A linear layer with its adapters, and how its features are divided between the ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import nn

from anyzero.parallel.splitting import shares, unsplit_shape
from anyzero.parallel.tensor.styles import COLUMNS, Rule

# Other libraries' linear layers, with the dimension of the weight that has the outputs.
_OUTPUT_DIMS = {"Conv1D": 1, "FalconLinear": 0}


class Segment(NamedTuple):
    """Features that are divided on their own. A fused projection has one for each of its parts."""

    held: Sequence[range]
    """For each rank, the features whose weights it has."""
    used: Sequence[range]
    """Those that it goes on with. They differ where several ranks need one key-value head."""

    @staticmethod
    def of(units: Sequence[range], size: int) -> "Segment":
        """`size` features, in equal units of which each rank has that run."""
        width = size // units[-1].stop
        runs = [range(run.start * width, run.stop * width) for run in units]
        return Segment(runs, runs)

    @staticmethod
    def even(size: int, ranks: int, grain: int = 1) -> "Segment":
        return Segment.of(shares(units_in(size, ranks, grain), ranks), size)

    @property
    def size(self) -> int:
        return self.held[-1].stop

    @property
    def sizes(self) -> list[int]:
        return [len(run) for run in self.held]


def units_in(size: int, ranks: int, grain: int) -> int:
    """Into how many pieces the features are cut, before the pieces are dealt out."""
    return size // grain if size % grain == 0 and size >= grain * ranks else size


def runs_of(segments: Sequence[Segment], rank: int, *, used: bool = False) -> list[range]:
    """The rank's runs of the whole dimension."""
    starts = accumulate((segment.size for segment in segments), initial=0)
    runs = ((segment.used if used else segment.held)[rank] for segment in segments)
    return [range(at + run.start, at + run.stop) for run, at in zip(runs, starts, strict=False)]


def take(whole: torch.Tensor, dim: int, runs: Sequence[range]) -> torch.Tensor:
    parts = [whole.narrow(dim, run.start, len(run)) for run in runs]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def is_adapted(module: nn.Module) -> bool:
    """Whether it is one of peft's wrappers around a layer."""
    return any(name in ("base_layer", "original_module") for name, _ in module.named_children())


def base_of(module: nn.Module) -> nn.Module:
    children = dict(module.named_children())
    inner = children.get("base_layer", children.get("original_module"))
    return module if inner is None else base_of(inner)


def is_linear(module: nn.Module) -> bool:
    base = base_of(module)
    return isinstance(base, nn.Linear) or type(base).__name__ in _OUTPUT_DIMS


@dataclass(eq=False)
class Layer:
    """A linear layer that the plan splits. With LoRA, `module` is peft's wrapper around it."""

    name: str
    module: Any
    rule: Rule

    def __post_init__(self) -> None:
        self.base: Any = base_of(self.module)
        self.is_column = self.rule.style in COLUMNS

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be split, if it cannot."""
        kind = type(self.base)
        is_plain = kind.forward is nn.Linear.forward or kind.__name__ in _OUTPUT_DIMS
        names = {name for name, _ in self.base.named_parameters()}
        if not (is_plain and "weight" in names and names <= {"weight", "bias"}):
            return f"a {kind.__name__} need not compute what a plain linear layer does"
        if self.module is self.base:
            return None
        is_lora = getattr(self.module, "base_layer", None) is self.base
        if not (is_lora and getattr(self.module, "lora_A", None)):
            return f"its adapter, a {type(self.module).__module__}, is not LoRA"
        if variants := getattr(self.module, "lora_variant", None):
            return (
                f"its adapter, a {type(next(iter(variants.values()))).__name__}, is not plain LoRA"
            )
        return None

    @property
    def in_size(self) -> int:
        return unsplit_shape(self.base.weight)[1 - self._output_dim]

    @property
    def out_size(self) -> int:
        return unsplit_shape(self.base.weight)[self._output_dim]

    @property
    def width(self) -> int:
        """The number of features that the ranks divide."""
        return self.out_size if self.is_column else self.in_size

    @property
    def own_dims(self) -> dict[str, int]:
        """Which dimension is cut, for each of the base layer's parameters that has one."""
        if not self.is_column:
            return {"weight": 1 - self._output_dim}
        return {"weight": self._output_dim} | ({} if self.base.bias is None else {"bias": 0})

    def cut_tensors(self) -> Iterator[tuple[torch.Tensor, int]]:
        """Each parameter that is cut, with the dimension."""
        for name, dim in self.own_dims.items():
            yield getattr(self.base, name), dim
        for factor in self._factors("lora_B" if self.is_column else "lora_A"):
            for parameter in factor.parameters():
                yield parameter, int(not self.is_column)

    def summed_tensors(self) -> list[torch.Tensor]:
        """LoRA's other factor is whole, and each rank has a part of its gradient."""
        return [factor.weight for factor in self._factors("lora_A" if self.is_column else "lora_B")]

    def output_biases(self) -> list[nn.Module]:
        """The modules that add a bias to the output."""
        return [each for each in (self.base, *self._factors("lora_B")) if each.bias is not None]

    @property
    def _output_dim(self) -> int:
        return _OUTPUT_DIMS.get(type(self.base).__name__, 0)

    def _factors(self, name: str) -> list[Any]:
        return [] if self.module is self.base else list(getattr(self.module, name).values())
