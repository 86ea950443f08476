"""A flat: the weights of several parameters, end to end, which one collective can move."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from anyzero._torch_private import version, versions
from anyzero.errors import AnyzeroError
from anyzero.hal.accelerator import StoragePool
from anyzero.hal.collectives import DONE, Handle
from anyzero.mesh.shard_group import ShardGroup
from anyzero.zero import owners
from anyzero.zero.offload import arrays
from anyzero.zero.offload.arrays import Array
from anyzero.zero.offload.state_offloader import StateOffloader
from anyzero.zero.offload.tiers import Tiers
from anyzero.zero.params import placeholder
from anyzero.zero.params.buffer import WholeBuffer
from anyzero.zero.params.local_slice import LocalSlice
from anyzero.zero.params.write_tracker import WriteTracker
from anyzero.zero.plan.blueprint import FlatPlan
from anyzero.zero.plan.policy import Policy
from anyzero.zero.transport import Transport, as_bytes

COMPARISONS = 2
"""How often a new flat compares its weights by value. TorchScript, a captured graph or a kernel may
write to them without taking `.data` in Python, and code that does so does it from the start."""

_address = torch.Tensor.data_ptr


@dataclass(frozen=True)
class FlatContext:
    """What all the flats of a model, and their gradients, have in common."""

    policy: Policy
    transport: Transport
    pool: StoragePool
    tiers: Tiers
    offloader: StateOffloader
    earlier_values: dict[torch.Tensor, Callable[[], torch.Tensor]] = field(default_factory=dict)
    """What gives a parameter's whole, exact values, if an earlier flat has them. Collective."""
    given_dtypes: dict[torch.Tensor, torch.dtype] = field(default_factory=dict)
    """The dtype in which each parameter first came to the engine."""


