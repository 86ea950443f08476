"""Compare `anyzero tune` with an exhaustive search, under a memory cap, on two ranks.

For each model, it tries every candidate, and sets a cap that 10% to 60% of them exceed. The tuner
then searches under that cap, knowing nothing of those trials. Last, its choice and the exhaustive
search's three best take steps in turn in one job, so that the machine's drift falls on all alike.

It exits with 1 unless the choice is within 5% of the best, after a quarter of the trials at most.
"""

import argparse
import json
import statistics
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
WARM_UP = 2  # steps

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
    record = folder / "autotuning_results/trials.json"
    record.unlink(missing_ok=True)
    subprocess.run(command, cwd=folder, check=False)  # its status is 1 if nothing fits
    trials: list[Trial] = json.loads(record.read_text())["trials"] if record.exists() else []
    return trials


def cap_for(trials: list[Trial]) -> int:
    """In the widest gap among the middle peaks, so that noise does not decide what fits."""
    peaks = sorted(trial["peak"] for trial in trials)
    middle = peaks[len(peaks) * 2 // 5 : len(peaks) * 9 // 10]
    return int(sum(max(pairwise(middle), key=lambda pair: pair[1] - pair[0])) // 2)


def race(job: list[str], folder: Path, configs: list[dict[str, Any]], rounds: int) -> list[Any]:
    """Each round's seconds for a step with each config."""
    files = [folder / f"finalist-{index}.json" for index in range(len(configs))]
    for file, config in zip(files, configs, strict=True):
        file.write_text(json.dumps(config))
    command = [*job, "--steps", str(WARM_UP + rounds), *map(str, files)]
    return list(json.loads(subprocess.check_output(command, text=True).splitlines()[-1])[WARM_UP:])


def compare(model: str, launcher: list[str], folder: Path, args: argparse.Namespace) -> bool:
    job, start = [*launcher, "2", JOB, model], time.monotonic()
    # A cautious first config, as a user would write.
    (folder / "given.json").write_text(json.dumps(config_of(args.batch, 3, 2, False)))
    every = tune(folder, job, "--exhaustive")
    if not every or any(trial["ending"] != "measured" for trial in every):
        print(f"\n{model}: missed, since a trial of the exhaustive search did not end.\n")
        return False
    cap = cap_for(every)
    tried = tune(folder, job, "--memory-limit", str(cap))
    if not (choice := next((settings_of(trial) for trial in tried if trial["is_best"]), None)):
        print(f"\n{model}: missed, since the tuner found nothing that fits.\n")
        return False
    fitting = sorted((t for t in every if t["peak"] <= cap), key=lambda trial: trial["seconds"])
    finalists = list(dict.fromkeys([choice, *map(settings_of, fitting[:FINALISTS])]))
    rounds = race(job, folder, [config_of(args.batch, *each) for each in finalists], args.rounds)

    print(f"\n{model}, with {cap / 2**20:.0f} MiB on each rank, where {len(fitting)} fit")
    peaks = {settings_of(trial): trial["peak"] / 2**20 for trial in every}
    for settings, times in zip(finalists, zip(*rounds, strict=True), strict=True):
        name = "stage {}, micro-batch {:2}, recompute {:d}".format(*settings)
        note = "  the tuner's choice" * (settings == choice)
        note += "  the exhaustive search's" * (settings == settings_of(fitting[0]))
        print(f"  {name}: {peaks[settings]:.0f} MiB, {statistics.median(times):.3f} s{note}")
    # Steps are compared within their round, in which the machine's load is most alike.
    slowdown = max(statistics.median(r[0] / r[i] for r in rounds) for i in range(len(finalists)))
    is_met = bool(slowdown <= MOST_SLOWDOWN and len(tried) <= MOST_TRIALS * len(every))
    print(f"  Those that fit take {fitting[0]['seconds']:.3f} to {fitting[-1]['seconds']:.3f} s")
    print(
        f"{model}: {'met' if is_met else 'missed'}, with {slowdown:.3f} of the best's time, after "
        f"{len(tried)} of {len(every)} trials. It took {time.monotonic() - start:.0f} s.\n"
    )
    return is_met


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
