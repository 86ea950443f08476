"""Measure what `"ranks_may_diverge": false` saves, and print a line of JSON.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/agreement.py

The target, 2% of a step, is far below a shared machine's noise, so it is measured in two ways.
`direct` is the agreements in a step times the time of one between ranks that arrive together.
`paired` is the median difference between two engines that take turns. It also has what a rank
loses by waiting for a slower one, and all of the noise.
"""

import argparse
import time
from statistics import median
from unittest.mock import patch

import torch.distributed as dist

import anyzero
from anyzero.zero.agreement.interface import RequestKind
from anyzero.zero.transport import Transport
from engines import step_of, zero_config
from harness import Report, join_ranks, milliseconds, random_tokens, report_from, workload_parser
from workload import LanguageModel

BURSTS, AGREEMENTS_IN_A_BURST = 9, 100


def agreement_ms(transport: Transport) -> float:
    """Back to back, each agreement lines the ranks up for the next."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(AGREEMENTS_IN_A_BURST):
        transport.agree(RequestKind.CALL, "the benchmark")
    return 1e3 * (time.perf_counter() - start) / AGREEMENTS_IN_A_BURST


def measure(args: argparse.Namespace) -> Report:
    accelerator, device = join_ranks()
    if dist.get_world_size() < 2:
        raise SystemExit("A lone rank makes no agreements. Run this under torchrun, on two ranks.")
    tokens, steps = random_tokens(args, device), {}
    for agrees in (True, False):
        config = zero_config(args) | {"ranks_may_diverge": agrees}
        model = LanguageModel(args.width, args.layers)
        steps[agrees] = step_of(anyzero.initialize(model=model, config=config)[0])
        for _ in range(args.warmup):
            steps[agrees](tokens)

    with patch.object(Transport, "agree", autospec=True, side_effect=Transport.agree) as agree:
        steps[True](tokens)
    one_ms = median(agreement_ms(agree.call_args.args[0]) for _ in range(BURSTS))
    pairs = [
        {agrees: milliseconds(steps[agrees], tokens, accelerator) for agrees in order}
        for order in ([(True, False), (False, True)] * args.steps)[: args.steps]
    ]
    lockstep_ms = median(pair[False] for pair in pairs)
    differences = [100 * (pair[True] - pair[False]) / lockstep_ms for pair in pairs]
    return {
        "stage": args.stage,
        "dtype": args.dtype,
        "lockstep_step_ms": round(lockstep_ms),
        "agreements": agree.call_count,
        "agreement_us": round(1e3 * one_ms),
        "direct_percent": round(100 * agree.call_count * one_ms / lockstep_ms, 2),
        "paired_percent": round(median(differences), 2),
        "paired_range": [round(min(differences), 1), round(max(differences), 1)],
    }


if __name__ == "__main__":
    report_from(measure, workload_parser(__doc__, steps=8))
