"""Lend a tied weight to the other stages that use it, and bring back its gradient."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

from anyzero.engine.pipeline._torch_private import parameter_slots
from anyzero.engine.pipeline.links import Links, Message
from anyzero.parallel.pipeline.stage import TiedWeight


class Loans:
    """One rank's part in the loans of one batch."""

    def __init__(self, tied: Sequence[TiedWeight], rank: int) -> None:
        self._loans = [
            (weight.parameter, borrower if rank == weight.owner else weight.owner, rank == borrower)
            for weight in tied
            for borrower in weight.borrowers
            if rank in (weight.owner, borrower)
        ]
        """Each parameter, the rank at the other end, and whether this one is the borrower."""
        self.lent = {parameter for parameter, _, borrows in self._loans if not borrows}
        self.borrowed: dict[int, nn.Parameter] = {}
        self._totals: dict[int, torch.Tensor] = {}

    @property
    def weight_messages(self) -> list[Message]:
        loans = enumerate(self._loans)
        return [Message(("weight", i), peer, borrows) for i, (_, peer, borrows) in loans]

    @property
    def gradient_messages(self) -> list[Message]:
        loans = enumerate(self._loans)
        return [Message(("gradient", i), peer, not borrows) for i, (_, peer, borrows) in loans]

    @contextmanager
    def lending(
        self, model: nn.Module, links: Links, sum_dtype: Callable[[torch.dtype], torch.dtype]
    ) -> Iterator[None]:
        """In the body, the borrowers' modules have the owner's values."""
        with ExitStack() as undo:
            for index, (parameter, _, borrows) in enumerate(self._loans):
                if not borrows:
                    links.send(("weight", index), [parameter])
                    continue
                (values,) = links.receive(("weight", index))
                assert values is not None
                copy = self.borrowed[index] = nn.Parameter(values, values.requires_grad)
                if copy.requires_grad:
                    add = partial(_add_gradient, self._totals, index, sum_dtype(copy.dtype))
                    copy.register_post_accumulate_grad_hook(add)
                for slots in map(parameter_slots, model.modules()):
                    for name in [name for name, held in slots.items() if held is parameter]:
                        undo.callback(slots.__setitem__, name, parameter)
                        slots[name] = copy
            yield

    def return_gradients(self, links: Links) -> list[tuple[nn.Parameter, torch.Tensor]]:
        """Send those of the borrowed weights, and give those that have come for the lent ones."""
        returned = []
        for index, (parameter, _, borrows) in enumerate(self._loans):
            if borrows:
                total, dtype = self._totals.pop(index, None), self.borrowed[index].dtype
                links.send(("gradient", index), [None if total is None else total.to(dtype)])
            elif (gradient := links.receive(("gradient", index))[0]) is not None:
                returned.append((parameter, gradient))
        return returned


def _add_gradient(
    totals: dict[int, torch.Tensor], index: int, dtype: torch.dtype, copy: torch.Tensor
) -> None:
    """Micro-batches add up as exactly as they do for any other weight."""
    gradient, copy.grad = copy.grad, None
    if gradient is not None and index in totals:
        totals[index].add_(gradient)
    elif gradient is not None:
        totals[index] = gradient.to_dense().to(dtype)
