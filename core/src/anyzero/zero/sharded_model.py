"""Put a model's parameters under ZeRO's care, and give them back."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from anyzero.zero import registry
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
        self.pool = transport.accelerator.create_storage_pool()
        plan, dtypes = plan_units(model, policy), compute_dtypes(model, policy.config)
        names = {parameter: name for name, parameter in model.named_parameters()}

        def flatten(parameters: Parameters, resident: bool) -> list[Flat]:
            kinds = defaultdict[tuple[torch.dtype, bool], dict[str, nn.Parameter]](dict)
            for parameter in parameters:
                kinds[dtypes[parameter], parameter in trainable][names[parameter]] = parameter
            return [
                Flat(
                    members,
                    dtype,
                    trainable=trains,
                    resident=resident,
                    owns_all=not policy.shards_optimizer,
                    transport=transport,
                    pool=self.pool,
                )
                for (dtype, trains), members in kinds.items()
            ]

        self._place_buffers(model, dtypes)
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
        self.reducer = Reducer(gradients, [p for p in untrained if p.requires_grad], transport)
        redirect_zero_grad(model)
        registry.register(self)

    @torch.no_grad()
    def _place_buffers(self, model: nn.Module, dtypes: dict[torch.Tensor, torch.dtype]) -> None:
        for name, buffer in model.named_buffers():
            values = buffer.to(self.transport.device, dtypes[buffer])
            if values.layout == torch.strided:
                values = values.contiguous()
                self.transport.broadcast(name, values, source=0)
            buffer.data = values

    def gather_if_running(self, flat: Flat) -> bool:
        """Inside forward or backward, make a flat whole until they no longer need it."""
        if not flat.resident and self.gatherer.is_running:
            self.gatherer.keep(self._units[flat])
            return True
        return False

    def finish_backward(self) -> None:
        self.gatherer.finish_backward()
        self.reducer.finish_backward()

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Lets the body write any of this rank's weights, and then shows them. Collective."""
        self.gatherer.release_all()
        for flat in self.flats:
            flat.prepare_for_step()
        yield
        for flat in self.flats:
            flat.publish()
        for flat in self.flats:
            flat.await_arrival()

    def stop_training(self) -> None:
        """Free all but the weights. Sharded ones can still be gathered, so the model still runs."""
        self.is_training = False
        self.gatherer.release_all()
        self.reducer.detach()
        self.pool.clear()
        self.transport.close()  # it opens again if it is needed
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
        self.flats, self._units = [], {}


def _units_by_module(
    needs: dict[nn.Module, Parameters], units: list[Unit]
) -> dict[nn.Module, list[Unit]]:
    """Every module above a sharded parameter is listed, so that we know when forward is running."""
    unit_of = {p: unit for unit in units for flat in unit.flats for p in flat.parameters}
    return {
        module: list(dict.fromkeys(unit_of[p] for p in parameters if p in unit_of))
        for module, parameters in needs.items()
        if any(p in unit_of for p in module.parameters())
    }
