"""Plans for tensor parallelism that would be wrong are mended, or refused."""

import copy
import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import anyzero
from anyzero.errors import AnyzeroError, AnyzeroWarning, ConfigError
from tests.parallel.plain_model import (
    HIDDEN,
    WIDTH,
    Attention,
    Decoder,
    Experts,
    Mlp,
    job_for,
    mixture_of,
)
from tests.parallel.support import (
    assert_matches,
    everyones,
    tokens_for,
    train,
)
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

TOKENS = tokens_for(0, 0, 0)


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


class ExpertsWithChild(Experts):
    def __init__(self):
        super().__init__()
        self.act_fn = nn.SiLU()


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


def experts_that_the_plan_leaves_whole_are_named():
    skipped = {"layer_specs": [{"patterns": [".*experts$"], "partition_type": "skip"}]}
    with_child = partial(with_plan, Decoder.tp_plan, partial(mixture_of, ExpertsWithChild))
    for model, section, expected in [
        (partial(with_plan, Decoder.tp_plan, mixture_of), {}, True),
        (partial(with_plan, Decoder.tp_plan, mixture_of), {"partition_config": skipped}, False),
        (with_child, {"partition_config": skipped}, False),
        (mixture_of, {}, False),
    ]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", AnyzeroWarning)
            replace(job_for(section=section), model=model).new_engine()
        said = " ".join(str(each.message) for each in caught)
        assert dist.get_rank() or ("not name blocks.1.mlp.experts.gate_up" in said) == expected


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
        "whole experts": experts_that_the_plan_leaves_whole_are_named,
        "first call": what_planning_cannot_run_is_checked_at_its_first_call,
        "refusals": refusals_leave_the_model_as_it_was,
        "changes": changes_after_the_split_are_refused,
    }
    run_scenarios(subtests, partial(run_on, "shm", 2), scenarios)
