"""Decide how much of a model stays whole during one `generate`, alike on every rank."""

import math
import os
from collections.abc import Collection, Sequence

import torch

from anyzero.errors import warn
from anyzero.hal.accelerator import Accelerator
from anyzero.hal.accelerator.interface import sharing_was_asked_for
from anyzero.hal.collectives import Handle
from anyzero.zero.agreement.interface import Request, RequestKind
from anyzero.zero.gather.prefetcher import Residency
from anyzero.zero.generation.estimate import Call, estimate
from anyzero.zero.offload.places import Place
from anyzero.zero.params.flat import FlatContext
from anyzero.zero.params.mapped import MappedFlat
from anyzero.zero.params.unit import Unit
from anyzero.zero.plan.residency import units_held
from anyzero.zero.transport import Transport

_SAFETY_FACTOR = 2
"""What the estimate of a call is multiplied by. A cache that grows leaves holes behind it."""
_SHARE, _SHARE_IF_UNSURE = 3 / 4, 1 / 2
"""How much of the remaining free memory the weights may take."""

_ABSENT = (1 << 63) - 1
"""The budget of a rank that is not generating, which limits nobody."""
_AFTER_ALL_GATHERS = 1 << 50


class Budget:
    """The memory that `generate` may fill with whole weights. Every rank must make one."""

    def __init__(self, context: FlatContext) -> None:
        policy, self._pool, self._transport = context.policy, context.pool, context.transport
        hybrid = policy.config.hybrid_engine
        self._releases_cache = hybrid.enabled and hybrid.release_inference_cache
        self._given = policy.config.zero_optimization.generation_gathered_bytes
        is_unpinned = hybrid.enabled and not hybrid.pin_parameters
        # Such weights were put in files to keep them out of the very memory that is free.
        is_kept_out = policy.device_is_host and policy.weights_place is Place.DISK
        if self._given is None and (is_unpinned or is_kept_out):
            self._given = 0
        self._poll = _Poll(self._transport)
        self._has_spent = self._has_warned = self._all_stream = False

    @property
    def is_in_lockstep(self) -> bool:
        return not self._transport.agreement.waits_for_ranks

    @property
    def ranks_keep_step(self) -> bool:
        """Whether, since `divide`, they should generate in step. Every rank that does agrees."""
        return self._all_stream or self.is_in_lockstep

    def divide(self, units: Sequence[Unit], call: Call, kept: Collection[Unit]) -> Residency:
        """Choose the units to hold. Those that need no memory of this budget's always are."""
        costly = [u for u in units if not (u.is_summoned or u in kept or _is_mapped(u))]
        self._all_stream = False
        if not costly:
            return Residency(units, (), math.inf)
        own = self._affordable(call, kept) if self._given is None else self._given
        budgets = self._poll.figures(int(min(own, _ABSENT - 1)))
        budget = min(budgets)
        is_offloaded = any(flat.is_offloaded for unit in costly for flat in unit.flats)
        # One in use and one being gathered. The partition of a third may be being read.
        in_flight = 3 if is_offloaded and self._transport.mesh.size > 1 else 2
        held = {costly[i] for i in units_held([unit.nbytes for unit in costly], budget, in_flight)}
        streamed = [unit for unit in costly if unit not in held]
        if streamed and self._given is None and not is_offloaded:
            self._warn_of_streaming(streamed, budget)
        self._has_spent, self._all_stream = bool(held), bool(streamed) and _ABSENT not in budgets
        # With nothing held, and no limit given, a token takes the memory that any forward does.
        room = budget - sum(unit.nbytes for unit in held) if held or self._given else math.inf
        whole = set(units).difference(streamed)
        return Residency([unit for unit in units if unit in whole], streamed, room)

    def give_back_memory(self) -> None:
        has_spent, self._has_spent = self._has_spent, False
        if has_spent:
            self._pool.clear()
        if self._releases_cache:
            self._transport.accelerator.empty_cache()

    def _affordable(self, call: Call, kept: Collection[Unit]) -> float:
        needs = estimate(call)
        free = _free_bytes(self._transport.accelerator, self._transport.device.index)
        spare = free - _SAFETY_FACTOR * needs.nbytes - sum(unit.nbytes for unit in kept)
        return max(0, spare) * (_SHARE if needs.is_complete else _SHARE_IF_UNSURE)

    def _warn_of_streaming(self, streamed: Sequence[Unit], budget: float) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"generate gathers {sum(unit.nbytes for unit in streamed):,} bytes of weights for "
                f"every token, which is slow, since it can spare only {budget:,.0f} bytes to hold "
                "them. Generate fewer or shorter sequences at once, free memory with "
                "engine.offload_states(), or set zero_optimization.generation_gathered_bytes."
            )


class _Poll:
    """A figure from each rank. It is asked for as a gather is, so it cannot hang."""

    def __init__(self, transport: Transport) -> None:
        self._transport, self._ranks = transport, transport.mesh.everyone
        number = transport.agreement.enrol(self)
        # Its order lets a rank that is still in an earlier forward catch up, and have its say.
        self._request = Request(
            RequestKind.GATHER, "the start of generate", number, _AFTER_ALL_GATHERS, True
        )

    def figures(self, own: int) -> list[int]:
        """`_ABSENT` stands for those that are not asking, and for all others if one is blocked."""
        if self._ranks.size == 1:
            return [own]
        figures, handles = self._filled_with(own), list[Handle]()
        if not self._transport.ask(self._request, lambda: handles.append(self._gather(figures))):
            return [own, _ABSENT]
        handles[0].wait()
        return figures.tolist()

    def serve(self) -> None:
        figures = self._filled_with(_ABSENT)
        self._gather(figures).wait()

    def serve_aside(self) -> None:
        with self._transport.aside("serving"):
            self.serve()

    def take_in(self) -> None: ...

    def make_up(self) -> None: ...

    @torch.inference_mode(False)
    def _filled_with(self, figure: int) -> torch.Tensor:
        device = self._transport.device
        return torch.full((self._ranks.size,), figure, dtype=torch.int64, device=device)

    @torch.inference_mode(False)
    def _gather(self, figures: torch.Tensor) -> Handle:
        own = figures[self._ranks.rank : self._ranks.rank + 1]
        return self._transport.gather("the budgets for generate", figures, own, self._ranks)


def _is_mapped(unit: Unit) -> bool:
    return all(isinstance(flat, MappedFlat) for flat in unit.flats)


def _free_bytes(accelerator: Accelerator, index: int | None) -> int:
    """What this rank could still allocate on that device. It is 0 if the backend cannot tell."""
    try:
        allocated = accelerator.memory_allocated(index)
        cached = max(0, accelerator.memory_reserved(index) - allocated)
        free = accelerator.available_memory(index) // _ranks_on_device(accelerator) + cached
        if fraction_allowed := getattr(accelerator.module, "get_per_process_memory_fraction", None):
            allowed = int(fraction_allowed(index) * accelerator.total_memory(index))
            return min(free, allowed - allocated)
    except (AttributeError, RuntimeError):
        return 0
    return free


def _ranks_on_device(accelerator: Accelerator) -> int:
    if not (accelerator.ranks_can_share_device() or sharing_was_asked_for()):
        return 1
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE") or 1)
    return math.ceil(local_ranks / accelerator.device_count())
