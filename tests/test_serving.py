"""`named_weights` on plain models. tests/checkpoint/test_pretrained.py has names and adapters."""

from functools import partial
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import anyzero
from anyzero.errors import AnyzeroError
from anyzero.serving import named_weights
from tests.mesh import split_model
from tests.offload.support import Offloading, tiers
from tests.support.live_bytes import LiveBytes
from tests.support.models import LanguageModel, tokens_for
from tests.support.parity import Recipe, adamw, run_steps, weights_of
from tests.support.ranks import run_ranks
from tests.support.scenarios import run_scenarios
from tests.support.setups import SETUPS, STAGES, run_on

SMALL = partial(LanguageModel, depth=2)


def taken(model, count=None):
    with named_weights(model) as weights:
        return {name: tensor.cpu() for name, tensor in islice(weights, count)}


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def gives_the_weights_and_changes_nothing(recipe, stage):
    undisturbed, engine = recipe.new_engine(stage), recipe.new_engine(stage)
    run_steps(undisturbed, range(2))
    for step in range(2):
        loss = engine(tokens_for(step, 0, engine.global_rank).to(engine.device))
        with named_weights(engine) as weights:  # with a backward due, and by a careless taker
            for _, tensor in weights:
                tensor.zero_()
        engine.backward(loss)
        engine.step()
    exact = weights_of(undisturbed)
    assert_identical(weights_of(engine), exact)
    dtype = torch.bfloat16 if recipe.bf16 else torch.float32
    expected = {name: tensor.to(dtype) for name, tensor in exact.items()}
    with torch.inference_mode():
        assert_identical(taken(engine), expected | {"head.weight": expected["embed.weight"]})


def takes_at_most_two_units(stage):
    engine = Recipe(model=partial(LanguageModel, width=63), bf16=True).new_engine(stage)
    unit = 2 * sum(p.numel() for p in LanguageModel(width=63).blocks[0].parameters())
    with LiveBytes() as counted, named_weights(engine) as weights:
        largest = max(tensor.nbytes for _, tensor in weights)
    assert largest <= counted.peak <= 2 * unit


def leaves_offloaded_states_where_they_are():
    engine = Recipe(model=SMALL, optimizer=adamw).new_engine(3)
    run_steps(engine, [0])
    expected = taken(engine)
    engine.offload_states()
    accelerator = anyzero.get_accelerator()
    before = accelerator.memory_allocated()
    assert_identical(taken(engine), expected)
    assert accelerator.memory_allocated() <= before


@pytest.mark.parametrize("setup", SETUPS)
def test_every_stage_and_tier(subtests, setup, tmp_path):
    check, recipe = gives_the_weights_and_changes_nothing, Recipe(model=SMALL, persistence=20)
    scenarios = {f"stage {stage}": partial(check, recipe, stage) for stage in STAGES}
    for tier in ("cpu", "nvme"):
        offloading = Offloading(SMALL, adamw, bf16=True, offload=tiers(tier, tier, tmp_path))
        scenarios[tier] = partial(check, offloading, 3)
    if setup == "sim":
        scenarios["offload_states"] = leaves_offloaded_states_where_they_are
    else:
        scenarios |= {
            f"memory {stage}": partial(takes_at_most_two_units, stage) for stage in (2, 3)
        }
    run_scenarios(subtests, partial(run_on, setup, 2), scenarios)


def stop_early(config):
    engine = Recipe(model=SMALL, extra_config=config).new_engine(3)
    rank, everything = engine.global_rank, taken(engine)
    for counts in [(None, 0, 3), (0, 5, None), (2, 1, 0)]:
        assert_identical(
            taken(engine, counts[rank]), dict(islice(everything.items(), counts[rank]))
        )
        dist.barrier()
    try:
        with named_weights(engine) as weights:
            next(weights)
            if rank == 1:
                raise ConnectionError
            assert len(list(weights)) == len(everything) - 1
    except ConnectionError:
        with pytest.raises(AnyzeroError, match="after its `with` block"):
            next(weights)
    dist.barrier()
    run_steps(engine, [0])


def test_ranks_may_stop_early_or_raise(subtests):
    configs = {"diverging": {}, "lockstep": {"ranks_may_diverge": False}}
    scenarios = {name: partial(stop_early, config) for name, config in configs.items()}
    run_scenarios(subtests, partial(run_on, "gloo", 3), scenarios, timeout=60)


def parts_and_blocks():
    engine = Recipe(model=SMALL).new_engine(3)
    everything, prefix = taken(engine), "blocks.1."
    block = {n.removeprefix(prefix): t for n, t in everything.items() if n.startswith(prefix)}
    assert_identical(taken(engine.module.blocks[1]), block)
    with anyzero.zero.GatheredParameters(engine.parameters()):
        for tensor in taken(engine).values():
            tensor.zero_()
        assert_identical(taken(engine), everything)


def split_by_hand():
    torch.manual_seed(0)
    model = split_model.Model()
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    specs = split_model.split_by_hand(model.layers[1], mesh.get_group("tp"))
    config = {"train_micro_batch_size_per_gpu": 3, "zero_optimization": {"stage": 3}}
    engine = anyzero.initialize(model=model, config=config, mesh=mesh, param_specs=specs)[0]
    assert_identical(taken(engine), expected)


def test_parts_of_a_model_and_split_models(subtests):
    run_scenarios(subtests, partial(run_ranks, 2), [parts_and_blocks, split_by_hand])
