"""Time saving and measure export's memory, each against its floor. It prints a line of JSON.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/checkpoint.py --folder DISK

A save takes turns with writing and syncing as many bytes, and a background save with copying them.
The first background save allocates its buffer, so its floor is a copy into fresh memory; for the
later ones it is a copy into memory that has been used. Run it again with --layers 40 for a model
of three times the size. Export's memory is measured on Linux only.

With --parameters 20000 it times only saving and loading that many small parameters, by the clock
and in CPU time. Run that with each of the two releases that you compare.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

import anyzero
from engines import ADAMW
from workload import VOCABULARY, LanguageModel

EXPORT = """
import re, sys
import anyzero.checkpoint.export.files
from anyzero.cli import app

def kibibytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

imports = kibibytes("VmRSS")
app(["export", *sys.argv[1:]], standalone_mode=False)
print((kibibytes("VmHWM") - imports) >> 10)
"""


def seconds(action: Callable[..., object], *arguments: Any) -> float:
    dist.barrier()
    start = time.perf_counter()
    action(*arguments)
    dist.barrier()
    return time.perf_counter() - start


def trained_engine(args: argparse.Namespace, background: bool) -> anyzero.Engine:
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "zero_optimization": {"stage": args.stage},
        "checkpoint": {"background": background},
    }
    engine, *_ = anyzero.initialize(model=LanguageModel(args.width, args.layers), config=config)
    engine.backward(engine(torch.randint(VOCABULARY, (1, 9), device=engine.device)))
    engine.step()
    return engine


def write_and_sync(path: Path, data: torch.Tensor) -> None:
    with path.open("wb") as file:
        for block in data.split(16 << 20):
            file.write(block.numpy().data)
        file.flush()
        os.fsync(file.fileno())


def empty(folder: Path) -> None:
    """Removing files is no part of either side's time."""
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
        folder.mkdir()
        os.sync()
    dist.barrier()


def export_mebibytes(checkpoint: Path, out: Path) -> int | None:
    if dist.get_rank() or sys.platform != "linux":
        return None
    output = subprocess.check_output([sys.executable, "-c", EXPORT, checkpoint, out], text=True)
    return int(output.split()[-1])


def measure(args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    engine = trained_engine(args, background=False)
    engine.save_checkpoint(folder)
    total = sum(path.stat().st_size for path in folder.glob("*/*"))
    export = export_mebibytes(folder, folder / "export")
    data = torch.randint(256, (total // engine.world_size,), dtype=torch.uint8)
    saves = []
    for _ in range(args.repeats):
        empty(folder)
        floor = seconds(write_and_sync, folder / f"plain{engine.global_rank}", data)
        empty(folder)
        saves.append((seconds(engine.save_checkpoint, folder), floor))
    engine.destroy()

    engine = trained_engine(args, background=True)
    state, copy, stalls = data.to(engine.device), torch.empty_like(data), []
    for _ in range(1 + args.repeats):
        empty(folder)
        floor = seconds(copy.copy_, state)
        stalls.append((seconds(engine.save_checkpoint, folder), floor))
        engine.wait_for_checkpoint()

    def summary(name: str, pairs: list[tuple[float, float]]) -> dict[str, float]:
        return {
            f"{name}_ms": round(1e3 * median(ours for ours, _ in pairs)),
            f"{name}_floor_ms": round(1e3 * median(floor for _, floor in pairs)),
            f"{name}_ratio": round(median(ours / floor for ours, floor in pairs), 2),
        }

    with torch.device("meta"):
        largest = max(p.nbytes for p in LanguageModel(args.width, args.layers).parameters())
    return {
        "checkpoint_mib": total >> 20,
        **summary("save", saves),
        **summary("first_stall", stalls[:1]),
        **summary("stall", stalls[1:]),
        "export_mib": export,
        "largest_tensor_mib": largest >> 20,
    }


def measure_many(args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    layers = [torch.nn.Linear(8, 8) for _ in range(args.parameters // 2)]
    blocks = [torch.nn.Sequential(*layers[i : i + 50]) for i in range(0, len(layers), 50)]
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "zero_optimization": {"stage": args.stage},
    }
    engine, *_ = anyzero.initialize(model=torch.nn.Sequential(*blocks), config=config)
    engine.backward(engine(torch.ones(1, 8, device=engine.device)).sum())
    engine.step()
    report = {"parameters": args.parameters}
    for name, call in ("save", engine.save_checkpoint), ("load", engine.load_checkpoint):
        start = time.process_time()
        times = [seconds(call, folder) for _ in range(args.repeats)]
        report[f"{name}_ms"] = round(1e3 * median(times))
        report[f"{name}_cpu_ms"] = round(1e3 * (time.process_time() - start) / args.repeats)
    return report


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--folder", help="a folder on the disk to measure")
    for name, default in {"stage": 3, "width": 768, "layers": 12, "repeats": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--parameters", type=int, help="time this many small parameters instead")
    args = parser.parse_args()
    anyzero.init_distributed()
    with tempfile.TemporaryDirectory(dir=args.folder) as own:
        dist.broadcast_object_list(folders := [own])
        report = (measure_many if args.parameters else measure)(args, Path(folders[0]))
        dist.barrier()
    if dist.get_rank() == 0:
        print(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
