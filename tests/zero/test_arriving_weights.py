"""New weights arrive during the next forward, and whatever uses them first finds them whole."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyzero
from anyzero.utils import safe_get_full_fp32_param
from anyzero.zero.transport import Transport
from tests.support import scripts
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import run_on

STEPS = 5


class Backwards(nn.Module):
    """It runs its layers in the reverse of the order in which it has them."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(7, 7, bias=False) for _ in range(4))

    def forward(self, x):
        for layer in reversed(self.layers):
            x = layer(x).tanh()
        return x


def start(*args, zero=(), **settings):
    return scripts.start(*args, zero={"overlap_param_gather": True, **dict(zero)}, **settings)


def follow_gathers():
    """A list of the gathers that have been started and not waited for."""
    in_flight, gather = [], getattr(Transport.gather, "original", Transport.gather)

    class Noted:
        def __init__(self, transport, subject, *args, **kwargs):
            self._subject, self._handle = subject, gather(transport, subject, *args, **kwargs)
            in_flight.append(subject)

        def wait(self):
            in_flight.remove(self._subject)
            self._handle.wait()

    Transport.gather = lambda *args, **kwargs: Noted(*args, **kwargs)
    Transport.gather.original = gather
    return in_flight


def train(engine, steps):
    for step in steps:
        engine.backward(scripts.loss_of(engine, step))
        engine.step()


def in_flight_at_each_layer(stage, optimizer=torch.optim.AdamW, **settings):
    in_flight, seen = follow_gathers(), []
    model = Backwards()
    engine = start(model, stage, optimizer(model.parameters()), **settings)
    train(engine, range(3))
    engine.zero_grad(), engine.optimizer.zero_grad()
    for layer in model.layers:
        layer.register_forward_pre_hook(lambda *_: seen.append([int(s[7]) for s in in_flight]))
    train(engine, [3])
    engine.destroy()
    assert in_flight == []
    return seen


def flats_arrive_in_the_order_of_use():
    expected = [[2, 1, 0], [1, 0], [0], []]
    assert in_flight_at_each_layer(1, bf16={"enabled": True}) == expected
    assert in_flight_at_each_layer(2) == expected
    assert in_flight_at_each_layer(2, torch.optim.RMSprop) == expected
    assert in_flight_at_each_layer(2, zero={"overlap_param_gather": None}) == [[]] * 4


def every_time(use):
    return lambda engine, model: partial(use, engine, model)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def kept_alias(engine, model):
    return model[4].weight.data.clone


def kept_state_dict(engine, model):
    state = model.state_dict()
    return lambda: state["2.weight"].clone()


def moving_average(engine, model):
    averages = [parameter.detach().clone() for parameter in model.parameters()]

    @torch.no_grad()
    def update():
        torch._foreach_lerp_(averages, list(model.parameters()), 0.5)
        return averages[2].clone()

    return update


@torch.no_grad()
def write(engine, model):
    return model[2].weight.mul_(0.9).clone()


def load(engine, model):
    model[2].load_state_dict({"weight": torch.eye(11, 13), "bias": torch.zeros(11)})
    return model[2].bias.clone()


def on_a_side_stream(engine, model):
    accelerator = anyzero.get_accelerator()
    side = accelerator.Stream()
    side.wait_stream(accelerator.current_stream())
    with accelerator.stream(side):
        total = model[4].weight.sum()
    accelerator.current_stream().wait_stream(side)
    return total


def traced(engine, model):
    inputs = torch.ones(1, 11, device=model[4].weight.device)
    return partial(torch.jit.trace(model[4], inputs, check_trace=False), inputs)


def compiled_function(engine, model):
    double = torch.compile(lambda weight: weight * 2, backend="eager", fullgraph=True)
    return lambda: double(model[4].weight)


def compiled_later(engine, model):
    compiled, calls = torch.compile(model, backend="eager", fullgraph=True), iter(range(STEPS))
    inputs = torch.ones(1, 7, device=model[4].weight.device)
    return lambda: (compiled if next(calls) >= 3 else model)(inputs)


