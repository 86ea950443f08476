"""Put a model's parameters under ZeRO's care, and give them back."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import nn

from anyzero.errors import DamagedStateError
from anyzero.zero import owners as registry
from anyzero.zero.agreement.board import Kind
from anyzero.zero.gather.gatherer import Gatherer
from anyzero.zero.gather.prefetcher import Prefetcher
from anyzero.zero.gathered_flat import GatheredFlat
from anyzero.zero.init.early import EarlyShard
from anyzero.zero.mapped_flat import MappedFlat
from anyzero.zero.offload.parking import Parking, State
from anyzero.zero.offload.places import Place
from anyzero.zero.offload.tiers import Tiers
from anyzero.zero.offloaded_gradient import OffloadedGradient
from anyzero.zero.params import marks
from anyzero.zero.params.buffer import WholeBuffer
from anyzero.zero.params.flat import Flat
from anyzero.zero.params.unit import Unit
from anyzero.zero.plan.blueprint import Blueprint, FlatPlan
from anyzero.zero.plan.units import Parameters
from anyzero.zero.redirects import guard_load_state_dict, redirect_zero_grad
from anyzero.zero.reduce.accumulation import AccumulationState
from anyzero.zero.reduce.gradient import FlatGradient
from anyzero.zero.reduce.reducer import Reducer
from anyzero.zero.resident_flat import ResidentFlat
from anyzero.zero.transport import Transport

_serial_numbers = itertools.count()


class ShardedModel:
    def __init__(self, model: nn.Module, blueprint: Blueprint, transport: Transport) -> None:
        self.policy, self.transport = (policy := blueprint.policy), transport
        self.serial_number = next(_serial_numbers)
        self.is_training = True
        self.damage: str | None = None
        """Why the state cannot be trusted, until a checkpoint is loaded."""
        self.cadence = AccumulationState(policy.accumulation_steps)
        accelerator, config = transport.accelerator, policy.config
        self.pool, self.parking = accelerator.create_storage_pool(), Parking(accelerator)
        self.tiers = Tiers(
            config.parameter_offload, config.optimizer_offload, accelerator, transport.device
        )
        self.module = model
        for buffer in model.buffers():
            buffer.data = buffer.to(transport.device, blueprint.dtypes[buffer])
        self._broadcast_buffers()
        self.flats: list[Flat] = []
        units = [Unit([]) for _ in blueprint.plan.sharded]
        for spec in blueprint.flats:
            self.flats.append(flat := self._flat_for(spec))
            if spec.unit is not None:
                units[spec.unit].flats.append(flat)
                units[spec.unit].may_be_written = spec.may_be_written
        self._units = {flat: unit for unit in units for flat in unit.flats}
        transport.agreement.has_shards |= bool(units)
        fetcher = Prefetcher(transport, policy.config.zero_optimization.max_live_parameters)
        self.gatherer = Gatherer(_units_by_module(blueprint.plan.needs, units), fetcher)
        gradients = [self._gradient_for(flat) for flat in self.flats if flat.trainable]
        untrained = [p for f in self._units if not f.trainable for p in f.parameters]
        untrained = [parameter for parameter in untrained if parameter.requires_grad]
        self.reducer = Reducer(gradients, untrained, self.cadence, transport)
        for module in model.modules():
            redirect_zero_grad(module)
            if units:
                guard_load_state_dict(module)
        registry.register(self)
        for parameter in model.parameters():
            marks.unmark(parameter)
            if policy.shards_weights:
                marks.mark(parameter, registry.shape_of(parameter), transport.ranks)

    def _flat_for(self, spec: FlatPlan) -> Flat:
        transport, is_resident = self.transport, spec.unit is None
        # Mapped weights that forward writes to cost each rank a copy until the step.
        if not (is_resident or spec.may_be_written) and spec.places.weights is Place.DEVICE:
            piece_bytes = spec.layout.size // transport.grid.size * spec.dtype.itemsize
            if shared := transport.allocate_shared(piece_bytes):
                return MappedFlat(spec, self, shared)
        whole = WholeBuffer(spec.layout, spec.dtype, transport.device, self.pool)
        return (ResidentFlat if is_resident else GatheredFlat)(spec, self, whole)

    def _gradient_for(self, flat: Flat) -> FlatGradient:
        is_offloaded = self.policy.shards_gradients and flat.places.optimizer is not Place.DEVICE
        return OffloadedGradient(flat) if is_offloaded else FlatGradient(flat)

    @torch.no_grad()
    def _broadcast_buffers(self) -> None:
        for name, buffer in self.module.named_buffers():
            if buffer.layout == torch.strided:
                values = buffer.to(self.transport.device).contiguous()
                self.transport.broadcast(name, values, source=0)
                if values is not buffer:
                    buffer.data = values.to(buffer.device)

    def gather_if_running(self, flat: Flat) -> bool:
        """Inside forward or backward, make a flat whole until they no longer need it."""
        if not flat.resident and self.gatherer.is_running:
            self.gatherer.keep(self._units[flat])
            return True
        return False

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """The body updates the trainable shards from their gradients, which are then cleared."""
        flats = [gradient.flat for gradient in self.reducer.gradients]
        self._come_to_rest(flats)
        for flat in flats:  # so that a bad edit is refused before anything is under way
            flat.adopt_edits()
        self.reducer.reduce_all()
        with self.transport.together("step()", every_step=True):
            for flat in (*flats, *(flat for flat in self._units if not flat.trainable)):
                flat.settle()
            self.damage = "A step was cut short"
            try:
                self.tiers.finish_departure()
                self._share_failure()
                with self.tiers.putting_off_failure():
                    yield
                self._share_failure()
            finally:
                self.reducer.clear()
        # Only now is it known that no rank failed, and that all will come to these collectives.
        with self._changing_pieces():
            self._publish(flats)
        self.damage = None
        if self.policy.config.broadcast_buffers:
            self._broadcast_buffers()

    def settle(self) -> None:
        """Make the shards fit to be read, by taking in the user's own edits. Use it `together`."""
        self._come_to_rest(self.flats)
        for flat in self.flats:
            flat.settle()

    @contextmanager
    def repairing(self) -> Iterator[None]:
        """The body replaces this rank's state, and so undoes any damage. Use it `together`."""
        self.reducer.clear()
        self.damage = self.tiers.failure = None
        self.settle()
        self.damage = "A checkpoint was only partly loaded"
        yield
        self._publish(self.flats)
        self.damage = None

    def refuse_if_damaged(self) -> None:
        if self.damage:
            raise DamagedStateError(
                f"{self.damage.rstrip('.')}. The state may be half updated, so it can be neither "
                "trained on nor saved. Mend the cause, and load a checkpoint."
            )

    def _come_to_rest(self, flats: Sequence[Flat]) -> None:
        self.refuse_if_damaged()
        self.gatherer.release_all()
        self.parking.bring_back()
        for flat in flats:
            flat.refuse_if_lent()

    def _changing_pieces(self) -> AbstractContextManager[None]:
        """With one group a piece is a shard, which publishing only reads."""
        if self.transport.grid.groups == 1:
            return nullcontext()
        return self.transport.together("step(), sharing weights between groups", every_step=True)

    def _publish(self, flats: Sequence[Flat]) -> None:
        for flat in flats:
            flat.publish()
        for flat in flats:
            flat.await_arrival()

    def _share_failure(self) -> None:
        if not self.tiers.has_files:
            return
        self.transport.agree(Kind.CALL, "step(), checking its files")
        for rank, failure in enumerate(self.transport.exchange(self.tiers.failure)):
            if failure:
                self.damage = f"An offload file of rank {rank} failed: {failure}"
                self.refuse_if_damaged()

    def stop_training(self) -> None:
        """Free all but the weights. Sharded ones can still be gathered, so the model still runs."""
        self.is_training = False
        self.gatherer.release_all()
        self.reducer.detach()
        self.parking.bring_back(State.lp_params)
        self.parking = Parking(self.transport.accelerator)
        self.tiers.optimizer.let_go()
        self.pool.clear()
        for flat in self.flats:
            flat.master = flat.shard
        if not self._units:
            self._let_go()

    def dissolve(self, staying_sharded: Collection[torch.Tensor]) -> None:
        """Make the parameters ordinary again, or as `zero.Init` leaves them. Collective."""
        self.gatherer.detach()
        self.parking.bring_back(State.lp_params, State.hp_params)
        for flat in self.flats:
            flat.restore()
            allocate = partial(self.tiers.weights.allocate, flat.places.weights)
            for parameter, segment in zip(flat.parameters, flat.layout.segments, strict=True):
                if parameter in staying_sharded and not flat.resident:
                    EarlyShard(parameter, segment.name, self.transport, allocate).shard()
        self.stop_training()
        self._let_go()

    def _let_go(self) -> None:
        registry.unregister(self)
        for flat in self.flats:
            for parameter in flat.parameters:
                marks.unmark(parameter)
        self.transport.close()
        self.flats, self._units = [], {}


def _units_by_module(
    needs: dict[nn.Module, Parameters], units: list[Unit]
) -> dict[nn.Module, list[Unit]]:
    """Every module above a sharded parameter is listed, so that we know when forward is running."""
    unit_of = {p: unit for unit in units for flat in unit.flats for p in flat.parameters}
    return {
        module: list(dict.fromkeys(unit_of[p] for p in parameters if p in unit_of))
        for module, parameters in needs.items()
        if any(p in unit_of for p in itertools.chain(parameters, module.parameters()))
    }
