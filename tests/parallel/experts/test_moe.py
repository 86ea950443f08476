"""DeepSpeed's `MoE` layer: against a plain formula, against one process, and against DeepSpeed."""

import csv
import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyzero
from anyzero.errors import AnyzeroError, AnyzeroWarning, CommunicationError, ConfigError
from anyzero.moe import utils
from anyzero.moe.layer import MoE
from tests.mesh import megatron_model
from tests.parallel.experts import moe_peer
from tests.parallel.experts.models import VOCABULARY, WIDTH, mlp, ragged_tokens, section
from tests.parallel.support import Job, assert_matches, run_jobs, run_steps, tokens_for, train
from tests.support.parity import adamw, sgd
from tests.support.peer import run_deepspeed
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

REPOSITORY = Path(__file__).parents[3]
NO_NOISE = {"use_rts": False, "top2_2nd_expert_sampling": False}


def new_layer(experts=4, size=1, expert=mlp, **arguments):
    layer = MoE(WIDTH, expert(), experts, size, **NO_NOISE | arguments)
    for parameter in layer.deepspeed_moe.experts.parameters():
        nn.init.normal_(parameter, std=0.3)  # they start alike, which would hide a wrong route
    return layer


# ---- The formula, in one process -----------------------------------------------------------------


def by_formula(layer, x, k, capacity):
    """A token at a time, for k above 1."""
    experts = layer.deepspeed_moe.experts.deepspeed_experts
    scores = layer.deepspeed_moe.gate.wg(x).softmax(1)
    chosen = scores.topk(k).indices.tolist()
    claims = [(t, chosen[t][place]) for place in range(k) for t in range(len(x))]
    if k > 2:
        claims.sort(key=lambda claim: -scores[claim].item())
    kept = [[t for t, each in claims if each == e][:capacity] for e in range(len(experts))]
    rows = []
    for t, token in enumerate(x):
        own = [e for e in chosen[t] if t in kept[e]]
        total = sum(scores[t, e] for e in own) if k > 1 else 1
        rows.append(sum((scores[t, e] / total * experts[e](token) for e in own), 0 * token))
    judged = [e for each in chosen for e in (each[:1] if k == 2 else each)]
    loss = sum(scores[:, e].mean() for e in judged) * len(experts) / len(judged)
    counts = [sum(e in each for each in chosen) for e in range(len(experts))]
    return torch.stack(rows), loss, torch.tensor(counts)


