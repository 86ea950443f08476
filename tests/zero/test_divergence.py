"""Ranks that take different paths train to the reference's weights, and never hang."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from anyzero.utils import safe_get_full_grad
from tests.support.models import Block, LanguageModel, tokens_for
from tests.support.parity import (
    Recipe,
    adamw,
    assert_matches_reference,
    run_steps,
    train_reference,
    weights_of,
)
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import SETUPS, STAGES, run_on


def tagged(step, micro_step, rank):
    """A batch whose last column says whose it is, so that the reference takes the same paths."""
    tag = torch.tensor([[rank], [step], [micro_step]])
    return torch.cat([tokens_for(step, micro_step, rank), tag], dim=1)


class Diverging(LanguageModel):
    def __init__(self):
        super().__init__(depth=4)
        self.experts = nn.ModuleList(Block(19) for _ in range(3))

    def forward(self, tokens):
        self.rank, self.step, _ = tokens[:, -1].tolist()
        return super().forward(tokens[:, :-1])

    def body(self, x):
        for block in self.path():
            x = block(x)
        return x


class SkipsABranch(Diverging):
    def path(self):
        return [b for index, b in enumerate(self.blocks) if (self.rank, index) != (1, 2)]


class RoutesToExperts(Diverging):
    def path(self):
        return [*self.blocks[:2], self.experts[(self.rank + self.step) % 3], *self.blocks[2:]]


class RepeatsAHead(Diverging):
    def path(self):
        return [*self.blocks, *[self.experts[0]] * (3 if self.rank == 1 else 1)]


class RunsBlocksInReverse(Diverging):
    def path(self):
        return self.blocks[::-1] if self.rank else self.blocks


class UsesALayerSometimes(Diverging):
    def path(self):
        return [*self.blocks, *([self.experts[1]] if self.step % 2 else [])]


class NeedsNoGradientOnOneRank(SkipsABranch):
    def forward(self, tokens):
        loss = super().forward(tokens)
        return loss.detach() if self.rank == 1 else loss


RECIPES = [
    Recipe(model=model, optimizer=adamw, clipping=0.5, batch=tagged, **options)
    for model, options in [
        (SkipsABranch, {}),
        (RoutesToExperts, {"accumulation": 2, "steps": 2, "persistence": 30}),
        (RoutesToExperts, {"bf16": True}),
        (RepeatsAHead, {}),
        (RunsBlocksInReverse, {}),
        (UsesALayerSometimes, {}),
        (NeedsNoGradientOnOneRank, {}),
    ]
]


def train_with_evaluation(recipe, stage):
    engine, norms = recipe.new_engine(stage), []
    for step in range(recipe.steps):
        norms += run_steps(engine, [step], recipe.batch)
        with torch.no_grad():
            engine(recipe.batch(step + 1, 0, engine.global_rank).to(engine.device))
    return weights_of(engine), norms


def train_recipe(index):
    return [train_with_evaluation(RECIPES[index], stage) for stage in STAGES]


@pytest.mark.parametrize(("setup", "ranks"), [("shm", 3), ("gloo", 2), ("sim", 2)])
def test_ranks_on_different_paths_match_the_reference(setup, ranks, subtests):
    def check(index, on_each_rank):
        assert_matches_reference(RECIPES[index], on_each_rank)

    scenarios = for_each(range(len(RECIPES)), train_recipe)
    run_scenarios(subtests, partial(run_on, setup, ranks), scenarios, check)


def train_twice():
    return [train_with_evaluation(RECIPES[1], 3)[0] for _ in range(2)]


def test_the_same_paths_give_the_same_bits():
    first, second = run_on("shm", 3, train_twice)[0]
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@torch.no_grad()
def generate(model, tokens, count):
    for _ in range(count):
        logits = model.logits(LanguageModel.body(model, model.embed(tokens)))
        tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], dim=1)
    return tokens.cpu()


def generate_unevenly_then_train():
    engine, rank = Recipe().new_engine(3), dist.get_rank()
    prompt, generated = tokens_for(9, 0, rank).to(engine.device), []
    generated.append(generate(engine.module, prompt, 1 + 2 * rank))
    dist.all_reduce(total := torch.tensor(rank + 1))
    generated.append(generate(engine.module, prompt, 3 - 2 * rank))
    norms = run_steps(engine, range(3))
    return generated, total.item(), [(weights_of(engine), norms)]


@pytest.mark.parametrize("setup", SETUPS)
def test_uneven_generation_then_the_users_all_reduce_then_training(setup):
    generated, totals, trained = zip(*run_on(setup, 2, generate_unevenly_then_train), strict=True)
    for rank, runs in enumerate(generated):
        for tokens, count in zip(runs, [1 + 2 * rank, 3 - 2 * rank], strict=True):
            expected = generate(Recipe().new_model(), tokens_for(9, 0, rank), count)
            assert torch.equal(tokens, expected)
    assert totals == (3, 3)
    assert_matches_reference(Recipe(), trained)


class CountsRanks(torch.autograd.Function):
    """The identity, which makes a collective call of the user's in forward and in backward."""

    @staticmethod
    def forward(context, x):
        return x * CountsRanks.one()

    @staticmethod
    def backward(context, gradient):
        return gradient * CountsRanks.one()

    @staticmethod
    def one():
        if not dist.is_initialized():
            return 1.0
        dist.all_reduce(count := torch.ones(1))
        return count.item() / dist.get_world_size()


