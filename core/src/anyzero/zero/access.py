"""`GatheredParameters`: whole parameters, outside the model's forward."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import TracebackType

import torch
from torch import nn

from anyzero._torch_private import version
from anyzero.errors import warn
from anyzero.zero.owners import ParamOwner, owner_of
from anyzero.zero.transport import summary


class GatheredParameters:
    """Make parameters whole inside a `with` block. Every rank must enter it, with the same ones.

    Afterwards every rank has the values that `modifier_rank` left in them. Without one, the block
    is for reading, and changes to sharded parameters are dropped. Tensors taken from the parameters
    stay valid after the block. Ordinary parameters are left alone.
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
        given = [params] if isinstance(params, torch.Tensor) else params
        kept = {keeper: p for p in given if p is not None and (keeper := owner_of(p))}
        # Callers pass sets, whose order differs between ranks.
        self._parameters = dict(sorted(kept.items(), key=lambda item: item[0].key))
        self._modifier_rank = modifier_rank
        self._borrowed: dict[ParamOwner, int] = {}
        for ranks in {keeper.transport.ranks for keeper in kept}:
            if modifier_rank is not None and not 0 <= modifier_rank < ranks:
                raise ValueError(f"modifier_rank must be from 0 to {ranks - 1}, or None.")

    def __enter__(self) -> None:
        sharded = [k for k in self._parameters if k.is_sharded and not k.gather_if_running()]
        try:
            with self._together(sharded, "GatheredParameters"):
                for keeper in sharded:
                    keeper.lend()
                    self._borrowed[keeper] = version(self._parameters[keeper])
        except BaseException:
            self._give_back()
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        try:
            # After an error the other ranks may not be coming.
            if kind is None and self._modifier_rank is not None:
                self._spread_changes(self._modifier_rank)
        finally:
            has_dropped_changes = self._give_back()
        if kind is None and self._modifier_rank is None and has_dropped_changes:
            warn(
                "Changes made inside GatheredParameters were dropped. "
                "To keep them, pass modifier_rank."
            )

    def _give_back(self) -> bool:
        """Whether any had been changed."""
        borrowed, self._borrowed = self._borrowed, {}
        returned = [keeper for keeper in borrowed if keeper.take_back()]
        return any(version(self._parameters[keeper]) != borrowed[keeper] for keeper in returned)

    @torch.no_grad()
    def _spread_changes(self, source: int) -> None:
        with self._together(list(self._parameters), "the end of GatheredParameters"):
            for keeper, parameter in self._parameters.items():
                values = parameter.detach().to(keeper.transport.device).contiguous()
                keeper.transport.broadcast(keeper.name, values, source)
                keeper.overwrite(values)

    @contextmanager
    def _together(self, keepers: list[ParamOwner], call: str) -> Iterator[None]:
        with ExitStack() as stack:
            for transport in dict.fromkeys(keeper.transport for keeper in keepers):
                names = summary([k.name for k in keepers if k.transport is transport])
                arguments = f"{names}, modifier_rank={self._modifier_rank}"
                stack.enter_context(transport.together(f"{call}({arguments})"))
            yield
