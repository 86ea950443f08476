"""Measure offload against its targets. Each run, and then each case, prints a line of JSON.

memory    Peak memory with the optimizer on NVMe, against none. Target: 300 MiB lower.
overhead  Overhead with it on `cpu`, against DeepSpeed's. Target: at most 0.3.
billion   One rank builds a billion parameters under zero.Init with both tiers on NVMe, takes two
          steps and saves. Target: under 3 GiB. It needs Linux, and 30 GB in the folder.
step      An NVMe step, against the longer of its I/O alone and its arithmetic alone. Target: 1.25.
"""

import json
import multiprocessing
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import anyzero
from anyzero.hal.accelerator import get_host_accelerator
from anyzero.hal.accelerator.interface import builder_for
from anyzero.hal.ops import AsyncIOBuilder, AsyncIOOp
from engines import step_of, zero_config
from file_io import MIB, REQUEST_MIB, new_ring, op_bandwidth
from harness import (
    SIZES,
    Report,
    join_ranks,
    kibibytes,
    preferred_dtype,
    random_tokens,
    workload_parser,
)
from launching import run_on_ranks
from workload import LanguageModel

VERY_SHORT = {"batch": 1, "length": 4}


def say(report: Report) -> Report:
    print(json.dumps(report), flush=True)
    return report


def changed(args: Namespace, **changes: Any) -> Namespace:
    return Namespace(**(vars(args) | changes))


def offloading(args: Namespace, device: str, *keys: str) -> Namespace:
    section = {"device": device, "nvme_path": str(args.folder)}
    zero = json.loads(args.zero) | dict.fromkeys(["offload_optimizer", *keys], section)
    return changed(args, zero=json.dumps(zero))


def train(args: Namespace, engine: str, device: str) -> Report:
    settings = vars(offloading(args, device))
    options = [f"--{name}={settings[name]}" for name in [*SIZES, "stage", "dtype", "zero"]]
    python = args.deepspeed_python if engine == "deepspeed" else Path(sys.executable)
    report = run_on_ranks("train_step.py", [engine, *options], args.ranks, python)
    return say({"offload": device} | report)


def memory(args: Namespace) -> Report:
    untimed = changed(args, steps=1)
    none, nvme = (train(untimed, "anyzero", device)["peak_mib"] for device in ("none", "nvme"))
    return {"none_mib": none, "nvme_mib": nvme, "saved_mib": none - nvme}


def overhead(args: Namespace) -> Report:
    ours, theirs = (train(args, name, "cpu")["overhead_ms"] for name in ("anyzero", "deepspeed"))
    return {"anyzero_ms": ours, "deepspeed_ms": theirs, "ratio": round(ours / theirs, 2)}


def billion(args: Namespace) -> Report:
    start = time.perf_counter()

    def ended(phase: str, **facts: float) -> Report:
        seconds, peak = round(time.perf_counter() - start), kibibytes("status", "VmHWM") >> 10
        return say({"after": phase, "seconds": seconds, "peak_mib": peak, **facts})

    args = offloading(changed(args, stage=3, **VERY_SHORT), "nvme", "offload_param")
    tokens, config = random_tokens(args, join_ranks()[1]), zero_config(args)
    with anyzero.zero.Init(config_dict_or_path=config):
        model = LanguageModel(args.large_width, args.large_layers)
    parameters = sum(parameter.ds_numel for parameter in model.parameters())  # type: ignore[attr-defined]
    ended("zero.Init")
    engine, *_ = anyzero.initialize(model=model, config=config)
    ended("initialize")
    for number in (1, 2):
        ended(f"step {number}", loss=round(step_of(engine)(tokens).item(), 4))
    engine.save_checkpoint(args.folder / "checkpoint")
    peak = ended("save")["peak_mib"]
    return {"parameters": parameters, "disk_mib": engine.footprint().disk >> 20, "peak_mib": peak}


