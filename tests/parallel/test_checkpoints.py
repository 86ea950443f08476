"""Real models, split in each way, resume anywhere and give the unsplit model's tensors."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import anyzero
from anyzero import utils
from anyzero.compat.moe.layer import MoE
from anyzero.serving import named_weights
from anyzero.utils import zero_to_fp32
from anyzero.zero import GatheredParameters
from tests.checkpoint.support import assert_identical, skip_syncs
from tests.cli.commands import invoke
from tests.parallel.support import LENGTH, Job, run_steps, tiny_model
from tests.parallel.test_all_kinds import Layout, adafactor, pipeline_step
from tests.support.parity import adamw, weights_of
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

SAMPLES_IN_A_STEP = 8
DROPOUT = {"attention_dropout": 0.2, "resid_pdrop": 0.2}
MODELS = {
    "fused": partial(tiny_model, "phi3", num_hidden_layers=4, tie_word_embeddings=True),
    "experts": partial(tiny_model, "qwen3_moe", num_hidden_layers=2, num_experts=6),
    "latent": partial(tiny_model, "deepseek_v3", n_routed_experts=6),
}
close = partial(torch.testing.assert_close, atol=3e-5, rtol=1e-4, check_device=False)


def samples_of(data_ranks, step, micro_step, data_rank):
    generator = torch.Generator().manual_seed(step)
    tokens = torch.randint(3, 61, (SAMPLES_IN_A_STEP, LENGTH), generator=generator)
    return tokens.split(2)[micro_step * data_ranks + data_rank]


def job_on(layout, model, optimizer=adamw, **config):
    """A step has the same samples on any layout."""
    return Job(
        model,
        layout.config | config,
        stage=layout.stage,
        optimizer=optimizer,
        accumulation=SAMPLES_IN_A_STEP // (2 * layout.dp),
        batch=partial(samples_of, layout.dp),
        run_step=pipeline_step if layout.pp > 1 else None,
    )


def plain_steps(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        tokens = torch.cat([samples_of(1, step, index, 0) for index in range(4)])
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
    return model


def parameters_of(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


# ---- Resuming ------------------------------------------------------------------------------------


def resumes_exactly(layout, model, config, folder):
    skip_syncs()
    job = job_on(layout, partial(MODELS[model], **DROPOUT), **config)
    first = job.new_engine()
    torch.manual_seed(first.dp_rank)
    run_steps(job, first, [0])
    first.save_checkpoint(folder)
    expected = run_steps(job, first, [1])
    first.destroy()

    second = job.new_engine()
    second.load_checkpoint(folder)
    resumed = run_steps(job, second, [1])
    assert (resumed.losses, resumed.norms) == (expected.losses, expected.norms)
    assert_identical(resumed.weights, expected.weights)
    second.load_checkpoint(folder)
    torch.manual_seed(99)
    assert run_steps(job, second, [1]).losses != expected.losses  # so the dropout does count
    second.destroy()


def with_changed_buffers(model):
    for name, buffer in model.named_buffers():
        if "e_score" in name:
            buffer += 0.3 * torch.randn_like(buffer)
    return model


def moves_between(route, model, optimizer, folder):
    """Each layout trains for a step. Only the first has the right buffers before it loads."""
    skip_syncs()
    first = Job(lambda: with_changed_buffers(MODELS[model]()))
    for step, layout in enumerate(route):
        job = job_on(layout, MODELS[model] if step else first.model, optimizer)
        engine = job.new_engine()
        if step:
            engine.load_checkpoint(folder)
        run_steps(job, engine, [step])
        engine.save_checkpoint(folder)
        engine.destroy()
    if dist.get_rank() == 0:
        expected = first.new_model()
        plain_steps(expected, optimizer(expected), range(len(route)))
        saved = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(folder)
        close(dict(saved), dict(expected.state_dict()))


def tensor_ranks_still_drop_alike(folder):
    """The saved stages and replicas each had random numbers of their own."""
    skip_syncs()
    for step, layout in enumerate([Layout(pp=2, dp=2), Layout(dp=2, tp=2), Layout(tp=4)]):
        job = job_on(layout, partial(MODELS["fused"], **DROPOUT))
        engine = job.new_engine()
        if step:
            engine.load_checkpoint(folder)
        else:
            torch.manual_seed(dist.get_rank())
        dist.all_gather_object(losses := [None] * 4, run_steps(job, engine, [step]).losses)
        assert losses[0] == losses[layout.tp - 1]
        engine.save_checkpoint(folder)
        engine.destroy()


class Tally(nn.Linear):
    """It counts the rows that it has seen, in a buffer and in its extra state."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("rows", torch.zeros(()))
        self.seen = 0

    def forward(self, x):
        count = int(x.any(-1).sum())  # an idle expert is given a row of zeros
        self.rows += count
        self.seen += count
        return super().forward(x)

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


