"""A mesh or a spec that cannot be right is an error on every rank, and changes nothing."""

import copy
import re
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import anyzero
from anyzero.errors import ConfigError
from anyzero.mesh import ParamSpec
from tests.mesh.split_model import HIDDEN, Model, split_by_hand
from tests.support.ranks import run_ranks

CONFIG = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
NAMES = ("dp", "tp")


def on_rank_three(odd, usual):
    return odd if dist.get_rank() == 3 else usual


def with_groups_of(size):
    return CONFIG | {"zero_optimization": {"stage": 3, "zero_hpz_partition_size": size}}


BAD_MESHES = {
    "too few": (lambda: {"dp": 3}, "dp 3, which makes 3 ranks, but the job has 4"),
    "too many": (lambda: {"dp": 4, "sp": 2}, "dp 4 x sp 2, which makes 8 ranks, but the job has 4"),
    "a part of a DeviceMesh": (
        lambda: init_device_mesh("cpu", (2, 2), mesh_dim_names=NAMES)["dp"],
        "dp 2, which makes 2 ranks, but the job has 4",
    ),
    "different": (
        lambda: on_rank_three({"dp": 4}, {"dp": 2, "sp": 2}),
        "rank 0 has the mesh dp 2 x sp 2, but rank 3 has the mesh dp 4",
    ),
    "different, and wrong": (
        lambda: on_rank_three({"dp": 5}, {"dp": 4}),
        "rank 0 has the mesh dp 4, but rank 3 has the mesh dp 5",
    ),
    "different DeviceMeshes": (
        lambda: on_rank_three(
            *(init_device_mesh("cpu", sizes, mesh_dim_names=NAMES) for sizes in ((4, 1), (2, 2)))
        ),
        "rank 0 has the DeviceMesh dp 2 x tp 2, but rank 3 has the DeviceMesh dp 4 x tp 1",
    ),
    "missing on one rank": (lambda: on_rank_three(None, {"dp": 4}), "rank 3 has no mesh"),
    "negative": (lambda: {"dp": -2, "sp": -2}, "dp -2 x sp -2. Give each axis a whole size"),
    "unknown axis": (lambda: {"data": 4}, "data 4, but there is no axis 'data'"),
    "a tuple on one rank": (lambda: on_rank_three((2, 2), {"dp": 4}), "DeviceMesh.*not tuple"),
    "unnamed": (lambda: init_device_mesh("cpu", (2, 2)), r"\(2, 2\), but no names"),
    "out of order": (
        lambda: DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=NAMES),
        "dp 2 x tp 2, over the ranks",
    ),
    "nothing split": (lambda: {"dp": 2, "tp": 2}, "tp 2, but no tensor is split"),
}
BAD_SPECS = {
    "a gap": (lambda s: replace(s, shape=[HIDDEN + 1]), r"\[0:30\], \[30:37\], which must fill"),
    "overlapping": (lambda s: replace(s, offsets=[0]), r"\[0:30\], \[0:7\], which must fill"),
    "outside": (lambda s: replace(s, offsets=[20]), r"\[20:50\] does not lie within"),
    "no offsets": (lambda s: replace(s, offsets=None), "needs the unsplit shape, and the box's"),
    "copies that differ": (
        lambda s: on_rank_three(replace(s, offsets=[29]), s),
        r"Rank 1 has \[30:37\] of it and rank 3 has \[29:36\]",
    ),
    "a string for axes": (lambda s: replace(s, split_over="tp"), "take a list of axes"),
    "split and summed": (lambda s: replace(s, sum_over=["tp"]), "both split and summed over tp"),
    "left out": (lambda s: ParamSpec(), r"ranks differ.*up\.bias \(\(30,\).*up\.bias \(\(7,\)"),
    "a divisor on one rank": (
        lambda s: on_rank_three(replace(s, divisor=4), s),
        "ranks differ.*divisor 2.*divisor 4",
    ),
}


def refusal(model, config=CONFIG, **arguments):
    """The error's text. The model must be as it was."""
    before = copy.deepcopy(model.state_dict())
    attributes = [set(vars(module)) for module in model.modules()]
    with pytest.raises(ConfigError) as caught:
        anyzero.initialize(model=model, config=config, **arguments)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert attributes == [set(vars(module)) for module in model.modules()]
    return str(caught.value)


class Coupled(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        stepping = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = sum(p.grad.norm() for p in stepping)
        for parameter in stepping:
            parameter -= parameter.grad / norm


def refuse_each():
    torch.manual_seed(dist.get_rank())
    errors = {name: refusal(Model(), mesh=make()) for name, (make, _) in BAD_MESHES.items()}
    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=NAMES), Model()
    specs, bias = split_by_hand(model.layers[0], mesh.get_group("tp")), model.layers[0].up.bias
    for name, (change, _) in BAD_SPECS.items():
        errors[name] = refusal(model, mesh=mesh, param_specs=specs | {bias: change(specs[bias])})
    errors["names as keys"] = refusal(model, mesh=mesh, param_specs={"head.bias": ParamSpec()})
    used = torch.optim.Adafactor(model.parameters())
    used.state[bias]["variance"] = torch.ones_like(bias)
    for name, optimizer in ("couples", Coupled(model.parameters(), {})), ("has state", used):
        errors[name] = refusal(model, optimizer=optimizer, mesh=mesh, param_specs=specs)
    errors["groups twice"] = refusal(
        Model(), with_groups_of(4), mesh={"dp_replicate": 2, "dp_shard": 2}
    )

    sharded = Model()
    anyzero.zero.Init(sharded)
    head = {sharded.head.bias: ParamSpec(split_over=["tp"], shape=[26], offsets=[13])}
    with pytest.raises(ConfigError) as caught:
        anyzero.initialize(model=sharded, config=CONFIG, mesh=mesh, param_specs=head)
    errors["zero.Init over all ranks"] = str(caught.value)

    engine = anyzero.initialize(model=model, config=CONFIG, mesh=mesh, param_specs=specs)[0]
    assert engine(torch.zeros(1, 6, dtype=torch.int64)).isfinite()
    return errors


EXPECTED = {name: pattern for name, (_, pattern) in (BAD_MESHES | BAD_SPECS).items()} | {
    "names as keys": "keys are the model's own parameters",
    "couples": "Coupled cannot step a model that is split.*combines several parameters",
    "has state": "Adafactor has state already",
    "groups twice": "is 4, but the mesh is dp_replicate 2 x dp_shard 2",
    "zero.Init over all ranks": "head.bias is split, but zero.Init.*data_parallel_group",
}


@pytest.fixture(scope="module")
def errors():
    return run_ranks(4, refuse_each, timeout=400)


@pytest.mark.parametrize("name", EXPECTED)
def test_every_rank_hears_the_cause(errors, name):
    for on_rank in errors:
        assert re.search(EXPECTED[name], on_rank[name]), on_rank[name]