def step(args: Namespace) -> Report:
    accelerator, device = join_ranks()
    tokens = random_tokens(changed(args, **VERY_SHORT), device)
    on_disk, in_memory = (
        anyzero.initialize(
            model=LanguageModel(args.width, args.layers), config=zero_config(offloading(args, tier))
        )[0]
        for tier in ("nvme", "cpu")
    )

    def backward(engine: anyzero.Engine) -> None:
        engine.backward(engine(tokens))
        accelerator.synchronize()

    def step_ms(engine: anyzero.Engine) -> float:
        backward(engine)
        return elapsed_ms(engine.step, accelerator.synchronize)

    for engine in [on_disk, in_memory] * args.warmup:
        step_ms(engine)
    backward(on_disk)
    traffic = mebibytes_moved(on_disk.step)
    io_alone = plain_io(args.folder, traffic)
    timers = {
        "step_ms": partial(step_ms, on_disk),
        "io_ms": partial(elapsed_ms, io_alone),
        "arithmetic_ms": partial(step_ms, in_memory),
    }
    runs = [say({name: timer() for name, timer in timers.items()}) for _ in range(args.steps)]
    ratio = median(each["step_ms"] / max(each["io_ms"], each["arithmetic_ms"]) for each in runs)
    medians = {name: median(each[name] for each in runs) for name in timers}
    return {"mib": traffic, **medians, "ratio": round(ratio, 2)}


def elapsed_ms(*actions: Callable[[], object]) -> float:
    start = time.perf_counter()
    for action in actions:
        action()
    return round(1e3 * (time.perf_counter() - start), 1)


def mebibytes_moved(action: Callable[[], object]) -> dict[str, int]:
    """What it reads and writes through the file op, to the nearest whole request of `plain_io`."""
    with (
        patch.object(AsyncIOOp, "read", autospec=True, side_effect=AsyncIOOp.read) as read,
        patch.object(AsyncIOOp, "write", autospec=True, side_effect=AsyncIOOp.write) as write,
    ):
        action()
    return {
        direction: REQUEST_MIB
        * max(1, round(sum(call.args[1].nbytes for call in spy.mock_calls) / (REQUEST_MIB * MIB)))
        for direction, spy in (("read", read), ("write", write))
    }


def plain_io(folder: Path, traffic: dict[str, int]) -> Callable[[], object]:
    """A function that reads one file and writes another, both at once, as fast as the op can."""
    builder = builder_for(get_host_accelerator(), AsyncIOBuilder)
    op, transfers = builder.load(), []
    for direction, mib in traffic.items():
        file, ring = op.open_temporary(folder), new_ring()
        op_bandwidth(op.write, file, ring, mib)  # the first write to a block costs more
        transfers.append(partial(op_bandwidth, getattr(op, direction), file, ring, mib))
    threads = ThreadPoolExecutor(len(transfers))
    return lambda: list(threads.map(lambda transfer: transfer(), transfers))


CASES = {case.__name__: case for case in (memory, overhead, billion, step)}


def main() -> None:
    parser = workload_parser(__doc__, steps=5)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to offload to")
    parser.add_argument("--deepspeed-python", type=Path, help="a Python that has DeepSpeed")
    parser.add_argument("--ranks", type=int, default=2, help="for memory and overhead")
    parser.add_argument("--large-width", type=int, default=2048, help="for billion")
    parser.add_argument("--large-layers", type=int, default=20, help="for billion")
    args = parser.parse_args()
    args.dtype = args.dtype or preferred_dtype()
    if not args.folder.is_dir():
        parser.error(f"{args.folder} is not a folder")
    if "overhead" in args.cases and not (args.deepspeed_python and args.deepspeed_python.exists()):
        parser.error("overhead needs --deepspeed-python. Give it, or choose other --cases")
    for name in args.cases:
        with (
            tempfile.TemporaryDirectory(dir=args.folder, prefix="anyzero-bench-") as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process,
        ):
            result = fresh_process.submit(CASES[name], changed(args, folder=Path(folder))).result()
        say({"case": name, "dtype": args.dtype, **result})


if __name__ == "__main__":
    main()
