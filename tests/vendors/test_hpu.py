"""The Gaudi backend, on a stand-in."""

import os

import pytest
import torch
import torch.distributed as dist

from anyzero.comm import Reduction
from anyzero.errors import AcceleratorError, ConfigError
from anyzero.ops import AdamGroup
from tests.support.parity import Recipe, adamw, train
from tests.vendors import hpu_stand_in, published
from tests.vendors.hpu_stand_in import create, create_first_generation, create_lazy
from tests.vendors.stand_in import OnStandIn, simulator

UNSET = dict.fromkeys(("HABANA_VISIBLE_MODULES", "HLS_MODULE_ID"))


@pytest.fixture
def gaudi(tmp_path):
    return lambda factory=create: OnStandIn(tmp_path, factory, without="fp64", env=UNSET)


def test_eager_mode_conforms(gaudi):
    results = gaudi().conform()
    assert results["ops.adam.fp32"].passed and results["training.stage3.bf16"].passed
    assert results["collectives.setup"].detail == "HcclCollectives over hccl"
    assert results["graphs.replay"].skipped and results["dtypes.fp64"].skipped


def test_lazy_mode_conforms_where_it_differs(gaudi):
    only = ("devices.deferred_work", "graphs", "tooling.compile_backend", "ops.adam.fp32")
    results = gaudi(create_lazy).conform(ranks=1, only=only)
    assert all(result.passed for result in results)


@pytest.mark.parametrize("factory", [create, create_lazy])
def test_stage_3_matches_the_reference(gaudi, factory):
    gaudi(factory).assert_trains()


def steps_marked_and_constants_compiled(accelerator):
    train(Recipe(optimizer=adamw, steps=3), stage=3)
    return len(hpu_stand_in.marked_steps), len(hpu_stand_in.compiled_constants)


@pytest.mark.parametrize(("factory", "marks"), [(create, 0), (create_lazy, 6)])
def test_only_lazy_mode_marks_steps_and_no_step_changes_the_graph(gaudi, factory, marks):
    assert gaudi(factory).run_ranks(1, steps_marked_and_constants_compiled) == [(marks, 1)]


def adam_over_many_steps(accelerator):
    """Gradients as small as eps, where the operator's own formula is furthest from torch's."""
    op, group = accelerator.create_op_builder("AdamBuilder").load(), AdamGroup(0.01, 0.9, 0.9)
    wanted = torch.zeros(33, requires_grad=True)
    optimizer = torch.optim.AdamW([wanted], 0.01, (0.9, 0.9), group.eps, weight_decay=0)
    master, mean, square = torch.zeros(3, 33, device="sim")
    for step in range(1, 200):  # the correction rounds to 1 at about step 150
        wanted.grad = 1e-8 * torch.randn(33)
        optimizer.step()
        op.update(master, wanted.grad.to("sim"), mean, square, step, group)
    return master.cpu(), wanted.detach()


def test_adam_follows_torch_until_after_the_correction_has_faded(gaudi):
    torch.testing.assert_close(*gaudi().run(adam_over_many_steps), rtol=0, atol=1e-6)


def reduce_large_integers(accelerator):
    collectives, found = accelerator.create_collectives(), {}
    mine = torch.tensor([2**40 + 1, 2**24 + 1]).to("sim") + 2 * dist.get_rank()
    for reduction in Reduction:
        whole, shard = mine.clone(), mine.new_empty(1)
        collectives.reduce_scatter(shard, whole, reduction=reduction).wait()
        collectives.all_reduce(whole, reduction=reduction).wait()
        found[reduction] = whole.tolist(), shard.item()
    dist.all_reduce(mine)
    return found, mine.tolist()


def test_integers_that_hccl_would_round_are_reduced_exactly(gaudi):
    wanted = {
        Reduction.SUM: [2**41 + 4, 2**25 + 4],
        Reduction.MAX: [2**40 + 3, 2**24 + 3],
        Reduction.MIN: [2**40 + 1, 2**24 + 1],
    }
    for rank, (found, by_hccl) in enumerate(gaudi().run_ranks(2, reduce_large_integers)):
        assert found == {reduction: (whole, whole[rank]) for reduction, whole in wanted.items()}
        assert by_hccl != wanted[Reduction.SUM]


