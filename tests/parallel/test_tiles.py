"""Tiled computation gives the untiled result, with and without an engine."""

import copy
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, dropout
from torch.utils.checkpoint import checkpoint

from anyzero.errors import ConfigError
from anyzero.runtime.sequence_parallel.ulysses_sp import (
    TiledFusedLogitsLoss,
    TiledMLP,
    sequence_tiled_compute,
)
from anyzero.zero.transport import Transport
from tests.parallel.support import Job, assert_matches, run_steps, train
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on


class Block(nn.Module):
    def __init__(self, tiles):
        super().__init__()
        self.up, self.down, self.tiles = nn.Linear(8, 24), nn.Linear(24, 8), tiles

    def mlp(self, x):
        return x + self.down(self.up(x).tanh())

    def forward(self, x):
        if not self.tiles:
            return self.mlp(x)
        return TiledMLP.apply(Block.mlp, self, x, self.tiles, list(self.parameters()))


class Model(nn.Module):
    def __init__(self, tiles=3, reentrant=None, is_tied=False):
        super().__init__()
        self.embedding, self.head = nn.Embedding(61, 8), nn.Linear(8, 61, bias=False)
        self.blocks = nn.ModuleList(Block(tiles) for _ in range(3))
        self.tiles, self.reentrant = tiles, reentrant
        if is_tied:
            self.head.weight = self.embedding.weight

    def summed_loss(self, x, y):
        return cross_entropy(self.head(x).flatten(0, -2).float(), y.flatten(), reduction="sum")

    def loss(self, x, y, is_general=False):
        if not self.tiles:
            return self.summed_loss(x, y) / y.numel()
        if is_general:
            arguments = y.size(1), self.tiles, {"x": x, "y": y}, {}, "x", [self.head.weight], 0
            return sequence_tiled_compute(self.summed_loss, *arguments, "sum") / y.numel()
        arguments = self, x, y, None, self.tiles, [self.head.weight], "sum"
        return TiledFusedLogitsLoss.apply(Model.summed_loss, *arguments) / y.numel()

    def forward(self, tokens, with_loss=True, is_general=False):
        x = self.embedding(tokens[:, :-1])
        for block in self.blocks:
            is_plain = self.reentrant is None
            x = block(x) if is_plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.loss(x, tokens[:, 1:], is_general) if with_loss else x


def inside(model, tokens, **options):
    return 0.7 * model(tokens, **options)


def outside(model, tokens):
    """The script calls the head itself, after the model has returned."""
    return 0.7 * model.loss(model(tokens, with_loss=False), tokens[:, 1:])


FP16 = {"fp16": {"enabled": True, "initial_scale_power": 10}}
TILED = Job(model=Model, loss=inside, accumulation=2)
JOBS = {
    **TILED.at_stages("accumulation"),
    **replace(TILED, config=FP16, tolerance=4e-3).at_stages("fp16", [1, 3]),
    **replace(TILED, model=partial(Model, reentrant=False)).at_stages("checkpoints", [2, 3]),
    **replace(TILED, model=partial(Model, reentrant=True)).at_stages("reentrant", [2, 3]),
    **replace(TILED, model=partial(Model, is_tied=True)).at_stages("tied", [3]),
    **replace(TILED, loss=outside).at_stages("outside", [2, 3]),
    **replace(TILED, loss=partial(inside, is_general=True)).at_stages("general", [3]),
}


@pytest.mark.parametrize(
    "setup", ["shm", *(pytest.param(name, marks=pytest.mark.sweep) for name in ("gloo", "sim"))]
)
def test_tiles_train_as_the_untiled_model_does(subtests, setup):
    def check(name, outcomes):
        assert_matches(replace(JOBS[name], model=partial(JOBS[name].model, tiles=0)), outcomes)

    scenarios = {name: partial(train, job) for name, job in JOBS.items()}
    run_scenarios(subtests, partial(run_on, setup, 2), scenarios, check)


def count_collectives(job):
    engine = job.new_engine()
    run_steps(job, engine, [0])
    with (
        patch.object(Transport, "gather", autospec=True, side_effect=Transport.gather) as gathers,
        patch.object(
            Transport, "reduce", autospec=True, side_effect=Transport.reduce
        ) as reductions,
    ):
        tokens = job.batch(1, 0, engine.dp_rank)
        engine.backward(job.loss(engine, tokens))
    return gathers.call_count, reductions.call_count