def master_weights(engine, model):
    is_plain = isinstance(engine, scripts.PlainEngine)
    return model[4].weight.clone() if is_plain else safe_get_full_fp32_param(model[4].weight)


USES = {
    "nothing": every_time(lambda e, m: torch.zeros(())),
    "a read": every_time(lambda e, m: m[4].weight * 1),
    "data": every_time(lambda e, m: m[4].weight.data.clone()),
    "to the host": every_time(lambda e, m: m[4].weight.to("cpu", copy=True)),
    "as a keyword": every_time(lambda e, m: torch.cat(tensors=[m[0].bias, m[4].bias])),
    "state_dict": every_time(lambda e, m: m.state_dict()["4.weight"].clone()),
    "a deep copy": every_time(lambda e, m: copy.deepcopy(m)(m[0].weight.detach())),
    "a new parameter": every_time(lambda e, m: nn.Parameter(m[4].weight).clone()),
    "a pickle": every_time(lambda e, m: saved(m)[4].weight),
    "a layer alone": every_time(lambda e, m: m[4](torch.ones_like(m[2].bias))),
    "a write": every_time(write),
    "a load": every_time(load),
    "a side stream": every_time(on_a_side_stream),
    "safe_get": every_time(master_weights),
    "a kept alias": kept_alias,
    "a kept state_dict": kept_state_dict,
    "a moving average": moving_average,
    "a traced module": traced,
}
COMPILED = {"a compiled function": compiled_function, "compiled later": compiled_later}


def using(stage, name):
    engine = start(model := scripts.mlp(), stage)
    use, values = (USES | COMPILED)[name](engine, model), []
    for step in range(STEPS):
        train(engine, [step])
        values.append(use().detach().cpu())
    return values, scripts.weights(model)


def as_plain(name):
    scripts.assert_as_plain(using, 2, name)


def compiled_blocks(stage):
    model = nn.Sequential(*(scripts.mlp(seed) for seed in range(3)))
    engine = start(model, stage)
    if stage is not None:
        engine.compile(backend="eager", compile_kwargs={"fullgraph": True})
    train(engine, range(STEPS))
    return scripts.weights(model)


def saving_and_taking_over(stage, folder):
    engine = start(model := scripts.mlp(), stage)
    train(engine, range(3))
    if stage is not None:
        engine.save_checkpoint(folder)
        train(engine, [7])
        engine.load_checkpoint(folder)
    train(engine, [3])
    if dist.get_rank() == 0:
        model(scripts.rows(0, engine))
    train(engine, [4])
    train(start(model, stage), [5])
    return scripts.weights(model)


@pytest.mark.parametrize("setup", ["sim", "gloo"])
def test_each_first_use_finds_the_new_weights(setup, subtests, tmp_path):
    scenarios = for_each(USES, as_plain) | {
        "a save": partial(scripts.assert_as_plain, saving_and_taking_over, 1, tmp_path),
        "the order": flats_arrive_in_the_order_of_use,
    }
    run_scenarios(subtests, partial(run_on, setup, 2), scenarios)


def test_compiled_code_finds_the_new_weights(subtests):
    scenarios = {"blocks": partial(scripts.assert_as_plain, compiled_blocks, 2)}
    run_scenarios(subtests, partial(run_on, "sim", 2), scenarios | for_each(COMPILED, as_plain))


def leaves_the_model_alone(stage):
    engine = start(model := scripts.mlp(), stage)
    train(engine, range(3))
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    assert not any("_call_impl" in vars(module) for module in model.modules())


@pytest.mark.parametrize(("setup", "ranks", "stage"), [("shm", 2, 2), ("sim", 2, 0), ("sim", 1, 2)])
def test_nothing_is_watched_where_there_is_nothing_to_overlap(setup, ranks, stage):
    run_on(setup, ranks, leaves_the_model_alone, stage)
