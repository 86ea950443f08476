"""What a 1-bit optimizer takes on each rank besides its state, worked out from a blueprint."""

import torch

from anyzero.config import Config
from anyzero.optim.one_bit.signs import in_blocks
from anyzero.zero.plan.blueprint import Blueprint
from anyzero.zero.plan.encodings import ERRORS

_COPIES_OF_A_FLAT = 7
"""Two are under way, each with its values and their roots, and a parameter has temporaries."""


def is_named_in(config: Config) -> bool:
    name = (config.optimizer.type or "").strip().lower()
    return name in ("onebitadam", "zerooneadam", "onebitlamb")


def error_bytes(blueprint: Blueprint, ranks: int) -> int:
    """There are errors for all of a flat and for the rank's share of its sum, old ones and new."""
    layouts = [in_blocks(flat.layout, ranks) for flat in blueprint.flats if flat.trainable]
    return 2 * sum(ERRORS.nbytes(x.size + x.shard_size) for x in layouts) if ranks > 1 else 0


def peak_of_step(blueprint: Blueprint) -> int:
    """The gradients in fp32, where they are not that already, and the flats that are under way."""
    flats, policy = [flat for flat in blueprint.flats if flat.trainable], blueprint.policy
    widened = (f.layout.size for f in flats if policy.reduction_dtype(f.dtype) != f.exact_dtype)
    largest = max((flat.layout.size for flat in flats), default=0)
    return (sum(widened) + _COPIES_OF_A_FLAT * largest) * torch.float32.itemsize
