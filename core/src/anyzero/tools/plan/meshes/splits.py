"""What the engine's own plans leave a rank of a model, or why they refuse to split it.

The first rank of a group gets whatever does not divide, so its share stands for all.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import torch
from torch import nn

from anyzero.config import parse_config
from anyzero.engine.initialization.splitting import SplitPlan
from anyzero.errors import ConfigError
from anyzero.mesh.axes import MeshShape
from anyzero.mesh.param_spec import Box, ParamSpec
from anyzero.parallel.pipeline.holdings import specs_of
from anyzero.parallel.pipeline.layout.division import Division
from anyzero.parallel.sequence.loss import has_loss_by_token
from anyzero.parallel.sequence.survey import outermost_models
from anyzero.parallel.splitting import intersect
from anyzero.parallel.tensor.forwards import GatheredColumnForward
from anyzero.tools.plan.meshes.strategies import Strategy, section_for
from anyzero.tools.plan.stand_ins import is_stacked_experts
from anyzero.tools.plan.trace import Size, Source


class Cut:
    """One kind's plan, as the share of each parameter that it leaves a rank."""

    def __init__(self, plan: SplitPlan | None = None) -> None:
        self.specs: Mapping[torch.Tensor, ParamSpec] = plan.specs if plan else {}
        self._shares = {
            tensor: [own / whole for own, whole in zip(Box.of(ranges).sizes, shape, strict=True)]
            for tensor, spec in self.specs.items()
            if (ranges := spec.ranges) and (shape := spec.shape)
        }
        forwards = getattr(plan.kinds[0], "forwards", ()) if plan else ()
        self.gathering: set[torch.Tensor] = {
            tensor
            for forward in forwards
            if isinstance(forward, partial) and forward.func is GatheredColumnForward
            for tensor, _ in forward.args[0].cut_tensors()
        }
        """The weights of the layers whose results are made whole again at once."""

    def share(self, weight: torch.Tensor | None) -> float:
        return math.prod(self._shares.get(weight, ()))  # type: ignore[arg-type]

    def features(self, source: Source) -> float:
        """The share of an activation's features."""
        if source.dim is None or source.weight not in self._shares:
            return 1
        return 1 if source.weight in self.gathering else self._shares[source.weight][source.dim]


@dataclass(frozen=True)
class Shares:
    """What a rank has of each tensor of a trace, in the stages that it runs."""

    tensor: Cut
    experts: Cut
    sp: int = 1
    unsliced: Source | None = None
    """That of the logits, if every rank along `sp` has all of them."""

    def __call__(self, source: Source) -> float:
        if not source.is_per_sample:
            return self.tensor.share(source.weight) * self.experts.share(source.weight)
        if not source.is_per_token:
            return 1
        # As many tokens come to a rank's experts as it sends to others', so ep changes nothing.
        return self.tensor.features(source) / (1 if self.is_unsliced(source) else self.sp)

    def is_unsliced(self, source: Source) -> bool:
        if self.unsliced is None or not source.is_per_token:
            return False
        return source.weight is self.unsliced.weight and source.dim == self.unsliced.dim


class Stages(NamedTuple):
    """A model's division into a pipeline's stages."""

    of_module: Mapping[nn.Module, int]
    users: Mapping[torch.Tensor, set[int]]
    """The stages that use each tensor."""


class Attention(NamedTuple):
    """The sizes of a transformers model's attention."""

    query_heads: int
    key_heads: int
    key_size: int
    value_size: int


class Splits:
    """One model's plans. Each is made when it is first needed."""

    def __init__(self, model: Any, logits: Size | None) -> None:
        self.model = model
        self._unsliced = logits.source if logits and not _has_sliced_head(model) else None
        self._intersect = cache(intersect)  # the same specs come up in layer after layer
        self.cut, self.stages = cache(self._cut), cache(self._stages)
        self.refusal = cache(self._refusal)
        config = model.config.get_text_config()
        self.width: int = getattr(config, "hidden_size", 0)
        """The features that pass from one block to the next."""
        heads = getattr(config, "num_attention_heads", None) or 1
        size = _first_of(config, "qk_head_dim", "head_dim") or self.width // heads
        keys = _first_of(config, "num_key_value_heads") or heads
        self.attention = Attention(heads, keys, size, _first_of(config, "v_head_dim") or size)
        stacks = filter(is_stacked_experts, model.modules())
        self.experts = math.gcd(*(len(stack.down_proj) for stack in stacks))
        """In each layer that has any."""
        self.expert_tensors = {} if self.refusal("ep", 2) else self.cut("ep", 2).specs
        self.expert_share = cache(self._expert_share)

    def shares(self, tp: int, ep: int, sp: int = 1) -> Shares:
        return Shares(self.cut("tp", tp), self.cut("ep", ep), sp, self._unsliced)

    def specs(self, strategy: Strategy, pipeline_rank: int) -> dict[torch.Tensor, ParamSpec]:
        """What `initialize` would cut the model by, for the first rank of that stage."""
        kinds = [self.cut("ep", strategy.ep).specs, self.cut("tp", strategy.tp).specs]
        if strategy.pp > 1:
            users = self.stages(strategy.placement.stages).users
            shapes = {tensor: tuple(tensor.shape) for tensor in users}
            kinds.append(specs_of(users, shapes, strategy.placement, pipeline_rank))
        tensors = dict.fromkeys(tensor for specs in kinds for tensor in specs)
        return {t: reduce(self._intersect, (own[t] for own in kinds if t in own)) for t in tensors}

    def _refusal(self, axis: str, size: int) -> str | None:
        """What `initialize` would say against that size. For `pp`, it counts stages."""
        if axis == "sp" and size > 2:  # what it checks is alike for every size
            return self.refusal(axis, 2)
        try:
            if axis == "pp":
                self.stages(size)
            else:
                self.cut(axis, size)
        except ConfigError as error:
            return str(error)
        return None

    def _expert_share(self, ep: int) -> float:
        return max(map(self.cut("ep", ep).share, self.expert_tensors), default=1)

    def _cut(self, axis: str, size: int) -> Cut:
        if size == 1:
            return Cut()
        shape = MeshShape({"dp": size, "ep": size} if axis == "ep" else {axis: size})
        with _one_thread():
            return Cut(SplitPlan(self.model, parse_config(section_for(axis, size)), shape, rank=0))

    def _stages(self, count: int) -> Stages:
        if count == 1:
            users = {parameter: {0} for parameter in self.model.parameters()}
            return Stages(dict.fromkeys(self.model.modules(), 0), users)
        division = Division(self.model, parse_config(section_for("pp", count)).pipeline, count)
        of_module = dict.fromkeys(self.model.modules(), 0)
        for layer, stages in division.layers.items():
            of_module |= dict.fromkeys(layer.modules(), min(stages))
        return Stages(of_module, division.tensor_users())


@contextmanager
def _one_thread() -> Iterator[None]:
    """A tensor plan rehearses on small tensors. On busy cores, threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _has_sliced_head(model: nn.Module) -> bool:
    """Otherwise sequence parallelism gathers the decoder's output, and runs the head on all."""
    return all(has_loss_by_token(inner, inner.forward) for _, inner in outermost_models(model))


def _first_of(config: Any, *names: str) -> int | None:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int)), None)
