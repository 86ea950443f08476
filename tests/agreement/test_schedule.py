"""Ranks that agree send few messages, and one that stops agreeing in mid-pass is still served."""

import os
import random
import subprocess
import sys
import textwrap
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from anyzero.errors import CommunicationError
from anyzero.mesh import activity
from anyzero.zero.agreement import client, server
from anyzero.zero.agreement.agent import Agent
from anyzero.zero.agreement.client import BoardClient
from anyzero.zero.agreement.messages import Message
from anyzero.zero.agreement.schedule import Commitment
from anyzero.zero.params.buffer import WholeBuffer
from anyzero.zero.reduce.local import LocalGradient
from tests.launch.support import wait_until
from tests.support.models import LanguageModel, tokens_for
from tests.support.parity import Recipe, adamw, assert_matches_reference, run_steps, weights_of
from tests.support.ranks import GLOO, LOOPBACK, run_ranks
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import run_on
from tests.zero.test_divergence import CountsRanks, Diverging, tagged

ODD_STEP = 2
"""The steps before it are alike, so that the ranks are on a schedule when it comes."""


@contextmanager
def counting():
    """What this rank's agreement does, by name."""
    counts = Counter()

    def counted(method, name):
        def count_and_call(self, *args):
            counts[Message(args[0]).name if name == "tell" else name] += 1
            return method(self, *args)

        return count_and_call

    watched = [(Agent, "tell serve_aside"), (BoardClient, "borrow"), (Commitment, "open close")]
    with ExitStack() as patches:
        for owner, names in watched:
            for name in names.split():
                patches.enter_context(patch.object(owner, name, counted(vars(owner)[name], name)))
        yield counts


def messages_in_a_steady_step(stage):
    client.PATIENCE_SECONDS = 60  # a loaded machine must not make a rank ask who is late
    sent = []
    for depth in (12, 96):
        engine = Recipe(model=partial(LanguageModel, 5, depth), persistence=6).new_engine(stage)
        run_steps(engine, range(2))
        with counting() as counts:
            run_steps(engine, [2])
        sent.append(sum(counts[message.name] for message in Message))
    return sent


@pytest.mark.parametrize(("setup", "stage"), [("gloo", 2), ("gloo", 3), ("shm", 3)])
def test_a_steady_step_sends_the_same_few_messages_at_any_depth(setup, stage):
    for shallow, deep in run_on(setup, 2, messages_in_a_steady_step, stage):
        assert 0 < shallow == deep <= 8


def train_beside_a_late_rank():
    engine, norms = Recipe().new_engine(3), []
    if dist.get_rank() == 0:  # it borrows, with reason, and must then stop
        with torch.no_grad():
            engine(tokens_for(0, 0, 0))
    dist.barrier()
    with counting() as counts:
        for step in range(3):
            time.sleep(2 * (dist.get_rank() == 1))
            norms += run_steps(engine, [step])
    assert counts["REPORT"] > 0
    assert counts["borrow"] == counts["serve_aside"] == 0
    return [(weights_of(engine), norms)]


def test_nothing_is_borrowed_from_a_rank_that_is_only_late():
    assert_matches_reference(Recipe(), run_on("gloo", 2, train_beside_a_late_rank))


def train_after_a_gather_that_one_rank_is_late_for():
    """Rank 1 has sent its part and goes on, while rank 0 sits in the call and waits for rank 2."""
    engine, rank = Recipe().new_engine(3), dist.get_rank()
    activity.IN_A_CALL_SECONDS = 0.1
    time.sleep(1.5 * (rank == 2))
    dist.gather(torch.ones(1), None if rank else [torch.zeros(1) for _ in range(3)])
    with counting() as counts:
        run_steps(engine, [0])
    return counts["borrow"]


def test_nothing_is_borrowed_from_a_rank_that_waits_for_a_late_one():
    assert run_on("gloo", 3, train_after_a_gather_that_one_rank_is_late_for) == [0] * 3


