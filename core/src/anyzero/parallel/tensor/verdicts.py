"""Choose each region's layout, and check at its first call what planning could not."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from anyzero.errors import ConfigError, warn
from anyzero.parallel.splitting import unsplit_shape
from anyzero.parallel.tensor._torch_private import tree_leaves
from anyzero.parallel.tensor.layers import Layer, base_of, is_linear
from anyzero.parallel.tensor.regions import Layout, Region
from anyzero.parallel.tensor.rehearsal import Call, Rehearsal
from anyzero.parallel.tensor.styles import Rule, Style


def refusal(region: Region, flaw: str | None) -> ConfigError:
    return ConfigError(
        f"{region} cannot be split over {region.ranks} ranks, because {flaw}. In "
        'tensor_parallel.partition_config, give its column layers "gather_output": true, or leave '
        'its layers whole with "partition_type": "skip".'
    )


def unchecked(module: str) -> str:
    return (
        f"{module} could not be run on stand-ins, so it is split as the plan says, unchecked. "
        "Compare a few steps with one process, or leave it whole."
    )


@dataclass
class Verdict:
    """What was decided for one kind of region: a layout, or the flaw that rules them all out."""

    rehearsal: Rehearsal
    latents: Mapping[str, tuple[int, int]]
    """For a latent attention's projection, the sizes of its latent and rotary parts."""
    layout: Layout | None = None
    flaw: str | None = None
    is_rehearsed: bool = False
    _checked: set[Hashable] = field(default_factory=set)

    def __deepcopy__(self, memo: object) -> "Verdict":
        return self

    def prepare(self, rank: int, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The keyword arguments for this rank, once a call like this one is known to be right.

        Planning may have found no arguments that the module accepts. And a real call may bring more
        tensors that need gradients, such as a learned bias.
        """
        region = self.rehearsal.region
        arguments = [*enumerate(args), *kwargs.items()]
        learned = tuple(key for key, value in arguments if _needs_gradient(value))
        is_new = not self.is_rehearsed or learned not in ((), (arguments[0][0],))
        if is_new and learned not in self._checked and not region.borrows_keys:
            self._check(Call(list(map(_without_state, args)), _without_state(kwargs)))
            self._checked.add(learned)
        return region.local_arguments(kwargs, rank)

    def _check(self, call: Call) -> None:
        assert self.layout is not None
        region = self.rehearsal.region
        if (trial := self.rehearsal.on(call)) is None:
            warn(unchecked(str(region)))
        elif flaw := trial.flaw_of(self.layout):
            raise refusal(region, flaw)
        elif extra := self.layout.summed - set(trial.inner):
            raise refusal(region, f"{min(extra)} does not act on split activations, as was assumed")


class Judge:
    """What decides on a model's regions. Layers repeat, so each kind is rehearsed once."""

    def __init__(self, layers: Sequence[Layer], rules: Mapping[str, Rule]) -> None:
        self._layers, self._rules = layers, rules
        self._verdicts: dict[Hashable, Verdict] = {}

    def verdict_on(self, region: Region) -> Verdict:
        prefix = f"{region.name}." if region.name else ""
        rules = {
            region.relative(n): rule for n, rule in self._rules.items() if n.startswith(prefix)
        }
        kind = (description_of(region.owner), tuple(region.layers), tuple(rules.items()))
        if kind not in self._verdicts:
            layers = [layer for layer in self._layers if layer.name.startswith(prefix)]
            self._verdicts[kind] = _decide(region, layers, rules)
        return self._verdicts[kind]


def _decide(region: Region, layers: Sequence[Layer], rules: Mapping[str, Rule]) -> Verdict:
    latents = _latents_in(region, rules)
    verdict = Verdict(Rehearsal(region, layers, latents), latents)
    units = f"{region.heads.queries} {'heads' if region.is_attention else 'features'}"
    if region.heads.queries < region.ranks:
        verdict.flaw = f"it has only {units}, and autotp_size should be no larger"
    elif trial := verdict.rehearsal.on_guessed_arguments():
        for layout in region.layouts(trial.inner, rules):
            if (flaw := trial.flaw_of(layout)) is None:
                verdict.layout, verdict.is_rehearsed = layout, True
                break
            verdict.flaw = verdict.flaw or flaw
    else:
        verdict.layout = next(region.layouts(_likely_inner(region, rules), rules), None)
    verdict.flaw = verdict.flaw or f"its layers' widths cannot all be divided into its {units}"
    return verdict


def _latents_in(region: Region, rules: Mapping[str, Rule]) -> dict[str, tuple[int, int]]:
    latents = {}
    for name, module in region.owner.named_children():
        is_named = name in rules and rules[name].style is Style.LATENT
        if is_linear(module) and (is_named or name == "kv_a_proj_with_mqa"):
            size = unsplit_shape(base_of(module).get_parameter("weight"))[0]
            if name not in region.layers and (rotary := region.size_named("qk_rope_head_dim")):
                latents[name] = size - rotary, rotary
    return latents


def _likely_inner(region: Region, rules: Mapping[str, Rule]) -> list[str]:
    """With no rehearsal to tell: what the plan names, and what has the size of one head."""
    return [
        name
        for name, parameter in region.owner.named_parameters()
        if not any(name.startswith(f"{layer}.") for layer in region.layers)
        and (
            (name in rules and rules[name].style in (Style.SUMMED, Style.COLUMN))
            or (region.is_attention and unsplit_shape(parameter) == (region.head_size,))
        )
    ]


def description_of(owner: nn.Module) -> tuple[Any, ...]:
    """All that could make the owner compute differently, but for its place in the model."""
    return tuple(
        (
            path,
            type(module),
            *((name, unsplit_shape(p)) for name, p in module.named_parameters(recurse=False)),
            *(
                item
                for item in vars(module).items()
                if isinstance(item[1], int | float | str) and not item[0].endswith(("_idx", "_id"))
            ),
            id(vars(module).get("config")),
        )
        for path, module in owner.named_modules()
    )


def _needs_gradient(value: Any) -> bool:
    members = tree_leaves(value) if isinstance(value, tuple | list) else [value]
    return any(isinstance(x, torch.Tensor) and x.requires_grad for x in members)


def _without_state(value: Any) -> Any:
    """An argument that a rehearsal may use. It must not add its keys and values to a cache."""
    if isinstance(value, dict):
        return {key: _without_state(member) for key, member in value.items()}
    return None if hasattr(value, "update") else value
