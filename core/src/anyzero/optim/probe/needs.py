"""Judge from its step how much of the model an optimizer needs at once."""

import numbers
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import nullcontext, suppress
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from anyzero.errors import ConfigError
from anyzero.optim.kinds import ELEMENTWISE, is_known, is_made_for_placeholder, kind_of
from anyzero.optim.probe.trace import Trace
from anyzero.optim.probe.trials import on_trial, samples, small_shape, try_out, twin_for_trial
from anyzero.zero.params.torch_calls import name_of

# By their number of dimensions. A matrix is large enough to be factored, or kept in 8 bits.
_SHAPES = {0: (), 1: (48,), 2: (160, 144)}
_YOUNG_STEPS, _OLD_STEPS = 4, 3
_OLD_AGE = 120_000  # past any warm-up, and a multiple of the usual periods
_NOT_ONE_ELEMENT = frozenset(
    "shape size ndim dim ndimension numel nelement __len__ nbytes stride data_ptr numpy __array__ "
    "tolist untyped_storage".split()
)


class Need(IntEnum):
    """How much of the model an optimizer must have in one place, to give torch's result."""

    ELEMENTS = 0
    TENSORS = 1
    EVERYTHING = 2


class Verdict(NamedTuple):
    """What an optimizer needs, and what its step was seen to do that shows it."""

    need: Need
    reason: str = ""


def judge(optimizer: Optimizer, device: torch.device) -> Verdict:
    """Watch a twin of the optimizer step. In doubt it needs more, which costs only memory."""
    if kind_of(optimizer) in ELEMENTWISE:
        return Verdict(Need.ELEMENTS)
    if is_known(optimizer):
        return Verdict(Need.TENSORS, "its step depends on more than one element at a time")
    try:
        return _judge(optimizer, device)
    except Exception as error:
        return Verdict(Need.EVERYTHING, _reason(error) or type(error).__name__)


def require_steppable(optimizer: Optimizer, device: torch.device) -> None:
    """Raise unless it can step on master weights in place of its parameters, with no closure."""
    if is_known(optimizer):
        return
    state = [
        optimizer.state.get(p, {}) for group in optimizer.param_groups for p in group["params"]
    ]
    # State that it has already moves to the masters, but a twin would lack it.
    if any(state) and not any(map(is_made_for_placeholder, state)):
        return
    try:
        for group in optimizer.param_groups:
            for parameter in group["params"][:1]:
                given = samples(small_shape(parameter.dim()), device)
                if not try_out(optimizer, group, given)[0].any():
                    raise ValueError("it does not update the tensors that are in its groups")
    except Exception as error:
        raise ConfigError(
            f"{type(optimizer).__name__} cannot be stepped by the engine: {_reason(error)}. Use "
            "one that takes dense gradients, needs no closure and makes its state as it steps."
        ) from error


def require_fit_for_boxes(optimizer: Optimizer, device: torch.device) -> None:
    """Raise unless it can step a split model, where no rank has all the tensors."""
    if is_known(optimizer):
        return
    name, verdict = type(optimizer).__name__, judge(optimizer, device)
    if verdict.need is Need.EVERYTHING:
        raise ConfigError(
            f"{name} cannot step a model that is split over ranks: {verdict.reason}. Use an "
            "optimizer that treats each tensor by itself, such as AdamW, Adafactor or Muon."
        )
    if verdict.need is Need.TENSORS and any(map(_is_tensors_state, optimizer.state.items())):
        raise ConfigError(
            f"{name} has state already, which cannot be carried into a split model. Pass a new "
            "optimizer, and bring the state in with engine.load_checkpoint."
        )


def _is_tensors_state(entry: tuple[Any, Any]) -> bool:
    key, state = entry
    return isinstance(key, torch.Tensor) and bool(state) and not is_made_for_placeholder(state)


def _numbers_in(value: Any, path: str = "", depth: int = 4) -> Iterator[tuple[str, float]]:
    """The numbers that a value holds in containers and small tensors, each with where it is."""
    if isinstance(value, torch.Tensor) and value.numel() <= 16:
        value = value.tolist()
    if isinstance(value, numbers.Real):
        yield path, float(value)
    elif depth and isinstance(value, Mapping | list | tuple):
        for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            if isinstance(key, str | int) and key != "params":
                yield from _numbers_in(member, f"{path}/{key}", depth - 1)


def _judge(optimizer: Optimizer, device: torch.device) -> Verdict:
    trace = Trace()
    shape_reads = _ShapeReads(trace)
    usual = _Trial(optimizer, device, "usual", (trace, shape_reads))
    if not all(move.any() for move in usual.moves):
        return Verdict(Need.EVERYTHING, "a copy of it does not update its own tensors")
    if trace.communicates:
        return Verdict(Need.EVERYTHING, "its step communicates with other ranks")
    if trace.is_random:
        return Verdict(Need.EVERYTHING, "its step draws random numbers")
    if trace.has_coupled:
        return Verdict(Need.EVERYTHING, "its step combines several parameters")

    # With no traced write, a kernel that torch does not know of has done the work.
    reason = f"its step runs {trace.mixed_by}" if trace.mixed_by else shape_reads.reason
    if not reason and not all(map(trace.has_written, usual.subjects)):
        reason = "its step runs a kernel of its own"
    if not reason:
        with suppress(Exception):
            if usual.agrees_with(_Trial(optimizer, device, "absent"), attributes=False):
                return Verdict(Need.ELEMENTS)
        reason = "its step depends on which tensors are in its groups"

    # Numbers in Python cannot be traced, so see whether the other parameters make any difference.
    for others in ("idle", "loud"):
        if not usual.agrees_with(_Trial(optimizer, device, others), attributes=True):
            return Verdict(Need.EVERYTHING, "its step, or what it records, combines parameters")
    return Verdict(Need.TENSORS, reason)


