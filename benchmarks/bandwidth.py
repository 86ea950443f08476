"""Time the CPU backend's collectives and fused step against a plain copy. It prints a line of JSON.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/bandwidth.py

Each measure takes turns with its floor, on all ranks at once, and the ratio is the median of the
pairs. Every call gets buffers that the last few did not touch, so neither side runs from the cache.
"""

import argparse
import ctypes
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from anyzero.hal.collectives import Collectives, TorchCollectives
from anyzero.hal.ops import AdamGroup, Chunk, SegmentTable, StepControl
from harness import Report, join_ranks, report_from

Work = Callable[[int], object]
"""It takes the number of the call."""

LARGE, MEDIUM, SMALL = 32 << 20, 1 << 20, 4 << 10
SETS = 4


def compare(work: Work, floor: Work, calls: int, pairs: int) -> Report:
    def microseconds(timed: Work) -> float:
        dist.barrier()
        timed(-1)  # ranks leave a barrier far apart, and a collective lines them up
        start = time.perf_counter()
        for call in range(calls):
            timed(call)
        return 1e6 * (time.perf_counter() - start) / calls

    times = [(microseconds(work), microseconds(floor)) for _ in range(1 + pairs)][1:]
    return {
        "us": round(median(ours for ours, _ in times), 1),
        "floor_us": round(median(theirs for _, theirs in times), 1),
        "ratio": round(median(ours / theirs for ours, theirs in times), 3),
    }


def buffers(nbytes: int) -> list[torch.Tensor]:
    return [torch.ones(nbytes // 4) for _ in range(SETS)]


def copying(nbytes: int) -> Work:
    targets, sources = buffers(nbytes), buffers(nbytes)
    return lambda call: ctypes.memmove(
        targets[call % SETS].data_ptr(), sources[call % SETS].data_ptr(), nbytes
    )


def collective(collectives: Collectives, name: str, nbytes: int) -> Work:
    """`nbytes` is the size of the whole, and the shard lies apart from it."""
    ranks = 1 if name == "all_to_all" else dist.get_world_size()
    wholes, shards = buffers(nbytes), buffers(nbytes // ranks)
    outputs, inputs = (wholes, shards) if name == "all_gather" else (shards, wholes)
    start = getattr(collectives, name)
    return lambda call: start(outputs[call % SETS], inputs[call % SETS]).wait()


def summing(collectives: Collectives, nbytes: int) -> Work:
    tensors = [tensor.zero_() for tensor in buffers(nbytes)]
    return lambda call: collectives.all_reduce(tensors[call % SETS]).wait()


def passing_on(collectives: Collectives, nbytes: int) -> Work:
    """Each rank sends to the next, and receives from the one before."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    sends = [(tensor, (rank + 1) % ranks) for tensor in buffers(nbytes)]
    receives = [(tensor, (rank - 1) % ranks) for tensor in buffers(nbytes)]
    start = collectives.send_and_receive
    return lambda call: start([sends[call % SETS]], [receives[call % SETS]]).wait()


def fused_step(accelerator: Any, dtype: torch.dtype, args: argparse.Namespace) -> Report:
    """Its floor reads and writes as many bytes in all, so the share of bandwidth is 1 / ratio."""
    master, low = torch.randn(args.elements), dtype != torch.float32
    chunk = Chunk(
        master=master,
        gradient=torch.randn_like(master, dtype=dtype),
        state=[torch.zeros_like(master), torch.zeros_like(master)],
        weights=master.to(dtype) if low else None,
    )
    control = StepControl(
        segments=SegmentTable([(0, args.elements, 0)]),
        steps=torch.ones(1, dtype=torch.int32),
        scale=torch.ones(1),
        skip=torch.zeros(1, dtype=torch.bool),
    )
    adam = accelerator.create_op_builder("AdamBuilder").load()
    adam.threads = 1  # as the copy has
    step = partial(adam, chunk, control, [AdamGroup(1e-3, weight_decay=0.1)])
    traffic = 6 * master.nbytes + (1 + low) * chunk.gradient.nbytes
    return compare(lambda _: step(), copying(traffic // 2), 1, args.pairs)


def measure(args: argparse.Namespace) -> Report:
    accelerator, _ = join_ranks()
    ours, gloo, report = accelerator.create_collectives(), TorchCollectives(), {}
    for name in ("all_gather", "reduce_scatter", "all_to_all"):
        report[f"{name}, 32 MiB, over a copy"] = compare(
            collective(ours, name, LARGE), copying(LARGE), 2 * SETS, args.pairs
        )
        report[f"{name}, 4 KiB, over gloo"] = compare(
            collective(ours, name, SMALL), collective(gloo, name, SMALL), 200, args.pairs
        )
    for name, work in (("all_reduce", summing), ("send_and_receive", passing_on)):
        report[f"{name}, 1 MiB, over gloo"] = compare(
            work(ours, MEDIUM), work(gloo, MEDIUM), 20, args.pairs
        )
    for dtype in (torch.float32, torch.bfloat16):
        report[f"AdamW, {dtype} gradients, over a copy"] = fused_step(accelerator, dtype, args)
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--elements", type=int, default=1 << 24, help="of the optimizer's shard")
    parser.add_argument("--pairs", type=int, default=9)
    report_from(measure, parser)
