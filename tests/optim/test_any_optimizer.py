"""An unknown optimizer gets as much of the model as its step needs, and gives torch's result."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import optim

from anyzero.errors import AnyzeroError
from anyzero.optim.probe.needs import Need, judge
from anyzero.utils import safe_get_full_optimizer_state, safe_set_full_optimizer_state
from tests.optim import jobs
from tests.optim.oracles import Formula, average
from tests.support.ranks import GLOO, run_alone, run_ranks
from tests.support.scenarios import run_scenarios
from tests.support.scripts import PLAIN, assert_as_plain, start
from tests.support.scripts import weights as weights_of
from tests.support.setups import STAGES, run_on


class Custom(Formula):
    """Its group counts the steps, but only as it steps a parameter."""

    def __init__(self, model):
        super().__init__(jobs.in_groups(model), lr=0.05, steps=0)

    def step(self):
        for group in self.param_groups:
            group["steps"] += any(p.grad is not None for p in group["params"])
        super().step()


class Momentum(Custom):
    def direction(self, weights, state, steps, **_):
        return average(state, "mean", weights.grad, 0.5) / steps**0.5


class Rebinding(Custom):
    def direction(self, weights, **_):
        return weights.grad

    @torch.no_grad()
    def step(self):
        for weights in (p for group in self.param_groups for p in group["params"]):
            if weights.grad is not None:
                weights.data = weights.data - 0.1 * weights.grad


class DecaysMatrices(Custom):
    def direction(self, weights, state, **_):
        return weights.grad + (weights if weights.dim() > 1 else 0)


class NormalisesLate(Custom):
    def direction(self, weights, state, **_):
        state["step"] = state.get("step", 0) + 1
        return weights.grad / (float(weights.grad.norm()) if state["step"] > 50 else 1)


class Projector:
    def __init__(self, gradient):
        self.rows = torch.nn.functional.normalize(gradient[:3], dim=1)


class Projecting(Custom):
    """As GaLore does, it keeps an object in its state, and a mean of another shape."""

    def direction(self, weights, state, **_):
        if weights.dim() == 1:
            return average(state, "mean", weights.grad, 0.5)
        rows = state.setdefault("projector", Projector(weights.grad)).rows
        return average(state, "mean", weights.grad @ rows.T, 0.5) @ rows


class Positional(Custom):
    def direction(self, weights, state, params, **_):
        return weights.grad * (1 + [id(p) for p in params].index(id(weights)))


class GlobalNorm(Custom):
    def direction(self, weights, state, params, **_):
        gradients = [p.grad for p in params if p.grad is not None]
        return average(state, "mean", weights.grad, 0.5) / sum(g.norm() for g in gradients)


class ClipsInPython(Custom):
    """On usual gradients, no parameter has any effect on another."""

    def direction(self, weights, state, params, **_):
        total = sum(p.grad.norm().item() for p in params if p.grad is not None)
        return weights.grad * min(1, 1e4 / total)


class SelfTuning(Custom):
    """As Prodigy does, it takes one rate from sums over all the weights."""

    def direction(self, weights, state, **_):
        self.total = getattr(self, "total", 0) + float(weights.grad.abs().sum())
        return average(state, "mean", weights.grad, 0.5) * 10 / self.total**0.5


class Eager(Custom):
    def __init__(self, model):
        super().__init__(model)
        for parameter in model.parameters():
            self.state[parameter]["start"] = parameter.detach().clone()

    def direction(self, weights, state, **_):
        return weights.grad + weights - state["start"]


class Averaging(Custom):
    """Between `eval` and `train`, the model has the mean of its weights."""

    is_training = False

    def direction(self, weights, state, **_):
        assert self.is_training
        state["step"] = state.get("step", 0) + 1
        state["sum"] = state.get("sum", 0) + weights
        return weights.grad * 4

    @torch.no_grad()
    def eval(self):
        self.is_training = False
        for weights in (p for group in self.param_groups for p in group["params"]):
            if state := self.state[weights]:
                state["last"] = weights.clone()
                weights.data.copy_(state["sum"] / state["step"])

    def train(self):
        self.is_training = True
        for weights in (p for group in self.param_groups for p in group["params"]):
            if "last" in self.state[weights]:
                weights.data = self.state[weights].pop("last")

    def steps(self):
        return [self.state[p]["step"] for group in self.param_groups for p in group["params"]]


class AveragingNormalised(Averaging):
    def direction(self, weights, state, **settings):
        return super().direction(weights, state, **settings) / weights.grad.norm()


class NormalisesLargeRates(Custom):
    """No trial shows this, since a trial has a rate of its own."""

    def direction(self, weights, state, lr, **_):
        return weights.grad / (weights.grad.norm() if lr > 0.5 else 1)


class ReadsAtLargeRates(Custom):
    def direction(self, weights, state, lr, **_):
        return weights.grad / (weights.grad.norm().item() if lr > 0.5 else 1)


class CouplesAtLargeRates(Custom):
    def direction(self, weights, state, lr, params, **_):
        others = [p.grad.norm() for p in params if p.grad is not None and lr > 0.5]
        return weights.grad / sum(others, weights.grad.norm())


class Rateless(optim.Optimizer):
    """Its rate is `None`, as that of transformers' Adafactor is by default."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": None})

    @torch.no_grad()
    def step(self):
        for weights in self.param_groups[0]["params"]:
            if weights.grad is not None:
                weights -= 0.1 * weights.grad / weights.grad.norm()


