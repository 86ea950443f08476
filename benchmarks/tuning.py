"""Compare `anyzero tune` with an exhaustive search, under a memory cap, on two ranks.

For each model, it tries every candidate, and sets a cap that 10% to 60% of them exceed. The tuner
then searches under that cap, knowing nothing of those trials. Last, its choice and the exhaustive
search's three best take steps in turn in one job, so that the machine's drift falls on all alike.

It exits with 1 unless the choice is within 5% of the best, after a quarter of the trials at most.
"""

import argparse
import json
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from warm_start import serving

JOB = str(Path(__file__).with_name("tuning_job.py"))
MOST_SLOWDOWN, MOST_TRIALS = 1.05, 0.25
FINALISTS = 3

Trial = dict[str, Any]


def config_of(batch: int, stage: int, micro_batch: int, recompute: bool) -> dict[str, Any]:
    return {
        "train_batch_size": batch,
        "train_micro_batch_size_per_gpu": micro_batch,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
        "zero_optimization": {"stage": stage},
        "activation_checkpointing": {"recompute_blocks": recompute},
    }


def settings_of(trial: Trial) -> tuple[int, int, bool]:
    return trial["layout"]["stage"], trial["micro_batch"], trial["recompute"]


def tune(folder: Path, job: list[str], *options: str) -> list[Trial]:
    command = [sys.executable, "-m", "anyzero", "tune", *options, *job, "given.json"]
    subprocess.run(command, cwd=folder, check=True)
    trials: list[Trial] = json.loads((folder / "autotuning_results/trials.json").read_text())[
        "trials"
    ]
    return trials


def cap_for(trials: list[Trial]) -> int:
    """In the widest gap among the middle peaks, so that noise does not decide what fits."""
    peaks = sorted(trial["peak"] for trial in trials)
    middle = peaks[len(peaks) * 2 // 5 : len(peaks) * 9 // 10]
    return int(sum(max(pairwise(middle), key=lambda pair: pair[1] - pair[0])) // 2)


def compare(model: str, launcher: list[str], folder: Path, args: argparse.Namespace) -> bool:
    job = [*launcher, "2", JOB, model]
    # A cautious first config, as a user would write.
    (folder / "given.json").write_text(json.dumps(config_of(args.batch, 3, 2, False)))
    every = tune(folder, job, "--exhaustive")
    cap = cap_for(every)
    tried = tune(folder, job, "--memory-limit", str(cap))
    choice = next(settings_of(trial) for trial in tried if trial["is_best"])
    fitting = sorted((t for t in every if t["peak"] <= cap), key=lambda trial: trial["seconds"])
    finalists = list(dict.fromkeys([choice, *map(settings_of, fitting[:FINALISTS])]))
    files = [folder / f"finalist-{index}.json" for index in range(len(finalists))]
    for file, settings in zip(files, finalists, strict=True):
        file.write_text(json.dumps(config_of(args.batch, *settings)))
    command = [*job, "--steps", str(args.rounds + 2), *map(str, files)]
    seconds = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])

    print(
        f"\n{model}, with {cap / 2**20:.0f} MiB on each rank, where {len(fitting)} candidates fit"
    )
    for (stage, size, recompute), each in zip(finalists, seconds, strict=True):
        note = "  the tuner's choice" * ((stage, size, recompute) == choice)
        print(f"  stage {stage}, micro-batch {size:2}, recompute {recompute:d}: {each:.3f} s{note}")
    slowdown, share = seconds[0] / min(seconds), len(tried) / len(every)
    print(f"  {slowdown:.3f} of the best's time, after {len(tried)} of {len(every)} trials")
    print(f"  Those that fit take {fitting[0]['seconds']:.3f} to {fitting[-1]['seconds']:.3f} s\n")
    return bool(slowdown <= MOST_SLOWDOWN and share <= MOST_TRIALS)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", default=["transformer", "convnet"])
    parser.add_argument("--batch", type=int, default=24, help="samples in a step")
    parser.add_argument("--rounds", type=int, default=25, help="of the final comparison")
    args, start, passes = parser.parse_args(), time.monotonic(), []
    with serving() as launcher:
        for model in args.models:
            with TemporaryDirectory() as folder:
                passes.append(compare(model, launcher, Path(folder), args))
            sys.stdout.flush()
    print(f"{'Met' if all(passes) else 'Missed'}, in {time.monotonic() - start:.0f} s.")
    sys.exit(not all(passes))


if __name__ == "__main__":
    main()
