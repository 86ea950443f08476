"""Measure what killed workers cost a job that has snapshots, and print the figures as JSON.

    python benchmarks/recovery.py --seconds 600 --seconds-between-kills 300

It trains train_step.py's model under `anyzero launch`, with the default intervals, and kills a
random worker at random times. Short runs with no protection, before and after, give the unbroken
run's pace. The protection's cost is the time by which the steps that a save or a snapshot touched
exceed the other steps of the same run, so the machine's drift does not count.

Other options, such as --width, go to recovery_worker.py.
"""

import argparse
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

WORKER = Path(__file__).with_name("recovery_worker.py")

Event = dict[str, Any]


class Job:
    """A launch, and what its rank 0 has logged."""

    def __init__(self, folder: str, ranks: int, options: list[str]) -> None:
        self._log = Path(folder, "events")
        self._log.touch()
        launcher = [sys.executable, "-m", "anyzero", "launch", "-H", "", "--no_local_rank"]
        launcher += ["--num_gpus", str(ranks), "--max_restarts", "1000"]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            launcher += ["--master_port", str(probe.getsockname()[1])]
        command = [*launcher, str(WORKER), folder, *options]
        self._process = subprocess.Popen(command, stdout=sys.stderr)

    def events(self, kind: str) -> list[Event]:
        whole_lines = self._log.read_text().split("\n")[:-1]
        return [event for event in map(json.loads, whole_lines) if event["kind"] == kind]

    def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if self._process.poll() is not None:
                sys.exit(f"The job ended with status {self._process.returncode}.")
            time.sleep(0.2)

    def wait_for_step_after(self, moment: float) -> None:
        time.sleep(max(0, moment - time.time()))
        self.wait_until(lambda: any(step["began"] > moment for step in self.events("step")))

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()


def run(
    args: argparse.Namespace, options: list[str], seconds: float, kills: int = 0
) -> tuple[list[Event], list[Event], list[float]]:
    """The steps, the starts and the times of the kills. The clock starts after the first step."""
    chance, killed = random.Random(args.seed), []
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        job = Job(folder, args.ranks, options)
        try:
            job.wait_until(lambda: job.events("step"))
            began = job.events("step")[0]["ended"]
            for moment in sorted(chance.uniform(began, began + seconds) for _ in range(kills)):
                time.sleep(max(0, moment - time.time()))
                os.kill(chance.choice(job.events("start")[-1]["pids"]), signal.SIGKILL)
                killed.append(time.time())
                job.wait_until(lambda: len(job.events("start")) > len(killed))
            job.wait_for_step_after(max(began + seconds, time.time()))
            return job.events("step"), job.events("start"), killed
        finally:
            job.stop()


def seconds_per_step(steps: list[Event]) -> float:
    """Of progress, so that steps which were lost and done again count once."""
    first, last = steps[0], steps[-1]
    return float((last["ended"] - first["ended"]) / (last["step"] - first["step"]))


def describe_kill(killed: float, start: Event, steps: list[Event]) -> Event:
    before = [step for step in steps if step["began"] < killed and step["ended"] < start["ready"]]
    kept = max((step["ended"] for step in before if step["step"] == start["step"]), default=None)
    imports = max(0, start["imported"] - max(killed, start["spawned"]))
    return {
        "steps_lost": before[-1]["step"] - start["step"],
        "work_lost_s": round(killed - (kept or before[0]["began"]), 1),
        "restart_s": round(start["ready"] - killed, 1),
        "restart_beyond_imports_s": round(start["ready"] - killed - imports, 1),
        "initialize_s": round(start["ready"] - start["built"], 1),
    }


def describe_protection(steps: list[Event]) -> Event:
    """An attempt's first step is left out, as it warms up, and with it the first snapshot."""
    warm = [step for step in steps if not step["is_first"]]
    plain = fmean(step["ended"] - step["began"] for step in warm if not step["is_touched"])
    taken = [step for step in steps if step["took_snapshot"]]
    gaps = [b["ended"] - a["ended"] for a, b in pairwise(taken) if not b["is_first"]]
    return {
        "untouched_step_s": round(plain, 3),
        "protection_cost": round(fmean(s["ended"] - s["began"] for s in warm) / plain - 1, 4),
        "snapshots": len(taken),
        "snapshot_interval_s": gaps and [round(f(gaps), 1) for f in (min, fmean, max)],
        "saves": sum(b["is_saving"] > a["is_saving"] for a, b in pairwise(steps)),
    }


def measure(args: argparse.Namespace, options: list[str]) -> Event:
    def unbroken_pace() -> list[float]:
        if not args.unbroken_seconds:
            return []
        return [seconds_per_step(run(args, options, args.unbroken_seconds / 2)[0])]

    kills = round(args.seconds / args.seconds_between_kills) if args.seconds_between_kills else 0
    paces = unbroken_pace()
    steps, starts, killed = run(args, [*options, "--protect"], args.seconds, kills)
    paces += unbroken_pace()
    protection, pace = describe_protection(steps), seconds_per_step(steps)
    return {
        "unbroken_step_s": [round(each, 3) for each in paces],
        "progress_kept": round(fmean(paces) / pace, 3) if paces else None,
        "progress_kept_by_own_pace": round(protection["untouched_step_s"] / pace, 3),
        **protection,
        "kills": [describe_kill(*each, steps) for each in zip(killed, starts[1:], strict=True)],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--seconds", type=float, default=600, help="of the protected run")
    parser.add_argument(
        "--seconds-between-kills", type=float, default=300, help="on average; 0 for no kills"
    )
    parser.add_argument("--unbroken-seconds", type=float, default=40, help="of both plain runs")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", help="for the checkpoints; default: a temporary one")
    print(json.dumps(measure(*parser.parse_known_args())))
