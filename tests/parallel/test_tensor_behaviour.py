"""What a script sees of a model with split tensors: logits, dropout, traffic and errors."""

import copy
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import anyzero
from anyzero import checkpointing
from anyzero.errors import AnyzeroError, AnyzeroWarning
from anyzero.hal.collectives import Collectives
from anyzero.utils import safe_get_full_grad, safe_set_full_grad
from anyzero.zero.sharded_param import sharded_param_of
from tests.parallel.plain_model import (
    HIDDEN,
    VOCABULARY,
    WIDTH,
    job_for,
)
from tests.parallel.support import (
    everyones,
    run_steps,
    tokens_for,
    train_reference,
)
from tests.support.parity import weights_of
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import run_on

TOKENS = tokens_for(0, 0, 0)
TARGETS = TOKENS[:, 1:].flatten().masked_fill(TOKENS[:, 1:].flatten() < 15, -100)


@contextmanager
def sizes_sent_by(name):
    """The number of elements of each such call of the HAL's."""
    sizes, original = [], getattr(Collectives, name)

    def counted(self, tensor, *args):
        sizes.append(tensor.numel())
        return original(self, tensor, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Collectives, name, counted)
        yield sizes


# ---- Logits --------------------------------------------------------------------------------------


def written_through_a_view(logits):
    rows = logits.view(-1, VOCABULARY)
    logits[0][:, 5] = -3.0
    return functional.cross_entropy(rows, TARGETS)


def loss_of(logits, **options):
    return functional.cross_entropy(logits.flatten(0, 1), TARGETS, **options)


ON_SPLIT_LOGITS = {
    "ignored targets": loss_of,
    "a smoothed sum": partial(loss_of, reduction="sum", label_smoothing=0.1),
    "each token's": lambda logits: loss_of(logits, reduction="none").square().sum(),
    "capped": lambda logits: loss_of(3 * torch.tanh(logits / 3)),
    "shifted": lambda x: functional.cross_entropy(x[..., 1:, :].reshape(-1, 61), TARGETS[2:]),
}
ON_WHOLE_LOGITS = {
    "class weights": partial(loss_of, weight=torch.linspace(1, 2, VOCABULARY)),
    "indexed": lambda logits: logits.log_softmax(-1).gather(-1, TOKENS[:, 1:, None]).sum(),
    "some tokens": lambda logits: logits[..., 28:33].square().sum() + logits[1, 2, 60],
    "classes in the middle": lambda x: functional.cross_entropy(x.transpose(1, 2), TOKENS[:, 1:]),
    "joined": lambda logits: torch.cat([logits, logits.detach()], -1).square().mean(),
    "written to": written_through_a_view,
}


def any_use_of_the_logits_is_right_and_a_loss_does_not_gather_them():
    job = job_for()
    engine, plain = job.new_engine(), job.new_model()
    for name, use in (ON_SPLIT_LOGITS | ON_WHOLE_LOGITS).items():
        with sizes_sent_by("all_gather") as sizes:
            loss = engine(TOKENS, then=use)
        assert (max(sizes) >= len(TARGETS) * VOCABULARY) == (name in ON_WHOLE_LOGITS), name
        expected = plain(TOKENS, then=use)
        torch.testing.assert_close(loss, expected, msg=name)
        ours, theirs = (each.blocks[1].norm.weight for each in (engine, plain))
        torch.testing.assert_close(
            torch.autograd.grad(loss, ours), torch.autograd.grad(expected, theirs), msg=name
        )
    with pytest.raises(RuntimeError, match="out of bounds"):
        engine(TOKENS, then=lambda x: functional.cross_entropy(x[0], torch.full([9], VOCABULARY)))
    with pytest.raises(IndexError):
        engine(torch.full_like(TOKENS, VOCABULARY))


def the_loss_has_a_second_derivative():
    found = []
    for model in (job_for().new_engine(), job_for().new_model()):
        weight = model.blocks[1].norm.weight
        (first,) = torch.autograd.grad(model(TOKENS), weight, create_graph=True)
        found.append(torch.autograd.grad(first.square().sum(), weight))
    torch.testing.assert_close(*found)


