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
from anyzero.errors import AnyzeroError, AnyzeroWarning, ConfigError
from anyzero.hal.collectives import Collectives
from anyzero.utils import safe_get_full_grad, safe_set_full_grad
from anyzero.zero.sharded_param import sharded_param_of
from tests.parallel.plain_model import (
    HIDDEN,
    VOCABULARY,
    WIDTH,
    Attention,
    Decoder,
    Experts,
    Mlp,
    job_for,
    mixture_of,
)
from tests.parallel.support import assert_matches, run_steps, tokens_for, train, train_reference
from tests.support.parity import weights_of
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import run_on

TOKENS = tokens_for(0, 0, 0)
TARGETS = TOKENS[:, 1:].flatten().masked_fill(TOKENS[:, 1:].flatten() < 15, -100)


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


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


# ---- Plans that would be wrong -------------------------------------------------------------------


class CentredMlp(Mlp):
    """Split by its plan, each rank would subtract its own mean, and nothing would raise."""

    def forward(self, x):
        hidden = self.gate(x) * self.up(x)
        return self.down(hidden - hidden.mean(-1, keepdim=True))


class CentredWithDropout(Mlp):
    """Its dropout is on even in evaluation, which must not hide the mean. It drops nothing."""

    def forward(self, x):
        hidden = functional.dropout(self.gate(x) * self.up(x), 1e-12)
        return self.down(hidden - hidden.mean(-1, keepdim=True))


class CentredWithNoise(Mlp):
    def forward(self, x):
        hidden = self.gate(x) * self.up(x)
        return self.down(hidden - hidden.mean(-1, keepdim=True) + 0 * torch.rand_like(hidden))


class GatedByInput(Mlp):
    """Its input would get only this rank's part of a gradient."""

    def forward(self, x):
        return self.down(self.gate(x) * self.up(x) * x[..., :1])


class DropsItsInput(Mlp):
    """Between its split layers, each rank would drop other elements of a whole tensor."""

    def forward(self, x):
        hidden = self.gate(x) * self.up(x)
        dropped = functional.dropout(x, 0.5, self.training)
        return self.down(hidden) + dropped


class NormedExperts(Experts):
    def forward(self, x, choices, weights):
        return functional.normalize(super().forward(x, choices, weights))


class TalkingHeads(Attention):
    def forward(self, x):
        by_head = self.qkv(x)[..., : self.n_heads * 4].unflatten(-1, (self.n_heads, 4))
        return self.out(by_head.softmax(-2).flatten(2))


class NeedsMore(Mlp):
    """Planning cannot guess its second argument."""

    def forward(self, x, mix):
        return self.down(mix(self.gate(x) * self.up(x)))


def decoder_with(name, kind):
    model = Decoder()
    for block in model.blocks:
        getattr(block, name).__class__ = kind
    return model


def features_that_mix_are_gathered(kind, reason):
    job = replace(job_for(), model=partial(decoder_with, "mlp", kind))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AnyzeroWarning)
        outcome = train(job)
    if dist.get_rank() == 0:
        (said,) = (str(each.message) for each in caught if each.category is AnyzeroWarning)
        assert f"blocks.0.mlp ({kind.__name__})" in said and reason in said
    assert_matches(job, [outcome])


def whole_activations_are_dropped_alike_between_split_layers():
    engine = replace(job_for(), model=partial(decoder_with, "mlp", DropsItsInput)).new_engine()
    first, second = everyones(engine(TOKENS, then=torch.Tensor.tolist))
    assert first == second


def what_has_no_effect_is_named():
    specs = [{"patterns": [r".*\.q_proj"]}, {"patterns": ["embed"], "partition_type": "column"}]
    section = {
        "preset_model": "bloom",
        "partition_config": {"layer_specs": specs, "tp_size": 4, "embedding_partition_dim": 0},
        "tp": {"tp_size": 4, "mpu": "mine", "tp_group": "mine"},
        "dtype": "fp16",
        "injection_policy_tuple": ["out"],
        "vocab_parallel_ce_backend": "liger",
        **dict.fromkeys(["keep_module_on_host", "tp_overlap_comm", "kernel_inject"], True),
    }
    plan = Decoder.tp_plan | {"blocks.*.mlp.dwn": "rowwise"}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AnyzeroWarning)
        replace(job_for(section=section), model=partial(with_plan, plan)).new_engine()
    said = " ".join(str(each.message) for each in caught)
    names = ["q_proj", "bloom", "mlp.dwn", "embed cannot be split", "config.tp_size", "tp.tp_size"]
    names += ["embedding_partition_dim", "tp.mpu", "tp.tp_group", *list(section)[3:]]
    assert dist.get_rank() or [name for name in names if name not in said] == []


def what_planning_cannot_run_is_checked_at_its_first_call():
    job = replace(job_for(), model=partial(decoder_with, "mlp", NeedsMore))
    x = torch.ones(2, WIDTH)
    found = job.new_engine().blocks[0].mlp(x, torch.tanh)
    torch.testing.assert_close(found, job.new_model().blocks[0].mlp(x, torch.tanh))
    with pytest.raises(ConfigError, match=r"blocks\.0\.mlp \(NeedsMore\).*combines features"):
        job.new_engine().blocks[0].mlp(x, lambda hidden: hidden.softmax(-1))


