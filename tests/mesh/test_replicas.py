"""The mesh's two data axes, by themselves and within a process_group."""

from dataclasses import replace

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import anyzero
from tests.mesh.test_param_specs import PLAIN, train
from tests.support.parity import assert_matches_reference
from tests.support.setups import run_on

RECIPE = replace(PLAIN, steps=2)


def train_with(group_size=None, **arguments):
    """The result, and over how many ranks the weights were repeated."""
    model, config = (
        RECIPE.new_model(dist.get_rank(arguments.get("process_group"))),
        RECIPE.config(3),
    )
    if group_size:
        config["zero_optimization"]["mics_shard_size"] = group_size
    optimizer = RECIPE.optimizer(model)
    engine = anyzero.initialize(model=model, optimizer=optimizer, config=config, **arguments)[0]
    footprint = engine.footprint()
    return train(engine, RECIPE), footprint.weights / footprint.gradients


def train_on_each_mesh():
    names = ("dp_replicate", "dp_shard")
    return [
        train_with(mesh=init_device_mesh("cpu", (4,))),
        train_with(mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=names)),
        train_with(mesh={"dp_shard": 2, "dp_replicate": 2}),
        train_with(2, mesh=init_device_mesh("cpu", (4,), mesh_dim_names=("dp",))),
    ]


def test_dp_replicate_repeats_the_weights_in_any_order_of_axes():
    results = run_on("gloo", 4, train_on_each_mesh, timeout=400)
    assert_matches_reference(RECIPE, [[run for run, _ in own] for own in results])
    assert [[copies for _, copies in own] for own in results] == [[1, 2, 2, 2]] * 4


def train_in_a_subgroup():
    job = dist.new_group([0, 2, 3, 4])
    dist.new_group([0, 1])  # so the job's ranks do not all know as many groups
    return None if dist.get_rank() == 1 else train_with(2, process_group=job)


def test_groups_within_a_process_group_need_no_help_from_other_ranks():
    results = [own for own in run_on("shm", 5, train_in_a_subgroup, timeout=400) if own]
    assert_matches_reference(RECIPE, [[run] for run, _ in results])
    assert [copies for _, copies in results] == [2] * 4