class _Trial:
    """A twin's steps on two tensors for each kind of parameter: a subject, and one other.

    The others are "usual", "loud" with huge gradients, "idle" with no values, or "absent".
    """

    def __init__(
        self,
        optimizer: Optimizer,
        device: torch.device,
        others: str,
        watchers: "tuple[Trace, _ShapeReads] | None" = None,
    ) -> None:
        self._watchers = watchers
        self._samples: dict[torch.Tensor, torch.Tensor] = {}
        subjects, groups = [], []
        with on_trial():
            for group, parameters in _kinds_of_group(optimizer):
                tensors = []
                for parameter in parameters:
                    dimensions = parameter.dim()
                    given = samples(_SHAPES.get(dimensions, small_shape(dimensions)), device)
                    if others == "idle":
                        tensors.append(given.new_empty(0))
                    elif others != "absent":
                        tensors.append(self._add(parameter, given.flip(0), others == "loud"))
                    subjects.append(self._add(parameter, given))
                    tensors.append(subjects[-1])
                groups.append({**group, "params": tensors})
            self._twin = twin_for_trial(optimizer, groups)
            self._run()
            self.moves = [tensor - self._samples[tensor][0] for tensor in subjects]
        self.subjects = subjects

    def agrees_with(self, other: "_Trial", attributes: bool) -> bool:
        """Whether the subjects moved alike, and what belongs to no parameter is the same."""
        pairs = zip(self.moves, other.moves, strict=True)
        gaps = ((a.nan_to_num() - b.nan_to_num(), a.nan_to_num()) for a, b in pairs)
        is_close = all(gap.norm() <= 1e-5 * move.norm() for gap, move in gaps)
        return is_close and self._records(attributes) == other._records(attributes)

    def _records(self, attributes: bool) -> str:
        twin = self._twin.optimizer
        kept = vars(twin) if attributes else [twin.param_groups, twin.state]
        return str(list(_numbers_in(kept)))

    def _add(
        self, parameter: torch.Tensor, given: torch.Tensor, is_loud: bool = False
    ) -> torch.Tensor:
        tensor = given[0].clone()
        vars(tensor).update(vars(parameter))
        self._samples[tensor] = given * 1e6 if is_loud else given
        return tensor

    def _run(self) -> None:
        """A few steps as they come, and a few more as if the run were old."""
        twin = self._twin.optimizer
        for step in range(1, _YOUNG_STEPS):
            self._step(step)
        holders: list[Any] = [vars(twin), twin.state, *twin.param_groups]
        holders += [state for state in twin.state.values() if isinstance(state, dict)]
        before = {(id(h), key): count for h in holders for key, count in _counts_in(h)}
        self._step(_YOUNG_STEPS)
        for holder in holders:
            for key, count in list(_counts_in(holder)):
                if before.get((id(holder), key)) == count - 1:
                    holder[key] = holder[key] * 0 + _OLD_AGE - _OLD_STEPS + 1
        with suppress(Exception):  # it may keep a list that should be as long as its count
            for step in range(_OLD_STEPS):
                self._step(_YOUNG_STEPS + 1 + step)

    def _step(self, step: int) -> None:
        trace, shape_reads = self._watchers or (None, None)
        for tensor, given in self._samples.items():
            tensor.grad = given[step].clone()
            if trace:
                trace.follow(id(tensor), [tensor, tensor.grad])
        with shape_reads or nullcontext(), trace or nullcontext():
            self._twin.step()


class _ShapeReads(TorchFunctionMode):
    """A watch for an optimizer's own questions about a tensor, which a slice answers otherwise."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.reason = ""
        self._trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := name_of(func)) in _NOT_ONE_ELEMENT and self._trace.follows(args[0]):
            caller: Any = sys._getframe(1)
            while caller.f_globals.get("__name__") in ("torch.overrides", "torch._tensor"):
                caller = caller.f_back
            module = caller.f_globals.get("__name__", "")
            if not module.startswith(("torch.", "anyzero.optim.probe")):
                self.reason = self.reason or f"its step uses a tensor's {name}"
        return func(*args, **(kwargs or {}))


def _kinds_of_group(optimizer: Optimizer) -> list[tuple[dict[str, Any], list[torch.Tensor]]]:
    """One of each set of groups that differ only in their rates, and each kind of its tensors."""
    kinds: dict[str, tuple[dict[str, Any], dict[Any, torch.Tensor]]] = {}
    for group in optimizer.param_groups:
        switches = {
            key: bool(value) if isinstance(value, float) else value
            for key, value in group.items()
            if isinstance(value, str | int | float | None)
        }
        _, parameters = kinds.setdefault(str([list(group), switches]), (group, {}))
        for parameter in group["params"]:
            marks = [k for k, v in vars(parameter).items() if v is True and not k.startswith("_")]
            if parameter.requires_grad:
                parameters.setdefault((parameter.dim(), *marks), parameter)
    return [(group, list(parameters.values())) for group, parameters in kinds.values()]


def _counts_in(holder: MutableMapping[Any, Any]) -> Iterator[tuple[Any, float]]:
    """The entries that are single numbers, as a count of steps is."""
    for key, value in holder.items():
        is_single = isinstance(value, torch.Tensor) and value.numel() == 1
        if is_single or type(value) in (int, float):
            yield key, float(value)


def _reason(error: Exception) -> str:
    if isinstance(error, KeyError):
        return "it needs state that it made for the parameters when it was built"
    return str(error).rstrip(".")