class Flat(ABC):
    """The weights of the parameters that share a unit, a dtype, trainability and a shard group.

    A rank updates its `shard`, which lies in the `partition` that it keeps between uses.
    `start_gather` begins to fill the `whole` buffer, and `unshard` points the parameters at it.
    `reshard` makes them placeholders again, and `free` gives back the buffer's memory.
    """

    @torch.no_grad()
    def __init__(
        self, plan: FlatPlan, group: ShardGroup, context: FlatContext, whole: WholeBuffer
    ) -> None:
        self.plan, self.group, self.context, self.whole = plan, group, context, whole
        self.parameters, self.layout, self.order = plan.parameters, plan.layout, plan.order
        self.name = str(self.layout)
        self.dtype, self.trainable, self.resident = plan.dtype, plan.trainable, plan.unit is None
        self.places, self.tiers = plan.places, context.tiers
        self.owns_all = not context.policy.shards_optimizer and (self.resident or plan.keeps_whole)
        """Whether the shard is the whole flat, as it is at stage 0."""
        self._transport = context.transport
        self._is_unsharded = False
        self._summons = Counter[int]()
        """For each parameter's position, how many times it is summoned."""
        self._writes: dict[int, WriteTracker] = {}
        """What has been written to each summoned parameter."""
        self._aliased: set[int] = set()
        """The positions whose `.data` has been taken since the flat was unsharded."""
        self.resized: set[int] = set()
        """The positions that no longer fit. They keep whole values of their own."""
        self._gathering: Handle = DONE
        self.update: Handle = DONE
        """The last step's work on the shard and the master, which may run on after the step."""
        self._versions = versions(self.parameters)
        self._given_dtypes = [context.given_dtypes.setdefault(p, p.dtype) for p in self.parameters]
        self._empty = whole.tensor.new_empty(0)

        self.shard_range = self._partition_range = slice(0, self.layout.size)
        if not self.owns_all:
            self.shard_range = self.layout.shard(group.shard_index)
            self._partition_range = group.partition_of(self.layout.size)
        initial = self._initial_values(plan.master_dtype)
        self.shard = self.partition = self._new_partition(initial)
        if self.shard_range != self._partition_range:
            start = self.shard_range.start - self._partition_range.start
            self.shard = self.partition[start : start + self.layout.shard_size]
        # The master comes from the values as given, before they were rounded to `dtype`.
        self.master = self.shard
        if not plan.shares_master:
            own = initial[self.shard_range]
            self.master = self.tiers.optimizer.keep(self.places.optimizer, own, own.dtype)
        if self.resident:
            self.unshard()
        else:
            self.reshard()

    @abstractmethod
    def _new_partition(self, initial: torch.Tensor) -> Array:
        """This rank's partition, filled from the whole values."""

    @property
    def is_offloaded(self) -> bool:
        """Whether its weights are off the device, by the config or by `offload_states`."""
        return getattr(self.partition, "device", None) != self.whole.tensor.device

    # ---- Unsharding and resharding ---------------------------------------------------------------

    @abstractmethod
    def start_gather(self, *, needed: bool = False) -> None:
        """If it is not `needed` yet, it does not go ahead without the other ranks."""

    def wait_for_gather(self) -> None:
        gathering, self._gathering = self._gathering, DONE
        gathering.wait()

    def unshard(self) -> None:
        self.start_gather(needed=True)
        self.wait_for_gather()
        self._is_unsharded = True
        parameters, views = self.parameters, self.whole.views
        for position in self._following():
            placeholder.set_values(parameters[position], views[position])

    def reshard(self) -> None:
        self.adopt_edits()
        self._aliased.clear()
        self._is_unsharded = False
        for position in self._following():
            placeholder.make_placeholder(self.parameters[position], self._empty)

    def free(self, backward_is_due: bool) -> None:
        self.whole.free()

    # ---- The step --------------------------------------------------------------------------------

    def wait_for_update(self) -> None:
        """Call it before the shard or the master is used. Any thread may, any number of times."""
        self.update.wait()

    def gather_updates(self) -> None:
        """Start bringing the rest of what this rank keeps up to date with the ranks' new shards."""
        self.wait_for_update()
        if (across := self.group.across) and not self.plan.is_absent:
            partition, shard = self.partition[:], self.shard[:]
            self._gathering = self._transport.gather(self.name, partition, shard, across)

    def round_master(self) -> None:
        """Give the shard its master's values."""
        if self.master is not self.shard:
            arrays.write(self.shard, 0, self.master[:])

    def drop_master(self) -> None:
        """Training is over, so the shard is all that is left of the weights."""
        self.master = self.shard

    # ---- One parameter at a time -----------------------------------------------------------------

    def weights_of(self, position: int) -> LocalSlice:
        """This rank's slice of one parameter. Reads come from the master, and writes go to both.

        Writing does not change weights that are already whole.
        """
        self.wait_for_update()
        copies = [self.master] if self.master is self.shard else [self.master, self.shard]
        return LocalSlice(self.layout.segments[position], self.shard_range, copies)

    @torch.inference_mode(False)
    def assemble(self, local: LocalSlice) -> torch.Tensor:
        """A new, whole tensor from every rank's slice. Collective."""
        segment, group = local.segment, self.group
        values = torch.empty(segment.shape, dtype=local.dtype, device=self._transport.device)
        values.view(-1)[local.span].copy_(local.read())
        if not self.owns_all:
            for index in self.layout.shards_of(segment):
                in_parameter, _ = segment.overlap(self.layout.shard(index))
                part = values.view(-1)[in_parameter]
                self._transport.broadcast(part, group.ranks, group.rank_with(index))
        return values

    def exact_values(self, position: int) -> torch.Tensor:
        """A whole copy of one parameter's master weights, without any new edits. Collective."""
        if position in self.resized:
            return self.parameters[position].detach().to(self._transport.device, copy=True)
        return self.assemble(self.weights_of(position))

    def _following(self) -> Sequence[int]:
        """The positions that are unsharded and resharded with the flat, having no own values."""
        positions = range(len(self.parameters))
        if self._summons or self.resized:
            return [p for p in positions if p not in self._summons and p not in self.resized]
        return positions

    @property
    def has_summons(self) -> bool:
        return bool(self._summons)

    @property
    def is_summoned(self) -> bool:
        """Whether all of its parameters are."""
        return len(self._summons) == len(self.parameters)

    def summon(self, position: int) -> None:
        """Give one parameter whole values of its own, which outlast any resharding. Collective."""
        if position not in self._summons:
            self.commit_edits()
            if position not in self.resized:
                weights = LocalSlice(self.layout.segments[position], self.shard_range, [self.shard])
                placeholder.set_values(self.parameters[position], self.assemble(weights))
            self._writes[position] = WriteTracker(self.parameters[position])
        self._summons[position] += 1

    def dismiss(self, position: int) -> bool:
        """Undo one `summon`, and say whether that has dropped values that were changed."""
        self._summons[position] -= 1
        if self._summons[position]:
            return False
        del self._summons[position]
        was_written = self._writes.pop(position).was_written
        self._versions[position] = version(self.parameters[position])
        if position in self.resized:
            return False
        if self._is_unsharded:
            self.unshard()
        else:
            placeholder.make_placeholder(self.parameters[position], self._empty)
        return was_written

    def refuse_if_summoned(self) -> None:
        if self._summons:
            raise AnyzeroError(
                f"A step inside GatheredParameters would leave {self.name} with stale values. "
                "Step after the `with` block."
            )

    def restore(self) -> None:
        """Make the parameters ordinary ones again, in the dtypes that they came in. Collective."""
        self.commit_edits()
        for position, dtype in enumerate(self._given_dtypes):
            placeholder.set_values(self.parameters[position], self.exact_values(position).to(dtype))

    # ---- The user's own edits --------------------------------------------------------------------

    def note_alias(self, position: int, alias: torch.Tensor) -> None:
        """A parameter's `.data` has been taken, and torch will not count writes through it."""
        if position in self._writes:
            self._writes[position].add(alias)
        elif self._is_unsharded:
            self._aliased.add(position)

    def note_shape(self, position: int) -> None:
        """A parameter has been given values that it is to keep, which may be of any shape."""
        parameter = self.parameters[position]
        fits = parameter.shape == self.layout.segments[position].shape
        if position in self.resized or not fits:
            placeholder.forget_gradient_node(parameter)
            self.resized.add(position)
        if fits and self.resident:  # `adopt_edits` takes the values in
            self.resized.discard(position)

    def commit_edits(self) -> None:
        """Bring every edit into the shard and the master. Use it inside `Transport.together`."""
        self.wait_for_update()
        self.adopt_edits()

    def adopt_edits(self) -> None:
        """Keep what was written to unsharded parameters, as by `load_state_dict` or `max_norm`."""
        if not self._is_unsharded or self._is_untouched():
            return
        for position in self._following():
            parameter, view = self.parameters[position], self.whole.views[position]
            is_edited = version(parameter) != self._versions[position]
            is_edited = is_edited or position in self._aliased
            if is_edited or parameter.data_ptr() != view.data_ptr():
                if (parameter.shape, parameter.dtype) != (view.shape, view.dtype):
                    raise AnyzeroError(
                        f"{self.layout.segments[position].name} changed its shape or dtype in a "
                        "way that the engine cannot follow. Set precision in the config, and "
                        "resize a parameter by assigning to it or to its .data, outside forward."
                    )
                self._versions[position] = version(parameter)
                self._adopt(position)

    @torch.no_grad()
    def overwrite(self, position: int, values: torch.Tensor) -> None:
        """Give one parameter new values, which must be the same on all of its copies."""
        self.wait_for_update()
        if position in self.resized or values.shape != self.layout.segments[position].shape:
            placeholder.set_values(self.parameters[position], values)
            self.note_shape(position)
            return
        self.wait_for_gather()
        self._write_partition(position, values)
        if self.whole.is_allocated:
            self.whole.views[position].copy_(values)
        if self._is_unsharded and position not in self._summons:
            placeholder.set_values(self.parameters[position], self.whole.views[position])

    def _is_untouched(self) -> bool:
        """The usual case, told without a loop in Python."""
        return (
            not self._aliased
            and versions(self.parameters) == self._versions
            and [*map(_address, self.parameters)] == [*map(_address, self.whole.views)]
        )

    @torch.no_grad()
    def _adopt(self, position: int) -> None:
        parameter, view = self.parameters[position], self.whole.views[position]
        if self.resident or _address(parameter) != _address(view) or not parameter.is_contiguous():
            self.overwrite(position, parameter.detach().clone())
        else:  # it was written in place, so the whole buffer has the values already
            self.wait_for_update()
            self._write_partition(position, view)

    def _write_partition(self, position: int, values: torch.Tensor) -> None:
        segment, values = self.layout.segments[position], values.reshape(-1)
        in_parameter, in_partition = segment.overlap(self._partition_range)
        arrays.write(self.partition, in_partition.start, values[in_parameter])
        if self.master is not self.shard:
            in_parameter, in_shard = segment.overlap(self.shard_range)
            self._update_master(in_shard, values[in_parameter])

    def _update_master(self, in_shard: slice, weights: torch.Tensor) -> None:
        """Where a weight is still the rounding of its master, the master keeps its extra digits."""
        master = self.master[in_shard]
        weights = weights.to(self.dtype).to(master.device)
        exact = torch.where(master.to(self.dtype) == weights, master, weights)
        arrays.write(self.master, in_shard.start, exact)

    def _initial_values(self, exact: torch.dtype) -> torch.Tensor:
        """The whole flat, as the first of the ranks that have a copy of it gave it."""
        copies = self.group.copies
        values = torch.zeros(self.layout.size, dtype=exact, device=self._transport.device)
        for segment, parameter in zip(self.layout.segments, self.parameters, strict=True):
            if earlier_values := self.context.earlier_values.pop(parameter, None):
                segment.view(values).copy_(earlier_values())
                continue
            if earlier_owner := owners.owner_of(parameter):  # zero.Init
                owners.unregister(parameter)
                if move_into := getattr(earlier_owner, "move_into", None):  # it needs less memory
                    move_into(segment.view(values))
                else:
                    segment.view(values).copy_(earlier_owner.exact_values())
            elif copies.rank == 0:
                segment.view(values).copy_(parameter)
            placeholder.GRAD.__set__(parameter, None)
        self._transport.broadcast(values, copies)
        return values


def have_same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(as_bytes(first), as_bytes(second.to(first.device)))
