"""The time that `anyzero launch` takes to restart a job, and what watching for hangs costs a step.

    python benchmarks/restart.py

The model is tiny, so a restart's time is the launcher's and the engine's, and the cost of watching
is at its largest. Reading a real model's state comes on top.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median


def note(**facts: float) -> None:
    with Path("notes.jsonl").open("a") as notes:
        print(json.dumps(facts), file=notes)


def work(kills: int, steps: int) -> None:
    began = time.time()
    import torch

    import anyzero

    initialize = anyzero.initialize
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
    optimizer = torch.optim.AdamW(model.parameters())  # which imports much of torch
    imports = time.time() - began
    config = {
        "train_micro_batch_size_per_gpu": 64,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
        "checkpoint": {"auto_dir": "run", "save_interval_steps": 3 if kills else 10**6},
    }
    engine = initialize(model=model, optimizer=optimizer, config=config)[0]
    is_last, times = engine.global_rank == engine.world_size - 1, []
    for step in range(steps):
        engine.backward(engine(torch.ones(64, 256)).mean())
        engine.step()
        times.append(time.time())
        if step == 0 and is_last:
            note(first_step=times[0], imports=imports)
    engine.wait_for_checkpoint()
    if is_last:
        note(
            ended=time.time(),
            step_ms=1000 * (times[-1] - times[steps // 5]) / (steps - 1 - steps // 5),
        )
        if int(os.environ["TORCHELASTIC_RESTART_COUNT"]) < kills:
            os.kill(os.getpid(), signal.SIGKILL)


def launch(args: argparse.Namespace, kills: int, steps: int, *flags: str) -> list[dict[str, float]]:
    command = [sys.executable, "-m", "anyzero", "launch", "--hostfile=", "--no_local_rank", *flags]
    command += [f"--num_gpus={args.ranks}", f"--master_port={args.port}", f"--max_restarts={kills}"]
    command += [str(Path(__file__).absolute()), "--worker", f"--kills={kills}", f"--steps={steps}"]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return list(map(json.loads, Path(folder, "notes.jsonl").read_text().splitlines()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--steps", type=int, default=600, help="for the cost of watching")
    parser.add_argument("--rounds", type=int, default=3, help="of the same")
    parser.add_argument("--port", type=int, default=29517)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        work(args.kills, args.steps)
        return
    notes = launch(args, args.kills, 4)
    for death, start in zip(notes[1::2], notes[2::2], strict=False):
        seconds = start["first_step"] - death["ended"]
        beyond = seconds - start["imports"]
        print(f"from a kill to the end of a step: {seconds:.2f} s, {beyond:.2f} s beyond imports")
    times: dict[str, list[float]] = {"not watched": [], "watched": []}
    for _ in range(args.rounds):
        for name, flags in zip(times, ([], ["--hang_timeout=600"]), strict=True):
            times[name].append(launch(args, 0, args.steps, *flags)[-1]["step_ms"])
    for name, each in times.items() if args.rounds else ():
        print(f"a step, {name}: {median(each):.2f} ms ({min(each):.2f} to {max(each):.2f})")


if __name__ == "__main__":
    main()
