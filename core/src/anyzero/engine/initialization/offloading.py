"""What must hold before state can be offloaded."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from torch.optim import Optimizer

from anyzero.errors import warn
from anyzero.hal.host import this_host
from anyzero.mesh.coordinator import Coordinator
from anyzero.optim.rules.formulas import formula_of
from anyzero.optim.rules.kernels import Kernels
from anyzero.zero.offload.folders import check_folder, disk_of
from anyzero.zero.offload.places import Place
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


def check_folders(blueprint: Blueprint, kernels: Kernels, coordinator: Coordinator) -> None:
    """Raise unless the folders have room for all the ranks of each host. Collective."""
    config = blueprint.policy.config
    state_tensors = len(kernels.step.state_names) if kernels.step else 0
    wanted = {
        "offload_param": (config.parameter_offload, blueprint.weight_bytes()),
        "offload_optimizer": (config.optimizer_offload, blueprint.training_bytes(state_tensors)),
    }
    folders = {
        key: Path(s.nvme_path or "") for key, (s, size) in wanted.items() if size[Place.DISK]
    }
    if not folders:
        return
    machine = this_host().machine
    neighbours = coordinator.exchange(machine).count(machine)
    with coordinator.failing_together():
        needed = Counter[int]()
        for key, folder in folders.items():
            needed[disk_of(folder)] += neighbours * wanted[key][1][Place.DISK]
        for key, folder in folders.items():
            check_folder(f"zero_optimization.{key}", folder, needed[disk_of(folder)])
