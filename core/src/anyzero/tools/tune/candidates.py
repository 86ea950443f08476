"""The settings that a trial can change, and the config keys that say them."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

from anyzero.config import BatchSizes, Config

Changes = dict[str, Any]
"""New values by dotted path. `None` removes a key."""

MICRO_BATCH, ACCUMULATION = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
GLOBAL_BATCH = "train_batch_size"
NO_OFFLOAD = "none"

_ZERO = "zero_optimization."
_OLD_KEYS = ("cpu_offload", "cpu_offload_param", "cpu_offload_params", "mics_shard_size")


class Layout(NamedTuple):
    """How a job's state is spread over the ranks and their memories."""

    stage: int
    optimizer: str = NO_OFFLOAD
    """Where it is offloaded to, as in the config. The same goes for `weights`."""
    weights: str = NO_OFFLOAD
    hpz: int = 1
    tp: int = 1
    sp: int = 1
    ep: int = 1

    @staticmethod
    def of(config: Config) -> "Layout":
        zero, sizes = config.zero_optimization, config.parallel_sizes
        places = config.optimizer_offload.device, config.parameter_offload.device
        mesh = (sizes.get(axis, 1) for axis in ("tp", "sp", "ep"))
        return Layout(zero.stage, *places, zero.group_size or 1, *mesh)

    @property
    def offload(self) -> tuple[str, str]:
        return self.optimizer, self.weights

    @property
    def mesh(self) -> dict[str, int]:
        """The axes along which it splits the model."""
        sizes = {"tp": self.tp, "sp": self.sp, "ep": self.ep}
        return {axis: size for axis, size in sizes.items() if size > 1}

    def changes_from(self, given: "Layout", nvme_path: str | None) -> Changes:
        changes: Changes = {}
        if (self.stage, self.offload, self.hpz) != (given.stage, given.offload, given.hpz):
            # All are written, since a key that had no effect at one stage may have at another.
            changes = dict.fromkeys(_ZERO + key for key in _OLD_KEYS)
            changes[f"{_ZERO}stage"] = self.stage
            changes[f"{_ZERO}zero_hpz_partition_size"] = self.hpz if self.hpz > 1 else None
            for key, place in zip(("optimizer", "param"), self.offload, strict=True):
                section = f"{_ZERO}offload_{key}"
                changes |= {section: None} if place == NO_OFFLOAD else {f"{section}.device": place}
                if place == "nvme":
                    changes[f"{section}.nvme_path"] = nvme_path
        if (self.stage == 3 or self.mesh) and not (given.stage == 3 or given.mesh):
            # Or a client that saved the whole model before would now save no weights.
            changes[f"{_ZERO}stage3_gather_16bit_weights_on_model_save"] = True
        if self.tp != given.tp:
            changes["tensor_parallel.autotp_size"] = self.tp
        if self.sp != given.sp:
            changes["sequence_parallel_size"] = self.sp
        if self.ep != given.ep:
            changes["expert_parallel.autoep_size"] = self.ep
            changes["expert_parallel.enabled"] = self.ep > 1
        return changes


class Candidate(NamedTuple):
    """One way to run the job."""

    layout: Layout
    micro_batch: int
    accumulation: int
    recompute: bool

    @staticmethod
    def of(config: Config, sizes: BatchSizes) -> "Candidate":
        recompute = config.activation_checkpointing.recompute_blocks
        return Candidate(Layout.of(config), sizes.micro, sizes.accumulation_steps, recompute)

    @property
    def batch(self) -> tuple[int, int]:
        return self.micro_batch, self.accumulation

    @property
    def choices(self) -> dict[str, object]:
        """Its settings, under the names that `--keep` and the messages have for them."""
        layout = self.layout
        return {
            "stage": (layout.stage, layout.hpz),
            "offload": layout.offload,
            "micro-batch": self.micro_batch,
            "accumulation": self.accumulation,
            "recomputation": self.recompute,
            "mesh": (layout.tp, layout.sp, layout.ep),
        }

    def changes_from(self, given: "Candidate", nvme_path: str | None) -> Changes:
        changes = self.layout.changes_from(given.layout, nvme_path)
        if self.batch != given.batch:
            changes |= {MICRO_BATCH: self.micro_batch, ACCUMULATION: self.accumulation}
        if self.recompute != given.recompute:
            changes["activation_checkpointing.recompute_blocks"] = self.recompute
        return changes


def changed(document: Mapping[str, Any], changes: Changes) -> dict[str, Any]:
    """A copy of the config with the changes."""
    result = dict(document)
    for path, value in changes.items():
        *parents, key = path.split(".")
        section = result
        for name in parents:
            inner = section.get(name)
            if value is None and not isinstance(inner, Mapping):
                break
            section[name] = dict(inner) if isinstance(inner, Mapping) else {}
            section = section[name]
        else:
            if value is None:
                section.pop(key, None)
            else:
                section[key] = deepcopy(value)
    return result