class OnceOdd(Diverging):
    """In one step, rank 1 takes another path, and the others may too."""

    def path(self):
        if self.step != ODD_STEP:
            return self.usual()
        return self.odd() if self.rank == 1 else self.others()

    def usual(self):
        return [*self.blocks]

    def others(self):
        return self.usual()


class SkipsABlock(OnceOdd):
    def odd(self):
        return [self.blocks[0], *self.blocks[2:]]


class AddsABlock(OnceOdd):
    def odd(self):
        return [*self.blocks[:2], self.experts[0], *self.blocks[2:]]


class EndsEarly(OnceOdd):
    """Its backward stops halfway."""

    def __init__(self):
        super().__init__()
        self.head.weight = torch.nn.Parameter(self.embed.weight.detach().clone())

    def odd(self):
        return [*self.blocks[:2], torch.detach, *self.blocks[2:]]


class AllChangeAlike(AddsABlock):
    def others(self):
        return self.odd()


class WaitsInItsOwnCollective(OnceOdd):
    """It gets there first in forward, and the others get there first in backward."""

    def odd(self):
        return [CountsRanks.apply, *self.blocks]

    def others(self):
        return [*self.blocks[:3], CountsRanks.apply, self.blocks[3]]


class MovesItsCollective(OnceOdd):
    """The schedule has the call, as it would with a synchronised batch norm."""

    def usual(self):
        return [*self.blocks[:2], CountsRanks.apply, *self.blocks[2:]]

    def odd(self):
        return [
            *self.blocks[:2],
            self.experts[0],
            self.blocks[2],
            CountsRanks.apply,
            self.blocks[3],
        ]


class StartsItsCollectiveSooner(Diverging):
    """No host is blocked, as on a device, but the call lies elsewhere among the engine's."""

    def body(self, x):
        start_at = 1 if (self.rank, self.step) == (1, ODD_STEP) else 3
        count, work = torch.ones(1), None
        for index, block in enumerate(self.blocks):
            if index == start_at and dist.is_initialized():
                work = dist.all_reduce(count, async_op=True)
            x = block(x)
        if work:
            work.wait()
            assert count.item() == dist.get_world_size()
        return x


def recipe_of(model, **options):
    return Recipe(model=model, optimizer=adamw, clipping=0.5, batch=tagged, steps=4, **options)


BLOCKED = recipe_of(WaitsInItsOwnCollective)
DEPARTURES = {
    "skips": (recipe_of(SkipsABlock), [1, 3]),
    "adds": (recipe_of(AddsABlock, accumulation=2), [2, 3]),
    "ends early": (recipe_of(EndsEarly), [0, 3]),
    "all change": (recipe_of(AllChangeAlike), [3]),
    "blocked": (BLOCKED, [0, 1, 3]),
    "blocked while accumulating": (recipe_of(WaitsInItsOwnCollective, accumulation=2), [2]),
    "moves": (recipe_of(MovesItsCollective), [3]),
    "sooner": (recipe_of(StartsItsCollectiveSooner), [3]),
}


def train_and_count(recipe, stage):
    engine = recipe.new_engine(stage)
    norms = run_steps(engine, range(ODD_STEP), tagged)
    with counting() as counts:
        norms += run_steps(engine, range(ODD_STEP, recipe.steps), tagged)
    return (weights_of(engine), norms), counts


def depart(name):
    recipe, stages = DEPARTURES[name]
    return [train_and_count(recipe, stage) for stage in stages]


@pytest.mark.parametrize(
    ("setup", "ranks", "names"),
    [
        ("gloo", 2, DEPARTURES),
        ("shm", 3, ["skips", "adds", "blocked"]),
        ("sim", 2, ["ends early", "blocked", "sooner"]),
    ],
    ids=["gloo", "shm", "sim"],
)
def test_a_rank_may_leave_the_schedule_end_early_or_block(setup, ranks, names, subtests):
    def check(name, on_each_rank):
        trained = [[result for result, _ in runs] for runs in on_each_rank]
        assert_matches_reference(DEPARTURES[name][0], trained)
        for run in zip(*on_each_rank, strict=True):
            total = sum((counts for _, counts in run), Counter())
            assert total["open"] and total["close"]
            if name.startswith("blocked"):
                assert total["serve_aside"]
            elif name not in ("moves", "sooner"):
                assert not total["serve_aside"] and not total["borrow"]

    run_scenarios(subtests, partial(run_on, setup, ranks), for_each(names, depart), check)


