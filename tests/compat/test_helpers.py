"""DeepSpeed's small classes and functions, each against plain PyTorch or a value worked by hand."""

import argparse
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import anyzero as deepspeed
from anyzero.accelerator import Accelerator, set_accelerator
from anyzero.compression.helper import recursive_getattr, recursive_setattr
from anyzero.errors import ConfigError
from anyzero.moe.utils import split_params_into_different_moe_groups_for_optimizer
from anyzero.runtime import lr_schedules, utils
from anyzero.runtime.zero.utils import is_zero_param
from anyzero.utils.torch import required_torch_version
from anyzero.zero import TiledLinear, TiledLinearReturnBias
from tests.support.ranks import run_alone, run_ranks
from tests.support.scenarios import run_scenarios

STAGE_3 = {"stage": 3, "stage3_param_persistence_threshold": 0}


def engine_of(model, stage=STAGE_3):
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    config |= {"zero_optimization": stage}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def test_on_device_places_and_casts_weights_and_leaves_computed_tables_alone():
    with deepspeed.OnDevice(dtype=torch.half, device="meta"):
        model = nn.Sequential(nn.Embedding(10**6, 10**6), nn.LayerNorm(3), nn.BatchNorm1d(3))
        table, counts, kept = torch.arange(4) / 3, torch.full((2,), 1), torch.ones(1, device="cpu")
    assert {(p.device.type, p.dtype) for p in model.parameters()} == {("meta", torch.half)}
    assert (table.device.type, table.dtype) == ("cpu", torch.float32)
    assert (counts.device.type, counts.dtype) == ("meta", torch.int64)
    assert (kept.device.type, kept.dtype) == ("cpu", torch.half)
    with deepspeed.OnDevice(dtype=torch.half, enabled=False):
        assert nn.Linear(1, 1).weight.dtype == torch.float32
    assert torch.empty(1).is_cpu


class BiasApart(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight), self.bias