def collectives_by_tiles(loss):
    job = Job(loss=loss, stage=3)
    return [count_collectives(replace(job, model=partial(Model, tiles=n))) for n in (1, 6)]


def test_more_tiles_make_no_more_collectives(subtests):
    def check(name, results):
        for one_tile, six_tiles in results:
            assert six_tiles == one_tile
            assert min(one_tile) > 0

    scenarios = {loss.__name__: partial(collectives_by_tiles, loss) for loss in (inside, outside)}
    run_scenarios(subtests, partial(run_on, "gloo", 2), scenarios, check)


def gradients_of(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("tiles", [1, 4, 50])
@pytest.mark.parametrize("autocasts", [False, True])
def test_tiles_need_no_engine(tiles, autocasts):
    torch.manual_seed(0)
    tokens, plain, tiled = torch.randint(61, (2, 10)), Model(0), Model(tiles)
    tiled.load_state_dict(plain.state_dict())
    with torch.autocast("cpu", enabled=autocasts):
        losses = [3 * model(tokens) for model in (plain, tiled)]
    close = partial(torch.testing.assert_close, rtol=0, atol=2e-2 if autocasts else 1e-5)
    close(*losses)
    close(*map(gradients_of, (plain, tiled), losses))


def test_backward_drops_what_forward_dropped():
    x = torch.ones(2, 12, 8, requires_grad=True)
    output = TiledMLP.apply(lambda _, tile: dropout(tile), None, x, 3, None)
    state = torch.get_rng_state()
    output.sum().backward()
    assert torch.equal(x.grad, output)
    assert not torch.equal(output[:, :4], output[:, 4:8])
    assert torch.equal(state, torch.get_rng_state())


def test_a_head_trains_on_frozen_states_and_a_mask_reaches_each_tile():
    torch.manual_seed(0)
    head, x, y = nn.Linear(8, 5), torch.randn(2, 6, 8), torch.randint(5, (2, 6))
    mask, plain = torch.rand(2, 6) < 0.5, copy.deepcopy(head)

    def loss_of(head, x, y, mask):
        return (cross_entropy(head(x), y, reduction="none") * mask).mean()

    found = TiledFusedLogitsLoss.apply(loss_of, head, x, y, mask, 4, [head.weight], "mean")
    expected = loss_of(plain, x.flatten(0, 1), y.flatten(), mask.flatten())
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradients_of(head, found), gradients_of(plain, expected))


@pytest.mark.parametrize("reduction", [None, "mean", "sum"])
def test_the_general_form_gives_every_argument_its_gradient(reduction):
    a, b, scale = (torch.randn(shape, requires_grad=True) for shape in [(2, 7, 3), (2, 7, 3), (3,)])

    def compute(a, b, scale):
        return (a * b).sin() * scale

    tiled = {"a": a, "b": b}
    found = sequence_tiled_compute(compute, 7, 5, tiled, {"scale": scale}, "a", None, 1, reduction)
    expected = compute(a, b, scale)
    expected = getattr(expected, reduction)() if reduction else expected
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(x.square().sum(), [a, b, scale]) for x in (found, expected)]
    torch.testing.assert_close(*gradients)


def test_no_logits_are_kept_for_backward():
    saved, model = [], Model()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        model(torch.randint(61, (2, 10)))
    assert saved
    assert not any(tensor.shape[-1:] in [(24,), (61,)] for tensor in saved)


def test_bad_arguments_are_named():
    x, y = torch.ones(2, 4, 8), torch.zeros(2, 4, dtype=torch.long)
    with pytest.raises(ConfigError, match="shards"):
        TiledMLP.apply(Block.mlp, Block(0), x, 0)
    with pytest.raises(ConfigError, match=r"\[2, 4, 8\], \[2, 3\]"):
        TiledFusedLogitsLoss.apply(Model.summed_loss, Model(), x, y[:, 1:], None, 2)
    with pytest.raises(ConfigError, match="output_reduction"):
        TiledFusedLogitsLoss.apply(Model.summed_loss, Model(), x, y, None, 2, None, "max")
    with pytest.raises(ConfigError, match="seqlen is 3"):
        sequence_tiled_compute(torch.sin, 3, 2, {"input": x}, {})
