"""What must hold before state can be offloaded."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from anyzero.errors import warn
from anyzero.hal.accelerator import Accelerator
from anyzero.hal.host import this_host
from anyzero.mesh.coordinator import Coordinator
from anyzero.optim.rules.formulas import formula_of
from anyzero.optim.rules.kernels import Kernels
from anyzero.zero.offload.arrays import in_whole_pages
from anyzero.zero.offload.folders import check_folder, disk_of, refusing_folder
from anyzero.zero.offload.places import Place
from anyzero.zero.offload.tiers import Tier, Tiers
from anyzero.zero.plan.blueprint import Blueprint
from anyzero.zero.plan.policy import Policy


def suited_to(policy: Policy, optimizer: Optimizer | None) -> Policy:
    if not optimizer or formula_of(optimizer):
        return policy
    if policy.optimizer_place is Place.DISK:
        warn(
            f"This {type(optimizer).__name__} has no fused op, so its state cannot go in files, "
            "and stays in host memory. Adam, AdamW, Lion, Adagrad and SGD have one."
        )
    return replace(policy, can_step_in_chunks=False)


class _Claim(NamedTuple):
    """The space that one of the config's offload sections needs in its folder, for one rank."""

    key: str
    tier: Tier
    bytes_of_values: int
    bytes_in_file: int


def claim_tiers(
    blueprint: Blueprint, kernels: Kernels, coordinator: Coordinator, accelerator: Accelerator
) -> Tiers:
    """Tiers that hold all the disk's space that the blueprint needs. Collective.

    The space is taken before the model is touched, so a disk that fills cannot leave it half moved.
    """
    config, device = blueprint.policy.config, torch.device(accelerator.current_device_name())
    tiers = Tiers(config.parameter_offload, config.optimizer_offload, accelerator, device)
    tiers.reads_ahead = not any(flat.trainable for flat in blueprint.flats)
    state_tensors = len(kernels.step.state_names) if kernels.step else 0
    claims = [
        _claim_of("offload_param", tiers.weights, blueprint.weight_bytes),
        _claim_of(
            "offload_optimizer", tiers.optimizer, partial(blueprint.training_bytes, state_tensors)
        ),
    ]
    if claims := [claim for claim in claims if claim.bytes_in_file]:
        _take_space(claims, coordinator)
    return tiers


def _claim_of(section: str, tier: Tier, count_bytes: Callable[..., Counter[Place]]) -> _Claim:
    values, file = count_bytes(), count_bytes(padded=in_whole_pages)
    return _Claim(f"zero_optimization.{section}", tier, values[Place.DISK], file[Place.DISK])


def _take_space(claims: list[_Claim], coordinator: Coordinator) -> None:
    machine = this_host().machine
    neighbours = coordinator.exchange(machine).count(machine)
    values, files = Counter[int](), Counter[int]()
    with coordinator.failing_together():  # first a look, so that a hopeless job fills no disk
        for claim in claims:
            values[disk_of(claim.tier.folder)] += neighbours * claim.bytes_of_values
            files[disk_of(claim.tier.folder)] += neighbours * claim.bytes_in_file
        for key, tier, _, _ in claims:
            check_folder(key, tier.folder, values[disk_of(tier.folder)])
    with ExitStack() as unless_all_succeed:
        with coordinator.failing_together():
            for key, tier, _, nbytes in claims:
                unless_all_succeed.callback(tier.close)
                with refusing_folder(key, tier.folder, f"{files[disk_of(tier.folder)]:,} bytes"):
                    tier.claim(nbytes)
        unless_all_succeed.pop_all()
