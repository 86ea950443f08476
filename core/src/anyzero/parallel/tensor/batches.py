"""Check that the ranks of a tensor group have the same batch, and keep their random streams alike.

Shapes are compared on the host before any layer runs, since collectives of unequal sizes could
hang. So are the values of host tensors. Those on a device are compared there, and nothing waits
for the verdict: it makes the gradients NaN, so the step is skipped, and a later forward raises.

The ranks meet in the same way before a backward and a step, so they notice one that has skipped it.
"""

import re
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from anyzero.errors import AnyzeroError
from anyzero.hal.accelerator import get_accelerator
from anyzero.mesh.coordinator import Coordinator
from anyzero.mesh.mesh import global_ranks_of
from anyzero.parallel.calls import Call, require_same_call
from anyzero.parallel.communication import Communicator
from anyzero.parallel.randomness import digest

_MOST_COMPARED = 1 << 18  # of a larger tensor, evenly spaced elements are
_CACHE = re.compile(r"past|cache|inference_?params", re.IGNORECASE)
_CALLS = list(Call)
_ADVICE = (
    "The ranks that share a layer must be given the same batch. Choose samples by engine.dp_rank "
    "and engine.dp_world_size, not by the global rank, and seed any random augmentation alike."
)


class _Facts(NamedTuple):
    """What each rank tells the others before a call, each as one number."""

    call: int
    shapes: int = 0
    host_values: int = 0
    random_states: int = 0
    earlier_values_differed: int = 0


class BatchCheck:
    """One tensor group's comparison of its ranks' arguments."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator, self._accelerator = communicator, get_accelerator()
        self._group = communicator.process_group
        self._ranks = global_ranks_of(self._group)
        self._verdicts = deque[tuple[Any, torch.Tensor]]()
        """Those that are on their way from the device, each with the event of its arrival."""

    def compare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor | None:
        """Raise on every rank if the batches differ. Collective.

        If some tensors are on a device, return a scalar there: NaN if they differ, and else zero.
        """
        named = [*_leaves("argument", args), *_leaves("", kwargs)]
        shapes = [f"{name} {_describe(value)}" for name, value in named]
        tensors = [x for _, x in named if isinstance(x, torch.Tensor) and _has_values(x)]
        with torch.inference_mode(False), torch.no_grad():
            states = [torch.get_rng_state(), self._accelerator.get_rng_state()]
            own = _Facts(
                _CALLS.index(Call.FORWARD),
                zlib.crc32(repr(shapes).encode()),
                int(_checksum([x for x in tensors if x.is_cpu])),
                hash(tuple(map(digest, states))),
                self._earlier_values_differed(),
            )
            everyone = self._exchange(own)
            if any(facts.earlier_values_differed for facts in everyone):
                self._verdicts.clear()
                self._refuse("different values in an earlier forward, whose step is skipped")
            if any(facts.shapes != own.shapes for facts in everyone):
                lists = Coordinator.of(self._group).exchange(shapes)
                odd = [[each for each in own if not all(each in x for x in lists)] for own in lists]
                found = dict.fromkeys(", ".join(each[:3]) or "nothing" for each in odd)
                self._refuse(" on one rank, and ".join(found) + " on another")
            if any(facts.host_values != own.host_values for facts in everyone):
                self._refuse("the same shapes, but different values")
            if any(facts.random_states != own.random_states for facts in everyone):
                self._take_first_ranks(states)
            on_device = [x for x in tensors if not x.is_cpu]
            return self._compare_on_device(_checksum(on_device)) if on_device else None

    def roll_call(self, call: Call) -> None:
        """Raise on every rank unless all are in that call, which is not a forward. Collective."""
        self._exchange(_Facts(_CALLS.index(call)))

    def _exchange(self, own: _Facts) -> list[_Facts]:
        everyone = [_Facts(*facts) for facts in self._communicator.exchange_numbers(own)]
        require_same_call(
            {rank: _CALLS[facts.call] for rank, facts in zip(self._ranks, everyone, strict=True)}
        )
        return everyone

    def _compare_on_device(self, checksum: torch.Tensor) -> torch.Tensor:
        everyone = self._communicator.gather(checksum[None], 0, [1] * self._communicator.size)
        verdict = torch.where((everyone == checksum).all(), 0.0, torch.nan)
        on_host = self._accelerator.allocate_pinned([], verdict.dtype)
        on_host.copy_(verdict, non_blocking=self._accelerator.has_pinned_memory())
        self._verdicts.append((self._accelerator.current_stream().record_event(), on_host))
        return verdict

    def _earlier_values_differed(self) -> bool:
        while self._verdicts and self._verdicts[0][0].query():
            if self._verdicts.popleft()[1].isnan():
                return True
        return False

    def _take_first_ranks(self, states: Sequence[torch.Tensor]) -> None:
        """Dropout on whole tensors, and sampling, need the same random numbers on every rank."""
        own = [state.numpy().tobytes().hex() for state in states]
        host, device = (
            torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)
            for text in Coordinator.of(self._group).broadcast(own)
        )
        torch.set_rng_state(host)
        self._accelerator.set_rng_state(device)

    def _refuse(self, difference: str) -> None:
        raise AnyzeroError(
            f"Ranks {self._ranks} are one tensor group, but got different batches: "
            f"{difference}. {_ADVICE}"
        )


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The tensors and numbers in it, by name. A cache has a rank's own heads, so it is left out."""
    if isinstance(value, torch.Tensor | int | float):
        yield name, value
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield name, torch.from_numpy(value.astype(np.float64, order="C"))
    elif not _CACHE.search(f"{name} {type(value).__name__}"):
        for key, member in _members(value):
            yield from _leaves(f"{name} {key}".strip(), member)


def _members(value: Any) -> Iterable[tuple[object, Any]]:
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: str(item[0]))
    if is_dataclass(value):
        return [(field.name, getattr(value, field.name, None)) for field in fields(value)]
    return enumerate(value) if isinstance(value, list | tuple) else ()


def _describe(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return f"= {value}"
    shape = "nested" if value.is_nested else list(value.shape)
    return f"of shape {shape} ({value.dtype} on {value.device.type})"


def _has_values(x: torch.Tensor) -> bool:
    return x.layout == torch.strided and not (x.is_meta or x.is_nested) and x.numel() > 0


def _checksum(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """A number, on their device, that changes with any of their bits and with the bits' order."""
    if not tensors:
        return torch.zeros((), dtype=torch.long, device="cpu")
    parts = []
    for tensor in tensors:
        flat = tensor.detach().reshape(-1)[:: tensor.numel() // _MOST_COMPARED | 1]
        if flat.is_floating_point() or flat.is_complex():
            flat = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        parts.append(flat.long())
    values = torch.cat(parts)
    places = torch.arange(1, len(values) + 1, device=values.device) * 0x9E3779B1
    return (values * (places * places % 0x7FFFFFFF + 1)).sum()