@pytest.mark.parametrize(
    ("k", "factor"), [(1, None), (2, None), (3, None), (2, 0.5), (2, 0.01), (3, 0.7)]
)
def test_results_and_gradients_follow_the_formula(k, factor):
    torch.manual_seed(k)
    arguments = {"capacity_factor": factor} if factor else {"drop_tokens": False}
    layer, x = new_layer(k=k, **arguments), torch.randn(23, WIDTH, requires_grad=True)
    capacity = factor and max(4, math.ceil(23 / 4 * k * factor))
    results = layer(x), by_formula(layer, x, k, capacity)
    torch.testing.assert_close(*results)
    assert not factor or results[0][2].max() > capacity
    inputs = [x, *layer.parameters()]
    gradients = [
        torch.autograd.grad(output.square().sum() + loss, inputs, materialize_grads=True)
        for output, loss, _ in results
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("use_rts", [False, True])
def test_top_1_fills_each_expert_to_its_capacity_with_used_tokens(use_rts):
    torch.manual_seed(0)
    layer = new_layer(use_rts=use_rts, capacity_factor=0.5, eval_capacity_factor=0.7)
    x, is_used = torch.randn(40, WIDTH), torch.arange(40) % 5 > 0
    whole, chosen = by_formula(layer, x, 1, None)[0], layer.deepspeed_moe.gate.wg(x).argmax(1)
    for is_training, capacity in (True, 5), (False, 7):
        output, _, counts = layer.train(is_training)(x, is_used)
        is_kept = output.any(1)
        assert torch.equal(counts, chosen[is_used].bincount()) and counts.max() > capacity
        assert torch.equal(chosen[is_kept].bincount(), counts.clamp(max=capacity))
        torch.testing.assert_close(output, whole * (is_kept & is_used)[:, None])
        assert torch.equal(layer(x, is_used)[0], output) != use_rts


@pytest.mark.parametrize("noise", ["Jitter", "RSample"])
def test_there_is_noise_only_in_training(noise):
    torch.manual_seed(0)
    layer, x = new_layer(noisy_gate_policy=noise, drop_tokens=False), torch.randn(9, WIDTH)
    assert not torch.equal(layer(x)[0], layer(x)[0])
    torch.testing.assert_close(layer.eval()(x), by_formula(layer, x, 1, None))


def test_sampled_choices_follow_the_probabilities():
    torch.manual_seed(0)
    x, first = torch.randn(1, WIDTH).expand(20_000, -1), new_layer(noisy_gate_policy="RSample")
    scores = first.deepspeed_moe.gate.wg(x[0]).softmax(0).detach()
    torch.testing.assert_close(first(x)[2] / len(x), scores, atol=0.015, rtol=0)
    second = new_layer(k=2, top2_2nd_expert_sampling=True)
    second.load_state_dict(first.state_dict())
    expected = (scores / (1 - scores.max())).index_fill(0, scores.argmax(), 1)
    torch.testing.assert_close(second(x)[2] / len(x), expected, atol=0.015, rtol=0)


def test_the_residual_form_mixes_in_the_given_expert():
    layer, x = new_layer(use_residual=True, drop_tokens=False), torch.randn(9, WIDTH)
    shares, routed = layer.coefficient(x).softmax(1), by_formula(layer, x, 1, None)[0]
    torch.testing.assert_close(layer(x)[0], shares[:, :1] * routed + shares[:, 1:] * layer.mlp(x))


def test_an_idle_expert_keeps_its_statistics():
    layer = new_layer(expert=lambda: nn.Sequential(mlp(), nn.BatchNorm2d(1)))
    output, _, counts = layer(torch.randn(1, WIDTH))
    output.sum().backward()
    norms = [expert[1] for expert in layer.deepspeed_moe.experts.deepspeed_experts]
    assert [norm.num_batches_tracked for norm in norms] == counts.tolist()
    assert all(norm.training and norm.weight.grad is not None for norm in norms)


def test_bad_arguments_are_named():
    for arguments in {"k": 5}, {"k": 0}, {"noisy_gate_policy": "jitter"}:
        with pytest.raises(ConfigError, match=f"MoE's {next(iter(arguments))} is"):
            new_layer(**arguments)
    with pytest.raises(AnyzeroError, match="hidden_size is 8"):
        new_layer()(torch.randn(4, 16))
    with pytest.raises(AnyzeroError, match="a flag for each token"):
        new_layer()(torch.randn(4, WIDTH), torch.ones(3))
    with pytest.raises(AnyzeroError, match="same width"):
        new_layer(expert=partial(nn.Linear, WIDTH, 3))(torch.randn(4, WIDTH))
    with pytest.warns(AnyzeroWarning, match="used_token has no effect"):
        new_layer(k=2)(torch.randn(4, WIDTH), torch.ones(4))


def test_the_helpers_tell_experts_apart():
    layer = new_layer(size=2, use_residual=True)
    experts = list(layer.deepspeed_moe.experts.parameters())
    shared, found = utils.split_params_into_shared_and_expert_params(layer.parameters())
    assert found == experts and len(shared) == 7
    assert (utils.has_moe_layers(layer), utils.has_moe_layers(mlp())) == ((True, 4), (False, 0))
    groups = utils.configure_moe_param_groups(list(layer.parameters()))
    assert groups == [
        {"params": shared, "name": "dense-params"},
        {"params": experts, "name": "ep_size_2", "moe": True},
    ]
    assert utils.configure_moe_param_groups(groups) == groups
    assert list(map(utils.is_moe_param_group, groups)) == [False, True]
    layer(torch.randn(1, WIDTH))[0].sum().backward()
    gradients = utils.split_params_grads_into_shared_and_expert_params(layer.parameters())
    assert list(map(len, gradients)) == [7, len(experts)]


# ---- On several ranks ----------------------------------------------------------------------------


class Model(nn.Module):
    def __init__(self, layers, reentrant=None):
        """`layers` has the arguments of each. `reentrant` asks for checkpoints."""
        super().__init__()
        self.reentrant = reentrant
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(new_layer(**arguments) for arguments in layers)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x, balancing = self.embedding(tokens), 0
        for layer in self.layers:
            if self.reentrant is not None:
                layer = partial(checkpoint, layer, use_reentrant=self.reentrant)
            output, loss, _ = layer(x)
            x, balancing = x + output, balancing + loss
        return self.head(x), balancing

    @torch.no_grad()
    def generate(self, tokens, count):
        for _ in range(count):
            tokens = torch.cat([tokens, self(tokens)[0][-1:].argmax(-1)])
        return tokens


def loss_of(model, tokens):
    logits, balancing = model(tokens)
    total = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="sum")
    return total / 20 + 0.1 * balancing


