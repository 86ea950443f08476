"""Test whether a module treats each token by itself, by running it on a few tokens.

The survey only reads names, which is enough for transformers' own models. Code from anywhere else
may mix tokens in any way, so it is also probed: if its input's tokens are rearranged, its output's
must be rearranged alike. Attention, which may mix them, is replaced by a function that does not.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import nn

from anyzero._torch_private import map_tensors, never_compiled
from anyzero.errors import AnyzeroError, warn
from anyzero.hal.accelerator import get_accelerator
from anyzero.parallel.sequence._torch_private import tree_leaves
from anyzero.parallel.sequence.adapters import attach_call
from anyzero.parallel.sequence.attention import KEYWORD, UNMIXED
from anyzero.parallel.sequence.probe_modes import WithoutNoise, WithoutZeroWeights

# Relative differences. An FP8 layer's scale depends on all its tokens, so in a 16-bit model only a
# large difference is proof.
_ROUNDING_IN_32_BITS, _ROUNDING_IN_16_BITS, _ROUNDING_IN_FP8 = 2e-3, 3e-2, 0.2
_LARGEST_STATISTIC = 1 << 20  # a buffer with more elements is a table or a frozen weight


class _Verdict(IntEnum):
    """Of several, the highest holds."""

    SEPARATE = 0
    UNKNOWN = 1
    MIXED = 2


@dataclass(frozen=True)
class SeenCall:
    """A call of a module's forward, on `samples` slices of that `length`."""

    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    samples: int
    length: int

    def is_per_token(self, x: object) -> bool:
        if not isinstance(x, torch.Tensor) or x.dim() < 2 + x.is_floating_point():
            return False
        return len(x) in (1, self.samples) and x.size(1) == self.length


@never_compiled
def require_no_mixing(module: nn.Module, call: SeenCall) -> None:
    """Probe the module, in training or in evaluation as it now is, with arguments like the call's.

    Activations are replaced by seeded values, so the ranks come to the same verdict.
    """
    if not any(map(call.is_per_token, tree_leaves((call.args, call.kwargs)))):
        return  # an expert, say, which does not know where its tokens came from
    verdict = _judge(module, call)
    if verdict is _Verdict.UNKNOWN and module.training:  # its noise may be of an unknown kind
        with _in_evaluation(module):
            verdict = max(verdict, _judge(module, call))
    if verdict is _Verdict.MIXED:
        raise AnyzeroError(
            f"{type(module).__name__} mixes tokens outside attention, or depends on their place in "
            "the tensor, so it would be wrong on a slice. For long sequences, use tensor "
            "parallelism, tiled computation or activation checkpointing instead."
        )
    if verdict is _Verdict.UNKNOWN:
        warn(
            f"Sequence parallelism could not confirm that {type(module).__name__} treats each "
            "token by itself outside attention. If it does not, it will train wrongly."
        )


