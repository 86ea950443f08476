"""Which flats ZeRO++ sends encoded, and in which formats."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from anyzero.errors import warn
from anyzero.hal.ops import BlockFormat
from anyzero.hal.ops.checks import FLOATS
from anyzero.mesh.axes import MeshShape
from anyzero.mesh.param_spec import Distribution
from anyzero.zero.plan.blocks import BLOCK_SIZE
from anyzero.zero.plan.layout import Layout
from anyzero.zero.plan.policy import Policy

WEIGHTS, GRADIENTS = BlockFormat("int8", BLOCK_SIZE), BlockFormat("int4", BLOCK_SIZE)
ERRORS = BlockFormat("int8", BLOCK_SIZE)
"""That in which LoCo keeps the gradients' rounding errors."""


class Rounds(NamedTuple):
    """Which of a flat's values are rounded, because they travel encoded."""

    weights: bool = False
    gradients: bool = False


EXACT = Rounds()


def rounds_of(
    parameters: Iterable[torch.Tensor],
    dtype: torch.dtype,
    distribution: Distribution,
    policy: Policy,
    mesh: MeshShape,
    trainable: bool,
    unit: int | None,
) -> Rounds:
    """For a flat of those parameters. One that has no `unit` is resident."""
    zero = policy.config.zero_optimization
    if not (zero.rounds_weights or zero.zero_quantized_gradients):
        return EXACT
    is_sent = mesh.size_of(distribution.shard_axes) > 1
    # A weight that is already quantised may have its codes in a float's bytes, but says so.
    if not (is_sent and dtype in FLOATS and all(p.is_floating_point() for p in parameters)):
        return EXACT
    # At stage 3 the resident parameters are the small ones, which are not worth their rounding.
    is_gathered = unit is not None if policy.shards_weights else trainable
    # Ranks that each work out the same gradient may differ in its last digit. Rounding would
    # magnify that, and their copies of the weights would drift apart.
    is_duplicated = mesh.size_of(distribution.duplicate_axes) > 1
    return Rounds(
        weights=zero.rounds_weights and policy.shards_optimizer and is_gathered,
        gradients=zero.zero_quantized_gradients and trainable and not is_duplicated,
    )


def error_bytes(layout: Layout, group_size: int, policy: Policy) -> int:
    """What LoCo keeps on each rank: for each hop, the last step's error and the next one."""
    if policy.config.zero_optimization.zeropp_loco_param is None:
        return 0
    length, sum_length = layout.size, layout.size // group_size
    if not policy.shards_optimizer or layout.shard_size < sum_length < layout.size:
        length += sum_length  # a second hop sends the first one's sum
    return 2 * ERRORS.nbytes(length)


def warn_if_nothing_is_rounded(policy: Policy, flats: Sequence[Rounds]) -> None:
    zero = policy.config.zero_optimization
    if zero.rounds_weights and not any(flat.weights for flat in flats):
        warn(
            "zero_quantized_weights has no effect, because this job sends no weights that it could "
            "round. They have only one rank, or are all below stage3_param_persistence_threshold, "
            "or are not in fp32, bf16 or fp16."
        )
    if zero.zero_quantized_gradients and not any(flat.gradients for flat in flats):
        warn(
            "zero_quantized_gradients has no effect, because this job sends no gradients that it "
            "could round. It trains nothing, or has one data-parallel rank, or is not in fp32, "
            "bf16 or fp16."
        )
