"""The hardware that a plan is for: what the user gave, and this machine's for the rest."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import ByteSize, TypeAdapter

from anyzero.errors import ConfigError
from anyzero.hal.accelerator import get_accelerator, get_host_accelerator
from anyzero.hal.ops import AdamBuilder
from anyzero.tools.plan.needs import GPU_SIZES, HOST_SIZES, BackendSizes, Needs

_USUAL_RANKS_PER_HOST = 8


@dataclass(frozen=True)
class Machine:
    """The ranks, memory and disk that a plan is for."""

    ranks: int
    ranks_per_host: int
    device_memory: int | None
    """`None` where the host is the device."""
    host_memory: int
    nvme_path: Path | None
    nvme_space: int
    best_dtype: str
    has_kernels: bool
    sizes: BackendSizes = HOST_SIZES

    @property
    def device_is_host(self) -> bool:
        return self.device_memory is None

    @property
    def overlaps(self) -> bool:
        return not self.device_is_host or self.ranks > self.ranks_per_host

    def shortages(self, needs: Needs) -> dict[str, int]:
        """What there is too little of, with how much there must be in a device or a host."""
        in_host = needs.device if self.device_is_host else needs.host
        amounts = {
            "device memory": (needs.device, self.device_memory),
            "host memory": (in_host * self.ranks_per_host, self.host_memory),
            "NVMe space": (needs.disk * self.ranks_per_host, self.nvme_space),
        }
        return {
            name: needed
            for name, (needed, present) in amounts.items()
            if present is not None and needed > present
        }

    @property
    def memory_of_rank(self) -> int:
        """Its device's, or on the CPU its share of the host's."""
        return self.device_memory or self.host_memory // self.ranks_per_host

    def show_ranks(self) -> str:
        ranks = f"{self.ranks:,}, with {self.ranks_per_host:,} on each host"
        return f"Ranks:  {1 if self.ranks == 1 else ranks}"

    def __str__(self) -> str:
        device = "the CPU, so the host's memory is the device's"
        disk = f"{show_size(self.nvme_space)} in {self.nvme_path}"
        return (
            f"{self.show_ranks()}\n"
            f"Device: {show_size(self.device_memory) if self.device_memory else device}\n"
            f"Host:   {show_size(self.host_memory)}, which its ranks share\n"
            f"NVMe:   {disk if self.nvme_path else 'none; --nvme-path names a folder'}"
        )


def describe_machine(
    ranks: int | None,
    ranks_per_host: int | None,
    device_memory: str | None,
    host_memory: str | None,
    nvme_path: Path | None,
    nvme_space: str | None,
) -> Machine:
    """Given `device_memory`, it has devices of that size, even if this machine has none."""
    device, dtype = parse_size(device_memory, "--device-memory"), "bf16"
    accelerator = get_accelerator()
    ranks = ranks or ranks_per_host or max(1, accelerator.device_count())
    usual, has_kernels = _USUAL_RANKS_PER_HOST, True
    if device is None:
        builder = accelerator.create_op_builder(AdamBuilder.__name__)
        has_kernels = builder is not None and not builder.incompatibility()
        dtype = "bf16" if accelerator.preferred_dtype() == torch.bfloat16 else "fp32"
        if accelerator.device_type == "cpu":
            usual = ranks
        else:
            device, usual = accelerator.total_memory(), accelerator.device_count()
    sizes = BackendSizes(accelerator.default_bucket_size(), accelerator.default_prefetch_size())
    if device_memory and accelerator.device_type == "cpu":
        sizes = GPU_SIZES
    if ranks_per_host and ranks_per_host > ranks:
        raise ConfigError(f"--ranks-per-host is {ranks_per_host}, but --ranks is only {ranks}.")
    if nvme_space and not nvme_path:
        raise ConfigError("--nvme-space needs --nvme-path, which is the folder for the config.")
    folder = nvme_path.absolute() if nvme_path else None
    return Machine(
        ranks,
        ranks_per_host or min(ranks, usual),
        device,
        parse_size(host_memory, "--host-memory") or get_host_accelerator().total_memory(),
        folder,
        parse_size(nvme_space, "--nvme-space") or (_free_bytes(folder) if folder else 0),
        dtype,
        has_kernels,
        sizes,
    )


def show_size(nbytes: float) -> str:
    return ByteSize(nbytes).human_readable(separator=" ") if nbytes else "-"


def parse_size(text: str | None, option: str) -> int | None:
    if text is None:
        return None
    try:
        size = TypeAdapter(ByteSize).validate_python(text)
    except (ValueError, OverflowError):
        size = ByteSize(0)
    if not 1 << 20 <= size <= 1 << 60:
        raise ConfigError(
            f"{option} is {text!r}. Give a size from 1MiB to 1EiB with its unit, as 80GiB or 24GB."
        )
    return int(size)


def _free_bytes(folder: Path) -> int:
    """The engine will make a folder that is missing."""
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir():
        raise ConfigError(f"--nvme-path must be a folder, but {nearest} is a file.")
    return shutil.disk_usage(nearest).free