def returned_logits_are_whole():
    expected = job_for().new_model()(TOKENS, then=lambda logits: logits)
    for key, kind in ((None, torch.Tensor), (True, None)):
        engine = job_for(section={"vocab_parallel_lm_head": key}).new_engine()
        with sizes_sent_by("all_gather") as sizes:
            logits = engine(TOKENS, then=lambda logits: {"logits": logits})["logits"]
        assert (type(logits) is kind) == (max(sizes) >= expected.numel()) == (key is None)
        assert logits.shape == expected.shape
        torch.testing.assert_close(logits + 0, expected)


def layers_that_share_an_input_share_an_all_reduce():
    engine = job_for().new_engine()
    assert engine.blocks[0].mlp.up.weight.shape == ([11, 10][dist.get_rank()], WIDTH)
    with sizes_sent_by("all_reduce") as forward:
        loss = engine(TOKENS)
    with sizes_sent_by("all_reduce") as backward:
        engine.backward(loss)
    activation = len(TARGETS) * WIDTH
    # Two in each of two blocks, and one for the embedding or the head.
    assert forward.count(activation) == backward.count(activation) == 5


def modules_keep_their_classes_and_names_and_can_be_copied():
    job = job_for()
    engine, expected = job.new_engine(), job.new_model()(TOKENS)
    torch.testing.assert_close(copy.deepcopy(engine.module)(TOKENS), expected)
    assert type(engine.blocks[0].mlp.up) is nn.Linear
    assert engine.module.state_dict().keys() == job.new_model().state_dict().keys()


def test_logits_and_traffic(subtests):
    scenarios = [
        any_use_of_the_logits_is_right_and_a_loss_does_not_gather_them,
        the_loss_has_a_second_derivative,
        returned_logits_are_whole,
        layers_that_share_an_input_share_an_all_reduce,
        modules_keep_their_classes_and_names_and_can_be_copied,
    ]
    run_scenarios(subtests, partial(run_on, "shm", 2), scenarios)


# ---- Memory --------------------------------------------------------------------------------------


def gradients_take_no_memory_until_backward(stage):
    engine = replace(job_for(), stage=stage, accumulation=1).new_engine()
    weight = engine.blocks[0].mlp.up.weight
    gradients = sharded_param_of(weight).model.reducer.gradients
    for _ in range(2):
        loss = engine(TOKENS)
        # The norm within the attention has its gradient summed over the ranks, so that one stays.
        assert all(bool(each.whole.nbytes) == bool(each.flat.group.summed) for each in gradients)
        counted = engine.footprint().gradients
        engine.backward(loss)
        assert sum(gradient.whole.nbytes for gradient in gradients) == counted > 0
        engine.step()
    assert safe_get_full_grad(weight) is None
    safe_set_full_grad(weight, given := torch.ones(HIDDEN, WIDTH))
    torch.testing.assert_close(safe_get_full_grad(weight), given)
    gradient = next(each for each in gradients if each.flat is sharded_param_of(weight).flat)
    expected = (view := gradient.shard[:]).clone()
    engine.backward(0 * engine(TOKENS))
    engine.step()
    assert torch.equal(view, expected)


def sums_leave_what_a_selective_checkpoint_keeps():
    products = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    contexts = partial(create_selective_checkpoint_contexts, products)
    call = partial(checkpoint, use_reentrant=False, context_fn=contexts)
    job = job_for(call=call)
    found, expected = (run_steps(j, j.new_engine(), range(2)) for j in (job, job_for()))
    torch.testing.assert_close(found.weights, expected.weights)


def test_memory(subtests):
    scenarios = for_each([0, 1], gradients_take_no_memory_until_backward)
    scenarios["selective checkpoint"] = sums_leave_what_a_selective_checkpoint_keeps
    run_scenarios(subtests, partial(run_on, "shm", 2), scenarios)


# ---- Dropout -------------------------------------------------------------------------------------


def dropping_engine(**settings):
    job = job_for(dropout=0.5, **settings)
    engine = job.new_engine()
    torch.manual_seed(100 + dist.get_rank())
    return job, engine