def job(size, first=None, second=None, reentrant=None, **fields):
    """The first layer drops tokens."""
    first = {"size": size, "k": 2, "capacity_factor": 0.7} | (first or {})
    second = {"size": size, "drop_tokens": False, "use_residual": True} | (second or {})
    return Job(partial(Model, [first, second], reentrant), loss=loss_of, **fields)


def with_moe_groups(model):
    return torch.optim.AdamW(utils.configure_moe_param_groups(model.parameters()), eps=1e-2)


def adafactor(model):
    return torch.optim.Adafactor(model.parameters())


def one_token(step, micro_step, rank):
    return torch.full((2, 5), 3 + step)


OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
CASES = {
    "SGD": {"optimizer": sgd, "accumulation": 2},
    "AdamW": {"optimizer": adamw, "clipping": 0.1},
    "DeepSpeed's groups": {"optimizer": with_moe_groups},
    "offload": {"config": {"zero_optimization": OFFLOAD}},
    "idle experts": {"batch": one_token, "steps": 3},
    "ragged batches": {"batch": ragged_tokens, "reentrant": False},
    "reentrant checkpoints": {"reentrant": True},
    "uneven shares": {"first": {"experts": 5, "k": 3}, "second": {"experts": 1}},
    "a layer that stays whole": {"second": {"size": 1}},
    "Adafactor": {"optimizer": adafactor},
}


def model_that_splits_its_experts(group=None):
    expert = megatron_model.Layer(group, says_how=True)
    del expert.group  # which could not be copied
    model = Model([])
    model.layers.append(MoE(WIDTH, expert, 3, 2, k=2, **NO_NOISE))
    for number, each in enumerate(model.layers[0].deepspeed_moe.experts.deepspeed_experts):
        each.group = group
        each.down.data *= 1 + number
    return model


def train_with_an_mpu(job):
    mpu = megatron_model.make_mpu(data=2, model=2)
    split = replace(job, model=partial(job.model, mpu.get_model_parallel_group()))
    return run_steps(job, split.new_engine(mpu=mpu), range(job.steps))


def test_experts_with_copies_match_one_process(subtests):
    sample = "DeepSpeed's groups", "uneven shares", "idle experts", "ragged batches"
    jobs = {name: job(2, stage=stage, **CASES[name]) for stage, name in enumerate(sample)}
    jobs["size 4, by the config"] = job(1, stage=3, config=section(4))
    jobs["size 1"] = job(1, stage=3, batch=one_token)
    scenarios = {name: partial(train, each) for name, each in jobs.items()}
    jobs["an mpu"] = Job(model_that_splits_its_experts, loss=loss_of, stage=3)
    scenarios["an mpu"] = partial(train_with_an_mpu, jobs["an mpu"])

    def check(name, outcomes):
        assert_matches(jobs[name], outcomes)

    run_scenarios(subtests, partial(run_on, "shm", 4), scenarios, check)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("setup", "ranks", "size"), [("shm", 2, 2), ("shm", 4, 4), ("gloo", 4, 2), ("sim", 2, 2)]
)
def test_every_case_matches_one_process(subtests, setup, ranks, size):
    """In all but the first setup, the cases take the stages in turn."""
    jobs = {}
    for index, (name, case) in enumerate(CASES.items()):
        for stage in range(4) if (setup, ranks) == ("shm", 2) else [index % 4]:
            jobs[f"{name}, stage {stage}"] = job(size, stage=stage, **case)
    run_jobs(subtests, setup, ranks, jobs)


