"""Make a model's flats again once its parameters have changed, and keep all that goes with them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch.optim import Optimizer

from anyzero.engine.initialization.checks import (
    check_model,
    check_optimizer,
    parameter_facts,
    trainable_parameters,
)
from anyzero.engine.initialization.offloading import claim_tiers, suited_to
from anyzero.engine.initialization.placement import move_own_state
from anyzero.engine.initialization.split_record import record_of
from anyzero.errors import ConfigError, warn
from anyzero.optim.optimizer import ShardedOptimizer, optimizer_of
from anyzero.optim.probe.needs import require_steppable
from anyzero.optim.rules.kernels import Kernels, load_kernels
from anyzero.optim.rules.narrow import check_narrow_state
from anyzero.zero.carrier import Carrier
from anyzero.zero.init.context import finish_construction
from anyzero.zero.model import ShardedModel
from anyzero.zero.owners import shape_of
from anyzero.zero.params.placeholder import GRAD
from anyzero.zero.plan.blueprint import Blueprint
from anyzero.zero.quantised.model import prepare_quantised
from anyzero.zero.redirects import redirect_modules
from anyzero.zero.sharded_param import ShardedParam, sharded_param_of

_Pairs = Mapping[torch.Tensor, torch.Tensor]


@torch.inference_mode(False)
@torch.no_grad()
def replan(sharded: ShardedModel) -> None:
    """All is checked before anything is taken apart. Use it `together`."""
    transport, changes, stepper = sharded.transport, sharded.changes, optimizer_of(sharded)
    optimizer = stepper.optimizer if stepper else None
    finish_construction(sharded.module)
    replacements = changes.replacements()
    sources = _sources_of_state(sharded, optimizer, replacements)
    # A parameter that has been trained keeps its state, even if it is frozen for the moment.
    with _unfrozen([*changes.trained, *changes.gradients]):
        with _regrouping(optimizer, sharded, replacements):
            blueprint, kernels = _plan(sharded, optimizer)
            tiers = claim_tiers(blueprint, kernels, transport.coordinator, transport.accelerator)
        trainable = [p for flat in blueprint.flats if flat.trainable for p in flat.parameters]
        sources = {new: sources[new] for new in trainable if new in sources}
        with sharded.replanning():
            gradients = _Gradients(sharded, sources, trainable)
            state = _pack_state(sharded, stepper, sources)
            if stepper:
                stepper.drop_shards()
            sharded.remake_flats(blueprint, tiers, replacements)
            redirect_modules(sharded.module)
            gradients.unpack()
            if stepper:
                stepper.take_shards(kernels)
                _unpack_state(state, stepper, sources)
    transport.accelerator.empty_cache()


def _plan(sharded: ShardedModel, optimizer: Optimizer | None) -> tuple[Blueprint, Kernels]:
    """With those of `initialize`'s checks that a change may fail. Collective."""
    model, transport, specs = sharded.module, sharded.transport, sharded.specs
    with transport.coordinator.failing_together():
        _check_owners(sharded)
        prepare_quantised(model, sharded.policy.config, transport.device)
        check_model(model, sharded.policy.config, transport.accelerator)
        trainable = trainable_parameters(model, optimizer)
        if optimizer:
            require_steppable(optimizer, transport.device)
        policy = suited_to(sharded.policy, optimizer)
        check_narrow_state(policy.config, optimizer)
        check_optimizer(optimizer, specs, transport.device)
        kernels = load_kernels(transport.accelerator, optimizer)
        move_own_state(model, transport.device)
    tensors = (*model.named_parameters(), *sharded.buffers.unplaced())
    facts = list(parameter_facts(tensors, specs, optimizer, trainable))
    transport.coordinator.require_same(facts, "Change the parameters alike on every rank.")
    return Blueprint(model, trainable, policy, specs), kernels


