"""Send each token to the experts that it has chosen, and bring back their weighted sum."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from anyzero._torch_private import never_compiled
from anyzero.errors import AnyzeroError
from anyzero.parallel.experts.group import DTYPES, ExpertGroup, Note, Place
from anyzero.parallel.experts.load import Load
from anyzero.parallel.experts.ties import tie
from anyzero.parallel.splitting import shares


class Arrivals(NamedTuple):
    """The tokens that have come for one rank's experts, sorted by expert."""

    rows: torch.Tensor
    counts: list[int]
    """How many rows are for each expert."""
    ends: torch.Tensor
    """Where each expert's rows end, as int32 on the device."""
    experts: torch.Tensor
    """Which of this rank's experts each row is for."""


class Dispatcher:
    """One layer's exchange of tokens. It pads nothing, and waits for the device once."""

    def __init__(
        self, name: str, experts: int, group: ExpertGroup, stand_in: Callable[[Note], object]
    ) -> None:
        """`stand_in` is to call the layer with no tokens, of the note's `shape` and `dtype`."""
        self._name, self._experts, self._group = name, experts, group
        self._shares = shares(experts, group.size)
        self.own = self._shares[group.rank]
        """This rank's experts."""
        self.load = Load(name)
        self._layer = group.enrol(name, stand_in)

    @never_compiled
    def __call__(
        self,
        tokens: torch.Tensor,
        choices: torch.Tensor,
        weights: torch.Tensor,
        compute: Callable[[Arrivals], torch.Tensor],
        *,
        weights_need_grad: bool,
        is_training: bool,
        meanwhile: Callable[[], object] | None = None,
    ) -> torch.Tensor:
        """For each row of `tokens`, the sum of its experts' results, each times its weight.

        `choices` and `weights` have a row for each token. A choice that is one past the last expert
        is dropped. `compute` gives a result like each row that arrives, and must depend on them
        even if there are none. `weights_need_grad` says whether its own weights are trained.
        `meanwhile` runs while the tokens are on their way.
        """
        _check(self._name, tokens, choices, weights)
        shape, communicator = (0, tokens.shape[1]), self._group.communicator
        needs = tokens.requires_grad, weights_need_grad
        notes = self._meet(Note(Place.FORWARD, self._layer, *needs, -1, tokens.dtype, shape))
        sends_gradients = torch.is_grad_enabled() and any(n.input_needs_grad for n in notes)
        is_trained = torch.is_grad_enabled() and any(n.weights_need_grad for n in notes)

        order, counts = _sort(choices, self._experts)
        counts = communicator.gather(counts.unsqueeze(0), 0, [1] * communicator.size)
        on_host = counts.cpu()
        own, own_counts = slice(self.own.start, self.own.stop), on_host[self._group.rank].tolist()
        send_sizes = [sum(own_counts[share.start : share.stop]) for share in self._shares]
        receive_sizes, totals = on_host[:, own].sum(1).tolist(), on_host.sum(0).tolist()
        *_, dropped, invalid = totals
        if invalid:
            raise AnyzeroError(
                f"{self._name} has {self._experts} experts, but tokens have chosen others. Their "
                f"numbers must be from 0 to {self._experts - 1}, or {self._experts} for no expert."
            )
        if is_training:
            self.load.add(totals[: self._experts], dropped)

        order = order[: sum(send_sizes)]
        sent = _rows_for(tokens, choices, order)
        sent = _with_grad(sent) if sends_gradients else sent
        if meanwhile:
            wait = communicator.start_exchange(sent, send_sizes, receive_sizes)
            meanwhile()
            received = wait()
        else:
            received = communicator.exchange(sent, send_sizes, receive_sizes)
        del sent

        results = _by_expert(compute, received, counts[:, own], totals[own]).to(tokens.dtype)
        results = _with_grad(results) if sends_gradients or is_trained else results
        returned = communicator.exchange(results, receive_sizes, send_sizes)
        if returned.requires_grad:
            backward = Note(Place.BACKWARD, self._layer)
            returned = tie(returned, on_backward=partial(self._group.meet, backward))
        return _weighted_sum(returned, order, weights)

    def _meet(self, own: Note) -> list[Note]:
        notes = [note for note in self._group.meet(own) if note.place is Place.FORWARD]
        if len(kinds := {f"{note.dtype} of width {note.shape[1]}" for note in notes}) > 1:
            raise AnyzeroError(
                f"The ranks call {self._name} with different tokens: {' and '.join(sorted(kinds))}."
                " Give them the same dtype and the same autocast."
            )
        return notes