class OvertakesAnEntry(Diverging):
    """As on a device, rank 0's host starts the call with a gather still in flight.

    Once, rank 1 starts it before that gather, and can go on only when the gather has been served.
    """

    group = counts = None

    def body(self, x):
        is_odd = (self.rank, self.step) == (1, ODD_STEP)
        for index, block in enumerate(self.blocks):
            if self.group and index == (1 if is_odd else 2):
                dist.all_reduce(torch.ones(1), group=self.group)
                if is_odd:
                    wait_until(lambda: self.counts["serve_aside"], 20)
            x = block(x)
        return x


def overtake_an_entry():
    with counting() as OvertakesAnEntry.counts:
        OvertakesAnEntry.group = dist.new_group()
        return [train_and_count(recipe_of(OvertakesAnEntry), 3)[0]]


def test_a_rank_is_served_for_although_both_have_started_the_scripts_collective():
    assert_matches_reference(recipe_of(OvertakesAnEntry), run_on("gloo", 2, overtake_an_entry))


def train_with_random_delays():
    runs = []
    for seed in range(3):
        engine, delays = recipe_of(AddsABlock).new_engine(3), random.Random(seed + dist.get_rank())
        for block in engine.module.blocks:
            block.up.weight.register_hook(lambda _, d=delays: time.sleep(d.random() ** 4 / 20))
        run_steps(engine, range(4), tagged)
        runs.append(weights_of(engine))
    return runs


def test_the_bits_do_not_depend_on_how_far_the_others_had_got():
    first, *others = run_on("gloo", 3, train_with_random_delays)[0]
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def block_with_no_count_of_collectives():
    activity.collectives_started = lambda group: 0
    activity.IN_A_CALL_SECONDS = 0.2
    return [train_and_count(BLOCKED, 3)[0], train_and_count(DEPARTURES["sooner"][0], 3)[0]]


def test_a_library_that_counts_no_collectives_is_served_too():
    blocked, sooner = zip(*run_on("gloo", 2, block_with_no_count_of_collectives), strict=True)
    assert_matches_reference(BLOCKED, [[result] for result in blocked])
    assert_matches_reference(DEPARTURES["sooner"][0], [[result] for result in sooner])


def evaluate_while_the_other_polls(folder):
    activity.STANDSTILL_SECONDS = 0.5
    engine, done = Recipe().new_engine(3), folder / "done"
    with torch.no_grad():
        if dist.get_rank() == 0:
            engine(tokens_for(0, 0, 0))
            done.touch()
    wait_until(done.exists)
    norms = run_steps(engine, range(3))
    return [(weights_of(engine), norms)]


def test_a_rank_that_waits_for_a_file_lends_in_the_end(tmp_path):
    assert_matches_reference(Recipe(), run_on("gloo", 2, evaluate_while_the_other_polls, tmp_path))


@contextmanager
def raising_at_call(owner, name, number, error):
    method, calls = vars(owner)[name], iter(range(1 << 30))

    def call_or_raise(*args):
        if next(calls) == number:
            raise error
        return method(*args)

    with patch.object(owner, name, call_or_raise), pytest.raises(type(error)):
        yield


def run_out_of_memory_in_a_gather_and_try_again():
    engine = Recipe().new_engine(3)
    norms = run_steps(engine, range(2))
    if dist.get_rank() == 1:
        with raising_at_call(WholeBuffer, "allocate", 3, torch.OutOfMemoryError()):
            run_steps(engine, [2])
    norms += run_steps(engine, [2])
    return [(weights_of(engine), norms)]