@contextmanager
def _unfrozen(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    frozen = [p.requires_grad_() for p in parameters if not p.requires_grad]
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def _check_owners(sharded: ShardedModel) -> None:
    model, specs = sharded.module, sharded.specs
    for name, parameter in model.named_parameters():
        if (owner := sharded_param_of(parameter)) and owner.model is not sharded:
            raise ConfigError(f"{name} belongs to another engine. Give this model a copy of it.")
    if record := record_of(model):
        record.check_parameters()
    unchanged = {*model.parameters(), *model.buffers()} - sharded.changes.resized()
    for tensor, name in specs.names.items():
        if isinstance(tensor, torch.nn.Parameter) and tensor not in unchanged:
            raise ConfigError(
                f"{name} has a ParamSpec, so it cannot be resized or replaced. "
                + (
                    "Do that before initialize."
                    if record
                    else "Call initialize again, with its new spec."
                )
            )


def _sources_of_state(
    sharded: ShardedModel, optimizer: Optimizer | None, replacements: _Pairs
) -> dict[torch.Tensor, torch.Tensor]:
    """For each parameter, the trained one whose state it is to have, which is usually itself."""
    grouped = _members_of(optimizer)
    fitting = sharded.changes.trained - sharded.changes.resized()
    sources: dict[torch.Tensor, torch.Tensor] = {}
    for new in sharded.module.parameters():
        old = new if new in grouped else replacements.get(new, new)
        if old in fitting and shape_of(old) == shape_of(new):
            sources[new] = old
    return sources


@contextmanager
def _regrouping(
    optimizer: Optimizer | None, sharded: ShardedModel, replacements: _Pairs
) -> Iterator[None]:
    """Put replacements in their forerunners' groups, and take out what has left the model.

    If the body raises, the groups are as they were.
    """
    groups = optimizer.param_groups if optimizer else []
    before = [dict(group) for group in groups]
    grouped, in_model = _members_of(optimizer), set(sharded.module.parameters())
    gone = {p for flat in sharded.flats for p in flat.parameters} - in_model
    heirs: dict[torch.Tensor, list[torch.Tensor]] = {}
    for new, old in replacements.items():
        if new not in grouped:
            heirs.setdefault(old, []).append(new)
    for group in groups:
        places = [
            (index, parameter)
            for index, old in enumerate(group["params"])
            for parameter in (old, *heirs.get(old, ()))
            if parameter not in gone
        ]
        group["params"] = [parameter for _, parameter in places]
        if names := group.get("param_names"):
            group["param_names"] = [names[min(index, len(names) - 1)] for index, _ in places]
    try:
        yield
    except BaseException:
        for group, earlier in zip(groups, before, strict=True):
            group.update(earlier)
        raise


def _members_of(optimizer: Optimizer | None) -> set[torch.Tensor]:
    groups = optimizer.param_groups if optimizer else []
    return {parameter for group in groups for parameter in group["params"]}


def _place_of(parameter: torch.Tensor) -> ShardedParam:
    param = sharded_param_of(parameter)
    assert param is not None
    return param


def _pack_state(
    sharded: ShardedModel, stepper: ShardedOptimizer | None, sources: _Pairs
) -> Carrier:
    carrier = Carrier(sharded.transport)
    if stepper:
        for new, old in sources.items():
            _, flat, position = _place_of(old)
            carrier.pack(new, flat, position, stepper.state_of(old), stepper.is_replicated)
        carrier.close()
    return carrier


def _unpack_state(carrier: Carrier, stepper: ShardedOptimizer, sources: _Pairs) -> None:
    for parameter in sources:
        dtypes, plain = carrier.dtypes_of(parameter), carrier.unpack_plain(parameter)
        if dtypes or plain:
            slices = stepper.prepare_state(parameter, dtypes, plain)
            for key, whole in carrier.unpack_shaped(parameter):
                if key in slices:
                    slices[key].write_share_of(whole)


class _Gradients:
    """The gradients since the last step, while the flats are remade. Making it is collective."""

    def __init__(
        self, sharded: ShardedModel, sources: _Pairs, trainable: Iterable[torch.Tensor]
    ) -> None:
        self._sharded, self._sources = sharded, sources
        self._reduced, self._used = Carrier(sharded.transport), set[torch.Tensor]()
        reducer, changes = sharded.reducer, sharded.changes
        by_flat = {gradient.flat: gradient for gradient in reducer.gradients}
        for new, old in sources.items():
            _, flat, position = _place_of(old)
            if (gradient := by_flat[flat]).is_reduced:
                values = {"grad": gradient.gradient_of(position)}
                self._reduced.pack(new, flat, position, values, flat.owns_all)
            if position in gradient.used:
                self._used.add(new)
        self._reduced.close()
        if reducer.has_had_backward:  # if not, any `.grad` is from before the last step
            changes.take_gradients(reducer.last_factor)
        self._local = changes.gradients
        for parameter in trainable:
            _warn_if_lost(parameter, sharded)
            GRAD.__set__(parameter, None)

    def unpack(self) -> None:
        """Collective."""
        by_flat = {gradient.flat: gradient for gradient in self._sharded.reducer.gradients}
        for parameter in filter(self._reduced.__contains__, self._sources):
            _, flat, position = _place_of(parameter)
            for _, whole in self._reduced.unpack_shaped(parameter):
                by_flat[flat].overwrite(position, whole)
            if parameter not in self._used:
                by_flat[flat].used.discard(position)
        while self._local:
            parameter, values = self._local.popitem()
            if (param := sharded_param_of(parameter)) and param.flat in by_flat:
                values = values.to(param.transport.device)
                by_flat[param.flat].add(param.position, values, 1.0, reduces_now=False)


def _warn_if_lost(parameter: torch.Tensor, sharded: ShardedModel) -> None:
    if not (param := sharded_param_of(parameter)):
        return
    gradients = (g for g in sharded.reducer.gradients if g.flat is param.flat)
    is_outgrown = param.is_resized and any(param.position in g.used for g in gradients)
    if is_outgrown or parameter in sharded.changes.discarded:
        warn(
            f"{param.name} was resized or added to the optimizer after a backward, so this step "
            "lacks that backward's gradient for it. Make such a change straight after a step."
        )
