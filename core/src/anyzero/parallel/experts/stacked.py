"""Experts that are one module, whose weights have a first dimension for the expert."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from anyzero._torch_private import never_compiled
from anyzero.config.expert_schema import ExpertParallel
from anyzero.errors import AnyzeroError
from anyzero.hal.accelerator import get_accelerator
from anyzero.mesh.param_spec import ParamSpec
from anyzero.parallel.experts import load
from anyzero.parallel.experts.dispatch import Arrivals, Dispatcher
from anyzero.parallel.experts.group import DTYPES, ExpertGroup, Note
from anyzero.parallel.experts.products import grouped_linear
from anyzero.parallel.experts.shared import SharedExperts
from anyzero.parallel.experts.ties import anchor
from anyzero.parallel.experts.wrapping import wrap
from anyzero.parallel.splitting import cut, shares, unsplit_shape

_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")
_PLAIN_WEIGHTS = {f"{name}{suffix}" for name in _PROJECTIONS for suffix in ("", "_bias")}
_PLAIN_IMPLEMENTATIONS = (None, "auto", "eager", "grouped_mm", "batched_mm")
_ROUNDING = 0.02


@dataclass(frozen=True)
class StackedExperts:
    """Such a module, as it was found. It is called with tokens, their experts and their weights."""

    name: str
    module: nn.Module
    block: nn.Module
    """The module that has it as a child."""
    stacks: Sequence[str]
    """The names of its tensors that have a row for each expert."""
    adapters: Sequence[nn.Module]
    """peft's wrappers around it, the outermost first."""
    count: int

    def specs(self, ranks: int, rank: int) -> dict[torch.Tensor, ParamSpec]:
        own, tensors = shares(self.count, ranks)[rank], self.tensors()
        return {tensor: cut("ep", unsplit_shape(tensor), 0, [own]) for tensor in tensors}

    def tensors(self) -> list[torch.Tensor]:
        """While an adapter is active, these are the weights with its changes."""
        return [attrgetter(name)(self.module) for name in self.stacks]


