"""Install, time and test on a GPU within a time limit, and write one report whatever happens.

`make gpu-report` runs it. It imports only the standard library, since installing is its first part.
"""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_STOP_SECONDS = 8  # after an interruption, for pytest to say what had failed
_SHOWN_CHARACTERS = 60_000


@dataclass
class Part:
    """One command, and what became of it."""

    name: str
    command: list[str]
    limit: float
    """In seconds."""
    outcome: str = "not run"
    seconds: float = 0.0
    output: str = ""


def run_together(parts, deadline):
    """Run the parts side by side, each until it ends, its limit passes or the deadline comes."""
    began, running = time.monotonic(), []
    deadline -= _STOP_SECONDS
    for part in parts if began < deadline else ():
        log = tempfile.TemporaryFile()  # noqa: SIM115 - it is closed when its part ends
        try:
            process = subprocess.Popen(
                part.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            part.outcome, part.output = "FAILED", str(error)
            log.close()
        else:
            part.outcome = "cut short"
            running.append((part, process, log))
    try:
        while running:
            time.sleep(0.1)
            for part, process, log in list(running):
                part.seconds = time.monotonic() - began
                overdue = part.seconds - min(part.limit, deadline - began)
                if overdue > 0 and part.outcome != "TIMED OUT" and process.poll() is None:
                    part.outcome = "TIMED OUT"
                    _signal(process, signal.SIGINT)
                if process.poll() is not None or overdue > _STOP_SECONDS:
                    if part.outcome != "TIMED OUT":
                        part.outcome = "FAILED" if process.returncode else "passed"
                    running.remove((part, process, log))
                    _collect(part, process, log)
    finally:
        for each in running:
            _collect(*each)


def _signal(process, number):
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


def _collect(part, process, log):
    _signal(process, signal.SIGKILL)  # ranks that hang would hold the GPU
    with log:
        log.seek(0)
        part.output = log.read().decode(errors="replace").strip()
    print(f"{part.name}: {part.outcome}, {part.seconds:.0f} s", flush=True)


def write(path, parts):
    lines = ["# anyzero on a GPU", "", "| Part | Outcome | Seconds |", "|---|---|---|"]
    lines += [f"| {part.name} | {part.outcome} | {part.seconds:.0f} |" for part in parts]
    for part in parts:
        output, half = part.output, _SHOWN_CHARACTERS // 2
        if len(output) > _SHOWN_CHARACTERS:
            output = f"{output[:half]}\n[...]\n{output[-half:]}"
        command = f"$ {shlex.join(part.command)}"
        lines += ["", f"## {part.name}: {part.outcome}", "", "````", command, output, "````"]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def run(rounds, path, seconds):
    """Whether every part passed. The report is written anew after each round of parts."""
    deadline, parts = time.monotonic() + seconds, [part for each in rounds for part in each]
    try:
        for each in rounds:
            write(path, parts)
            run_together(each, deadline)
    finally:
        write(path, parts)
        print(f"The report is in {path}", flush=True)
    return all(part.outcome == "passed" for part in parts)


def plan(sizes, seconds):
    """The rounds. What is timed runs alone, and before the tests, which may use up the time."""
    python, make = [sys.executable, "-m"], [os.environ.get("MAKE", "make"), "--no-print-directory"]
    pytest = [*python, "pytest", "-m", "gpu", "-v", "--tb=short", "--durations=5"]
    one, several = "tests/gpu/test_on_gpu.py", "tests/gpu/test_training_on_gpus.py"
    tests = {
        "conformance": [one, "-k", "conformance"],
        "kernels and one GPU": [one, "-k", "not conformance"],
        "training": [several, "-k", "not raises"],
        "a rank that raises": [several, "-k", "raises"],
    }
    rounds = [
        [Part("install", [*make, "gpu-packages"], 0.4 * seconds)],
        [Part("compile the kernels", [*make, "gpu-kernels"], 0.3 * seconds)],
        [Part("benchmarks", [sys.executable, "benchmarks/gpu.py", *sizes], 0.3 * seconds)],
    ]
    if (gpus := _count_gpus()) > 1:
        launch = [*python, "anyzero", "launch", f"--num_gpus={gpus}", "--no_local_rank"]
        workload = ["--width=2048", "--layers=12", "--batch=8", "--length=1024"]
        for engine in ("anyzero", "fsdp2"):
            command = [*launch, "benchmarks/train_step.py", engine, *workload]
            rounds.append([Part(f"{engine} on {gpus} GPUs", command, 0.1 * seconds)])
    machine = Part("machine", [*python, "anyzero", "report"], 0.3 * seconds)
    return [*rounds, [machine, *(Part(n, [*pytest, *what], seconds) for n, what in tests.items())]]


def _count_gpus():
    if os.environ.get("DS_ACCELERATOR") != "cuda" or not shutil.which("nvidia-smi"):
        return 0
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len(visible.split(","))
    with suppress(subprocess.SubprocessError):
        listing = subprocess.check_output(["nvidia-smi", "--list-gpus"], text=True, timeout=20)
        return sum(line.startswith("GPU") for line in listing.splitlines())
    return 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the benchmark.")
    parser.add_argument("--report", type=Path, required=True)
    parser.add_argument("--seconds", type=float, required=True)
    args, sizes = parser.parse_known_args()
    os.environ["PYTHONUNBUFFERED"] = "1"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(not run(plan(sizes, args.seconds), args.report, args.seconds))


if __name__ == "__main__":
    main()
