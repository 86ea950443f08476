"""Time a step of stage 3, and of a pipeline, on the same ranks. pipeline_link.py runs this."""

import argparse
from statistics import median

import psutil
import torch
import torch.distributed as dist

import anyzero
from harness import Report, milliseconds, report_from
from parallel_step import HOST, WORKLOADS
from parallel_workloads import Step
from pipeline_workload import sharded_step, unmodified_pipeline


def bytes_through(interface: str) -> int:
    dist.barrier()
    counters = psutil.net_io_counters(pernic=True)[interface]
    dist.barrier()
    return int(counters.bytes_sent + counters.bytes_recv)


def time_steps(step: Step, args: argparse.Namespace) -> Report:
    for _ in range(args.warmup):
        step()
    losses: list[torch.Tensor] = []

    def noting_loss(_: torch.Tensor) -> torch.Tensor:
        losses.append(step())
        return losses[-1]

    before = bytes_through(args.interface)
    times = [milliseconds(noting_loss, torch.empty(0), HOST) for _ in range(args.steps)]
    dist.all_reduce(loss := losses[-1] / dist.get_world_size())
    return {
        "step_ms": round(median(times), 1),
        "step_mib": (bytes_through(args.interface) - before) / args.steps / 2**20,
        "loss": round(loss.item(), 4),
    }


def measure(args: argparse.Namespace) -> Report:
    torch.set_num_threads(1)
    anyzero.init_distributed()
    share = args.batch // dist.get_world_size()
    reports = {
        "stage 3": time_steps(sharded_step(args, 1), args),
        "stage 3, no accumulation": time_steps(sharded_step(args, share), args),
    }
    for schedule in args.schedules:
        reports[f"pipeline, {schedule}"] = time_steps(unmodified_pipeline(args, schedule)[1], args)
    return reports


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interface", required=True, help="the one that joins the hosts")
    parser.add_argument("--schedules", nargs="+", default=["1f1b", "zero_bubble"])
    for name, default in (WORKLOADS["pp"] | {"steps": 5, "warmup": 2}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.set_defaults(mode="pp", stage=1, config="{}")
    report_from(measure, parser)
