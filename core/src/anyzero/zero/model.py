"""Put a model's parameters under ZeRO's care, and give them back."""

import itertools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer

from anyzero._torch_private import in_transform
from anyzero.errors import DamagedStateError
from anyzero.mesh.param_spec import Distribution
from anyzero.mesh.shard_group import ShardGroup
from anyzero.zero import owners
from anyzero.zero.agreement.interface import RequestKind
from anyzero.zero.changes import ParameterChanges
from anyzero.zero.gather.call_wrapper import CallWrapper, wrap_calls
from anyzero.zero.gather.gatherer import Gatherer
from anyzero.zero.gather.prefetcher import Prefetcher
from anyzero.zero.generation.wrapper import GenerateWrapper, wrap_generation
from anyzero.zero.handover import hand_over, shard_alone
from anyzero.zero.model_buffers import ModelBuffers
from anyzero.zero.offload.state_offloader import State, StateOffloader
from anyzero.zero.offload.tiers import Tiers
from anyzero.zero.params import marks
from anyzero.zero.params.boxes import Boxes
from anyzero.zero.params.flat import Flat, FlatContext
from anyzero.zero.params.flat_kinds import make_flat
from anyzero.zero.params.placeholder import guard_load_state_dict
from anyzero.zero.params.unit import Unit
from anyzero.zero.plan.blueprint import Blueprint
from anyzero.zero.plan.residency import units_kept
from anyzero.zero.plan.units import Parameters
from anyzero.zero.reduce.accumulation import AccumulationState
from anyzero.zero.reduce.offloaded import make_gradient
from anyzero.zero.reduce.reducer import Reducer
from anyzero.zero.reduce.rows import RowReduction, sparse_tables
from anyzero.zero.transport import Transport, summary
from anyzero.zero.updates.weights import WeightUpdates, gather_at_once

PATIENCE_SECONDS = 10.0
"""How long a rank that has found a change to the parameters waits for others that may not come."""

CUT_SHORT = "A step was cut short"

_serial_numbers = itertools.count()


