"""Time one training step under one kind of parallelism, and print a line of JSON.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/parallel_step.py tp anyzero

The mode is tp, sp, ep or pp: tensor, sequence, expert or pipeline parallelism, over all the ranks.
The engine `single` does the same work on one rank of plain PyTorch. Each rank has one CPU thread.
"""

import argparse
from importlib import import_module
from statistics import median
from types import SimpleNamespace

import torch
import torch.distributed as dist

from harness import PeakMemory, Report, milliseconds, report_from

WORKLOADS = {
    "tp": {"width": 512, "layers": 8, "batch": 4, "length": 128},
    "sp": {"width": 256, "layers": 6, "batch": 1, "length": 2048},
    "ep": {"width": 512, "layers": 4, "batch": 8, "length": 128},
    "pp": {"width": 512, "layers": 8, "batch": 8, "length": 64},
}
"""`batch` counts the whole step's sequences. In a pipeline, each is a micro-batch."""

ENGINES = {
    "single": list(WORKLOADS),
    "anyzero": list(WORKLOADS),
    "deepspeed": list(WORKLOADS),
    "torch": ["tp", "pp"],
}
"""The modes that each can run on a CPU."""

# Plain PyTorch's figures must not include the memory of a library that it does not use.
HOST = SimpleNamespace(device_name=lambda: "cpu", synchronize=lambda: None)


def measure(args: argparse.Namespace) -> Report:
    import parallel_workloads as workloads  # transformers is slow to import

    torch.set_num_threads(1)
    if args.engine in ("single", "torch"):
        dist.init_process_group("gloo")
        make = workloads.TORCH_STEPS[args.mode] if args.engine == "torch" else workloads.single_step
        step = make(args)
    else:
        library = import_module(args.engine)
        library.init_distributed()
        step = workloads.LIBRARY_STEPS[args.mode](library, args)

    peak = PeakMemory(HOST)
    for _ in range(args.warmup):
        step()
    setup_peak = peak.mebibytes()
    peak.reset()
    step()
    loss = torch.tensor(step().item() / dist.get_world_size())
    peaks = torch.tensor([peak.mebibytes(), setup_peak])
    times = [milliseconds(lambda _: step(), torch.empty(0), HOST) for _ in range(args.steps)]
    dist.all_reduce(loss)
    dist.all_reduce(peaks, dist.ReduceOp.MAX)
    return {
        "mode": args.mode,
        "engine": args.engine,
        "ranks": dist.get_world_size(),
        "torch": torch.__version__,
        "simd": torch.backends.cpu.get_cpu_capability(),
        "tokens": args.batch * args.length,
        "step_ms": round(median(times), 1),
        "peak_mib": int(peaks[0]),
        "setup_peak_mib": int(peaks[1]),
        "loss": round(loss.item(), 4),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=WORKLOADS)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("--stage", type=int, default=1, choices=range(4))
    parser.add_argument("--config", default="{}", help="top-level keys to replace, as JSON")
    for name, default in {"experts": 8, "steps": 7, "warmup": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in WORKLOADS["tp"]:
        parser.add_argument(f"--{name}", type=int, help="default: the mode's own")
    args = parser.parse_args()
    if args.mode not in ENGINES[args.engine]:
        parser.error(f"{args.engine} cannot run {args.mode} on a CPU")
    parser.set_defaults(**WORKLOADS[args.mode])
    report_from(measure, parser)


if __name__ == "__main__":
    main()
