"""Measure what killed workers cost a job that has snapshots, and print lines of JSON as it goes.

    python benchmarks/recovery.py

It trains train_step.py's model under `anyzero launch`, with the default intervals. The run is cut
into equal periods, and a random worker is killed at a random time in each. Short runs with no
protection, before and after, give the unbroken run's pace. By default it takes 17 minutes.

The protection's cost is the time by which the steps that a save or a snapshot touched exceed the
untouched steps around them, so the machine's drift does not count. It is given with and without
the setup, which is the first two snapshots: they get the memory, once in a job's life.

Other options, such as --width, go to recovery_worker.py.
"""

import argparse
import json
import math
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

WORKER = Path(__file__).with_name("recovery_worker.py")
PATIENCE_SECONDS, REPORT_SECONDS, NEIGHBOURS = 90, 60, 20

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

    def wait_for_step_after(self, moment: float) -> None:
        self._sleep_until(moment)
        self._wait_until(lambda: any(step["began"] > moment for step in self.events("step")))

    def kill_a_worker(self, moment: float, chance: random.Random) -> Event:
        """Returns what that cost, once the job trains again."""
        self._sleep_until(moment)
        starts = self.events("start")
        os.kill(chance.choice(starts[-1]["pids"]), signal.SIGKILL)
        killed = time.time()
        self._wait_until(lambda: len(self.events("start")) > len(starts))
        start = self.events("start")[len(starts)]
        self.wait_for_step_after(start["ready"])
        return describe_kill(killed, start, self.events("step"))

    def stop(self) -> None:
        """The second SIGTERM spares the wait for a save."""
        for seconds in (1, 5, 20):
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
                return
        self._process.kill()

    def _sleep_until(self, moment: float) -> None:
        while (left := moment - time.time()) > 0 and self._process.poll() is None:
            time.sleep(min(left, 1))

    def _wait_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self._process.poll() is not None:
                sys.exit(f"The job ended with status {self._process.returncode}.")
            if time.monotonic() > deadline:
                sys.exit(f"The job made no progress for {PATIENCE_SECONDS} seconds.")
            time.sleep(0.5)


@contextmanager
def training(args: argparse.Namespace, options: list[str]) -> Iterator[Job]:
    """A job that has made its first step."""
    with tempfile.TemporaryDirectory(dir=args.folder, ignore_cleanup_errors=True) as folder:
        job = Job(folder, args.ranks, options)
        try:
            job.wait_for_step_after(0)
            yield job
        finally:
            job.stop()


def seconds_of(step: Event) -> float:
    return float(step["ended"] - step["began"])


def seconds_per_step(steps: list[Event]) -> float:
    """Of progress, so that steps which were lost and done again count once."""
    first, last = steps[0], steps[-1]
    return float((last["ended"] - first["began"]) / (last["step"] - first["step"] + 1))


def describe_kill(killed: float, start: Event, steps: list[Event]) -> Event:
    before = [step for step in steps if step["began"] < start["ready"]]
    kept = [step["ended"] for step in before if step["step"] == start["step"]]
    imports = max(0, start["imported"] - max(killed, start["spawned"]))
    return {
        "steps_lost": before[-1]["step"] - start["step"],
        "work_lost_s": round(killed - max(kept, default=before[0]["began"]), 1),
        "restart_s": round(start["ready"] - killed, 1),
        "restart_beyond_imports_s": round(start["ready"] - killed - imports, 1),
        "initialize_s": round(start["ready"] - start["built"], 1),
        "first_step_s": round(seconds_of(steps[len(before)]), 1),
    }


def describe_protection(steps: list[Event]) -> Event:
    """The first step after a restart is left out: it is part of what the kill costs."""
    untouched = [step for step in steps if not (step["is_touched"] or step["is_first"])]
    taken = [step for step in steps if step["took_snapshot"]]
    if not untouched or len(taken) < 3:
        return {"snapshots": len(taken)}

    def delay_of(step: Event) -> float:
        nearest = sorted(untouched, key=lambda other: abs(other["began"] - step["began"]))
        return seconds_of(step) - fmean(map(seconds_of, nearest[:NEIGHBOURS]))

    counted = steps[:1] + [step for step in steps if not step["is_first"]]
    delays = {"setup": 0.0, "saves": 0.0, "snapshots": 0.0}
    for earlier, step in zip(counted[:1] + counted, counted, strict=False):
        if step["began"] <= taken[1]["began"]:
            delays["setup"] += delay_of(step)
        elif step["is_touched"]:
            is_saving = earlier["is_saving"] or step["is_saving"]
            delays["saves" if is_saving else "snapshots"] += delay_of(step)
    total, plain = sum(delays.values()), fmean(map(seconds_of, untouched))
    work = sum(map(seconds_of, counted)) - total
    gaps = [b["ended"] - a["ended"] for a, b in pairwise(taken[1:]) if not b["is_first"]] or [0]
    return {
        "progress_kept_by_own_pace": round(plain / seconds_per_step(steps), 3),
        "untouched_step_s": round(plain, 3),
        "protection_cost": round(total / work, 4),
        "protection_cost_after_setup": round((total - delays["setup"]) / work, 4),
        "delay_s": {cause: round(seconds, 1) for cause, seconds in delays.items()},
        "snapshots": len(taken),
        "snapshot_interval_s": {f.__name__: round(f(gaps), 1) for f in (min, median, max)},
        "saves": sum(b["is_saving"] > a["is_saving"] for a, b in pairwise(steps)),
    }


def report(**figures: Any) -> None:
    print(json.dumps(figures), flush=True)


def unbroken_pace(args: argparse.Namespace, options: list[str]) -> float:
    """Without its first step, which warms up. The protected run is not spared that."""
    with training(args, options) as job:
        job.wait_for_step_after(time.time() + args.unbroken_seconds / 2)
        pace = seconds_per_step(job.events("step")[1:])
        report(unbroken_step_s=round(pace, 3))
        return pace


def protected_pace(args: argparse.Namespace, options: list[str]) -> float:
    chance, between = random.Random(args.seed), args.seconds_between_kills
    count = math.ceil(args.seconds / between) if between else 0
    kills = [(period + chance.random()) * args.seconds / count for period in range(count)]
    reports = [*range(REPORT_SECONDS, math.ceil(args.seconds), REPORT_SECONDS), args.seconds]
    with training(args, [*options, "--protect"]) as job:
        began = job.events("step")[0]["began"]
        for seconds in sorted(kills + reports):
            if seconds in kills:
                report(killed_at_s=round(seconds), **job.kill_a_worker(began + seconds, chance))
            else:
                job.wait_for_step_after(began + seconds)
                report(after_s=seconds, **describe_protection(job.events("step")))
        return seconds_per_step(job.events("step"))


def measure(args: argparse.Namespace, options: list[str]) -> None:
    if not args.unbroken_seconds:
        protected_pace(args, options)
        return
    before, pace = unbroken_pace(args, options), protected_pace(args, options)
    report(protected_step_s=round(pace, 3), progress_kept_by_the_run_before=round(before / pace, 3))
    report(progress_kept=round(fmean([before, unbroken_pace(args, options)]) / pace, 3))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--seconds", type=float, default=900, help="of the protected run")
    parser.add_argument(
        "--seconds-between-kills", type=float, default=300, help="at most, on average; 0 for none"
    )
    parser.add_argument("--unbroken-seconds", type=float, default=40, help="of both plain runs")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", help="for the checkpoints; default: a temporary one")
    measure(*parser.parse_known_args())
