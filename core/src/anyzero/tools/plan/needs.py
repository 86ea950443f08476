"""The bytes that one rank will need, from the blueprint that its engine would follow."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import nn

from anyzero.config import parse_config
from anyzero.tools.plan.buffers import ring_bytes, staging_bytes
from anyzero.tools.plan.working import peak_of_backward, peak_of_reference_step
from anyzero.zero.offload.places import Place
from anyzero.zero.plan.blueprint import Blueprint
from anyzero.zero.plan.policy import Policy


@dataclass(frozen=True)
class Needs:
    state: Counter[Place]
    """Weights, gradients and optimizer state."""
    working: int
    """On the device at the peak: mostly gathered weights, and gradients yet to be reduced."""
    buffers: int
    """In host memory: the ring, and the other buffers that offloaded state passes through."""
    device_is_host: bool

    @property
    def device(self) -> int:
        return self.state[Place.DEVICE] + self.working + self.buffers * self.device_is_host

    @property
    def host(self) -> int:
        return 0 if self.device_is_host else self.state[Place.HOST] + self.buffers

    @property
    def disk(self) -> int:
        return self.state[Place.DISK]


def needs_of(
    model: nn.Module,
    config: dict[str, Any],
    state_tensors: int,
    ranks: int,
    *,
    device_is_host: bool = False,
    overlaps: bool = True,
    has_kernels: bool = True,
) -> Needs:
    """`overlaps` is whether collectives run beside compute, as all but shared memory's do."""
    policy = Policy(parse_config(config), config["gradient_accumulation_steps"], device_is_host)
    blueprint = Blueprint(model, {p for p in model.parameters() if p.requires_grad}, policy, ranks)
    in_step = 0 if has_kernels else peak_of_reference_step(blueprint, state_tensors)
    return Needs(
        blueprint.bytes_per_rank(state_tensors),
        max(peak_of_backward(blueprint, model, overlaps), in_step),
        ring_bytes(blueprint, state_tensors) + staging_bytes(blueprint),
        device_is_host,
    )