class CallsCollectives(Diverging):
    """On each side of the call, rank 0 has a block to run while rank 1 is already waiting in it."""

    def path(self):
        before, after = ([self.experts[0]], [self.experts[1]]) if self.rank == 0 else ([], [])
        return [*self.blocks[:2], *before, CountsRanks.apply, *after, *self.blocks[2:]]


class StartsACollectiveEarly(Diverging):
    """Rank 1 starts the call, and asks for its next block, before rank 0 has started it."""

    def body(self, x):
        x = self.experts[0](x) if self.rank == 0 else x
        count = torch.ones(1)
        work = dist.all_reduce(count, async_op=True) if dist.is_initialized() else None
        x = self.blocks[0](x)
        if work:
            work.wait()
            assert count.item() == dist.get_world_size()
        return x


WITH_COLLECTIVES = [
    Recipe(model=model, optimizer=adamw, batch=tagged, steps=1)
    for model in (CallsCollectives, StartsACollectiveEarly)
]


def train_with_collectives(index, stages):
    return [train_with_evaluation(WITH_COLLECTIVES[index], stage) for stage in stages]


@pytest.mark.parametrize(("setup", "stages"), [("shm", [1, 3]), ("gloo", [2, 3]), ("sim", [3])])
def test_the_users_own_collectives_inside_forward_and_backward(setup, stages, subtests):
    def check(index, on_each_rank):
        assert_matches_reference(WITH_COLLECTIVES[index], on_each_rank)

    scenarios = for_each(range(len(WITH_COLLECTIVES)), train_with_collectives, stages)
    run_scenarios(subtests, partial(run_on, setup, 2), scenarios, check)


def evaluate_on_rank_zero():
    engine, loss = Recipe().new_engine(3), None
    norms = run_steps(engine, range(2))
    if dist.get_rank() == 0:
        with torch.no_grad():
            loss = engine(tokens_for(7, 0, 0).to(engine.device)).item()
        assert engine.footprint().gathered == 0
    dist.barrier()
    norms += run_steps(engine, [2])
    return loss, [(weights_of(engine), norms)]


@pytest.mark.parametrize("setup", SETUPS)
def test_evaluation_on_rank_zero_while_the_others_wait_at_a_barrier(setup):
    losses, trained = zip(*run_on(setup, 3, evaluate_on_rank_zero), strict=True)
    weights, _ = train_reference(Recipe(steps=2), ranks=3)
    expected = torch.func.functional_call(LanguageModel(), weights, tokens_for(7, 0, 0))
    assert losses[0] == pytest.approx(expected.item(), rel=1e-5)
    assert_matches_reference(Recipe(), trained)


def call_backward_unevenly():
    gradients = []
    for stage in STAGES:
        engine = Recipe().new_engine(stage)
        for micro_step in range(1 + 2 * dist.get_rank()):
            engine.backward(engine(tokens_for(0, micro_step, dist.get_rank()).to(engine.device)))
        gradients.append([safe_get_full_grad(p).cpu() for p in engine.parameters()])
    return gradients


@pytest.mark.parametrize("setup", SETUPS)
def test_ranks_may_call_backward_different_numbers_of_times(setup):
    model = Recipe().new_model()
    for micro_step, rank in [(0, 0), (0, 1), (1, 1), (2, 1)]:
        (model(tokens_for(0, micro_step, rank)) / 2).backward()
    for on_rank in run_on(setup, 2, call_backward_unevenly):
        for gradients in on_rank:
            torch.testing.assert_close(gradients, [p.grad for p in model.parameters()])