def adafactor(model):
    return optim.Adafactor(jobs.in_groups(model))


NEEDS = {
    Need.ELEMENTS: [Momentum, Rebinding, Averaging],
    Need.TENSORS: [DecaysMatrices, NormalisesLate, Projecting, Positional, adafactor],
    Need.EVERYTHING: [GlobalNorm, ClipsInPython, SelfTuning, Eager],
}
NEED_OF = {make.__name__: need for need, makers in NEEDS.items() for make in makers}
MAKERS = {make.__name__: make for makers in NEEDS.values() for make in makers}


def judge_each():
    class Foreach(optim.AdamW):
        def __init__(self, model):
            super().__init__(model.parameters(), foreach=True)

    optimizers = {name: make(jobs.wide_mlp()) for name, make in (MAKERS | {"": Foreach}).items()}
    before = torch.get_rng_state()
    needs = {name: judge(each, torch.device("cpu")).need for name, each in optimizers.items()}
    assert torch.equal(torch.get_rng_state(), before)
    return needs


def test_an_optimizer_is_judged_by_what_its_step_does():
    assert run_alone(judge_each) == NEED_OF | {"": Need.ELEMENTS}


def test_each_matches_one_process_and_resumes_on_other_ranks(subtests, tmp_path):
    # It keeps its sum in an attribute, which no checkpoint has, in plain PyTorch either.
    resumable = [name for name in MAKERS if name != "SelfTuning"]

    def check(name, results):
        kept, said = [count for count, _ in results], results[0][1]
        if NEED_OF[name] is Need.EVERYTHING:
            assert len(said) == 1 and said[0].startswith(f"{name} cannot step on flat shards")
        else:
            assert said == []
        if name in ("Momentum", "adafactor"):  # no rank has all of the state
            assert sum(map(bool, kept)) > 1

    saving = {
        name: partial(jobs.train_and_save, make, 1 + index % 3, tmp_path / name)
        for index, (name, make) in enumerate(MAKERS.items())
    }
    run_scenarios(subtests, partial(run_ranks, 3), saving, check, env=GLOO, timeout=400)
    resuming = {
        f"{name} resumed": partial(jobs.resume, MAKERS[name], 3 - index % 4, tmp_path / name)
        for index, name in enumerate(resumable)
    }
    run_scenarios(subtests, partial(run_ranks, 2), resuming, timeout=400)


def test_owners_work_with_replicated_weights_and_a_rate_of_none(tmp_path):
    zero = {"zero_hpz_partition_size": 2}
    run_ranks(4, partial(jobs.train_and_save, Rateless, 3, tmp_path, zero=zero), timeout=400)


def evaluate_and_go_on(stage, make, **config):
    engine, optimizer = jobs.begin(make, stage, **config)
    jobs.train(engine, range(3))
    if dist.get_rank() == 1:  # it only reads, so one rank may call it alone
        assert optimizer.steps() == [3] * 6
    engine.optimizer.eval()
    averaged = weights_of(engine.module)
    optimizer.train()
    jobs.train(engine, range(3, 5))
    return averaged, weights_of(engine.module)


