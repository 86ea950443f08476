"""Run one kind of parallelism under each engine in turn, and print its efficiency and peak memory.

    python benchmarks/parallel.py tp --deepspeed-python .venv-deepspeed/bin/python

Parallel efficiency is one plain process's step time, over the engine's times its number of ranks.
Times drift on a shared machine, so each is compared with that of the same round. The exit status is
1 if an engine's loss differs from the plain process's. Options that are not listed here, such as
--width 128, go to parallel_step.py.
"""

import argparse
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

from harness import Report
from launching import WITHOUT_SHARED_MEMORY, has_deepspeed, run_on_ranks
from parallel_step import ENGINES, WORKLOADS
from results import NAMES, Spread, markdown_table

PEERS = ["deepspeed", "torch"]
LOSS_TOLERANCE = 1e-3


class Row(NamedTuple):
    engine: str
    config: str = "{}"
    on_gloo: bool = False

    @property
    def name(self) -> str:
        name = NAMES.get(self.engine, self.engine) + " on gloo" * self.on_gloo
        return name if self.config == "{}" else f"{name} {self.config}"


SINGLE = Row("single")


def rows_of(args: argparse.Namespace) -> list[Row]:
    ours = [Row("anyzero", config, args.gloo) for config in args.configs]
    return [SINGLE, *ours, *(Row(peer) for peer in args.peers if args.mode in ENGINES[peer])]


def run(row: Row, args: argparse.Namespace, options: list[str]) -> Report:
    python = args.deepspeed_python if row.engine == "deepspeed" else Path(sys.executable)
    options = [args.mode, row.engine, f"--config={row.config}", *options]
    variables = {"DS_ACCELERATOR": "cpu"} | (WITHOUT_SHARED_MEMORY if row.on_gloo else {})
    ranks = 1 if row == SINGLE else args.ranks
    return run_on_ranks("parallel_step.py", options, ranks, python, variables)


def table_of(reports: dict[Row, list[Report]]) -> Table:
    table = markdown_table("Engine", "Step ms", "Parallel efficiency", "Peak MiB", "Loss")
    for row, runs in reports.items():
        times, peaks = ([run[figure] for run in runs] for figure in ("step_ms", "peak_mib"))
        efficiencies = [
            alone["step_ms"] / (run["ranks"] * run["step_ms"])
            for alone, run in zip(reports[SINGLE], runs, strict=True)
        ]
        efficiency = "{:.2f} ({:.2f} to {:.2f})".format(*_spread(efficiencies))
        table.add_row(
            row.name,
            str(_spread(times)),
            "" if row == SINGLE else efficiency,
            str(_spread(peaks)),
            str(runs[0]["loss"]),
        )
    return table


def _spread(values: list[float]) -> Spread:
    return Spread(median(values), min(values), max(values))


def rows_with_another_loss(reports: dict[Row, list[Report]]) -> list[str]:
    wanted = reports[SINGLE][0]["loss"]
    return [
        row.name
        for row, runs in reports.items()
        if not all(abs(run["loss"] - wanted) <= LOSS_TOLERANCE * wanted for run in runs)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("mode", choices=WORKLOADS)
    parser.add_argument("--deepspeed-python", type=Path, help="one with DeepSpeed and transformers")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument(
        "--configs", nargs="*", default=["{}"], help="a row of anyzero for each: its keys, as JSON"
    )
    parser.add_argument("--gloo", action="store_true", help="turn anyzero's shared memory off")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    args, options = parser.parse_known_args()

    console = Console(markup=False, highlight=False, width=200)
    if "deepspeed" in args.peers and not has_deepspeed(args.deepspeed_python):
        args.peers.remove("deepspeed")
        console.print("DeepSpeed is left out: --deepspeed-python names no Python that has it.")
    reports: dict[Row, list[Report]] = {row: [] for row in rows_of(args)}
    for _ in range(args.repeats):
        for row, runs in reports.items():
            runs.append(run(row, args, options))
    first = reports[SINGLE][0]
    console.print(
        f"{args.mode} on {args.ranks} ranks of one thread, {first['tokens']:,} tokens a step, in "
        f"fp32. torch {first['torch']}, {first['simd']}.\n"
        f"Medians of {args.repeats} runs, with the least and the most.",
        table_of(reports),
    )
    if wrong := rows_with_another_loss(reports):
        sys.exit(f"These did not reach one process's loss: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
