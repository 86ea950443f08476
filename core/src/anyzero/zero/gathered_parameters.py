"""`GatheredParameters`: whole parameters, outside the model's forward."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import TracebackType

import torch
from torch import nn

from anyzero.errors import warn
from anyzero.mesh.coordinator import Coordinator
from anyzero.zero.joining import join, spread, to_be_joined
from anyzero.zero.owners import ParamOwner, owner_of
from anyzero.zero.params.flat import have_same_bytes
from anyzero.zero.params.joined import Joined
from anyzero.zero.params.packed import Packed, with_scales
from anyzero.zero.sharded_param import ShardedParam
from anyzero.zero.transport import summary

PATIENCE_SECONDS = 60.0
"""How long a rank that has written to an untrained model waits for others to leave the block."""

_Changes = dict[ParamOwner, torch.Tensor]


class GatheredParameters:
    """Make parameters whole inside a `with` block. Every rank must enter it, with the same ones.

    Afterwards every rank has the values that `modifier_rank` left in them. Without one, the block
    is for reading, and changes to sharded parameters are dropped. But an engine with no optimizer,
    such as a moving average's, keeps those that every rank has made alike. Tensors taken from the
    parameters stay valid after the block. Ordinary parameters are left alone.

    A parameter that is split between ranks is the unsplit model's, at every stage. While the model
    runs, it is this rank's box again.
    """

    def __init__(
        self,
        params: torch.Tensor | Iterable[torch.Tensor] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        if params is None or not enabled:
            params = []
        given = with_scales([params] if isinstance(params, torch.Tensor) else params)
        owned = {owner: p for p in given if p is not None and (owner := owner_of(p))}
        # Callers pass sets, whose order differs between ranks.
        self._parameters = dict(sorted(owned.items(), key=lambda item: item[0].key))
        self._modifier_rank = modifier_rank
        for ranks in {owner.transport.mesh.size for owner in owned}:
            if modifier_rank is not None and not 0 <= modifier_rank < ranks:
                raise ValueError(f"modifier_rank must be from 0 to {ranks - 1}, or None.")

    def __enter__(self) -> None:
        self._summoned: list[ParamOwner] = []  # not in __init__: a release's pickles lack it
        self._scales = [
            (owner, scales)
            for owner, parameter in self._parameters.items()
            for scales in (parameter.scales() if isinstance(parameter, Packed) else ())
            if not owner_of(scales)
        ]
        """Those that are whole on every rank. Now, since peft may take them from their weight."""
        self._joined: list[Joined] = []
        self._splitting = ExitStack()
        split = dict.fromkeys(to_be_joined(self._parameters))
        wanted = [
            owner
            for owner in self._parameters
            if owner in split or (owner.is_sharded and not owner.unshard_if_running())
        ]
        try:
            with self._together(wanted, "GatheredParameters"):
                for owner in wanted:
                    owner.summon()
                    self._summoned.append(owner)
                self._joined = join(split, self._splitting)
        except BaseException:
            self._dismiss()
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        summoned = self._summoned
        try:
            # After an error the other ranks may not be coming.
            if kind is None and self._modifier_rank is not None:
                self._spread_changes(self._modifier_rank)
        finally:
            changes = self._dismiss()
        if self._modifier_rank is None and not _keep_unanimous(summoned, {} if kind else changes):
            warn(
                "Changes made inside GatheredParameters were dropped. "
                "To keep them, pass modifier_rank."
            )

    def _dismiss(self) -> _Changes:
        """End the summons, and return the values that it dropped although they had been changed."""
        summoned, self._summoned = self._summoned, []
        try:
            self._splitting.close()
        finally:
            values = {owner: self._parameters[owner].detach() for owner in summoned}
            changes = {owner: values[owner] for owner in summoned if owner.dismiss()}
        edited = {j.tensor for j in self._joined if j.was_written and j.is_showing_box}
        self._joined = []
        for owner in summoned:
            if (parameter := self._parameters[owner]) in edited and owner.is_sharded:
                changes[owner] = values[owner]
            elif parameter in edited:  # it keeps any edit, as one that is not split does
                changes.pop(owner, None)
                with torch.no_grad():
                    parameter.copy_(values[owner])
        return changes

    @torch.no_grad()
    def _spread_changes(self, modifier_rank: int) -> None:
        call, joined = "the end of GatheredParameters", {j.tensor: j for j in self._joined}
        members = [(o, p) for o, p in self._parameters.items() if p not in joined]
        shapes = [f"{o.name} to {tuple(p.shape)}" for o, p in members if _is_resized(o, p)]
        if shapes:  # so that ranks that have resized differently all raise
            call = f"a resizing of {summary(shapes)} at {call}"
        with self._together(list(self._parameters), call):
            spread(self._joined, modifier_rank)
            for owner, parameter in self._parameters.items():
                is_joined = parameter in joined
                owner.overwrite(
                    joined[parameter].own if is_joined else _as_on(modifier_rank, owner, parameter)
                )
            for owner, scales in self._scales:
                scales.copy_(_as_on(modifier_rank, owner, scales))

    @contextmanager
    def _together(self, owners: list[ParamOwner], call: str) -> Iterator[None]:
        with ExitStack() as stack:
            for transport in dict.fromkeys(owner.transport for owner in owners):
                names = summary([o.name for o in owners if o.transport is transport])
                arguments = f"{names}, modifier_rank={self._modifier_rank}"
                stack.enter_context(transport.together(f"{call}({arguments})"))
            yield


def _as_on(rank: int, owner: ParamOwner, tensor: torch.Tensor) -> torch.Tensor:
    """The values that a tensor has on that rank. Collective."""
    transport, values = owner.transport, tensor.detach().to(owner.transport.device).contiguous()
    transport.broadcast(values, owner.copies, transport.mesh.counterpart(rank, owner.copies))
    return values


def _is_untrained(owner: ParamOwner) -> bool:
    return isinstance(owner, ShardedParam) and not owner.model.reducer.gradients


def _keep_unanimous(summoned: list[ParamOwner], changes: _Changes) -> bool:
    """Keep what all ranks have written alike to untrained models. Say if that is every change."""
    by_job: dict[Coordinator, _Changes] = {}
    for owner in filter(_is_untrained, summoned):
        own = by_job.setdefault(owner.transport.coordinator, {})
        if owner in changes and changes[owner].shape == owner.shape:
            own[owner] = changes[owner].to(owner.transport.device).contiguous()
    kept = [len(own) for coordinator, own in by_job.items() if _keep_if_alike(coordinator, own)]
    return sum(kept) == len(changes)


@torch.no_grad()
def _keep_if_alike(coordinator: Coordinator, changes: _Changes) -> bool:
    if not changes:  # a rank that has only read waits for no other
        coordinator.abstain()
        return False
    if not coordinator.vote_for(PATIENCE_SECONDS):
        return False
    written = [f"{owner.name} {values.dtype}" for owner, values in changes.items()]
    if any(other != written for other in coordinator.exchange(written)):
        return False
    with ExitStack() as stack:
        for transport in dict.fromkeys(owner.transport for owner in changes):
            stack.enter_context(transport.together("the end of GatheredParameters"))
        is_alike = True
        for owner, values in changes.items():
            owner.transport.broadcast(first := values.clone(), owner.copies)
            is_alike &= have_same_bytes(first, values)
        if not all(coordinator.exchange(is_alike)):
            return False
        for owner, values in changes.items():
            owner.overwrite(values)
    return True


def _is_resized(owner: ParamOwner, parameter: torch.Tensor) -> bool:
    return isinstance(owner, ShardedParam) and parameter.shape != owner.segment.shape
