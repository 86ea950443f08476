"""What must hold before state can be offloaded."""

import socket
from collections import Counter
from dataclasses import replace
from pathlib import Path

from torch.optim import Optimizer

from anyzero.errors import warn
from anyzero.optim.rules.formulas import formula_of
from anyzero.optim.rules.kernels import Kernels
from anyzero.zero.consensus import failing_together
from anyzero.zero.offload.folders import check_folder, disk_of
from anyzero.zero.offload.places import Place
from anyzero.zero.plan.blueprint import Blueprint
from anyzero.zero.plan.policy import Policy
from anyzero.zero.transport import Transport


def suited_to(policy: Policy, optimizer: Optimizer | None) -> Policy:
    if not optimizer or formula_of(optimizer):
        return policy
    if policy.optimizer_place is Place.DISK:
        warn(
            f"This {type(optimizer).__name__} has no fused op, so its state cannot go in files, "
            "and stays in host memory. Adam, AdamW, Lion, Adagrad and SGD have one."
        )
    return replace(policy, can_stream_optimizer=False)


def check_folders(blueprint: Blueprint, kernels: Kernels, transport: Transport) -> None:
    """Collective."""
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
    neighbours = transport.exchange(socket.gethostname()).count(socket.gethostname())
    with failing_together(transport):
        needed = Counter[int]()
        for key, folder in folders.items():
            needed[disk_of(folder)] += neighbours * wanted[key][1][Place.DISK]
        for key, folder in folders.items():
            check_folder(f"zero_optimization.{key}", folder, needed[disk_of(folder)])
