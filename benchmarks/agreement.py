"""Measure what agreeing costs, and print a line of JSON. cluster_model.py takes these figures.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/agreement.py

`messages` is what a rank sends in a steady step, and `scheduled_us` is its time for a collective
that is on the schedule. `agreement_us` is one agreement of two ranks that arrive together.

For a large job, rank 0 runs the real servers, and rank 1 plays their clients over real sockets.
`relay_us` is one agreement of a relay's 32 ranks, and `board_us` one of 1,024 ranks' 32 relays.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median
from typing import Any
from unittest.mock import patch

import torch.distributed as dist

import anyzero
from anyzero.zero.agreement.agent import Agent
from anyzero.zero.agreement.interface import Request, RequestKind
from anyzero.zero.agreement.messages import Message, Post
from anyzero.zero.agreement.server import RANKS_FOR_EACH_RELAY, BoardServer, Relay
from anyzero.zero.agreement.wire import Connection, Introduction, Listener
from anyzero.zero.transport import Transport
from engines import step_of, zero_config
from harness import Report, join_ranks, random_tokens, report_from, workload_parser
from workload import LanguageModel

BURSTS, CALLS_IN_A_BURST, ENTRIES = 9, 50, 1000
LARGE_JOB = 1024
MEETING = Post(True, RequestKind.CALL, 0, -1, "the benchmark", False, 0, 0, 0, False)


def microseconds(action: Callable[[], object], calls: int = CALLS_IN_A_BURST) -> float:
    def burst() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            action()
        return 1e6 * (time.perf_counter() - start) / calls

    return median(burst() for _ in range(BURSTS))


def scheduled_us(transport: Transport) -> float:
    requests = [Request(RequestKind.GATHER, "nothing", 1_000_000 + n) for n in range(ENTRIES)]

    def one_pass() -> None:
        for request in requests:
            transport.ask(request, lambda: None)
        transport.agree(RequestKind.CALL, "the benchmark")

    return microseconds(one_pass, calls=1) / ENTRIES


def served_us(serve: Callable[[Any, Connection], None], messages: dict[int, list[Any]]) -> float:
    """Rank 1 has a connection for each message, on which it sends that and awaits the reply."""
    found: list[Any] = [Listener("127.0.0.1", serve).introduction]
    dist.broadcast_object_list(found, 0)
    if dist.get_rank() == 1:
        lines = {name: Connection.to(Introduction(*found[0]), name, 60) for name in messages}
        for line in lines.values():
            line.receive()

        def agree() -> None:
            for name, line in lines.items():
                line.send(messages[name])
            for line in lines.values():
                line.receive()

        found = [microseconds(agree)]
    dist.broadcast_object_list(found, 1)
    return float(found[0])


def relay_us() -> float:
    relay = Relay(0, RANKS_FOR_EACH_RELAY)
    relay.attach(BoardServer(RANKS_FOR_EACH_RELAY))
    posts = {rank: [Message.POST, *MEETING] for rank in range(RANKS_FOR_EACH_RELAY)}
    return served_us(relay.serve, posts)


def board_us() -> float:
    posts = {
        first: [Message.POST, list(range(first, first + RANKS_FOR_EACH_RELAY)), *MEETING]
        for first in range(0, LARGE_JOB, RANKS_FOR_EACH_RELAY)
    }
    return served_us(BoardServer(LARGE_JOB).serve, posts)


def measure(args: argparse.Namespace) -> Report:
    _, device = join_ranks()
    if dist.get_world_size() != 2:
        raise SystemExit("Run this under torchrun, on two ranks.")
    model, tokens = LanguageModel(args.width, args.layers), random_tokens(args, device)
    engine = anyzero.initialize(model=model, config=zero_config(args))[0]
    step, transport = step_of(engine), engine._sharded.transport
    for _ in range(max(2, args.warmup)):
        step(tokens)
    with patch.object(Agent, "tell", autospec=True, side_effect=Agent.tell) as tell:
        step(tokens)
    return {
        "stage": args.stage,
        "messages": tell.call_count,
        "scheduled_us": round(scheduled_us(transport), 1),
        "agreement_us": round(microseconds(lambda: transport.agree(RequestKind.CALL, "this"))),
        "relay_us": round(relay_us()),
        "board_us": round(board_us()),
    }


if __name__ == "__main__":
    report_from(measure, workload_parser(__doc__))
