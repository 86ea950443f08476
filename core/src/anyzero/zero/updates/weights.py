"""The way from a step's gradients to the weights that each rank keeps."""

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import nn

from anyzero._torch_private import COUNTS_STORAGE_USERS
from anyzero.zero.offload.places import Place
from anyzero.zero.params.flat import Flat, FlatContext
from anyzero.zero.params.mapped import MappedFlat
from anyzero.zero.params.resident import ResidentFlat
from anyzero.zero.plan.units import Parameters
from anyzero.zero.updates.background import BackgroundUpdates
from anyzero.zero.updates.overlap import ForwardOverlap

_MOST_ENCODED_GATHERS = 2


class WeightUpdates:
    """The part of a step that may go on after it: offloaded updates, and the new weights' gathers.

    Whatever uses a flat waits for that flat alone, and `finish` waits for them all.
    """

    def __init__(
        self,
        model: nn.Module,
        needs: Mapping[nn.Module, Parameters],
        flats: Sequence[Flat],
        context: FlatContext,
    ) -> None:
        policy, transport = context.policy, context.transport
        self._transport = transport
        self._background = BackgroundUpdates(transport.accelerator, transport.device)
        # At stage 3 the small, resident flats come first, since the step itself waits for them.
        self._flats = sorted((f for f in flats if f.trainable), key=_first_needed)
        zero = policy.config.zero_optimization
        self.runs_on = zero.overlap_comm is not False and _can_run_on(self._flats, context)
        """Whether offloaded shards are to be updated by `start`."""
        takes_time = self.runs_on if transport.mesh.size == 1 else transport.overlaps
        self._overlap: ForwardOverlap | None = None
        if policy.shards_optimizer and not policy.shards_weights and self._flats:
            resident = [flat for flat in self._flats if isinstance(flat, ResidentFlat)]
            if zero.overlap_param_gather and takes_time and COUNTS_STORAGE_USERS:
                self._overlap = ForwardOverlap(model, needs, resident, transport)

    @property
    def flats(self) -> Sequence[Flat]:
        """The trainable ones, in the order in which the next forward is likely to need them."""
        return self._overlap.flats if self._overlap else self._flats

    def start(self, flat: Flat, update: Callable[[], None]) -> None:
        """Update an offloaded flat in the background, after those that were given before."""
        flat.update = self._background.start(update)

    def gather(self, views_of_master: Callable[[Flat], Sequence[torch.Tensor]]) -> None:
        """After a step, give each rank the new shards of the weights that it keeps. Collective."""
        overlap, later = self._overlap, set[ResidentFlat]()
        if overlap:
            shared = (flat for flat in overlap.flats if flat.master is flat.shard)
            views = {f: len(views_of_master(f)) for f in shared if not f.plan.rounds.weights}
            later = overlap.choose(dict.fromkeys(overlap.flats, 0) | views)
        flats = [flat for flat in self.flats if flat.resident or flat.group.across]
        _start_gathers(flats, later)
        for flat in flats:
            if overlap and isinstance(flat, ResidentFlat) and flat in later:
                overlap.put_off(flat)
            else:
                flat.wait_for_gather()

    def finish(self) -> Exception | None:
        """Return the error of an update in the background, which is then raised no more."""
        failure = self._background.finish()
        if self._overlap:
            self._overlap.wait()
        return failure

    def close(self) -> None:
        """Finish, and let go of the model and the flats."""
        self.finish()
        if self._overlap:
            self._overlap.detach()
        self._overlap, self._flats = None, []


def gather_at_once(flats: Sequence[Flat]) -> None:
    """Bring the weights that this rank keeps up to date with every rank's shards. Collective."""
    _start_gathers(flats)
    for flat in flats:
        flat.wait_for_gather()


def _start_gathers(flats: Sequence[Flat], left_to_forward: Collection[Flat] = ()) -> None:
    """An encoded gather has a buffer until it is waited for, so only a few are under way."""
    encoded = deque[Flat]()
    for flat in flats:
        if flat.plan.rounds.weights and flat not in left_to_forward:
            if len(encoded) == _MOST_ENCODED_GATHERS:
                encoded.popleft().wait_for_gather()
            encoded.append(flat)
        flat.gather_updates()


def _first_needed(flat: Flat) -> tuple[bool, int]:
    return not flat.resident, flat.order


def _can_run_on(flats: Sequence[Flat], context: FlatContext) -> bool:
    """Whether an update may go on after the step, in host memory that only it and its flat use.

    A file may fail, and the step is to raise that on every rank, before the weights are used. At
    stage 1 the gradients are on the device, where the next backward needs their memory.
    """
    accelerator = context.transport.accelerator
    if context.tiers.has_files or not context.policy.shards_gradients:
        return False
    if any(isinstance(flat, MappedFlat) for flat in flats):  # other ranks read it without asking
        return False
    is_offloaded = any(flat.places.optimizer is Place.HOST for flat in flats)
    return is_offloaded and accelerator.has_streams() and accelerator.is_thread_safe()