@never_compiled
def dispatch_locally(
    tokens: torch.Tensor,
    choices: torch.Tensor,
    weights: torch.Tensor,
    compute: Callable[[Arrivals], torch.Tensor],
    experts: int,
    load: Load | None,
) -> torch.Tensor:
    """What a `Dispatcher` returns, for a rank that has all the experts."""
    order, counts = _sort(choices, experts)
    *totals, dropped, _ = counts.tolist()
    if load:
        load.add(totals, dropped)
    order = order[: sum(totals)]
    ends = counts[:experts].cumsum(0, dtype=torch.int32)
    rows = _rows_for(tokens, choices, order)
    results = compute(Arrivals(rows, totals, ends, choices.flatten()[order]))
    return _weighted_sum(results.to(tokens.dtype), order, weights)


def _check(name: str, tokens: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor) -> None:
    fits = tokens.dim() == choices.dim() == 2 and len(tokens) == len(choices)
    has_dtypes = tokens.dtype in DTYPES and not choices.is_floating_point()
    if not (fits and has_dtypes and choices.shape == weights.shape):
        given = ", ".join(f"{x.dtype} {list(x.shape)}" for x in (tokens, choices, weights))
        raise AnyzeroError(
            f"{name} was called with {given}. Its experts can be divided only if it takes "
            "tokens [n, width], their experts' numbers [n, k] and their weights [n, k]."
        )


def _sort(choices: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The order that sorts the choices, and how many each expert has.

    After the experts come two more kinds: the dropped choices, and then the invalid ones.
    """
    chosen, invalid = choices.flatten().long(), experts + 1
    chosen = chosen.masked_fill(chosen < 0, invalid).clamp_(max=invalid)
    counts = chosen.new_zeros(invalid + 1)
    counts.scatter_add_(0, chosen, torch.ones_like(chosen))  # `bincount` waits for the device
    return chosen.argsort(stable=True), counts


def _rows_for(tokens: torch.Tensor, choices: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """The token that made each of those choices."""
    return tokens.repeat_interleave(choices.shape[1], dim=0).index_select(0, order)


def _weighted_sum(
    results: torch.Tensor, order: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """For each token, that of the results of its choices. `order` has each result's choice."""
    # Not `index_add`, which adds in any order on a device, and in the rows' own precision.
    in_order = _put(results, order, weights.numel()).view(*weights.shape, results.shape[1])
    return (in_order * weights.unsqueeze(-1)).sum(1).to(results.dtype)


def _by_expert(
    compute: Callable[[Arrivals], torch.Tensor],
    received: torch.Tensor,
    from_each_rank: torch.Tensor,
    counts: list[int],
) -> torch.Tensor:
    """Rows come sorted by rank, and then by expert. Their results go back in that order."""
    places = torch.arange(len(received), device=received.device)
    runs = torch.searchsorted(from_each_rank.flatten().cumsum(0), places, right=True)
    experts = runs % max(len(counts), 1)
    ends = from_each_rank.sum(0).cumsum(0, dtype=torch.int32)
    if len(counts) <= 1:
        return compute(Arrivals(received, counts, ends, experts))
    experts, order = experts.sort(stable=True)
    results = compute(Arrivals(received.index_select(0, order), counts, ends, experts))
    return _put(results, order, len(order))


def _put(rows: torch.Tensor, places: torch.Tensor, length: int) -> torch.Tensor:
    """That many rows, which are zero but at those places."""
    result: torch.Tensor = _Put.apply(rows, places, length)  # type: ignore[no-untyped-call]
    return result


class _Put(torch.autograd.Function):
    """`index_copy`, which would keep the rows themselves until backward."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, places: torch.Tensor, length: int) -> torch.Tensor:
        ctx.save_for_backward(places)
        make = rows.new_empty if len(rows) == length else rows.new_zeros
        return make(length, rows.shape[1]).index_copy_(0, places, rows)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return gradient.index_select(0, *ctx.saved_tensors), None, None


def _with_grad(x: torch.Tensor) -> torch.Tensor:
    """Another rank's needs a gradient, so this one has to join the exchange in backward too."""
    return x if x.requires_grad else x.detach().requires_grad_()
