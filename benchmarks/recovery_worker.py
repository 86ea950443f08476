"""The job that recovery.py kills. It trains until it is stopped, and rank 0 logs each step."""

import argparse
import itertools
import json
import os
import threading
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

import anyzero
from engines import step_of, zero_config
from harness import join_ranks, preferred_dtype, random_tokens, workload_parser
from workload import LanguageModel


def snapshots() -> set[Path]:
    """Their folders, which are not looked into, since a thread may be removing one."""
    return set(Path(os.environ["ANYZERO_JOB_FOLDER"]).glob("anyzero-snapshots-*/" + 16 * "?"))


def is_running(work: str) -> bool:
    return any(thread.name == f"anyzero {work}" for thread in threading.enumerate())


def train(args: argparse.Namespace) -> None:
    def log(kind: str, **facts: Any) -> None:
        if dist.get_rank() == 0:
            with (args.folder / "events").open("a") as events:
                events.write(
                    json.dumps({"kind": kind, "step": engine.global_steps, **facts}) + "\n"
                )

    for module in ("torch._dynamo", "anyzero.engine.initialization"):  # which initialize imports
        import_module(module)
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - (
        psutil.Process().create_time() - psutil.boot_time()
    )
    times = {"spawned": time.time() - age, "imported": time.time()}
    device = join_ranks()[1]
    args.dtype = args.dtype or preferred_dtype()
    torch.manual_seed(0)
    model, config = LanguageModel(args.width, args.layers), zero_config(args)
    if args.protect:
        config["checkpoint"] = {"auto_dir": str(args.folder / "run"), "snapshots": True}
    times["built"] = time.time()
    engine, *_ = anyzero.initialize(model=model, config=config)
    pids: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    log("start", **times, ready=time.time(), pids=pids)

    step, tokens = step_of(engine), random_tokens(args, device)
    for count in itertools.count():
        before, was_busy = snapshots(), is_running("save") or is_running("snapshot")
        began = time.time()
        step(tokens).item()
        ended, took_snapshot, is_saving = time.time(), snapshots() - before, is_running("save")
        log(
            "step",
            began=began,
            ended=ended,
            is_first=count == 0,
            took_snapshot=bool(took_snapshot),
            is_saving=is_saving,
            is_touched=bool(was_busy or took_snapshot or is_saving),
        )


if __name__ == "__main__":
    parser = workload_parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--protect", action="store_true")
    train(parser.parse_args())