def other_methods_reach_the_model():
    for stage in STAGES:
        assert_as_plain(evaluate_and_go_on, stage, Averaging)
    assert_as_plain(evaluate_and_go_on, 3, AveragingNormalised)
    offload = {"offload_optimizer": {"device": "cpu"}}
    assert_as_plain(evaluate_and_go_on, 2, AveragingNormalised, zero=offload)


def eval_and_train_keep_the_masters():
    def run(stage, evaluates):
        engine, optimizer = jobs.begin(Averaging, stage, bf16={"enabled": True})
        for step in range(3):
            jobs.train(engine, [step])
            if evaluates:
                optimizer.eval()
                optimizer.train()
        return weights_of(engine.module)

    for stage in (0, 2):
        torch.testing.assert_close(run(stage, True), run(stage, False), rtol=0, atol=0)


def whole_state_is_read_and_written(stage=2):
    def script(stage):
        engine, optimizer = jobs.begin(AveragingNormalised, stage)
        jobs.train(engine, range(2))
        for parameter in engine.module.parameters():
            if stage is PLAIN:
                optimizer.state[parameter]["sum"] = optimizer.state[parameter]["sum"].flip(0)
            else:
                total = safe_get_full_optimizer_state(parameter, "sum")
                safe_set_full_optimizer_state(parameter, total.flip(0), "sum")
        return jobs.outcome(engine, optimizer)

    assert_as_plain(script, stage)


def state_outlasts_a_change_of_parameters():
    def script(stage, make):
        model = jobs.wide_mlp()
        model[0].weight.requires_grad_(False)
        optimizer = make(model)
        engine = start(model, stage, optimizer)
        getattr(optimizer, "train", dict)()
        jobs.train(engine, range(2))
        optimizer.state[model[2].weight]["note"] = "the script's own"
        model[0].weight.requires_grad_(True)
        jobs.train(engine, range(2, 4))
        assert optimizer.state[model[2].weight]["note"] == "the script's own"
        return jobs.outcome(engine, optimizer)

    for make in (Averaging, AveragingNormalised, Projecting, adafactor):
        assert_as_plain(script, 3, make)
    assert_as_plain(script, 2, GlobalNorm, warns=["GlobalNorm cannot step on flat shards"] * 2)


def a_compiled_step_stays_compiled():
    runs = []

    def backend(graph, inputs):
        return lambda *given: (runs.append(graph), graph(*given))[1]

    @torch.compile(backend=backend, fullgraph=True, dynamic=True)
    def softsign(gradient):
        return gradient / (0.1 + gradient.abs())

    class Compiled(Custom):
        def direction(self, weights, state, **_):
            return softsign(weights.grad)

    def script(stage):
        engine, optimizer = jobs.begin(Compiled, stage)
        runs.clear()
        jobs.train(engine, range(2))
        assert runs
        return jobs.outcome(engine, optimizer)

    assert_as_plain(script, 1)


def one_rank_alone_cannot_move_the_model():
    engine, optimizer = jobs.begin(Averaging, 1)
    jobs.train(engine, [0])
    with pytest.raises(AnyzeroError, match=r"optimizer\.eval\(\)"):
        (engine.step if dist.get_rank() else optimizer.eval)()


def a_step_that_needs_more_than_its_trial_is_refused():
    for make in (NormalisesLargeRates, ReadsAtLargeRates, CouplesAtLargeRates):
        engine, optimizer = jobs.begin(make, 1)
        jobs.train(engine, [0])
        for group in optimizer.param_groups:
            group["lr"] = 1.0
        with pytest.raises(AnyzeroError, match=f"{make.__name__} cannot step on flat shards"):
            jobs.train(engine, [1])


def test_the_guard_lets_a_step_be_compiled():
    run_ranks(2, a_compiled_step_stays_compiled, timeout=400)


@pytest.mark.parametrize("setup", ["shm", "sim"])
def test_other_methods_and_the_guard(setup, subtests):
    scenarios = [
        other_methods_reach_the_model,
        eval_and_train_keep_the_masters,
        whole_state_is_read_and_written,
        state_outlasts_a_change_of_parameters,
        one_rank_alone_cannot_move_the_model,
        a_step_that_needs_more_than_its_trial_is_refused,
    ]
    run_scenarios(subtests, partial(run_on, setup, 2), scenarios, timeout=400)
