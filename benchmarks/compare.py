"""Run the engines in turn, several times, and print one table of medians and ratios.

Options that are not listed here, such as --length 32, go to train_step.py.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

import anyzero
from train_step import preferred_dtype

Case = tuple[str, int | None]
Report = dict[str, Any]

FIGURES = {"step_ms": "Step ms", "overhead_ms": "Overhead ms", "peak_mib": "Peak MiB"}
RATIOS = [("overhead_ms", "deepspeed"), ("peak_mib", "deepspeed"), ("step_ms", "fsdp2")]
NAMES = {"deepspeed": "DeepSpeed", "fsdp2": "FSDP2", "ddp": "DDP"}


def run(python: Path, case: Case, ranks: int, options: list[str]) -> Report:
    engine, stage = case
    launcher = [python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = [Path(__file__).with_name("train_step.py"), engine, f"--stage={stage or 0}"]
    environment = os.environ | {
        "DS_ACCELERATOR": anyzero.get_accelerator().device_type,
        "PATH": f"{python.absolute().parent}{os.pathsep}{os.environ['PATH']}",  # for ninja
    }
    command = list(map(str, [*launcher, *meeting, *script, *options]))
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    lines = [line for line in done.stdout.splitlines() if line.startswith('{"engine"')]
    if not lines:
        sys.exit(f"{engine} failed:\n{done.stderr[-4000:]}")
    report: Report = json.loads(lines[-1])
    return report


def table_of(reports: dict[Case, list[Report]]) -> Table:
    medians = {
        case: {figure: median(report[figure] for report in runs) for figure in FIGURES}
        for case, runs in reports.items()
    }
    table = Table("Engine", "Stage", box=box.MARKDOWN)
    ratios = [f"{FIGURES[figure].split()[0]} / {NAMES[peer]}" for figure, peer in RATIOS]
    for heading in [*FIGURES.values(), *ratios, "Loss"]:
        table.add_column(heading, justify="right")
    for (engine, stage), figures in medians.items():
        peers = [(figure, medians.get((peer, stage), {}).get(figure)) for figure, peer in RATIOS]
        table.add_row(
            NAMES.get(engine, engine),
            "" if stage is None else str(stage),
            *(f"{value:,.0f}" for value in figures.values()),
            *(f"{figures[figure] / theirs:.2f}" if theirs else "" for figure, theirs in peers),
            str(reports[engine, stage][0]["loss"]),
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--deepspeed-python", type=Path, help="a Python that has DeepSpeed")
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default=preferred_dtype())
    parser.add_argument("--stages", type=int, nargs="+", default=[2, 3], choices=range(4))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    args, options = parser.parse_known_args()

    console = Console(markup=False, highlight=False, width=130)
    pythons = dict.fromkeys(["anyzero", "deepspeed", "fsdp2", "ddp"], Path(sys.executable))
    if args.deepspeed_python and args.deepspeed_python.exists():
        pythons["deepspeed"] = args.deepspeed_python
    else:
        del pythons["deepspeed"]
        console.print("DeepSpeed is left out: --deepspeed-python names no Python that has it.")
    cases: list[Case] = [
        (engine, stage)
        for stage in args.stages
        for engine in pythons
        if engine != "ddp" and (engine != "fsdp2" or stage >= 2)
    ]
    reports: dict[Case, list[Report]] = {case: [] for case in [*cases, ("ddp", None)]}
    for repeat in range(1, args.repeats + 1):
        for case, runs in reports.items():
            runs.append(
                run(pythons[case[0]], case, args.ranks, [f"--dtype={args.dtype}", *options])
            )
            print(f"{repeat}/{args.repeats}", json.dumps(runs[-1]), file=sys.stderr, flush=True)
    first = reports[cases[0]][0]
    console.print(
        f"{first['parameters']:,} parameters in {args.dtype} on {args.ranks} {first['device']} "
        f"ranks ({first['simd']} host); medians of {args.repeats} runs"
    )
    console.print(table_of(reports))


if __name__ == "__main__":
    main()
