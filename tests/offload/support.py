"""Configs that offload, and chunks so small that a small model has many."""

from dataclasses import dataclass, field

from anyzero.zero.offload import staging
from tests.support.parity import Recipe


@dataclass(frozen=True)
class Offloading(Recipe):
    offload: dict = field(default_factory=dict)

    def config(self, stage):
        config = super().config(stage)
        config["zero_optimization"] |= self.offload
        return config


def tiers(optimizer, weights, folder, **optimizer_settings):
    return {
        "offload_optimizer": {"device": optimizer, "nvme_path": str(folder), **optimizer_settings},
        "offload_param": {"device": weights, "nvme_path": str(folder)},
    }


def use_small_chunks():
    staging.CHUNK = 304
