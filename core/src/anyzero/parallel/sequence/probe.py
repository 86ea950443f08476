"""Test whether a module treats each token by itself, by running it on a few tokens.

The survey only reads names, which is enough for transformers' own models. Code from anywhere else
may mix tokens in any way, so it is also probed: if its input's tokens are rearranged, its output's
must be rearranged alike. Attention, which may mix them, is replaced by a function that does not.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import Any

import torch
from torch import nn

from anyzero._torch_private import map_tensors, never_compiled
from anyzero.errors import AnyzeroError, warn
from anyzero.hal.accelerator import get_accelerator
from anyzero.parallel.sequence._torch_private import tree_leaves
from anyzero.parallel.sequence.attention import KEYWORD, UNMIXED

# Relative differences. An FP8 layer's scale depends on all its tokens, so in a 16-bit model only a
# large difference is proof.
_ROUNDING_IN_32_BITS, _ROUNDING_IN_16_BITS, _ROUNDING_IN_FP8 = 2e-3, 3e-2, 0.2
_ALIKE, _UNKNOWN, _MIXED = range(3)


@never_compiled
def require_no_mixing(
    module: nn.Module,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    samples: int,
    length: int,
) -> None:
    """Probe `forward` with arguments like those of a call on `samples` slices of that `length`.

    Activations are replaced by seeded values, so the ranks come to the same verdict.
    """
    try:
        with _without_traces(module):
            # transformers collects outputs in a context variable, which must not get these.
            verdict = Context().run(_judge, forward, args, kwargs, samples, length)
    except Exception:  # the module's own code, on arguments that it may not expect
        verdict = _UNKNOWN
    if verdict == _MIXED:
        raise AnyzeroError(
            f"{type(module).__name__} mixes tokens outside attention, or depends on their place in "
            "the tensor, so it would be wrong on a slice. For long sequences, use tensor "
            "parallelism, tiled computation or activation checkpointing instead."
        )
    if verdict == _UNKNOWN:
        warn(
            f"Sequence parallelism could not confirm that {type(module).__name__} treats each "
            "token by itself outside attention. If it does not, it will train wrongly."
        )


def _judge(
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    samples: int,
    length: int,
) -> int:
    count = 17 if length == 16 else 16  # so that a tensor that is left uncut cannot fit by chance
    stand_ins = {KEYWORD: UNMIXED, "attention_mask": None}
    kwargs = kwargs | {name: stand_ins[name] for name in stand_ins.keys() & kwargs.keys()}

    def is_per_token(x: object) -> bool:
        if not isinstance(x, torch.Tensor) or x.dim() < 2 + x.is_floating_point():
            return False
        return len(x) in (1, samples) and x.size(1) == length

    def run_on(order: list[int]) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(0)

        def rearranged(x: torch.Tensor) -> torch.Tensor:
            if not is_per_token(x):
                return x
            if not x.is_floating_point():
                return x[:1, [index % length for index in order]]
            values = torch.randn(1, count, *x.shape[2:], generator=generator, device="cpu")
            return values[:, order].to(x)

        new_args, new_kwargs = map_tensors(rearranged, (args, kwargs))
        outputs = filter(torch.is_tensor, tree_leaves(forward(*new_args, **new_kwargs)))
        return [x for x in outputs if x.is_floating_point() and x.shape[:2] == (1, count)]

    if not any(map(is_per_token, tree_leaves((args, kwargs)))):
        return _ALIKE  # an expert, say, which does not know where its tokens came from
    # Backwards, and with every fourth token in place of the others. The shapes stay the same, and
    # so do the kernels and their rounding.
    order = [index // 4 * 4 for index in reversed(range(count))]
    pairs = zip(run_on(list(range(count))), run_on(order), strict=True)
    return max((_compare(first[:, order], second) for first, second in pairs), default=_ALIKE)


def _compare(expected: torch.Tensor, found: torch.Tensor) -> int:
    """By the median token, since rounding may send a few to other experts."""
    wanted, got = (x.float().reshape(x.size(1), -1) for x in (expected, found))
    sizes = wanted.norm(dim=1).clamp(min=1e-20)
    difference = ((got - wanted).norm(dim=1) / sizes).median().item()
    if found.element_size() > 2 and not torch.is_autocast_enabled(found.device.type):
        return _MIXED if difference > _ROUNDING_IN_32_BITS else _ALIKE
    if difference > _ROUNDING_IN_FP8:
        return _MIXED
    return _UNKNOWN if difference > _ROUNDING_IN_16_BITS else _ALIKE


@contextmanager
def _without_traces(module: nn.Module) -> Iterator[None]:
    """The body runs in evaluation mode, with no graph, and leaves the random stream as it was."""
    accelerator = get_accelerator()
    state, training = accelerator.get_rng_state(), [m for m in module.modules() if m.training]
    for each in training:
        each.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        accelerator.set_rng_state(state)
        for each in training:
            each.training = True