def build_under_init(job):
    def model():
        with anyzero.zero.Init():
            return job.model()

    return train(replace(job, model=model))


def resume_with_another_size(first, folder):
    before = run_steps(first, engine := first.new_engine(), range(1))
    engine.save_checkpoint(folder)
    (engine := job(1, stage=2).new_engine()).load_checkpoint(folder)
    after = run_steps(first, engine, range(1, first.steps))
    return after._replace(losses=before.losses + after.losses, norms=before.norms + after.norms)


def generate_unevenly(job):
    engine, rank = job.new_engine(), dist.get_rank()
    assert engine.has_moe_layers and engine.module.layers[0].num_local_experts == 2
    prompt, count = tokens_for(0, 0, rank)[0], 1 + 3 * rank
    assert torch.equal(engine.generate(prompt, count), job.new_model().generate(prompt, count))
    return run_steps(job, engine, range(job.steps))


def call_another_layer():
    layer = job(2).new_engine().module.layers[dist.get_rank()]
    with pytest.raises(CommunicationError, match=r"0 is in layers\.0\.deepspeed_moe.*layers\.1"):
        layer(torch.randn(3, WIDTH))


def refuse_sizes():
    with pytest.raises(ConfigError, match=r"autoep_size is 4, but .* ep_size is 2"):
        job(2, config=section(4)).new_engine()
    with pytest.raises(ConfigError, match="MoE's ep_size, a divisor of 2"):
        job(4).new_engine()


def monitor_loads(folder, size):
    monitor = {"csv_monitor": {"enabled": True, "output_path": str(folder), "job_name": "job"}}
    each = job(size, {"capacity_factor": 0.5}, config=monitor, batch=one_token)
    run_steps(each, engine := each.new_engine(), range(1))
    engine.destroy()
    if dist.get_rank() == 0:
        for name, expected in {"dropped_layers.0": 0.6, "imbalance_layers.0": 2}.items():
            file = folder / "job" / f"Train_Samples_expert_{name}.deepspeed_moe.experts.csv"
            (_, value), *others = list(csv.reader(file.read_text().splitlines()))[1:]
            assert float(value) == pytest.approx(expected) and not others


def test_on_two_ranks(subtests, tmp_path):
    each = job(2, stage=3)
    scenarios = {f.__name__: partial(f, each) for f in (build_under_init, generate_unevenly)}
    scenarios |= {f"monitor {n}": partial(monitor_loads, tmp_path / str(n), n) for n in (1, 2)}
    scenarios["resume"] = partial(resume_with_another_size, each, tmp_path / "checkpoint")
    scenarios |= {"another layer": call_another_layer, "bad sizes": refuse_sizes}

    def check(name, outcomes):
        if outcomes[0] is not None:
            assert_matches(each, outcomes)

    run_scenarios(subtests, partial(run_on, "gloo", 2), scenarios, check)


# ---- Beside DeepSpeed ----------------------------------------------------------------------------


def run_peers_cases():
    return moe_peer.run_cases(anyzero, MoE)


@pytest.mark.peer
def test_it_gives_deepspeeds_results_from_the_same_weights_and_seeds(subtests, tmp_path):
    run_deepspeed(moe_peer.__name__, 2, tmp_path)
    theirs = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    ours = run_on("shm", 2, run_peers_cases)
    for name, drops in theirs[0]:
        with subtests.test(name, drops=drops):
            torch.testing.assert_close(*([r[name, drops] for r in side] for side in (ours, theirs)))
            first_outputs = (theirs[0][name, each][0][0] for each in (True, False))
            assert not torch.allclose(*first_outputs), "no token was dropped"
