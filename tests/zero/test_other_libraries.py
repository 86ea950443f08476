"""What torch.func, safetensors and torchmetrics do to a model works under an engine."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, load_model, save_model
from torch import func, nn

import anyzero
from anyzero.errors import AnyzeroError
from anyzero.zero import GatheredParameters
from tests.support.models import LanguageModel
from tests.support.scenarios import run_scenarios
from tests.support.scripts import PLAIN, assert_as_plain, loss_of, mlp, rows, start, weights
from tests.support.setups import SETUPS, STAGES, run_on

TRANSFORMS = {
    "vmap": func.vmap,
    "grad": lambda engine: func.grad(lambda x: engine(x).square().sum()),
    "vmap of grad": lambda engine: func.vmap(func.grad(lambda x: engine(x).square().sum())),
    "jacrev": lambda engine: func.vmap(func.jacrev(engine)),
}


class Borrower(nn.Module):
    """A norm saves its weight itself for backward, and the last weight is read from outside."""

    def __init__(self):
        super().__init__()
        self.layers, self.norm, self.last = mlp(), nn.RMSNorm(7), nn.Linear(7, 7)

    def forward(self, x):
        return self.norm(self.layers(x)) @ self.last.weight


def training_through(stage, transform):
    engine, results = start(model := Borrower(), stage), []
    for step in range(2):
        with torch.no_grad():
            results.append(transform(engine)(torch.ones_like(rows(0, engine)[:2])))
        engine.backward(transform(engine)(rows(step, engine)).square().mean())
        engine.step()
    assert stage != 3 or not any(p.numel() for p in model.parameters())
    return results, weights(model)


def a_loss_may_come_from_a_transform():
    for transform in TRANSFORMS.values():
        assert_as_plain(training_through, 3, transform)


def a_loss_may_come_from_forward_mode():
    assert_as_plain(training_through, 3, lambda engine: func.vmap(func.jacfwd(engine)))


def vmap_leaves_the_model_sharded():
    engine = start(model := mlp(), 3)
    func.vmap(engine)(rows(0, engine))
    assert not any(p.numel() for p in model.parameters())


def gradient_of_parameters(model, inputs):
    given = {name: parameter.detach() for name, parameter in model.named_parameters()}
    return func.grad(lambda given: func.functional_call(model, given, inputs).sum())(given)


def a_function_of_the_parameters_needs_them_whole():
    engine = start(model := mlp(), 3)
    inputs = rows(0, engine)
    with pytest.raises(AnyzeroError, match=r"torch\.func was given 0\.weight"):
        gradient_of_parameters(model, inputs)
    with GatheredParameters(model.parameters()):
        result = gradient_of_parameters(model, inputs)
    expected = gradient_of_parameters(mlp(), inputs.cpu())
    torch.testing.assert_close(result, expected, check_device=False)


def safetensors_saves_and_loads_the_model(folder):
    path = folder / f"{dist.get_rank()}.safetensors"
    torch.manual_seed(0)
    save_model(other := LanguageModel(), path)
    expected = load_file(path)
    for stage in STAGES:
        model = LanguageModel()
        engine = start(model, stage, zero={"stage3_param_persistence_threshold": 30})
        save_model(other, path)
        with GatheredParameters(model.parameters(), modifier_rank=0):
            load_model(model, path)
        for whole, prefix in ((model, ""), (engine, "module.")):
            with GatheredParameters(model.parameters()):
                save_model(whole, path)
            torch.testing.assert_close(
                load_file(path), {prefix + n: v for n, v in expected.items()}
            )
        assert model.norm.state_dict()["bias"].data_ptr() == model.norm.bias.data_ptr()


class Scaled(nn.Parameter):
    """It has a tensor of its own, which moves with it, as a quantised weight's scales do."""

    def to(self, *args, **kwargs):
        self.scale = self.scale.to(*args, **kwargs)
        return super().to(*args, **kwargs)


class Counting(nn.Linear):
    """It moves a tensor that is no buffer, as a metric does."""

    def __init__(self):
        super().__init__(7, 7)
        self.total = torch.zeros(())

    def _apply(self, convert):
        self.total = convert(self.total)
        self.moved_weight = convert(self.weight).device != self.weight.device
        return super()._apply(convert)


def modules_move_their_own_state():
    for stage in (0, 3):
        model = nn.Sequential(Counting(), nn.Linear(7, 7))
        model[1].bias = Scaled(torch.ones(7), requires_grad=False)
        model[1].bias.scale = torch.ones(1)
        engine = start(model, stage)
        assert model[0].total.device == model[1].bias.scale.device == engine.device
        assert not model[0].moved_weight


def initializing_inside_init(stage):
    with anyzero.zero.Init(enabled=stage is not PLAIN):
        first, second = mlp(), mlp(seed=1)
        engines = [start(first, stage)]
        nn.init.ones_(second[0].bias)
        engines[0].backward(loss_of(engines[0], 0))
        engines[0].step()
        third = mlp(seed=2)
    assert stage is PLAIN or second[0].weight.numel() == third[0].weight.numel() == 0
    engines += [start(second, stage), start(third, stage)]
    for engine in engines:
        engine.backward(loss_of(engine, 1))
        engine.step()
    return weights(first, second, third)


def initialize_may_be_inside_init():
    for stage in (1, 3):
        assert_as_plain(initializing_inside_init, stage)


@pytest.mark.parametrize("setup", SETUPS)
def test_other_libraries_work_on_the_model(setup, subtests, tmp_path):
    scenarios = [
        a_loss_may_come_from_a_transform,
        vmap_leaves_the_model_sharded,
        a_function_of_the_parameters_needs_them_whole,
        partial(safetensors_saves_and_loads_the_model, tmp_path),
        modules_move_their_own_state,
        initialize_may_be_inside_init,
    ]
    if setup != "sim":  # which has no forward mode
        scenarios.append(a_loss_may_come_from_forward_mode)
    run_scenarios(subtests, partial(run_on, setup, 2), scenarios, timeout=400)