class Tallies(nn.Module):
    def __init__(self, expert_ranks=None):
        super().__init__()
        self.blocks = nn.ModuleList(Tally() for _ in range(4))
        self.moe = expert_ranks and MoE(4, Tally(), 5, expert_ranks, k=2, drop_tokens=False)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return (self.moe(x)[0] if self.moe else x).square().mean()


def nothing_of_a_stage_or_an_expert_is_lost(kind, folder):
    """Whichever rank runs a layer has the counts that the last to run it had."""
    skip_syncs()
    for step, size in enumerate((4, 2, 1, 4)):
        model, config = Tallies(size if kind == "experts" else None), {}
        if kind == "stages" and size > 1:
            config = {"pipeline": {"split": "blocks", "stages": size}}
        engine, *_ = anyzero.initialize(
            model=model,
            optimizer=adamw(model),
            config=config
            | {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": step}},
        )
        if step:
            engine.load_checkpoint(folder)
        x = 5 * torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
        if config:
            engine.train_batch(iter([{"x": x}]))
        else:
            engine.backward(engine(x))
            engine.step()
        engine.save_checkpoint(folder)
        gathered = engine._consolidated_16bit_state_dict()
        engine.destroy()
    if dist.get_rank() == 0:
        rows = {name: value.item() for name, value in gathered.items() if name.endswith(".rows")}
        seen = {name: gathered[name.replace("rows", "_extra_state")]["seen"] for name in rows}
        assert rows == seen
        assert [rows[f"blocks.{index}.rows"] for index in range(4)] == [4 * 8] * 4
        of_experts = sum(count for name, count in rows.items() if "experts" in name)
        assert of_experts == (2 * 8 * (4 + 2 + 1 + 4) if kind == "experts" else 0)
        saved = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(folder)
        assert {name: saved[name].item() for name in rows} == rows


# ---- Whole tensors -------------------------------------------------------------------------------


def gives_and_takes_whole_tensors(layout, model, folder):
    skip_syncs()
    zero = {"stage3_gather_16bit_weights_on_model_save": True}
    job = job_on(layout, MODELS[model], zero_optimization=zero)
    engine, plain = job.new_engine(), job.new_model()
    own, optimizer = dict(engine.module.named_parameters()), adamw(plain)
    run_steps(job, engine, [0])
    expected = parameters_of(plain_steps(plain, optimizer, [0]))

    close(weights_of(engine), expected)
    for name, parameter in plain.named_parameters():
        moment = utils.safe_get_full_optimizer_state(own[name], "exp_avg")
        close(moment, optimizer.state[parameter]["exp_avg"])
    with GatheredParameters(own.values()):
        close(parameters_of(engine.module), expected)
    with named_weights(engine) as weights:
        served = dict(weights)
    engine.save_16bit_model(folder)
    engine.save_checkpoint(folder / "run")
    if dist.get_rank() == 0:
        close(dict(torch.load(folder / "pytorch_model.bin")), dict(plain.state_dict()))
        assert invoke("export", folder / "run", folder / "ours").exit_code == 0
        exported = {
            n: t for p in folder.glob("ours/*.safetensors") for n, t in load_file(p).items()
        }
        assert_identical(dict(sorted(served.items())), dict(sorted(exported.items())))
        close(parameters_of(type(plain).from_pretrained(folder / "ours")), expected)

    new = parameters_of(job.new_model(seed=5))
    gathered, one_by_one = list(own)[::2], list(own)[1::2]
    with GatheredParameters([own[name] for name in gathered], modifier_rank=1):
        for name in gathered if dist.get_rank() == 1 else ():
            own[name].data.copy_(new[name])
    for name in one_by_one:
        utils.safe_set_full_fp32_param(own[name], new[name])
    for name, parameter in plain.named_parameters():
        parameter.data.copy_(new[name])
        optimizer.state[parameter]["exp_avg"].copy_(0.1 * new[name])
        utils.safe_set_full_optimizer_state(own[name], 0.1 * new[name], "exp_avg")
    close(run_steps(job, engine, [1]).weights, parameters_of(plain_steps(plain, optimizer, [1])))
    if layout.pp == 1:  # a pipeline steps as soon as it has the gradients
        gives_and_takes_whole_gradients(job, engine, plain, optimizer)
    engine.destroy()


def gives_and_takes_whole_gradients(job, engine, plain, optimizer):
    def edit_and_step():
        for name, parameter in engine.module.named_parameters():
            close(gradient := utils.safe_get_full_grad(parameter), expected[name].grad / -2)
            utils.safe_set_full_grad(parameter, -2 * gradient)
        engine.step()

    def edit_plainly(*_):
        for parameter in plain.parameters():
            parameter.grad *= -2

    expected = dict(plain.named_parameters())
    optimizer.register_step_pre_hook(edit_plainly)
    plain_steps(plain, optimizer, [2])
    for index in range(job.accumulation):
        engine.backward(job.loss(engine, job.batch(2, index, engine.dp_rank)))
        (edit_and_step if index == job.accumulation - 1 else engine.step)()
    close(weights_of(engine), parameters_of(plain))


# ---- The tests -----------------------------------------------------------------------------------

OFFLOAD = {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}
BACKGROUND = {"checkpoint": {"background": True}, "bf16": {"enabled": True}}
ROUTE = [
    Layout(dp=4, ep=4, stage=3),
    Layout(pp=2, tp=2, stage=0),
    Layout(dp=2, sp=2, ep=2, stage=2),
    Layout(dp=4),
    Layout(pp=2, dp=2, ep=2, stage=3),
]
EACH_KIND = {
    "fused": [Layout(dp=2, tp=2), Layout(sp=2, dp=2), Layout(pp=2, dp=2), Layout(pp=2, tp=2)],
    "experts": [Layout(dp=4, ep=4), Layout(dp=2, tp=2, ep=2), Layout(pp=2, sp=2, ep=2)],
}


def run(subtests, setup, tmp_path, scenarios):
    pytest.importorskip("transformers")
    placed = {name: partial(f, tmp_path / str(i)) for i, (name, f) in enumerate(scenarios.items())}
    run_scenarios(subtests, partial(run_on, setup, 4), placed, timeout=900)


def test_a_sample_of_each(subtests, tmp_path):
    two_kinds, three_kinds = Layout(pp=2, tp=2), Layout(dp=2, tp=2, ep=2, stage=3)
    scenarios = {
        "exactly": partial(resumes_exactly, two_kinds, "fused", BACKGROUND),
        "moving": partial(moves_between, ROUTE[:3], "latent", adamw),
        "stages": partial(nothing_of_a_stage_or_an_expert_is_lost, "stages"),
        "experts": partial(nothing_of_a_stage_or_an_expert_is_lost, "experts"),
        "whole": partial(gives_and_takes_whole_tensors, three_kinds, "experts"),
    }
    run(subtests, "shm", tmp_path, scenarios)


@pytest.mark.sweep
def test_each_kind(subtests, tmp_path):
    scenarios = {"dropout": tensor_ranks_still_drop_alike}
    kinds = [(model, layout) for model, layouts in EACH_KIND.items() for layout in layouts]
    for index, (model, layout) in enumerate(kinds):
        one, other = replace(layout, stage=index % 4), replace(layout, stage=(index + 1) % 4)
        config = (BACKGROUND, {}, OFFLOAD, {})[index % 4]
        scenarios[f"exactly, {one}"] = partial(resumes_exactly, one, model, config)
        scenarios[f"whole, {other}"] = partial(gives_and_takes_whole_tensors, other, model)
    scenarios["moving with Adafactor"] = partial(moves_between, ROUTE, "experts", adafactor)
    run(subtests, "shm", tmp_path, scenarios)