def with_plan(plan, model=Decoder):
    model = model()
    model.tp_plan = plan
    return model


def encoder():
    return nn.TransformerEncoderLayer(8, 2, 16)


def with_tied_layers():
    model = Decoder()
    model.blocks[1].mlp.up.weight = model.blocks[0].mlp.gate.weight
    return model


def with_a_shared_norm():
    model = Decoder()
    model.final_norm = model.blocks[0].attention.norm
    return model


def with_own_linear():
    model = Decoder()
    model.blocks[1].mlp.up.__class__ = type("Clipped", (nn.Linear,), {"forward": lambda *_: None})
    return model


STRICT = {"partition_config": {"strict_mode": True}}
REFUSALS = {
    r"no plan that splits any layer of Linear.*partition_config": (partial(nn.Linear, 4, 4), {}),
    r"blocks\.\*\.mlp\.up the unknown style 'diagonal'.*colwise": (
        partial(with_plan, {"blocks.*.mlp.up": "diagonal"}),
        {},
    ),
    r"blocks\.0\.attention \(Attention\).*only 1 heads.*autotp_size": (partial(Decoder, 1, 1), {}),
    r"blocks\.0\.attention \(TalkingHeads\).*gather_output": (
        partial(decoder_with, "attention", TalkingHeads),
        {},
    ),
    r"self_attn\.out_proj.*MultiheadAttention.*skip": (
        partial(with_plan, {"self_attn.out_proj": "rowwise"}, encoder),
        {},
    ),
    r"blocks\.0\.norm\.weight.*LayerNorm.*skip": (
        partial(with_plan, {"blocks.*.norm": "colwise"}),
        {},
    ),
    r"blocks\.0\.mlp\.gate cannot be split.*tied.*skip": (with_tied_layers, {}),
    r"blocks\.1\.mlp\.up cannot be split.*Clipped.*skip": (with_own_linear, {}),
    r"does not mention blocks\.0\.attention\.qkv": (
        partial(with_plan, {"embed": "rowwise"}),
        STRICT,
    ),
    r"final_norm\.bias is tied.*Attention.*gather_output": (with_a_shared_norm, {}),
    r"blocks\.1\.mlp\.experts \(NormedExperts\).*not add up.*skip": (
        partial(mixture_of, NormedExperts),
        {},
    ),
    r"vocab_parallel_embedding is on, but embed cannot be split": (
        Decoder,
        {"vocab_parallel_embedding": True, "vocab_parallel_lm_head": False},
    ),
    r"vocab_parallel_lm_head is on": (encoder, {"vocab_parallel_lm_head": True}),
    r"patterns\.0.*regular expression": (
        Decoder,
        {"partition_config": {"layer_specs": [{"patterns": ["("]}]}},
    ),
    r"preset_model.*llama": (Decoder, {"preset_model": "gpt9"}),
    r"3.*ranks|ranks.*3": (Decoder, {"autotp_size": 3}),
}


def refusals_leave_the_model_as_it_was():
    for message, (build, section) in REFUSALS.items():
        model = build()
        values = copy.deepcopy(model.state_dict())
        attributes = [dict(vars(module)) for module in model.modules()]
        config = {"train_batch_size": 2, "tensor_parallel": {"autotp_size": 2} | section}
        with pytest.raises(ConfigError, match=message):
            anyzero.initialize(model=model, config=config)
        torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)
        assert [vars(module) for module in model.modules()] == attributes


def changes_after_the_split_are_refused():
    job = job_for()
    engine = job.new_engine()
    with pytest.raises(ConfigError, match="split by an earlier initialize"):
        anyzero.initialize(model=copy.deepcopy(engine.module), config=engine.config)
    engine.blocks[1].mlp.down = nn.Linear(HIDDEN, WIDTH)
    with pytest.raises(AnyzeroError, match=r"blocks\.1\.mlp\.down was replaced"):
        engine.blocks[1].mlp(torch.ones(WIDTH))


def test_plans_that_would_be_wrong_are_mended_or_refused(subtests):
    scenarios = {
        "a mean": partial(features_that_mix_are_gathered, CentredMlp, "combines features"),
        "a mean behind dropout": partial(
            features_that_mix_are_gathered, CentredWithDropout, "combines features"
        ),
        "noise": partial(features_that_mix_are_gathered, CentredWithNoise, "even in evaluation"),
        "a whole input": partial(features_that_mix_are_gathered, GatedByInput, "its input 0"),
        "dropout": whole_activations_are_dropped_alike_between_split_layers,
        "no effect": what_has_no_effect_is_named,
        "first call": what_planning_cannot_run_is_checked_at_its_first_call,
        "refusals": refusals_leave_the_model_as_it_was,
        "changes": changes_after_the_split_are_refused,
    }
    run_scenarios(subtests, partial(run_on, "shm", 2), scenarios)