class Wrapped(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        output = self.layer(x)
        return sum(output) if isinstance(output, tuple) else output


def tiles_train_as_one_layer_and_are_never_all_whole(kind, linear):
    torch.manual_seed(0)
    plain, inputs = nn.Linear(23, 29), torch.randn(2, 5, 23)
    with deepspeed.zero.Init():
        tiled = kind(23, 29, in_splits=3, out_splits=4, linear_cls=linear, init_linear=plain)
    weights, whole = [tile.weight for row in tiled.linears for tile in row], []
    engine = engine_of(Wrapped(tiled), STAGE_3 | {"stage3_max_live_parameters": 0})
    assert all(map(is_zero_param, weights)) and not is_zero_param(plain.weight)
    assert len(utils.get_inactive_params(weights)) == 12
    for row in tiled.linears:
        row[1].register_forward_hook(
            lambda *_: whole.append(12 - len(utils.get_inactive_params(weights)))
        )
    engine.backward(engine(inputs[dist.get_rank()]).square().mean())
    engine.step()
    plain(inputs).square().mean().backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    torch.testing.assert_close(engine(inputs), plain(inputs))
    assert 1 <= max(whole) <= 4


def clipping_goes_by_the_mean_of_the_ranks_norms():
    weight = nn.Parameter(torch.zeros(2))
    weight.grad = torch.tensor([3.0, 4.0]) * (1 + 2 * dist.get_rank())
    expected = weight.grad / 5
    assert utils.clip_grad_norm_(weight, max_norm=2) == 10
    torch.testing.assert_close(weight.grad, expected)


def clipping_reaches_an_engines_sharded_gradients():
    model = nn.Linear(4, 1, bias=False)
    nn.init.zeros_(model.weight)
    engine = engine_of(model, {"stage": 2})
    engine.backward(engine(torch.full((4,), 10.0)).sum())
    utils.clip_grad_norm_(engine.parameters(), max_norm=1)
    engine.step()
    torch.testing.assert_close(model.weight, torch.full((1, 4), -0.05))


def test_on_two_ranks(subtests):
    tiles = tiles_train_as_one_layer_and_are_never_all_whole
    scenarios = {
        "tiles": partial(tiles, TiledLinear, nn.Linear),
        "tiles that return their bias": partial(tiles, TiledLinearReturnBias, BiasApart),
        "clipping": clipping_goes_by_the_mean_of_the_ranks_norms,
        "clipping for an engine": clipping_reaches_an_engines_sharded_gradients,
    }
    run_scenarios(subtests, partial(run_ranks, 2), scenarios)


def test_tiles_take_and_give_parts_and_refuse_what_does_not_fit():
    plain, x = nn.Linear(5, 3, bias=False), torch.randn(5)
    tiled = TiledLinear(5, 3, False, 2, 2, True, False, init_linear=plain)
    torch.testing.assert_close(tiled(x.split([3, 2])), list(plain(x).split([2, 1])))
    with pytest.raises(ValueError, match="in 1 parts, and not 2"):
        tiled([x])
    with pytest.raises(ConfigError, match="out_splits must be from 1 to out_features, 3"):
        TiledLinear(5, 3, out_splits=4)
    with pytest.raises(ConfigError, match="bias"):
        TiledLinear(5, 3, init_linear=plain)


class Counting(Accelerator):
    def __init__(self):
        super().__init__("cpu", torch.cpu)
        self.ranges, self.depth = [], 0

    def current_device(self):
        return 0

    def empty_cache(self): ...

    def range_push(self, name):
        self.ranges.append(name)
        self.depth += 1

    def range_pop(self):
        self.depth -= 1


def train_on_an_accelerator_of_the_scripts_own():
    with pytest.raises(ConfigError, match="needs an instance"):
        set_accelerator(Counting)
    set_accelerator(own := Counting())
    assert deepspeed.get_accelerator() is own
    engine = engine_of(nn.Linear(2, 1))
    engine.backward(engine(torch.ones(2)).sum())
    engine.step()
    assert engine.was_step_applied() and "anyzero: step" in own.ranges
    with pytest.raises(ZeroDivisionError):
        deepspeed.utils.instrument_w_nvtx(divmod)(1, 0)
    assert (own.ranges[-1], own.depth) == ("divmod", 0)


def test_set_accelerator_overrules_the_variable():
    run_alone(train_on_an_accelerator_of_the_scripts_own, env={"DS_ACCELERATOR": "absent"})


@pytest.mark.parametrize("name", lr_schedules.VALID_LR_SCHEDULES)
def test_the_tuning_flags_make_each_schedule(name):
    parser = lr_schedules.add_tuning_arguments(argparse.ArgumentParser())
    flags = "--warmup_num_steps 7 --cycle_max_lr 0.5 --lr_range_test_staircase".split()
    section, problem = lr_schedules.get_config_from_args(
        parser.parse_args(["--lr_schedule", name, *flags])
    )
    given = {"warmup_num_steps": 7, "cycle_max_lr": 0.5, "lr_range_test_staircase": True}
    assert problem is None and section["params"].items() & given.items()
    needs_total = name in (lr_schedules.WARMUP_DECAY_LR, lr_schedules.WARMUP_COSINE_LR)
    total = {lr_schedules.TOTAL_NUM_STEPS: 9} if needs_total else {}
    optimizer = torch.optim.Adam(nn.Linear(1, 1).parameters())
    getattr(lr_schedules, section["type"])(optimizer, **section["params"], **total)
    assert lr_schedules.get_config_from_args(parser.parse_args([]))[0] is None


def test_a_module_is_read_and_replaced_by_its_path():
    model, new = nn.Sequential(Wrapped(nn.Linear(1, 1))), nn.ReLU()
    recursive_setattr(model, "0.layer", new)
    assert recursive_getattr(model, "0.layer") is model[0].layer is new


def test_groups_without_experts_stay_as_they_are():
    model = nn.Linear(1, 1)
    (group,) = split_params_into_different_moe_groups_for_optimizer(
        {"params": model.parameters(), "lr": 2}
    )
    assert group == {"params": list(model.parameters()), "lr": 2}
    model.bias.allreduce = False
    with pytest.raises(ConfigError, match="expert parallelism"):
        split_params_into_different_moe_groups_for_optimizer([group])


def test_the_arithmetic():
    assert utils.partition_uniform(8, 3) == [0, 3, 6, 8]
    assert utils.partition_uniform(2, 4) == [0, 1, 2, 2, 2]
    assert (utils.get_global_norm([3, 4]), utils.get_global_norm([3, -1])) == (5, math.inf)
    assert utils.call_to_str("f", 1, key="a") == "f(1, key='a')"
    own = torch.__version__.partition("+")[0]
    assert required_torch_version(min_version=2.1) and required_torch_version(own, own)
    assert not required_torch_version(max_version="2.4") and not required_torch_version(99)