class StackedLayer:
    """What such a module computes once it has only some of its experts."""

    def __init__(self, found: StackedExperts, group: ExpertGroup, config: ExpertParallel) -> None:
        self._found, self._module = found, found.module
        self._dispatcher = Dispatcher(found.name, found.count, group, self._stand_in)
        self._may_use_kernel = config.use_grouped_mm
        self._is_plain = _has_transformers_forward(found)
        self._is_unproven = not self._is_plain and bool(self._dispatcher.own)
        self._signature = inspect.signature(found.module.forward)
        self._shared = None
        shared: Any = getattr(found.block, config.shared_experts_pattern, None)
        communicator = group.communicator
        overlaps = communicator.collectives.overlaps(communicator.process_group)
        if overlaps and config.has_shared_experts and SharedExperts.can_be(shared):
            self._shared = SharedExperts(found.block, shared)
        for adapter in found.adapters:
            _keep_own_experts(adapter, self._dispatcher.own)
        vars(found.module)[load.ATTRIBUTE] = self._dispatcher.load
        wrap(found.module, self._forward)

    @never_compiled
    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs or len(args) != 3:
            args = self._three_arguments(args, kwargs)
        module, shared = self._module, self._shared
        if hasattr(module, "parametrizations") and not self._found.adapters:
            raise AnyzeroError(
                f"{self._found.name} was given an adapter after its experts were divided. "
                "Add adapters before initialize."
            )
        stacks = self._found.tensors()
        others = (p for name, p in module.named_parameters() if "parametrizations." not in name)
        trained = [weight for weight in dict.fromkeys([*stacks, *others]) if weight.requires_grad]
        compute: Callable[[Arrivals], torch.Tensor]
        if self._is_plain and _asks_for_plain_products(module, stacks):
            compute = self._project
        else:
            compute = partial(self._call_module, forward, trained)
        tokens, choices, weights = args
        output = self._dispatcher(
            tokens,
            choices,
            weights,
            compute,
            weights_need_grad=bool(trained),
            is_training=module.training,
            meanwhile=shared.run_early if shared and shared.are_due else None,
        )
        if self._is_unproven:  # only now, so that an error leaves no rank in an exchange
            self._require_weighted_sum(forward, tokens)
        return output

    def _three_arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        bound = self._signature.bind(*args, **kwargs)
        if bound.kwargs or len(bound.args) != 3:
            raise AnyzeroError(
                f"{self._found.name} was called with {', '.join(bound.arguments)}. Its experts can "
                "be divided only if it takes just tokens, their experts' numbers and their weights."
            )
        return bound.args

    def _project(self, arrivals: Arrivals) -> torch.Tensor:
        """What transformers' experts compute, by the attributes through which they describe it."""
        module: Any = self._module
        if module.has_gate:
            hidden = module._apply_gate(self._linear("gate_up_proj", arrivals.rows, arrivals))
        else:
            hidden = module.act_fn(self._linear("up_proj", arrivals.rows, arrivals))
        results = self._linear("down_proj", hidden, arrivals)
        if getattr(module, "has_post_expert_norm", False):
            results = module._apply_post_expert_norm(results, arrivals.experts)
        return results

    def _linear(self, name: str, rows: torch.Tensor, arrivals: Arrivals) -> torch.Tensor:
        module: Any = self._module
        results = grouped_linear(
            rows,
            getattr(module, name),
            arrivals,
            is_transposed=module.is_transposed,
            may_use_kernel=self._may_use_kernel,
        )
        if module.has_bias:
            biases: torch.Tensor = getattr(module, f"{name}_bias")
            return results + biases[arrivals.experts].to(results.dtype)
        return results

    def _call_module(
        self, forward: Callable[..., Any], trained: list[torch.Tensor], arrivals: Arrivals
    ) -> torch.Tensor:
        """The module's own code, for which each row is a token that has chosen one expert."""
        rows = arrivals.rows
        is_idle = not len(rows)
        for weight in trained:
            rows = anchor(rows, weight, lambda: is_idle)
        if is_idle:
            return rows
        return self._call_locally(forward, rows, arrivals.experts, weight=1)

    def _call_locally(
        self, forward: Callable[..., Any], rows: torch.Tensor, experts: torch.Tensor, weight: float
    ) -> torch.Tensor:
        attributes = vars(self._module)
        count = attributes.get("num_experts")
        if count is not None:
            attributes["num_experts"] = len(self._dispatcher.own)
        try:
            weights = rows.new_full((len(rows), 1), weight)
            results: torch.Tensor = forward(rows, experts.unsqueeze(1), weights)
        finally:
            if count is not None:
                attributes["num_experts"] = count
        return results

    @torch.no_grad()
    def _require_weighted_sum(self, forward: Callable[..., Any], tokens: torch.Tensor) -> None:
        """The sender applies the weights, so half the weight must give half the result."""
        accelerator, results = get_accelerator(), []
        row = torch.linspace(-1, 2, tokens.shape[1], device=tokens.device).to(tokens.dtype)[None]
        first, random_state = row.new_zeros(1, dtype=torch.int64), accelerator.get_rng_state()
        for weight in 1, 0.5:
            results.append(self._call_locally(forward, row.clone(), first, weight).float() / weight)
            accelerator.set_rng_state(random_state)
        torch.clear_autocast_cache()  # it may now have copies of weights that take no gradient
        if (results[0] - results[1]).norm() > _ROUNDING * results[0].norm():
            raise AnyzeroError(
                f"{self._found.name} does not return the weighted sum of its experts' results, so "
                "they cannot be divided. Normalise the weights, and add any shared expert or "
                "residual, outside that module."
            )
        self._is_unproven = not results[0].any()  # experts that start at zero show nothing yet

    def _stand_in(self, note: Note) -> None:
        device = get_accelerator().current_device_name()
        tokens = torch.empty(note.shape, dtype=note.dtype, device=device)
        outermost = (*self._found.adapters, self._module)[0]
        outermost(tokens, tokens.new_empty(0, 1, dtype=torch.int64), tokens.new_empty(0, 1))


def _has_transformers_forward(found: StackedExperts) -> bool:
    """Whether nothing has replaced the forward that transformers gives to all its experts."""
    forward = getattr(found.module.forward, "__func__", None)
    source = getattr(forward, "__globals__", {}).get("__name__")
    own = {name for name in found.stacks if "." not in name}
    return source == "transformers.integrations.moe" and own <= _PLAIN_WEIGHTS


def _asks_for_plain_products(module: Any, stacks: list[torch.Tensor]) -> bool:
    """It does not if it is quantised, or if the user has chosen a vendor's kernel."""
    is_plain = module.config._experts_implementation in _PLAIN_IMPLEMENTATIONS
    return is_plain and all(stack.dtype in DTYPES for stack in stacks)


def _keep_own_experts(adapter: nn.Module, own: range) -> None:
    """An adapter is small, so it stays whole. Only this rank's part of its change is applied."""
    for method in ("get_delta_factors", "get_delta_weight"):
        if hasattr(adapter, method):
            wrap(adapter, partial(_own_part, slice(own.start, own.stop)), method)


def _own_part(own: slice, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = method(*args, **kwargs)
    if isinstance(result, torch.Tensor):
        return result[own]
    return tuple(part[own] if isinstance(part, torch.Tensor) else part for part in result)