def be_interrupted_in_a_reduction():
    """Each is interrupted after it has promised its reduction, and before it has started it."""
    engine = Recipe().new_engine(2)
    norms = run_steps(engine, range(2))
    with raising_at_call(LocalGradient, "take_whole", 2, KeyboardInterrupt()):
        run_steps(engine, [2])
    engine.zero_grad()
    norms += run_steps(engine, [2])
    return [(weights_of(engine), norms)]


def be_interrupted_in_a_plain_backward(folder):
    """Rank 0 has by then started reductions that rank 1 has not."""
    engine, stopped = Recipe().new_engine(2), folder / "stopped"
    norms = run_steps(engine, range(2))

    def interrupt(_):
        if dist.get_rank() == 0:
            stopped.touch()
        wait_until(stopped.exists)
        raise KeyboardInterrupt

    block = engine.module.blocks[3]
    weight = block.down.weight if dist.get_rank() else block.up.weight
    with weight.register_hook(interrupt), pytest.raises(KeyboardInterrupt):
        engine(tokens_for(2, 0, 0)).backward()
    engine.zero_grad()
    norms += run_steps(engine, [2])
    return [(weights_of(engine), norms)]


def test_an_error_in_mid_schedule_can_be_caught(subtests, tmp_path):
    scenarios = [
        run_out_of_memory_in_a_gather_and_try_again,
        be_interrupted_in_a_reduction,
    ]
    scenarios.append(partial(be_interrupted_in_a_plain_backward, tmp_path))

    def check(name, results):
        assert_matches_reference(Recipe(), results)

    run_scenarios(subtests, partial(run_on, "gloo", 2), scenarios, check)


SCRIPT = """
    import sys, torch, anyzero
    from tests.support.models import tokens_for
    from tests.support.parity import Recipe

    rank = int(sys.argv[2])
    anyzero.init_distributed(init_method=sys.argv[1], rank=rank, world_size=2)
    model, tokens = Recipe().new_engine(3).module, tokens_for(0, 0, 0)
    with torch.no_grad():
        losses = [model(tokens).item() for _ in range(2)]
        if rank == 0:
            model.body = model.blocks[0].forward
            model.logits = lambda x: x.new_zeros(*x.shape[:2], 37)
        losses.append(model(tokens).item())
    print(len(set(losses)))
    torch.distributed.destroy_process_group()
"""


def test_a_program_may_end_in_mid_schedule(tmp_path):
    command = [sys.executable, "-c", textwrap.dedent(SCRIPT), (tmp_path / "store").as_uri()]
    env = os.environ | LOOPBACK | GLOO | {"DS_ACCELERATOR": "cpu"}
    options = {
        "cwd": Path(__file__).parents[2],
        "env": env,
        "stdout": subprocess.PIPE,
        "text": True,
    }
    with subprocess.Popen([*command, "0"], **options) as first:
        second = subprocess.run([*command, "1"], timeout=200, **options)
        assert first.communicate(timeout=60)[0] == "2\n"
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, "1\n")


def train_through_relays():
    server.RANKS_FOR_EACH_RELAY = 2
    heard, take = Counter(), server.BoardServer.take

    def count_and_take(board, message):
        heard[message[0]] += 1
        take(board, message)

    server.BoardServer.take = count_and_take
    engine = BLOCKED.new_engine(3)
    norms = run_steps(engine, range(BLOCKED.steps), tagged)
    result = [(weights_of(engine), norms)]

    client.PATIENCE_SECONDS = 60
    weights_of(engine)
    dist.barrier()
    heard.clear()
    dist.barrier()
    with engine._sharded.transport.together("two meetings"):
        pass
    assert heard == ({Message.POST: 2 * 3} if dist.get_rank() == 0 else {})
    dist.barrier()

    if dist.get_rank() == 2:
        os._exit(0)
    with pytest.raises(CommunicationError, match="rank 2 died or left"):
        run_steps(engine, [0], tagged)
    return result


def test_relays_pass_equal_posts_on_as_one_and_tell_of_a_death():
    results = run_ranks(5, train_through_relays, env=GLOO, may_die=[2])
    assert_matches_reference(BLOCKED, [results[0] if each is None else each for each in results])
