"""Whether the weights are sharded within groups of ranks, as the config may ask."""

from dataclasses import replace

import torch.distributed as dist

from anyzero.errors import ConfigError, warn
from anyzero.zero.offload.places import Place
from anyzero.zero.plan.policy import Policy

_KEYS = "zero_hpz_partition_size or mics_shard_size"


def with_groups(policy: Policy, ranks: int) -> Policy:
    size = policy.config.zero_optimization.group_size
    if size is None or size >= ranks:
        return policy
    if ranks % size:
        raise ConfigError(
            f"{_KEYS} is {size}, which does not divide the {ranks} ranks into equal groups. "
            "Set it to the number of ranks on a host."
        )
    # Only all ranks together can make process groups, and copies off the device would save nothing.
    if ranks < dist.get_world_size() or policy.weights_place is not Place.DEVICE:
        warn(f"{_KEYS} has no effect with offload_param, or with a process_group of some ranks.")
        return policy
    return replace(policy, group_size=size)
