"""Compare the file I/O op's sequential bandwidth with fio's. It exits with 1 below the target."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from anyzero.hal.accelerator import get_host_accelerator
from anyzero.hal.ops import IOHandle, OpenFile
from anyzero.zero.offload.staging import fresh_pages

MIB = 1 << 20
TARGET = 0.85
REQUEST_MIB, IN_FLIGHT = 16, 4
FIO_DEPTH = 16  # of 1 MiB blocks, as the op has


def op_bandwidth(
    start: Callable[..., IOHandle], file: OpenFile, ring: torch.Tensor, mib: int
) -> float:
    """MiB/s, through a ring of buffers, as offload streams its state."""
    handles: deque[IOHandle] = deque()
    began = time.perf_counter()
    for index in range(mib // REQUEST_MIB):
        if len(handles) == IN_FLIGHT:
            handles.popleft().wait()
        handles.append(start(ring[index % IN_FLIGHT], file, index * REQUEST_MIB * MIB))
    for handle in handles:
        handle.wait()
    return mib / (time.perf_counter() - began)


def fio_engines(mib: int) -> dict[str, list[str]]:
    """Disks differ in which of these is faster, and the op is held to the faster."""
    share = f"{mib // FIO_DEPTH}M"
    threads = [f"--numjobs={FIO_DEPTH}", f"--size={share}", f"--offset_increment={share}"]
    return {
        "libaio": ["--ioengine=libaio", f"--iodepth={FIO_DEPTH}", f"--size={mib}M"],
        "threads": ["--ioengine=psync", "--thread", "--group_reporting", *threads],
    }


def fio_bandwidth(direction: str, path: Path, engine: list[str]) -> float:
    job = ["--name=job", f"--filename={path.name}", f"--rw={direction}", "--direct=1", "--bs=1M"]
    output = subprocess.check_output(
        ["fio", "--output-format=json", *job, *engine], cwd=path.parent
    )
    return float(json.loads(output)["jobs"][0][direction]["bw_bytes"]) / MIB


def new_ring() -> torch.Tensor:
    """A row for each request in flight, in the kind of memory that offload uses."""
    return fresh_pages(IN_FLIGHT * REQUEST_MIB * MIB).random_().view(IN_FLIGHT, -1)


def measure(path: Path, mib: int, rounds: int) -> dict[str, dict[str, float]]:
    """The median for each direction and contender. They take turns on one file."""
    builder = get_host_accelerator().create_op_builder("AsyncIOBuilder")
    assert builder is not None
    if reason := builder.incompatibility():
        sys.exit(f"There is no native file I/O op: {reason}")
    op, ring = builder.load(), new_ring()
    with op.open(path, writable=True) as file:
        if not file.is_direct:
            sys.exit(
                "That file system refuses direct I/O. Name a folder on the disk with --folder."
            )
        file.reserve(mib * MIB)
        op_bandwidth(op.write, file, ring, mib)  # the first write to a block costs more
        medians = {}
        for direction in ("write", "read"):
            runs = [
                {"anyzero": op_bandwidth(getattr(op, direction), file, ring, mib)}
                | {name: fio_bandwidth(direction, path, e) for name, e in fio_engines(mib).items()}
                for _ in range(rounds)
            ]
            medians[direction] = {name: median(run[name] for run in runs) for name in runs[0]}
    return medians


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--mib", type=int, default=4096, help="the size of the file")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.rounds < 1 or options.mib < 1 or options.mib % REQUEST_MIB:
        parser.error(f"--rounds must be positive, and --mib a positive multiple of {REQUEST_MIB}")
    if not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder")
    if not shutil.which("fio"):
        parser.error("fio is not on the PATH. On Debian: apt-get install fio")
    with tempfile.TemporaryDirectory(dir=options.folder, prefix="anyzero-bench-") as folder:
        medians = measure(Path(folder, "data"), options.mib, options.rounds)
    table = Table(
        "MiB/s", "anyzero", "fio, libaio", "fio, threads", "Ratio", "Target", box=box.MARKDOWN
    )
    ratios = []
    for direction, found in medians.items():
        ratios.append(found["anyzero"] / max(found["libaio"], found["threads"]))
        cells = (f"{bandwidth:.0f}" for bandwidth in found.values())
        table.add_row(direction, *cells, f"{ratios[-1]:.2f}", str(TARGET))
    Console().print(table)
    return int(min(ratios) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
