"""Measure how far each rank's peak memory grows under zero.Init. Each prints a line of JSON.

    torchrun --nproc-per-node 4 --master-addr 127.0.0.1 benchmarks/init_memory.py

The bound is the rank's shard plus the largest module, which is the one with the most bytes in
parameters of its own. A small model is built first, so that imports and start-up are not counted.
The transport's shared memory is, and is also shown apart. It needs Linux.
"""

import argparse
import json

import torch.distributed as dist
from torch import nn

import anyzero
from anyzero.zero.owners import shape_of
from harness import SIZES, PeakMemory, join_ranks, kibibytes
from workload import LanguageModel


def mebibytes(module: nn.Module, recurse: bool) -> float:
    return sum(shape_of(p).numel() * p.itemsize for p in module.parameters(recurse)) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("width", "layers"):
        parser.add_argument(f"--{name}", type=int, default=SIZES[name])
    args = parser.parse_args()
    peak = PeakMemory(join_ranks()[0])
    with anyzero.zero.Init():
        LanguageModel(width=8, layers=1)
    peak.reset()
    before, shared = peak.mebibytes(), kibibytes("smaps_rollup", "Pss_Shmem")
    with anyzero.zero.Init():
        model = LanguageModel(args.width, args.layers)
    growth, whole = peak.mebibytes() - before, mebibytes(model, recurse=True)
    shard = whole / dist.get_world_size()
    largest = max(mebibytes(module, recurse=False) for module in model.modules())
    report = {
        "rank": dist.get_rank(),
        "model_mib": round(whole),
        "shard_mib": round(shard),
        "largest_module_mib": round(largest),
        "growth_mib": growth,
        "of_which_shared_mib": (kibibytes("smaps_rollup", "Pss_Shmem") - shared) >> 10,
        "ratio": round(growth / (shard + largest), 2),
    }
    print(json.dumps(report) + "\n", end="", flush=True)  # in one write, so that lines do not mix
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
