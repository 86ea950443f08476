"""The weights of parameters that share a unit, a dtype and trainability, in one flat buffer."""

from collections import Counter
from typing import TYPE_CHECKING

import torch

from anyzero._torch_private import version
from anyzero.accelerator import StoragePool
from anyzero.comm import DONE, Handle
from anyzero.errors import AnyzeroError
from anyzero.offload import store
from anyzero.offload.store import Store
from anyzero.offload.tiers import Tiers
from anyzero.zero import placeholder
from anyzero.zero.blueprint import FlatSpec
from anyzero.zero.buffer import WholeBuffer
from anyzero.zero.holding import Holding
from anyzero.zero.registry import early_shards
from anyzero.zero.sharing import Sharing
from anyzero.zero.transport import Transport

if TYPE_CHECKING:
    from anyzero.zero.sharded_model import ShardedModel


class Flat:
    """A resident flat keeps its whole weights, and its shard is a view of them.

    Any other keeps only its shard. Its whole weights are first *fetched*, which starts the gather,
    and then *shown*, which points the parameters at them. *Hiding* and *dropping* undo the two.
    """

    model: "ShardedModel"

    @torch.no_grad()
    def __init__(
        self,
        spec: FlatSpec,
        *,
        owns_all: bool,
        transport: Transport,
        pool: StoragePool,
        tiers: Tiers,
    ) -> None:
        self.parameters, self.layout, self.order = spec.parameters, spec.layout, spec.order
        self.name = str(self.layout)
        self.dtype, self.trainable, self.resident = spec.dtype, spec.trainable, spec.unit is None
        self.places, self.tiers = spec.places, tiers
        self.owns_all = owns_all
        self.owned = slice(0, self.layout.size) if owns_all else self.layout.part(transport.rank)
        self.whole = WholeBuffer(self.layout, self.dtype, transport.device, pool)
        self.is_shown = False
        self.borrowers = Counter[int]()
        """For each position, how many times it is lent."""
        self._transport = transport
        self._arrival: Handle = DONE
        self._is_gathered = self.resident
        self._versions = [version(parameter) for parameter in self.parameters]
        self._given_dtypes = [parameter.dtype for parameter in self.parameters]
        self._empty = self.whole.tensor.new_empty(0)

        initial = self._rank_zeros_values(spec.exact_dtype)
        self.shard: Store
        if self.resident:
            self.whole.allocate()
            self.shard = self.whole.tensor.copy_(initial)[self.owned]
            self.show()
        else:
            self.shard = tiers.weights.keep(self.places.weights, initial[self.owned], self.dtype)
            self._sharing = Sharing(self, transport)
            self.hide()
        # The master comes from the values as given, before they were rounded to `dtype`.
        self.master = (
            self.shard
            if spec.shares_master
            else tiers.optimizer.keep(self.places.optimizer, initial[self.owned], initial.dtype)
        )

    def _rank_zeros_values(self, exact: torch.dtype) -> torch.Tensor:
        values = torch.zeros(self.layout.size, dtype=exact, device=self._transport.device)
        for segment, parameter in zip(self.layout.segments, self.parameters, strict=True):
            if early := early_shards.pop(parameter, None):
                segment.view(values).copy_(early.exact_values())
            elif self._transport.rank == 0:
                segment.view(values).copy_(parameter)
            parameter.grad = None
        self._transport.broadcast(self.name, values, source=0)
        return values

    @property
    def is_lent(self) -> bool:
        return len(self.borrowers) == len(self.parameters)

    @property
    def is_offloaded(self) -> bool:
        return getattr(self.shard, "device", None) != self.whole.tensor.device

    def weights_of(self, position: int) -> Holding:
        """It reads the master, and writes the shard too. Writing does not reach whole weights."""
        shards = [self.master] if self.master is self.shard else [self.master, self.shard]
        return Holding(self.layout.segments[position], self.owned, shards)

    def fetch(self, *, needed: bool = False) -> None:
        if self._is_gathered or self.is_lent:
            return
        if self.is_offloaded:  # what starts early is then the slower part: reading its own shard
            if not self.whole.is_allocated:
                self.whole.allocate()
                self._arrival = self.tiers.inbound.start(self._load_shard)
            if not needed:
                return
            self.await_arrival()
        if arrival := self._sharing.start_gather(needed=needed):
            self._arrival, self._is_gathered = arrival, True

    def _load_shard(self) -> None:
        store.read_into(self.whole.tensor[self.owned], self.shard)

    def show(self) -> None:
        self.fetch(needed=True)
        self.await_arrival()
        self.is_shown = True
        for position, parameter in enumerate(self.parameters):
            if position not in self.borrowers:
                placeholder.show(parameter, self.whole.views[position])

    def hide(self) -> None:
        self.adopt_edits()
        self.is_shown = False
        for position, parameter in enumerate(self.parameters):
            if position not in self.borrowers:
                placeholder.hide(parameter, self._empty)

    def drop(self, backward_is_due: bool) -> None:
        with self.tiers.putting_off_failure():  # of a read that turned out not to be needed
            self.await_arrival()
        self._is_gathered = False
        if not backward_is_due and self.whole.has_outside_views:  # so they are not autograd's
            self.whole.has_escaped = True
        self.whole.free()

    def round_master(self) -> None:
        """Give the shard its master's values."""
        if self.master is not self.shard:
            store.write(self.shard, 0, self.master[:])

    def publish(self) -> None:
        """Start bringing a resident flat's whole weights up to date with every rank's shard."""
        if self.resident and not self.owns_all:
            self._arrival = self._transport.gather(
                self.name, self.whole.tensor, self.whole.tensor[self.owned]
            )

    def await_arrival(self) -> None:
        arrival, self._arrival = self._arrival, DONE
        try:
            arrival.wait()
        except OSError:
            self.whole.free()  # so that the next use reads again
            raise

    def lend(self, position: int) -> None:
        """Give one parameter whole values of its own, which outlast any showing and hiding."""
        if position not in self.borrowers:
            weights = Holding(self.layout.segments[position], self.owned, [self.shard])
            placeholder.show(self.parameters[position], self.assemble(weights))
        self.borrowers[position] += 1

    def take_back(self, position: int) -> None:
        self.borrowers[position] -= 1
        if not self.borrowers[position]:
            del self.borrowers[position]
            self._versions[position] = version(self.parameters[position])
            if self.is_shown:
                self.show()
            else:
                placeholder.hide(self.parameters[position], self._empty)

    def restore(self) -> None:
        """Make the parameters ordinary ones again, in the dtypes that they came in. Collective."""
        self.adopt_edits()
        for position, dtype in enumerate(self._given_dtypes):
            values = self.assemble(self.weights_of(position)).to(dtype)
            placeholder.show(self.parameters[position], values)

    @torch.inference_mode(False)
    def assemble(self, holding: Holding) -> torch.Tensor:
        """A new, whole tensor from every rank's holding. Collective."""
        segment = holding.segment
        values = torch.empty(segment.shape, dtype=holding.dtype, device=self._transport.device)
        values.view(-1)[holding.span].copy_(holding.read())
        for owner in () if self.owns_all else self.layout.owners(segment):
            in_parameter, _ = segment.overlap(self.layout.part(owner))
            self._transport.broadcast(segment.name, values.view(-1)[in_parameter], owner)
        return values

    @torch.no_grad()
    def overwrite(self, position: int, values: torch.Tensor) -> None:
        """Give one parameter new values, which must be the same on every rank."""
        segment = self.layout.segments[position]
        in_parameter, in_shard = segment.overlap(self.owned)
        weights = values.reshape(-1)[in_parameter].to(self.dtype)
        self.await_arrival()
        store.write(self.shard, in_shard.start, weights)
        if self.whole.is_allocated:
            self.whole.views[position].copy_(values)
        if self.is_shown and position not in self.borrowers:
            placeholder.show(self.parameters[position], self.whole.views[position])
        if self.master is not self.shard:
            # Where a weight is still the rounding of its master, the master keeps its extra digits.
            master = self.master[in_shard]
            weights = weights.to(master.device)
            exact = torch.where(master.to(self.dtype) == weights, master, weights)
            store.write(self.master, in_shard.start, exact)

    def prepare_for_step(self) -> None:
        if self.borrowers:
            raise AnyzeroError(
                f"A step inside GatheredParameters would leave {self.name} with stale values. "
                "Step after the `with` block."
            )
        self.adopt_edits()

    def adopt_edits(self) -> None:
        """Take in edits of shown parameters, as by `load_state_dict` or by `max_norm`."""
        for position, parameter in enumerate(self.parameters) if self.is_shown else ():
            if position in self.borrowers:
                continue
            view = self.whole.views[position]
            if (
                version(parameter) != self._versions[position]
                or parameter.data_ptr() != view.data_ptr()
            ):
                if (parameter.shape, parameter.dtype) != (view.shape, view.dtype):
                    raise AnyzeroError(
                        f"{self.layout.segments[position].name} changed its shape or dtype after "
                        "initialize. Make such changes before it, and set precision in the config."
                    )
                self._versions[position] = version(parameter)
                self.overwrite(position, parameter.detach().clone())