def whole_tensors_drop_alike_and_split_ones_do_not():
    (job, engine), masks = dropping_engine(), {"inner_dropout": [], "outer_dropout": []}
    for block in engine.blocks:
        for name, seen in masks.items():
            getattr(block.mlp, name).register_forward_hook(
                lambda module, args, output, seen=seen: seen.append(
                    (output[..., :10] == 0).tolist()
                )
            )
    run_steps(job, engine, [0, 0])
    first, second = everyones(masks)
    assert first["outer_dropout"] == second["outer_dropout"]
    different = [*first["outer_dropout"], *first["inner_dropout"], *second["inner_dropout"]]
    assert len(set(map(str, different))) == 12


def recomputing_replays_the_masks():
    expected = run_steps(*dropping_engine(), range(2))
    if (device := anyzero.get_accelerator().device_type) != "cpu":
        # torch's checkpoint restores a device's random state only if it has this flag, as CUDA has.
        getattr(torch, device)._initialized = True
    for call in (
        partial(checkpoint, use_reentrant=False),
        partial(checkpoint, use_reentrant=True),
        checkpointing.checkpoint,
    ):
        found = run_steps(*dropping_engine(call=call), range(2))
        torch.testing.assert_close(found.weights, expected.weights)


def a_checkpoint_restores_the_streams(folder):
    job, engine = dropping_engine()
    run_steps(job, engine, [0])
    engine.save_checkpoint(folder)
    expected = run_steps(job, engine, [1])
    job, engine = dropping_engine()
    engine.load_checkpoint(folder)
    torch.testing.assert_close(run_steps(job, engine, [1]).weights, expected.weights)


@pytest.mark.parametrize("setup", ["shm", pytest.param("sim", marks=pytest.mark.sweep)])
def test_dropout(subtests, tmp_path, setup):
    scenarios = [
        whole_tensors_drop_alike_and_split_ones_do_not,
        recomputing_replays_the_masks,
        partial(a_checkpoint_restores_the_streams, tmp_path),
    ]
    run_scenarios(subtests, partial(run_on, setup, 2), scenarios)


# ---- Different batches ---------------------------------------------------------------------------


def different_shapes_raise_at_once():
    job = job_for()
    engine = job.new_engine()
    run_steps(job, engine, range(2))
    with pytest.raises(AnyzeroError, match=r"different batches.*\[2, 9\].*\[2, 8\].*dp_rank"):
        engine(TOKENS[:, dist.get_rank() + 1 :].to(engine.device))
    return run_steps(job, engine, [2])


def with_two_tokens_swapped_on_one_rank(engine):
    return (TOKENS[:, [1, 0, *range(2, 10)]] if dist.get_rank() else TOKENS).to(engine.device)


@dataclass
class Batch:
    tokens: object


def different_values_on_the_host_raise_at_once():
    job = job_for()
    engine = job.new_engine()
    run_steps(job, engine, range(2))
    tokens = with_two_tokens_swapped_on_one_rank(engine)
    for batch in (tokens, {"inputs": [tokens]}, Batch(tokens), tokens.numpy()):
        with pytest.raises(AnyzeroError, match="different batches: the same shapes"):
            engine(batch)
    return run_steps(job, engine, [2])


def different_values_on_a_device_spoil_nothing_and_wait_for_nothing():
    import anyzero_sim

    job = job_for()
    engine = job.new_engine()
    before = run_steps(job, engine, range(2)).weights
    tokens, waits = with_two_tokens_swapped_on_one_rank(engine), anyzero_sim.host_synchronisations()
    engine.backward(engine(tokens))
    assert anyzero_sim.host_synchronisations() == waits
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AnyzeroWarning)
        engine.step()
        torch.testing.assert_close(weights_of(engine), before, rtol=0, atol=0)
    with pytest.raises(AnyzeroError, match="different batches: different values in an earlier"):
        engine(TOKENS.to(engine.device))
    return run_steps(job, engine, [2])


@pytest.mark.parametrize(
    ("setup", "values"),
    [
        ("gloo", different_values_on_the_host_raise_at_once),
        ("sim", different_values_on_a_device_spoil_nothing_and_wait_for_nothing),
    ],
)
def test_different_batches_are_an_error_after_which_training_goes_on(subtests, setup, values):
    def check(name, outcomes):
        expected = train_reference(replace(job_for(), steps=3), 1)[0].weights
        torch.testing.assert_close(outcomes[0].weights, expected)

    scenarios = [different_shapes_raise_at_once, values]
    run_scenarios(subtests, partial(run_on, setup, 2), scenarios, check)
