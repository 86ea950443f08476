"""What a script does to `.grad` takes effect, or it is told why not."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from anyzero.errors import AnyzeroError, CommunicationError
from tests.support.scenarios import run_scenarios
from tests.support.scripts import PLAIN, assert_as_plain, loss_of, mlp, rows, start, weights
from tests.support.setups import STAGES, run_on

FP16 = {"fp16": {"enabled": True, "loss_scale": 1024}}
WITHHELD = ["reads as None"]


def editing(stage, edit, accumulation=1, **config):
    """The weights, and whatever the edit returns before each update."""
    engine, seen = start(model := mlp(), stage, accumulation=accumulation, **config), []
    for step in range(2 * accumulation):
        engine.backward(loss_of(engine, step))
        if engine.is_gradient_accumulation_boundary():
            seen.append(edit(model))
        engine.step()
        assert model[0].weight.grad is None or engine.micro_steps % accumulation
    return weights(model), seen


def read(model):
    return [p.grad.float() for p in model.parameters()]


def scale(model):
    model[0].weight.grad *= 3
    model[2].weight.grad.data[:5].zero_()
    model[2].bias.grad = model[2].bias.grad.neg()


def clear(model):
    model[0].weight.grad = None
    del model[4].bias.grad


def assign(model):
    model[2].bias.grad = torch.arange(11.0) / 11


def clip(model):
    clip_grad_norm_(model.parameters(), 0.05)


def measure_and_clip(model):
    norm = clip_grad_norm_(model[0].parameters(), 0.05, norm_type=1)
    clip_grad_value_(model[2].parameters(), 0.01)
    return norm.float()


def clear_through_a_wrapper(model):
    nn.ModuleList([model[0]]).zero_grad()


def fill_in_for_unused(model):
    for parameter in model.parameters():
        if parameter.grad is None:
            parameter.grad = torch.zeros(getattr(parameter, "ds_shape", parameter.shape))


def log_on_one_rank(model):
    if dist.get_rank() == 0:
        sum(p.grad.norm() for p in model.parameters() if p.grad is not None)
        clip_grad_norm_(model.parameters(), torch.inf)
    dist.barrier()


def stage_zero_offers_the_whole_averaged_unscaled_gradient():
    for edit in (read, scale, measure_and_clip, clip, fill_in_for_unused, log_on_one_rank):
        assert_as_plain(editing, 0, edit)
        assert_as_plain(editing, 0, edit, accumulation=2)
    for edit in (read, scale, clip):
        assert_as_plain(editing, 0, edit, tolerance=2e-3, **FP16)


def assigning_and_clearing_work_at_every_stage():
    for stage in STAGES:
        assert_as_plain(editing, stage, clear_through_a_wrapper)
        for edit in (assign, clear):
            assert_as_plain(editing, stage, edit, accumulation=2)
    assert_as_plain(editing, 2, assign, tolerance=2e-3, **FP16)


def other_stages_warn_of_a_read_and_clip_at_the_step():
    for stage in STAGES[1:]:
        assert_as_plain(editing, stage, clip, accumulation=2, warns=["returns 0"])
        assert_as_plain(editing, stage, log_on_one_rank, warns=WITHHELD)
        assert_as_plain(editing, stage, fill_in_for_unused, warns=WITHHELD)


def add_if_there_is_one(model):
    bias = model[2].bias
    bias.grad = torch.ones(11) if bias.grad is None else bias.grad + 1


def what_cannot_take_effect_raises():
    for edit in (measure_and_clip, add_if_there_is_one):
        with pytest.raises(AnyzeroError, match="safe_set_full_grad"):
            editing(2, edit)
    with pytest.raises(AnyzeroError, match=r"\(11,\), so its .grad cannot be of shape \(3,\)"):
        editing(1, lambda model: setattr(model[2].bias, "grad", torch.ones(3)))


def an_edit_on_one_rank_is_an_error_on_all():
    for stage, edit in (0, scale), (3, clip):
        with pytest.raises(CommunicationError, match="do not belong together"):
            editing(stage, edit if dist.get_rank() == 0 else len)


def logging_then_clearing(stage):
    engine = start(model := mlp(), stage, accumulation=2)
    for step in range(4):
        engine.backward(loss_of(engine, step))
        assert stage is PLAIN or model[0].weight.grad is not None
        engine.step()
        if stage is not PLAIN:
            model[0].weight.grad = None
    return weights(model)


def test_clearing_between_micro_batches_does_nothing_even_after_a_read():
    run_on("shm", 1, assert_as_plain, logging_then_clearing, 0)


def measuring_an_overflow_on_one_rank_only_skips_the_step():
    engine = start(model := mlp(), 0, fp16={"enabled": True, "initial_scale_power": 30})
    for step, max_norm in enumerate([torch.inf, 1e9]):
        engine.backward(loss_of(engine, step))
        if dist.get_rank() == 0:
            assert not clip_grad_norm_(model.parameters(), max_norm).isfinite()
        engine.step()
    assert engine.skipped_steps == 2


def by_hand(stage):
    """Each rank assigns the gradients of its own rows, and never calls backward."""
    engine = start(model := mlp(), stage, accumulation=2)
    for step in range(4):
        gradients = torch.autograd.grad(loss_of(engine, step), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
        engine.step()
    return weights(model)


class WritesItsOwnGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer, ctx.x = layer, x
        return x @ layer.weight.T

    @staticmethod
    def backward(ctx, gradient):
        weight, new = ctx.layer.weight, gradient.T @ ctx.x
        weight.grad = new if weight.grad is None else weight.grad + new
        return gradient @ weight, None


class FusedLinear(nn.Linear):
    def forward(self, x):
        return WritesItsOwnGradient.apply(x, self) + self.bias


def in_backward(stage):
    model = mlp()
    model[2] = FusedLinear(13, 11)
    engine = start(model, stage, accumulation=2)
    for step in range(4):
        engine.backward(loss_of(engine, step))
        engine.step()
    return weights(model)


def gradients_from_elsewhere_than_autograd_are_used():
    for stage in STAGES:
        assert_as_plain(in_backward, stage)
    for stage in STAGES[:3]:
        assert_as_plain(by_hand, stage)


def gan(stage, zero=()):
    generator, critic = mlp(0), mlp(1, outputs=1)
    maker, judge = (start(m, stage, accumulation=3, zero=zero) for m in (generator, critic))
    for step in range(6):
        if stage is not PLAIN:
            critic.zero_grad()
        fake = maker(rows(50 + step, maker))
        judge.backward(judge(fake.detach()).exp().mean() - judge(rows(step, judge)).mean())
        judge.step()
        critic.requires_grad_(stage is not PLAIN)
        maker.backward(-judge(fake).mean())
        critic.requires_grad_(True)
        maker.step()
    return weights(generator, critic)


def jointly(stage):
    first, second = (start(mlp(seed), stage, accumulation=3) for seed in range(2))
    for step in range(6):
        first.backward(second(first(rows(step, first))).square().mean())
        for engine in (first, second):
            engine.step()
            if stage is not PLAIN:
                engine.zero_grad()
    return weights(first.module, second.module)


def dropping_a_micro_batch(stage):
    engine = start(model := mlp(), stage, accumulation=2)
    for step in range(2):
        engine.backward(loss_of(engine, step))
        if step and stage is not PLAIN:
            model.zero_grad()
        engine.step()
    return weights(model)


def zero_grad_drops_another_engines_loss_and_keeps_the_accumulation():
    for stage in STAGES:
        assert_as_plain(gan, stage)
        assert_as_plain(jointly, stage)
    assert_as_plain(gan, 2, zero={"offload_optimizer": {"device": "cpu"}})
    assert_as_plain(dropping_a_micro_batch, 1, warns=["zero_grad was called"])


SCENARIOS = [
    stage_zero_offers_the_whole_averaged_unscaled_gradient,
    assigning_and_clearing_work_at_every_stage,
    other_stages_warn_of_a_read_and_clip_at_the_step,
    what_cannot_take_effect_raises,
    an_edit_on_one_rank_is_an_error_on_all,
    measuring_an_overflow_on_one_rank_only_skips_the_step,
    gradients_from_elsewhere_than_autograd_are_used,
    zero_grad_drops_another_engines_loss_and_keeps_the_accumulation,
]


@pytest.mark.parametrize(("setup", "ranks"), [("shm", 2), ("sim", 2)])
def test_scripts_that_use_grad(subtests, setup, ranks):
    run_scenarios(subtests, partial(run_on, setup, ranks), SCENARIOS, timeout=400)