class ShardedModel:
    """A model whose parameters are in flats, with the gatherer and the reducer that serve them.

    It makes these parts, and none of them knows of it. Making it is collective.
    """

    def __init__(
        self,
        model: nn.Module,
        blueprint: Blueprint,
        groups: Mapping[Distribution, ShardGroup],
        transport: Transport,
        tiers: Tiers,
        optimizer: Optimizer | None,
        replan: Callable[["ShardedModel"], None],
        owner_type: type[owners.ParamOwner],
    ) -> None:
        """It watches the optimizer's groups. If parameters change, it calls `replan` `together`.

        Each parameter's owner is an `owner_type` of this model, its flat and its position there.
        """
        self._owner_type = owner_type
        self.module, self.policy, self.transport = model, blueprint.policy, transport
        self.specs, self._groups, self._replan = blueprint.specs, groups, replan
        self._optimizer = weakref.ref(optimizer) if optimizer else None
        self.serial_number = next(_serial_numbers)
        self.is_training = True
        self.damage: str | None = None
        """Why the state cannot be trusted, until a checkpoint is loaded."""
        self.updates_begun = 0
        accelerator = transport.accelerator
        is_managed = self.policy.config.managed_gradient_accumulation
        self.accumulation = AccumulationState(self.policy.accumulation_steps, is_managed)
        self.pool, self.offloader = accelerator.create_storage_pool(), StateOffloader(accelerator)
        self.tiers = tiers
        if self.specs.splits:
            alike = (ranks for group in groups.values() for ranks in group.acting_alike)
            transport.fingerprints.compare_apart(alike)
        self.reducer = Reducer(self.accumulation, transport)
        self.buffers = ModelBuffers(model, groups, transport)
        self.buffers.place(blueprint)
        self._make_flats(blueprint, self._new_context())

    def unshard_if_running(self, flat: Flat) -> bool:
        """Inside forward or backward, make a flat whole until they no longer need it."""
        if not flat.resident and self.gatherer.is_running:
            self.gatherer.keep(self._units[flat])
            return True
        return False

    @contextmanager
    def stepping(self, views_of_master: Callable[[Flat], Sequence[torch.Tensor]]) -> Iterator[None]:
        """The body updates the trainable shards from their gradients, which are then cleared.

        `views_of_master` gives the views of a flat's master that the optimizer keeps.
        """
        flats = [gradient.flat for gradient in self.reducer.gradients]
        self._come_to_rest(flats)
        for flat in flats:  # so that a bad edit is refused before anything is under way
            flat.adopt_edits()
        self.reducer.reduce_for_step()
        with self.transport.together("step()", every_step=True):
            for flat in (*flats, *(flat for flat in self._units if not flat.trainable)):
                flat.commit_edits()
            self.damage = CUT_SHORT
            self.updates_begun += 1
            try:
                self.tiers.finish_offload()
                self._share_failure()
                with self.tiers.putting_off_failure():
                    yield
                self._share_failure()
            finally:
                self.reducer.clear()
        # Only now is it known that no rank failed, and that all will come to these collectives.
        if self.policy.config.broadcast_buffers:  # first, or it would queue behind the gathers
            self.buffers.broadcast()
        with self._changing_partitions():
            self.updates.gather(views_of_master)
        self.damage = None

    @contextmanager
    def pipelining(self, needed_now: Collection[torch.Tensor]) -> Iterator[set[torch.Tensor]]:
        """The body runs a pipeline's micro-batches. It is given the parameters that stay whole.

        As far as the budget allows, weights are gathered once, and gradients wait for the step.
        """
        needed = [flat for flat in self.flats if any(p in needed_now for p in flat.parameters)]
        for flat in needed:
            flat.wait_for_update()
        kept = self._flats_within_budget()
        local = {g for g in self.reducer.gradients if g.flat in kept and g.gains_by_waiting}
        units = (self._units[flat] for flat in needed if not flat.resident)
        with self.reducer.keeping_local(local), self.gatherer.pipelining(units) as whole:
            flats = (flat for flat in self.flats if flat.resident or self._units[flat] in whole)
            yield {parameter for flat in flats for parameter in flat.parameters}

    @property
    def exceeds_budget(self) -> bool:
        """Whether any stage gathers or reduces for each micro-batch, while `pipelining`."""
        return len(self._flats_within_budget()) < len(self.flats)

    def commit_edits(self) -> None:
        """Make the shards fit to be read, by taking in the user's own edits. Use it `together`."""
        self._come_to_rest(self.flats)
        for flat in self.flats:
            flat.commit_edits()

    @contextmanager
    def repairing(self) -> Iterator[None]:
        """The body replaces this rank's state, and so undoes any damage. Use it `together`."""
        self.finish_updates()
        self.reducer.clear()
        self.tiers.forget_failure()
        self.damage = None
        self.commit_edits()
        self.damage = "A checkpoint was only partly loaded"
        yield
        gather_at_once(self.flats)
        self.damage = None

    @contextmanager
    def editing(self, call: str) -> Iterator[None]:
        """The body writes to the trainable shards, outside a step. Collective, but for stage 0."""
        with self.transport.together(call) if self.policy.shards_optimizer else nullcontext():
            self.commit_edits()
            yield
            gather_at_once([gradient.flat for gradient in self.reducer.gradients])

    def finish_updates(self) -> None:
        """Wait for what is left of the last step, which is where its damage may come to light."""
        if failure := self.updates.finish():
            self.damage = f"An offloaded update failed: {failure!r}"

    def refuse_if_damaged(self) -> None:
        if self.damage:
            raise DamagedStateError(
                f"{self.damage.rstrip('.')}. The state may be half updated, so it can be neither "
                "trained on nor saved. Mend the cause, and load a checkpoint."
            )

    def stop_training(self) -> None:
        """Free all but the weights. Sharded ones can still be gathered, so the model still runs."""
        self.is_training = False
        self.updates.close()
        self.gatherer.stop_training()
        self.reducer.clear()
        self.reducer.detach()
        self.offloader.reload(State.lp_params)
        self.offloader.discard()
        self.tiers.optimizer.let_go()
        self.pool.clear()
        for flat in self.flats:
            flat.drop_master()
        if not self._units:
            self._let_go()

    def dissolve(self, staying_sharded: Collection[torch.Tensor]) -> None:
        """Make the parameters ordinary again, or as `zero.Init` leaves them. Collective."""
        self.updates.close()
        self.gatherer.detach()
        for wrapper in self._wrappers:
            wrapper.stop()
        self.offloader.reload(State.lp_params, State.hp_params)
        for flat in self.flats:
            flat.restore()
            for position, parameter in enumerate(flat.parameters):
                if parameter in staying_sharded and not flat.resident:
                    shard_alone(flat, position)
        self.stop_training()
        self._let_go()

    # ---- Changes to the parameters ---------------------------------------------------------------

    def before_forward(self) -> None:
        """Follow any change, if every rank is about to train. If not, the step will follow it.

        One rank may run a forward alone, so this waits only briefly for the others.
        """
        if torch.compiler.is_compiling() or not (self._optimizer and torch.is_grad_enabled()):
            return
        if not self._is_at_rest() or not (change := self._describe_change()):
            return
        is_borrowed = not all(isinstance(p, nn.Parameter) for p in self.module.parameters())
        is_busy = self.gatherer.awaits_backward or any(flat.has_summons for flat in self.flats)
        seconds = 0 if is_borrowed or is_busy or in_transform() else PATIENCE_SECONDS
        if self.transport.coordinator.muster(f"forward after {change}", seconds):
            self._follow(change)

    def before_step(self) -> None:
        """Follow any change. If the other ranks have not made it, all raise. Collective."""
        if not (change := self._describe_change()):
            return
        transport = self.transport
        # Ranks in lockstep would go on to the step's collectives, and never hear of a meeting.
        can_meet = transport.agreement.waits_for_ranks
        if can_meet or transport.coordinator.muster(f"step after {change}", PATIENCE_SECONDS):
            self._follow(change)
        else:
            transport.note_difference()

    def follow_changes(self) -> None:
        """Before any other call that every rank makes, and that needs the flats to be right."""
        if self._is_at_rest() and (change := self._describe_change()):
            self._follow(change)

    @contextmanager
    def replanning(self) -> Iterator[None]:
        """The body takes the state apart and puts it together again. Use it `together`."""
        self.commit_edits()
        self.is_training, self.damage = False, "A change to the parameters was cut short"
        yield
        self.is_training, self.damage = True, None

    def remake_flats(
        self, blueprint: Blueprint, tiers: Tiers, replacements: Mapping[torch.Tensor, torch.Tensor]
    ) -> None:
        """Move the weights to new flats. An old one is freed as soon as it has been emptied."""
        self.updates.close()
        self.gatherer.detach()
        for wrapper in self._wrappers:
            wrapper.stop()
        self.reducer.detach()
        self.tiers.finish_offload()
        tiers.failure = self.tiers.failure  # which the next step is to raise
        self.policy, self.tiers = blueprint.policy, tiers
        self.buffers.place(blueprint)
        context = self._new_context()
        hand_over(self.module, self.flats, replacements, context)
        for unit in self._units.values():
            unit.drop_flats()
        self.flats.clear()  # in place, since the record of changes has the same list
        self._units.clear()
        self._make_flats(blueprint, context)
        self.pool.clear()

    def _is_at_rest(self) -> bool:
        return self.is_training and not (self.damage or self.gatherer.is_running)

    def _describe_change(self) -> str | None:
        changes = self.changes.describe()
        return f"a change to the parameters ({summary(changes)})" if changes else None

    def _follow(self, change: str) -> None:
        self.refuse_if_damaged()
        self.gatherer.release_all()
        self.reducer.reduce_all()
        with self.transport.together(change):
            for flat in self.flats:
                flat.refuse_if_summoned()
            self._replan(self)

    # ---- Internals -------------------------------------------------------------------------------

    def _flats_within_budget(self) -> set[Flat]:
        """Those that may stay whole, with their gradients, from one micro-batch to the next."""
        if self.policy.shards_weights:
            kept = self.gatherer.kept
            return {flat for flat in self.flats if flat.resident or self._units[flat] in kept}
        if not self.policy.shards_gradients:
            return set(self.flats)
        trained = [flat for flat in self.flats if flat.trainable]
        fitting = units_kept(self.policy.config.zero_optimization, [[f.plan] for f in trained])
        return set(self.flats).difference(trained).union(trained[index] for index in fitting)

    def _new_context(self) -> FlatContext:
        return FlatContext(self.policy, self.transport, self.pool, self.tiers, self.offloader)

    def _make_flats(self, blueprint: Blueprint, context: FlatContext) -> None:
        model, transport, specs, groups = self.module, self.transport, self.specs, self._groups
        self.boxes: dict[str, Boxes] = {}
        """For each parameter or buffer that is split, by name."""
        names: dict[torch.Tensor, str] = {p: name for name, p in model.named_parameters()}
        for tensor, split in specs.splits.items():
            among = groups[specs.distribution_of(tensor)].split
            assert among is not None
            self.boxes[names.get(tensor, specs.names[tensor])] = Boxes(split, among, transport)
        self.flats = [make_flat(p, groups[p.distribution], context) for p in blueprint.flats]
        self._units = _units_of(self.flats)
        if self._units:
            transport.agreement.expect_borrowers()
            for module in model.modules():
                guard_load_state_dict(module)
        gradients = [make_gradient(flat) for flat in self.flats if flat.trainable]
        if tables := sparse_tables(model, self.policy.config.sparse_gradients):
            for gradient in gradients:
                gradient.rows = RowReduction.of(gradient.flat, tables)
        needs = _units_by_module(blueprint.units.needs, self._units)
        prefetcher = Prefetcher(list(dict.fromkeys(self._units.values())), self.policy, transport)
        self.gatherer = Gatherer(needs, prefetcher, is_trained=bool(gradients))
        # The model needs all of this to run, so it keeps it, even once the engine is gone.
        self._wrappers: list[CallWrapper | GenerateWrapper] = [
            *wrap_calls(needs, self.gatherer, self.before_forward),
            *wrap_generation(model, self._units, self.gatherer, context),
        ]
        untrained = [p for flat in self._units if not flat.trainable for p in flat.parameters]
        untrained = [parameter for parameter in untrained if parameter.requires_grad]
        optimizer = self._optimizer() if self._optimizer else None
        self.changes = ParameterChanges(model, self.flats, optimizer)
        self.reducer.attach(gradients, untrained, self.gatherer, self.changes)
        self._register_parameters()
        self.updates = WeightUpdates(model, blueprint.units.needs, self.flats, context)

    def _register_parameters(self) -> None:
        weak_self = weakref.ref(self)
        for index, flat in enumerate(self.flats):
            for position, parameter in enumerate(flat.parameters):
                owners.register(
                    parameter, partial(_find, self._owner_type, weak_self, index, position)
                )
        flats = {parameter: flat for flat in self.flats for parameter in flat.parameters}
        for parameter in self.module.parameters():  # in this order, which numbers them
            marks.unmark(parameter)
            if self.policy.shards_weights and (own := flats.get(parameter)):
                shape = owners.shape_of(parameter)
                marks.mark(parameter, shape, own.group.ranks.size, own.resident)

    def _let_go(self) -> None:
        for flat in self.flats:
            for parameter in flat.parameters:
                marks.unmark(parameter)
                # One that stays sharded has an owner of another type.
                if isinstance(owners.owner_of(parameter), self._owner_type):
                    owners.unregister(parameter)
        self.transport.close()
        self.flats.clear()
        self._units.clear()

    def _come_to_rest(self, flats: Sequence[Flat]) -> None:
        self.finish_updates()
        self.refuse_if_damaged()
        self.gatherer.release_all()
        self.offloader.reload()
        for flat in flats:
            flat.refuse_if_summoned()

    def _changing_partitions(self) -> AbstractContextManager[None]:
        """Around `gather_updates`, which writes to a partition only if it is more than a shard."""
        if not self.policy.replicates_weights:
            return nullcontext()
        return self.transport.together("step(), sharing weights between groups", every_step=True)

    def _share_failure(self) -> None:
        if not self.tiers.has_files:
            return
        self.transport.agree(RequestKind.CALL, "step(), checking its files")
        for rank, failure in enumerate(self.transport.coordinator.exchange(self.tiers.failure)):
            if failure:
                self.damage = f"An offload file of rank {rank} failed: {failure}"
                self.refuse_if_damaged()


def _find(
    make: Callable[..., owners.ParamOwner],
    weak_model: "weakref.ref[ShardedModel]",
    flat_index: int,
    position: int,
) -> owners.ParamOwner | None:
    model = weak_model()
    return make(model, model.flats[flat_index], position) if model else None


def _units_of(flats: Sequence[Flat]) -> dict[Flat, Unit]:
    """The unit of each flat that is not resident. The flats of a unit are neighbours."""
    sharded = [flat for flat in flats if not flat.resident]
    runs = itertools.groupby(sharded, lambda flat: flat.plan.unit)
    units = [Unit(list(members)) for _, members in runs]
    return {flat: unit for unit in units for flat in unit.flats}


def _units_by_module(
    needs: Mapping[nn.Module, Parameters], units: Mapping[Flat, Unit]
) -> dict[nn.Module, list[Unit]]:
    """Every module above a sharded parameter is listed, so that we know when forward is running."""
    unit_of = {parameter: unit for flat, unit in units.items() for parameter in flat.parameters}
    return {
        module: list(dict.fromkeys(unit_of[p] for p in parameters if p in unit_of))
        for module, parameters in needs.items()
        if any(p in unit_of for p in itertools.chain(parameters, module.parameters()))
    }
