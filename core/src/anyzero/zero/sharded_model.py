"""Put a model's parameters under ZeRO's care, and give them back."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from anyzero.zero import marks, registry
from anyzero.zero.cadence import Cadence
from anyzero.zero.fetcher import Fetcher
from anyzero.zero.flat import Flat
from anyzero.zero.gatherer import Gatherer
from anyzero.zero.gradient import FlatGradient
from anyzero.zero.planning import Parameters, plan_units
from anyzero.zero.policy import Policy
from anyzero.zero.precision import compute_dtypes
from anyzero.zero.redirects import redirect_zero_grad
from anyzero.zero.reducer import Reducer
from anyzero.zero.transport import Transport
from anyzero.zero.unit import Unit

_serial_numbers = itertools.count()


class ShardedModel:
    def __init__(
        self,
        model: nn.Module,
        trainable: Collection[torch.Tensor],
        policy: Policy,
        transport: Transport,
    ) -> None:
        self.policy, self.transport = policy, transport
        self.serial_number = next(_serial_numbers)
        self.is_training = True
        self.cadence = Cadence(policy.accumulation_steps)
        self._module = model
        self.pool = transport.accelerator.create_storage_pool()
        plan, dtypes = plan_units(model, policy), compute_dtypes(model, policy.config)
        names = {parameter: name for name, parameter in model.named_parameters()}
        orders = {parameter: order for order, parameter in enumerate(names)}

        def flatten(parameters: Parameters, resident: bool) -> list[Flat]:
            kinds = defaultdict[tuple[torch.dtype, bool], dict[str, nn.Parameter]](dict)
            for parameter in parameters:
                kinds[dtypes[parameter], parameter in trainable][names[parameter]] = parameter
            return [
                Flat(
                    members,
                    dtype,
                    order=min(map(orders.__getitem__, members.values())),
                    trainable=trains,
                    resident=resident,
                    owns_all=not policy.shards_optimizer,
                    transport=transport,
                    pool=self.pool,
                )
                for (dtype, trains), members in kinds.items()
            ]

        for buffer in model.buffers():
            buffer.data = buffer.to(transport.device, dtypes[buffer])
        self._broadcast_buffers()
        self.flats = [flat for unit in plan.resident for flat in flatten(unit, resident=True)]
        units = [Unit(flatten(unit, resident=False)) for unit in plan.sharded]
        self.flats += [flat for unit in units for flat in unit.flats]
        self._units = {flat: unit for unit in units for flat in unit.flats}
        fetcher = Fetcher(transport, policy.config.zero_optimization.max_live_parameters)
        self.gatherer = Gatherer(_units_by_module(plan.needs, units), fetcher)
        gradients = [
            FlatGradient(f, policy, transport, self.pool) for f in self.flats if f.trainable
        ]
        untrained = [p for f in self._units if not f.trainable for p in f.parameters]
        untrained = [parameter for parameter in untrained if parameter.requires_grad]
        self.reducer = Reducer(gradients, untrained, self.cadence, transport)
        redirect_zero_grad(model)
        registry.register(self)
        for parameter in names:
            marks.unmark(parameter)
            if policy.shards_weights:
                marks.mark(parameter, registry.shape_of(parameter), transport.ranks)

    @torch.no_grad()
    def _broadcast_buffers(self) -> None:
        for name, buffer in self._module.named_buffers():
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
        self.gatherer.release_all()
        self.reducer.reduce_all()
        with self.transport.together("step()", every_step=True):
            with self.editing([gradient.flat for gradient in self.reducer.gradients]):
                try:
                    yield
                finally:
                    self.reducer.clear()
            if self.policy.config.broadcast_buffers:
                self._broadcast_buffers()

    @contextmanager
    def editing(self, flats: Sequence[Flat] | None = None) -> Iterator[None]:
        """The body may write this rank's weights, which are then shown. Use it `together`."""
        flats = self.flats if flats is None else flats
        self.gatherer.release_all()
        for flat in flats:
            flat.prepare_for_step()
        yield
        for flat in flats:
            flat.publish()
        for flat in flats:
            flat.await_arrival()

    def stop_training(self) -> None:
        """Free all but the weights. Sharded ones can still be gathered, so the model still runs."""
        self.is_training = False
        self.gatherer.release_all()
        self.reducer.detach()
        self.pool.clear()
        for flat in self.flats:
            flat.master = flat.shard
        if not self._units:
            self._let_go()

    def dissolve(self) -> None:
        """Make the parameters whole and ordinary again. Collective."""
        self.gatherer.detach()
        for flat in self.flats:
            flat.restore()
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
