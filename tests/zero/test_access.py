"""GatheredParameters, safe_get_full_fp32_param, and parameters outside forward."""

import copy
import io
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from anyzero.errors import AnyzeroError, AnyzeroWarning
from anyzero.utils import safe_get_full_fp32_param
from anyzero.zero import GatheredParameters
from tests.support.models import tokens_for
from tests.support.parity import Recipe, run_steps, weights_of
from tests.support.ranks import GLOO, SHARED_MEMORY, run_ranks


def read_whole_weights(stage):
    recipe = Recipe(bf16=True)
    engine, plain = recipe.new_engine(stage), recipe.new_model()
    torch.testing.assert_close(weights_of(engine), dict(plain.named_parameters()), rtol=0, atol=0)
    plain.bfloat16()
    engine(tokens_for(0, 0, 0))
    with GatheredParameters(set(engine.parameters())):
        with GatheredParameters(engine.module.head.weight):
            pass
        state = engine.module.state_dict()
        if dist.get_rank() == 1:  # with everything whole, one rank can run the model alone
            assert engine(tokens_for(0, 0, 0)) == plain(tokens_for(0, 0, 0))
            torch.no_grad()(engine)(tokens_for(0, 0, 0))
    if stage == 3:
        assert all(parameter.numel() == 0 for parameter in engine.parameters())
        run_steps(engine, [0])
    torch.testing.assert_close(state, plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("stage", "env"), [(0, GLOO), (2, None), (3, None), (3, GLOO)])
def test_whole_weights_can_be_read_and_kept(stage, env):
    run_ranks(3, read_whole_weights, stage, env=env)


def write_on_one_rank(stage):
    recipe = Recipe(bf16=True)
    engine, plain = recipe.new_engine(stage), recipe.new_model()
    with torch.no_grad():
        engine(tokens_for(0, 0, 0))
    with GatheredParameters(engine.module.blocks[1].parameters(), modifier_rank=1):
        if dist.get_rank() == 1:
            engine.module.blocks[1].up.weight.data[3:30] = 0.25
    plain.blocks[1].up.weight.data[3:30] = 0.25
    # Exactly equal, so the masters that were not written have kept their fp32 digits.
    torch.testing.assert_close(weights_of(engine), dict(plain.named_parameters()), rtol=0, atol=0)
    assert engine(tokens_for(0, 0, 0)) == plain.bfloat16()(tokens_for(0, 0, 0))


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_the_modifier_ranks_write_reaches_every_rank_and_the_masters(stage):
    run_ranks(3, write_on_one_rank, stage)


def load_after_initialize():
    recipe = Recipe(bf16=True, optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0))
    engine, other = recipe.new_engine(2), recipe.new_model(seed=9).bfloat16()
    engine.module.load_state_dict(other.state_dict())
    engine.module.norm.bias.data = other.norm.bias.data.fill_(3).clone()
    run_steps(engine, [0])
    torch.testing.assert_close(engine.module.state_dict(), other.state_dict(), rtol=0, atol=0)
    assert safe_get_full_fp32_param(engine.module.norm.bias).tolist() == [3] * 19
    with pytest.raises(AnyzeroError, match="changed its shape or dtype"):
        engine.float().step()


def test_a_step_does_not_undo_edits_of_whole_weights():
    run_ranks(2, load_after_initialize)


def misuse_sharded_parameters():
    engine = Recipe().new_engine(3)
    weight = engine.module.blocks[0].up.weight
    before = safe_get_full_fp32_param(weight)
    assert isinstance(weight, nn.Parameter)
    assert (weight.numel(), weight.dtype, weight.requires_grad) == (0, torch.float32, True)
    engine.to("cpu").float()
    writes = [
        lambda: weight.data.normal_(),
        lambda: weight.detach().zero_(),
        lambda: nn.init.constant_(weight, 1),
        lambda: setattr(weight, "data", before + 1),
        lambda: torch.save(engine.module.state_dict(keep_vars=True), io.BytesIO()),
        lambda: {name: value.cpu() for name, value in engine.module.blocks[0].state_dict().items()},
        lambda: copy.deepcopy(engine.module),
    ]
    for write in writes:
        with pytest.raises(AnyzeroError, match="GatheredParameters"):
            write()
    with pytest.raises(AnyzeroError, match=r"blocks\.0\.up\.weight.*outside the model's forward"):
        weight.square()
    with pytest.warns(AnyzeroWarning, match="modifier_rank"), GatheredParameters(weight):
        nn.init.zeros_(weight)
    with pytest.raises(AnyzeroError, match="Step after"), GatheredParameters(weight):
        engine.step()
    with pytest.raises(ValueError, match="modifier_rank"):
        GatheredParameters(weight, modifier_rank=1)
    assert torch.equal(safe_get_full_fp32_param(weight), before)


def test_a_write_or_a_save_that_would_be_lost_is_refused():
    run_ranks(1, misuse_sharded_parameters)


def keep_a_view_and_a_copy(views_follow_steps):
    engine, views = Recipe().new_engine(3), []
    layer = engine.module.blocks[0].up
    with GatheredParameters(engine.parameters()):
        twin = copy.deepcopy(engine.module)
        torch.save(engine.module, io.BytesIO())
    layer.register_forward_hook(lambda module, *_: views.append(module.weight.detach()))
    with torch.no_grad():
        loss = engine(tokens_for(0, 0, 0))
    run_steps(engine, [0])
    before, after = twin.blocks[0].up.weight, safe_get_full_fp32_param(layer.weight)
    assert not torch.equal(before, after)
    expected = after if views_follow_steps else before
    assert [torch.equal(view, expected) for view in views] == [True, True]
    if dist.get_rank() == 0:
        assert twin(tokens_for(0, 0, 0)) == loss


@pytest.mark.skipif(not hasattr(torch._C, "_storage_Use_Count"), reason="torch cannot count views")
def test_views_and_copies_outlive_the_gather_that_they_came_from():
    run_ranks(2, keep_a_view_and_a_copy, False, env=GLOO)


@pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")
def test_a_view_of_mapped_weights_follows_the_steps_as_in_plain_torch():
    run_ranks(2, keep_a_view_and_a_copy, True, env=SHARED_MEMORY)


def test_ordinary_parameters_are_left_alone():
    layer = nn.Linear(2, 3)
    for parameters in (layer.weight, layer.parameters(), [], None):
        with GatheredParameters(parameters, modifier_rank=0):
            assert layer.weight.shape == (3, 2)
    assert safe_get_full_fp32_param(layer.weight) is None
