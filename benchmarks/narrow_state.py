"""Count the bytes of a trained weight with narrow state, and time its step. It prints JSON.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/narrow_state.py

Each setting has an engine of its own, and they take turns. `step` is the optimizer's step alone,
and `whole` has forward and backward too. A ratio is the median of the turns, over that of the first
setting, which keeps 16 bytes. For offload to files, give the keys with --zero.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

import anyzero
from engines import zero_config
from harness import Report, join_ranks, random_tokens, report_from, workload_parser
from workload import LanguageModel

_MASTERS = {"enabled": True, "bf16_master_weights_and_grads": True}
SETTINGS: dict[str, dict[str, Any]] = {
    "fp32 masters and state": {"bf16": {"enabled": True}},
    "bf16 masters": {"bf16": _MASTERS},
    "bf16 masters and state": {"bf16": _MASTERS | {"bf16_optimizer_states": True}},
    "bf16 masters, fp8 state": {"bf16": _MASTERS, "data_types": {"optimizer_state_dtype": "fp8"}},
}


def seconds(work: Callable[[], object], accelerator: Any) -> float:
    dist.barrier()
    start = time.perf_counter()
    work()
    accelerator.synchronize()
    return time.perf_counter() - start


def one_turn(engine: Any, tokens: torch.Tensor, accelerator: Any) -> tuple[float, float]:
    """The seconds of the optimizer's step, and of all the micro-batches with it."""
    whole = step = 0.0
    for _ in range(engine.gradient_accumulation_steps()):
        whole += seconds(lambda: engine.backward(engine(tokens)), accelerator)
        step = seconds(engine.step, accelerator)
        whole += step
    return step, whole


def measure(args: argparse.Namespace) -> Report:
    accelerator, device = join_ranks()
    tokens, engines, parameters = random_tokens(args, device), {}, 0
    for name, keys in SETTINGS.items():
        model = LanguageModel(args.width, args.layers)
        parameters = sum(parameter.numel() for parameter in model.parameters())
        config = zero_config(args) | keys | {"gradient_accumulation_steps": args.accumulation}
        engines[name] = anyzero.initialize(model=model, config=config)[0]
    turns = [
        [one_turn(engine, tokens, accelerator) for engine in engines.values()]
        for _ in range(args.warmup + args.steps)
    ][args.warmup :]
    report = {}
    for index, (name, engine) in enumerate(engines.items()):
        held = torch.tensor(engine.footprint().model_state, device=device)
        dist.all_reduce(held)
        report[name] = {"bytes": round(int(held) / parameters, 2)}
        for part, key in enumerate(["step", "whole"]):
            report[name] |= {
                f"{key}_ms": round(1e3 * median(turn[index][part] for turn in turns), 1),
                f"{key}_ratio": round(median(t[index][part] / t[0][part] for t in turns), 3),
            }
    return report


if __name__ == "__main__":
    report_from(measure, workload_parser(__doc__, layers=6, accumulation=1))