def card_of(accelerator):
    chosen = os.environ.get("HLS_MODULE_ID")
    return chosen, accelerator.device_count(), accelerator.current_device_name()


def test_each_rank_gets_its_own_visible_module_under_the_plain_name(gaudi):
    cards = gaudi().run_ranks(2, card_of, env={"HABANA_VISIBLE_MODULES": "6,2"})
    assert cards == [("6", 2, "sim"), ("2", 2, "sim")]


def choose_after_the_import(accelerator, index, env):
    os.environ.update(env)
    accelerator.set_device(index)
    return os.environ.get("HLS_MODULE_ID")


@pytest.mark.parametrize(
    ("index", "env", "module"),
    [
        (0, {}, None),
        (0, {"WORLD_SIZE": "2"}, "0"),
        (0, {"HABANA_VISIBLE_MODULES": "4,5"}, "4"),
        (1, {"HABANA_VISIBLE_MODULES": "4,5"}, "5"),
        (1, {"HLS_MODULE_ID": "7"}, "7"),
    ],
)
def test_a_rank_that_the_import_did_not_know_still_gets_its_card(gaudi, index, env, module):
    assert gaudi().run(choose_after_the_import, index, env) == module


def misuse(accelerator):
    accelerator.set_device(1)
    with pytest.raises(AcceleratorError, match="cannot move to 2"):
        accelerator.set_device(2)
    with pytest.raises(AcceleratorError, match="only its own"):
        accelerator.available_memory(0)
    os.environ["LOCAL_WORLD_SIZE"] = "5"
    with pytest.raises(AcceleratorError, match="cannot be shared"):
        accelerator.set_device(1)
    for ids in ([], [8], [1, 1], ["GPU-1234"]):
        with pytest.raises(ConfigError, match="distinct module ids"):
            accelerator.set_visible_devices_envs({}, ids)
    env = {"HLS_MODULE_ID": "1"}
    accelerator.set_visible_devices_envs(env, [3, 2])
    return env


def test_a_card_is_neither_changed_nor_shared_nor_inherited(gaudi):
    assert gaudi().run(misuse) == {"HABANA_VISIBLE_MODULES": "3,2"}


def traits(accelerator):
    return accelerator.is_fp16_supported(), accelerator.get_compile_backend(), accelerator.facts()


@pytest.mark.parametrize(
    ("factory", "fp16", "compiler", "mode"),
    [
        (create_first_generation, False, "hpu_backend", "eager"),
        (create_lazy, True, "eager", "lazy"),
    ],
)
def test_what_depends_on_the_generation_and_the_mode(gaudi, factory, fp16, compiler, mode):
    *found, facts = gaudi(factory).run(traits)
    assert found == [fp16, compiler]
    assert (facts["mode"], facts["driver"]) == (mode, "1.19.0-stand-in")


def departures_from(accelerator, definitions):
    return published.departures_from(definitions, hpu_stand_in.LazyHpu(simulator()), ["random"])


def test_the_stand_in_has_only_what_the_published_source_has(gaudi):
    checkout = published.checkout_named_by("GAUDI_BRIDGE_SOURCE")
    package = checkout / "python_packages/habana_frameworks/torch"
    hpu = published.definitions(*(file.read_text() for file in package.glob("hpu/*.py")))
    assert gaudi().run(departures_from, hpu) == []
    for file, wanted in {
        package / "hpu/random.py": "\ndefault_generators",
        package / "core/step_closure.py": "def mark_step(",
        package / "utils/internal.py": "def is_lazy()",
        checkout / "habana_eager/eager_custom_op_register.cpp": hpu_stand_in.EAGER_ADAMW,
        checkout / "habana_kernels/kernels_register.cpp": hpu_stand_in.LAZY_ADAMW,
    }.items():
        assert wanted in file.read_text()