def _judge(module: nn.Module, call: SeenCall) -> _Verdict:
    count = 17 if call.length == 16 else 16  # so that a tensor left uncut cannot fit by chance
    in_order = list(range(count))
    # Backwards, and with every fourth token in place of the others. The shapes stay the same, and
    # so do the kernels and their rounding.
    rearranged = [index // 4 * 4 for index in reversed(in_order)]

    def run(order: list[int], fills_zeros: bool = False) -> list[torch.Tensor]:
        with _state_kept(module):
            # transformers collects outputs in a context variable, which must not get these.
            return Context().run(_outputs_for, call, order, fills_zeros)

    try:
        with _random_streams_kept():
            first = run(in_order)
            if _compare_all(first, run(in_order), in_order) is not _Verdict.SEPARATE:
                return _Verdict.UNKNOWN  # it does not even repeat itself
            # Both ways, since the values that stand in for zeros could drown out the others.
            as_it_is = _compare_all(first, run(rearranged), rearranged)
            if_trained = _compare_all(run(in_order, True), run(rearranged, True), rearranged)
            return max(as_it_is, if_trained)
    except Exception:  # the module's own code, on arguments that it may not expect
        return _Verdict.UNKNOWN


def _outputs_for(call: SeenCall, order: list[int], fills_zeros: bool) -> list[torch.Tensor]:
    """The outputs that have a value for each token, for one sample of made-up tokens."""
    generator = torch.Generator().manual_seed(0)

    def made_up(x: torch.Tensor) -> torch.Tensor:
        if not call.is_per_token(x):
            return x
        if not x.is_floating_point():
            return x[:1, [index % call.length for index in order]]
        values = torch.randn(1, len(order), *x.shape[2:], generator=generator, device="cpu")
        return values[:, order].to(x)

    args, kwargs = map_tensors(made_up, (call.args, call.kwargs))
    stand_ins = {KEYWORD: UNMIXED, "attention_mask": None}
    kwargs |= {name: stand_ins[name] for name in stand_ins.keys() & kwargs.keys()}
    if call.is_per_token(call.kwargs.get("position_ids")):
        attach_call(kwargs["position_ids"], UNMIXED)
    with torch.no_grad(), WithoutNoise(), ExitStack() as stack:
        if fills_zeros:
            stack.enter_context(WithoutZeroWeights())
        result = call.forward(*args, **kwargs)
    outputs = filter(torch.is_tensor, tree_leaves(result))
    return [x for x in outputs if x.is_floating_point() and x.shape[:2] == (1, len(order))]


def _compare_all(
    in_order: list[torch.Tensor], rearranged: list[torch.Tensor], order: list[int]
) -> _Verdict:
    pairs = zip(in_order, rearranged, strict=True)
    return max((_compare(x[:, order], y) for x, y in pairs), default=_Verdict.SEPARATE)


def _compare(expected: torch.Tensor, found: torch.Tensor) -> _Verdict:
    """By the median token, since rounding may send a few to other experts."""
    wanted, got = (x.float().reshape(x.size(1), -1) for x in (expected, found))
    sizes = wanted.norm(dim=1).clamp(min=1e-20)
    difference = ((got - wanted).norm(dim=1) / sizes).median().item()
    is_precise = found.element_size() > 2 and not torch.is_autocast_enabled(found.device.type)
    if difference > (_ROUNDING_IN_32_BITS if is_precise else _ROUNDING_IN_FP8):
        return _Verdict.MIXED
    # A NaN proves nothing, and fails this comparison too.
    return _Verdict.SEPARATE if difference <= _ROUNDING_IN_16_BITS else _Verdict.UNKNOWN


@contextmanager
def _state_kept(module: nn.Module) -> Iterator[None]:
    """A forward may update running statistics, or leave a loss in an attribute for the script."""
    with ExitStack() as undoing:
        for inner in module.modules():
            for name, buffer in list(inner.named_buffers(recurse=False)):
                if buffer.numel() <= _LARGEST_STATISTIC:
                    undoing.callback(setattr, inner, name, buffer)
                    setattr(inner, name, buffer.clone())
            for name, value in list(vars(inner).items()):
                is_state = isinstance(value, torch.Tensor | int | float | tuple | list | None)
                if is_state and not name.startswith("_"):
                    undoing.callback(vars(inner).__setitem__, name, value)
                    vars(inner)[name] = list(value) if type(value) is list else value
        yield


@contextmanager
def _random_streams_kept() -> Iterator[None]:
    accelerator = get_accelerator()
    host, device = torch.get_rng_state(), accelerator.get_rng_state()
    try:
        yield
    finally:
        torch.set_rng_state(host)
        accelerator.set_rng_state(device)


@contextmanager
def _in_evaluation(module: nn.Module) -> Iterator[None]:
    training = [inner for inner in module.modules() if inner.training]
    for inner in training:
        inner.training = False
    try:
        yield
    finally:
        for inner in training:
            inner.training = True
