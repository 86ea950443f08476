"""The weights of parameters that share a unit, a dtype and trainability, in one flat buffer."""

from abc import ABC, abstractmethod
from collections import Counter
from typing import TYPE_CHECKING

import torch

from anyzero._torch_private import version
from anyzero.comm import DONE, Handle
from anyzero.errors import AnyzeroError
from anyzero.zero.offload import store
from anyzero.zero.offload.store import Store
from anyzero.zero.owners import early_shards
from anyzero.zero.params import placeholder
from anyzero.zero.params.buffer import WholeBuffer
from anyzero.zero.params.local_slice import LocalSlice
from anyzero.zero.plan.blueprint import FlatPlan

if TYPE_CHECKING:
    from anyzero.zero.model import ShardedModel


class Flat(ABC):
    """A rank updates its `shard`, which lies in the `piece` that it keeps between uses.

    The whole weights are first *fetched*, which starts bringing them, and then *shown*, which
    points the parameters at them. *Hiding* and *dropping* undo the two.
    """

    @torch.no_grad()
    def __init__(self, spec: FlatPlan, model: "ShardedModel", whole: WholeBuffer) -> None:
        self.parameters, self.layout, self.order = spec.parameters, spec.layout, spec.order
        self.name = str(self.layout)
        self.dtype, self.trainable, self.resident = spec.dtype, spec.trainable, spec.unit is None
        self.model, self.whole, self.places, self.tiers = model, whole, spec.places, model.tiers
        self.owns_all = not model.policy.shards_optimizer
        self.is_shown = False
        self.borrowers = Counter[int]()
        """For each position, how many times it is lent."""
        self._transport, grid = model.transport, model.transport.grid
        self._arrival: Handle = DONE
        self._versions = [version(parameter) for parameter in self.parameters]
        self._given_dtypes = [parameter.dtype for parameter in self.parameters]
        self._empty = whole.tensor.new_empty(0)

        everything = slice(0, self.layout.size)
        self.owned = everything if self.owns_all else self.layout.part(grid.part)
        self._kept = everything if self.owns_all else grid.piece_of(self.layout.size)
        initial = self._rank_zeros_values(spec.exact_dtype)
        self.piece = self._keep(initial)
        self.shard = self.piece
        if self.owned != self._kept:
            start = self.owned.start - self._kept.start
            self.shard = self.piece[start : start + self.layout.part_size]
        # The master comes from the values as given, before they were rounded to `dtype`.
        self.master = self.shard
        if not spec.shares_master:
            own = initial[self.owned]
            self.master = self.tiers.optimizer.keep(self.places.optimizer, own, own.dtype)
        self.show() if self.resident else self.hide()

    @abstractmethod
    def _keep(self, initial: torch.Tensor) -> Store:
        """The piece, filled from the whole values."""

    @abstractmethod
    def fetch(self, *, needed: bool = False) -> None: ...

    def drop(self, backward_is_due: bool) -> None:
        self.whole.free()

    @property
    def is_offloaded(self) -> bool:
        """By the config, or for a while by `offload_states`."""
        return getattr(self.piece, "device", None) != self.whole.tensor.device

    def show(self) -> None:
        self.fetch(needed=True)
        self.await_arrival()
        self.is_shown = True
        for position, parameter in enumerate(self.parameters):
            if position not in self.borrowers:
                placeholder.show(parameter, self.whole.views[position])

    def hide(self, may_be_written: bool = False) -> None:
        self.adopt_edits(of_all=may_be_written)
        self.is_shown = False
        for position, parameter in enumerate(self.parameters):
            if position not in self.borrowers:
                placeholder.hide(parameter, self._empty)

    def publish(self) -> None:
        """The shards have changed. Start bringing all that the rank keeps up to date with them."""
        if self.piece is not self.shard:
            across = self._transport.grid.across
            self._arrival = self._transport.gather(self.name, self.piece[:], self.shard[:], across)

    def await_arrival(self) -> None:
        arrival, self._arrival = self._arrival, DONE
        arrival.wait()

    def round_master(self) -> None:
        """Give the shard its master's values."""
        if self.master is not self.shard:
            store.write(self.shard, 0, self.master[:])

    def weights_of(self, position: int) -> LocalSlice:
        """It reads the master, and writes the shard too. Writing does not reach whole weights."""
        shards = [self.master] if self.master is self.shard else [self.master, self.shard]
        return LocalSlice(self.layout.segments[position], self.owned, shards)

    @torch.inference_mode(False)
    def assemble(self, holding: LocalSlice) -> torch.Tensor:
        """A new, whole tensor from every rank's holding. Collective."""
        segment, transport = holding.segment, self._transport
        values = torch.empty(segment.shape, dtype=holding.dtype, device=transport.device)
        values.view(-1)[holding.span].copy_(holding.read())
        for part in () if self.owns_all else self.layout.parts_of(segment):
            in_parameter, _ = segment.overlap(self.layout.part(part))
            owner = transport.grid.owner_of(part)
            transport.broadcast(segment.name, values.view(-1)[in_parameter], owner)
        return values

    @property
    def is_lent(self) -> bool:
        return len(self.borrowers) == len(self.parameters)

    def lend(self, position: int) -> None:
        """Give one parameter whole values of its own, which outlast any showing and hiding."""
        if position not in self.borrowers:
            self.settle()
            weights = LocalSlice(self.layout.segments[position], self.owned, [self.shard])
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
        self.settle()
        for position, dtype in enumerate(self._given_dtypes):
            values = self.assemble(self.weights_of(position)).to(dtype)
            placeholder.show(self.parameters[position], values)

    def refuse_if_lent(self) -> None:
        if self.borrowers:
            raise AnyzeroError(
                f"A step inside GatheredParameters would leave {self.name} with stale values. "
                "Step after the `with` block."
            )

    def settle(self) -> None:
        """Make the shard and the master fit to be read or written. Use it `together`."""
        self.adopt_edits()

    def adopt_edits(self, of_all: bool = False) -> None:
        """Take in edits of shown parameters, as by `load_state_dict` or by `max_norm`."""
        for position, parameter in enumerate(self.parameters) if self.is_shown else ():
            view = self.whole.views[position]
            is_edited = version(parameter) != self._versions[position]
            is_edited = of_all or is_edited or parameter.data_ptr() != view.data_ptr()
            if is_edited and position not in self.borrowers:
                if (parameter.shape, parameter.dtype) != (view.shape, view.dtype):
                    raise AnyzeroError(
                        f"{self.layout.segments[position].name} changed its shape or dtype after "
                        "initialize. Make such changes before it, and set precision in the config."
                    )
                self._versions[position] = version(parameter)
                self._adopt(position)

    def _adopt(self, position: int) -> None:
        self.overwrite(position, self.parameters[position].detach().clone())

    @torch.no_grad()
    def overwrite(self, position: int, values: torch.Tensor) -> None:
        """Give one parameter new values, which must be the same on every rank."""
        self.await_arrival()
        self._store(position, values)
        if self.whole.is_allocated:
            self.whole.views[position].copy_(values)
        if self.is_shown and position not in self.borrowers:
            placeholder.show(self.parameters[position], self.whole.views[position])

    def _store(self, position: int, values: torch.Tensor) -> None:
        segment, values = self.layout.segments[position], values.reshape(-1)
        in_parameter, in_piece = segment.overlap(self._kept)
        store.write(self.piece, in_piece.start, values[in_parameter])
        if self.master is not self.shard:
            # Where a weight is still the rounding of its master, the master keeps its extra digits.
            in_parameter, in_shard = segment.overlap(self.owned)
            master = self.master[in_shard]
            weights = values[in_parameter].to(self.dtype).to(master.device)
            exact = torch.where(master.to(self.dtype) == weights, master, weights)
            store.write(self.master, in_shard.start, exact)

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
