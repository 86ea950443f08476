"""Time a pipeline under each schedule, and compare it with the best that the schedule allows.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/bubbles.py --timeline FILE

A schedule's bound is the length of a step in which each action takes as long as that stage's did on
average, tensors pass between the ranks in no time, and the slowest rank's update follows at once.
So what a step takes beyond its bound is lost to messages, to the engine and to uneven times.

The model is transformers' Llama, unmodified, in fp32. Each rank has one CPU thread. The schedules
take turns, a step at a time, so that a drift in the machine's speed reaches all alike.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
from rich.console import Console

import anyzero
from anyzero.engine.pipeline.actions import Actions
from anyzero.engine.pipeline.links import Links
from anyzero.engine.pipeline.stopping import Watch
from anyzero.hal.ops import NormOp, StepOp
from anyzero.parallel.pipeline.schedules.schedule import Kind, Schedule
from anyzero.parallel.pipeline.schedules.simulation import simulate
from parallel_step import WORKLOADS
from pipeline_workload import unmodified_pipeline
from results import markdown_table
from timeline import Methods, Span, Timeline, write_trace

SCHEDULES = ["1f1b", "interleaved", "zero_bubble", "zero_bubble_v"]
METHODS: Methods = {
    "compute": [(Actions, "_forward _backward _weights")],
    "send": [(Links, "send")],
    "bubble": [(Links, "receive"), (Watch, "_compare_notes")],
    "update": [(NormOp, "__call__"), (StepOp, "__call__")],
}
HEADINGS = ["Step ms", "Bound ms", "Bound / step", "Bubbles of each rank, ms"]


def seconds_in(category: str, spans: list[Span]) -> float:
    return sum(span.own_seconds for span in spans if span.category == category)


def bound_of(schedule: Schedule, ranks: list[list[Span]]) -> float:
    """In seconds, from each rank's spans of one step."""
    times = defaultdict[tuple[Kind, int], list[float]](list)
    for span in (span for spans in ranks for span in spans):
        if span.category == "compute" and span.action:
            times[span.action.kind, span.action.stage].append(span.own_seconds)
    timetable = simulate(schedule, lambda action: fmean(times[action.kind, action.stage]))
    return timetable.length + max(seconds_in("update", spans) for spans in ranks)


def figures_of(schedule: Schedule, seconds: float, ranks: list[list[Span]]) -> list[float]:
    bound, bubbles = bound_of(schedule, ranks), (seconds_in("bubble", spans) for spans in ranks)
    return [1e3 * seconds, 1e3 * bound, bound / seconds, *(1e3 * each for each in bubbles)]


def named_for_trace(span: Span, schedule: str) -> Span:
    if span.category == "compute" and (action := span.action):
        label = f"{action.kind.value}{action.micro_batch}, stage {action.stage}, {schedule}"
        return span._replace(name=label)
    return span._replace(name=span.category)


def measure(args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    anyzero.init_distributed()
    timeline, rows = Timeline(METHODS), defaultdict[str, list[list[float]]](list)
    trace: list[list[Span]] = [[] for _ in range(dist.get_world_size())]
    with timeline.recording():
        pipelines = {name: unmodified_pipeline(args, name) for name in args.schedules}
        for turn in range(-args.warmup, args.steps):
            for name, (engine, step) in pipelines.items():
                timeline.spans.clear()
                dist.barrier()
                start = perf_counter()
                step()
                dist.barrier()
                seconds = perf_counter() - start
                ranks: list[Any] = [None] * len(trace)
                dist.all_gather_object(ranks, timeline.spans)
                if turn >= 0:
                    schedule = engine._schedule(args.batch, is_training=True)
                    rows[name].append(figures_of(schedule, seconds, ranks))
                    for track, spans in zip(trace, ranks, strict=True):
                        track += (named_for_trace(span, name) for span in spans)
    if dist.get_rank() == 0:
        print_table(rows)
        if args.timeline:
            write_trace(trace, args.timeline)
    dist.destroy_process_group()


def print_table(rows: dict[str, list[list[float]]]) -> None:
    table = markdown_table("Schedule", *HEADINGS)
    for name, steps in rows.items():
        step, bound, share, *bubbles = map(median, zip(*steps, strict=True))
        idle = ", ".join(f"{each:,.0f}" for each in bubbles)
        table.add_row(name, f"{step:,.0f}", f"{bound:,.0f}", f"{share:.3f}", idle)
    Console(markup=False, highlight=False, width=200).print("Medians over the steps.", table)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--schedules", nargs="+", choices=SCHEDULES, default=SCHEDULES)
    parser.add_argument("--timeline", type=Path, help="write a trace that ui.perfetto.dev opens")
    parser.add_argument("--stage", type=int, default=1, choices=range(4))
    parser.add_argument("--config", default="{}", help="top-level keys to replace, as JSON")
    for name, default in (WORKLOADS["pp"] | {"steps": 7, "warmup": 2}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.set_defaults(mode="pp")
    measure(parser.parse_args())


if __name__ == "__main__":
    main()
