"""Run the engines in turn, several times, and print their medians, spreads and ratios.

Options that are not listed here, such as --width 128, go to train_step.py and breakdown.py.
"""

import argparse
import platform
import sys
from pathlib import Path

from rich.console import Console

import anyzero
from harness import Report, preferred_dtype
from launching import WITHOUT_SHARED_MEMORY, has_deepspeed, run_on_ranks
from results import NAMES, PEERS, Case, Results, breakdown_table

GLOO_STAGES = (2, 3)


def cases_of(stages: list[int], engines: list[str]) -> list[Case]:
    can_run = {"anyzero": range(4), "deepspeed": range(4), "fsdp2": (2, 3), "ddp": (0,)}
    cases = [Case(e, stage) for stage in stages for e in engines if stage in can_run[e]]
    is_on_host = anyzero.get_accelerator().device_type == "cpu"
    on_gloo = [Case("anyzero", stage, on_gloo=True) for stage in stages if stage in GLOO_STAGES]
    return cases + on_gloo if is_on_host else cases


def run(case: Case, args: argparse.Namespace, options: list[str]) -> Report:
    python = args.deepspeed_python if case.engine == "deepspeed" else Path(sys.executable)
    options = [case.engine, f"--stage={case.stage}", *options]
    variables = WITHOUT_SHARED_MEMORY if case.on_gloo else None
    return run_on_ranks("train_step.py", options, args.ranks, python, variables)


def setting_of(results: Results, args: argparse.Namespace) -> str:
    first = next(iter(results.reports.values()))[0]
    versions = {"torch": first["torch"], "Python": platform.python_version()}
    for case, (report, *_) in results.reports.items():
        if case.engine in ("anyzero", "deepspeed"):
            versions[NAMES[case.engine]] = report["version"]
    device = anyzero.get_accelerator().device_model(0)
    return (
        f"{first['parameters']:,} parameters in {args.dtype} on {args.ranks} ranks. "
        f"{device}, {first['simd']} host.\n{', '.join(map(' '.join, versions.items()))}. "
        f"Medians of {args.repeats} runs, with the least and the most."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--deepspeed-python", type=Path, help="a Python that has DeepSpeed")
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default=preferred_dtype())
    parser.add_argument("--stages", type=int, nargs="+", default=range(4), choices=range(4))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--no-breakdown", action="store_true", help="leave out the last table")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="draw the overheads and peaks in this SVG file")
    parser.add_argument("--timeline", type=Path, help="write a trace that ui.perfetto.dev opens")
    args, options = parser.parse_known_args()
    options = [f"--dtype={args.dtype}", *options]

    console, engines = Console(markup=False, highlight=False, width=200), ["anyzero", *args.peers]
    if "deepspeed" in engines and not has_deepspeed(args.deepspeed_python):
        engines.remove("deepspeed")
        console.print("DeepSpeed is left out: --deepspeed-python names no Python that has it.")
    results = Results({case: [] for case in cases_of(args.stages, engines)})
    for _ in range(args.repeats):
        for case, reports in results.reports.items():
            reports.append(run(case, args, options))
    setting = setting_of(results, args)
    console.print(setting, results.table())

    options += [f"--timeline={args.timeline}"] if args.timeline else []  # the last stage's stays
    if args.timeline or not args.no_breakdown:
        parts = {
            stage: run_on_ranks("breakdown.py", [f"--stage={stage}", *options], args.ranks)
            for stage in args.stages
        }
        console.print("anyzero's step on rank 0, in ms:", breakdown_table(parts))
    if args.chart:
        from chart import draw

        draw(results, setting, args.chart)


if __name__ == "__main__":
    main()
