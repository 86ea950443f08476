"""DeepSpeed's import paths, under both packages."""

import os
import subprocess
import sys
from functools import reduce
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

import anyzero
from anyzero.compat.paths import EXPORTS, NOT_BUILT
from anyzero.compat.standing_in import environment_for_commands, stand_in_here
from anyzero.errors import AnyzeroError
from tests.support.parity import Recipe
from tests.support.ranks import run_ranks

# What transformers, accelerate, Lightning and peft reach for, and then what scripts do.
NAMES = """
initialize DeepSpeedEngine init_distributed comm.init_distributed comm.is_initialized comm.get_rank
accelerator.get_accelerator zero.Init zero.GatheredParameters zero.register_external_parameter
runtime.zero.partition_parameters.zero_wrapper_for_fp_tensor_constructor
runtime.zero.partition_parameters._orig_torch_arange
runtime.zero.partition_parameters.get_accelerator runtime.lr_schedules.VALID_LR_SCHEDULES
runtime.base_optimizer.DeepSpeedOptimizer ops.adam.DeepSpeedCPUAdam ops.adagrad.DeepSpeedCPUAdagrad
ops.lion.DeepSpeedCPULion utils.logger utils.logging.logger utils.set_z3_leaf_modules
utils.safe_get_full_grad utils.zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint
utils.zero_to_fp32.get_optim_files utils.zero_to_fp32.get_model_state_file
checkpoint.utils.clone_tensors_for_torch_save checkpointing.configure
launcher.runner.DEEPSPEED_ENVIRONMENT_NAME
add_config_arguments ops.adam.FusedAdam runtime.engine.DeepSpeedEngine
zero.partition_parameters.ZeroParamStatus runtime.utils.see_memory_usage
runtime.activation_checkpointing.checkpointing.checkpoint ops.op_builder.CPUAdamBuilder
""".split()


@pytest.fixture
def deepspeed(monkeypatch):
    """It is taken away again, or transformers would find it in other tests."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    stand_in_here()
    yield sys.modules["deepspeed"]
    for name in [name for name in sys.modules if name.partition(".")[0] == "deepspeed"]:
        del sys.modules[name]


def by_attributes(package, name):
    return reduce(getattr, name.split("."), package)


def by_import(package, name):
    module, _, name = f"{package.__name__}.{name}".rpartition(".")
    return getattr(import_module(module), name)


def python(program):
    environment = environment_for_commands(os.environ)
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    return done.stdout.decode().split()


@pytest.mark.parametrize("name", NAMES)
def test_every_way_to_a_name_gives_one_object(deepspeed, name):
    found = [way(top, name) for way in (by_attributes, by_import) for top in (anyzero, deepspeed)]
    assert found[0] is not None and all(other is found[0] for other in found)


@pytest.mark.parametrize("path", EXPORTS)
def test_all_that_the_table_lists_is_there(deepspeed, path):
    names = {}
    exec(f"from {'.'.join(filter(None, ['deepspeed', path]))} import *", names)
    del names["__builtins__"]
    assert names
    for name, value in names.items():
        assert value is not None and value is by_import(anyzero, f"{path}.{name}".lstrip("."))


def test_the_engine_and_the_accelerator_are_anyzeros_own(deepspeed):
    assert deepspeed.DeepSpeedEngine is anyzero.Engine
    assert deepspeed.accelerator.get_accelerator is anyzero.get_accelerator
    assert deepspeed.runtime.zero.partition_parameters._orig_torch_arange is torch.arange
    assert deepspeed.version == deepspeed.git_version_info.version == deepspeed.__version__
    assert {"initialize", "ops", "zero"} <= set(dir(deepspeed))


def test_attributes_work_in_a_new_process_whatever_was_imported_first():
    program = (
        "import anyzero.ops, anyzero.checkpoint.format.folder, anyzero as deepspeed\n"
        "print(deepspeed.ops.lion.FusedLion.__name__, deepspeed.checkpoint.utils.__name__)\n"
        "from anyzero.ops.adam import FusedAdam; from anyzero.utils import logger\n"
        "from anyzero.hal.plugins.selection import selected_backend\n"
        "deepspeed.DeepSpeedEngine; print(logger.name, selected_backend.cache_info().currsize)"
    )
    assert python(program) == ["FusedLion", "anyzero.checkpoint.utils", "anyzero", "0"]


def test_importing_deepspeed_is_silent_and_loads_nothing_heavy():
    program = (
        "import sys, deepspeed.ops.adam, deepspeed.comm; from importlib.metadata import version\n"
        "from deepspeed.launcher.runner import DEEPSPEED_ENVIRONMENT_NAME\n"
        "print(deepspeed.__version__, version('deepspeed'), 'torch' in sys.modules)"
    )
    assert python(program) == ["0.20.3+anyzero", "0.20.3+anyzero", "False"]


@pytest.mark.parametrize("path", NOT_BUILT)
def test_what_is_not_built_imports_and_names_itself_when_used(deepspeed, path):
    for name in " ".join(NOT_BUILT[path].values()).split():
        missing = by_import(deepspeed, f"{path}.{name}".lstrip("."))
        assert missing is by_attributes(anyzero, f"{path}.{name}".lstrip("."))
        assert not isinstance(torch.nn.Linear(1, 1), missing)
        for used in (missing, type("Mine", (missing,), {})):
            with pytest.raises(AnyzeroError, match=f"anyzero has no {name}\\. "):
                used(torch.nn.Linear(1, 1), dtype=torch.half)


def test_every_name_that_docs_and_other_projects_use_is_there_or_says_why_not(deepspeed, shared):
    rows = (shared / "reference" / "deepspeed-names.tsv").read_text().splitlines()[1:]
    # The docs list an engine's methods under its class, and scripts call them on an engine.
    rows = [row.replace("deepspeed.DeepSpeedEngine.", "engine.") for row in rows]
    names = [row.split("\t")[0].partition(".") for row in rows]
    absent = []
    for name in [name for top, _, name in names if top == "deepspeed"]:
        try:
            by_attributes(deepspeed, name)
        except AttributeError:
            absent.append(name)
        else:
            assert by_attributes(anyzero, name) is not None
    assert not absent
    members = [name for top, _, name in names if top == "engine"]
    for name, refusal in run_ranks(1, refusals_of_an_engine, members)[0].items():
        assert f"has not built DeepSpeed's engine.{name}. " in refusal


def refusals_of_an_engine(names):
    engine, refusals = Recipe().new_engine(3), {}
    for name in names:
        try:
            getattr(engine, name)
        except AttributeError as error:
            refusals[name] = str(error)
    return refusals


def test_the_refusals_name_the_feature(deepspeed):
    with pytest.raises(AnyzeroError, match="Sparse attention"):
        deepspeed.ops.sparse_attention.SparseSelfAttention()
    with pytest.raises(AnyzeroError, match="fused transformer layer"):
        deepspeed.DeepSpeedTransformerLayer(None)
    with pytest.raises(AttributeError, match="fused transformer layer"):
        deepspeed.DeepSpeedTransformerConfig.from_dict({})


def test_an_unknown_name_is_missing_in_the_usual_ways(deepspeed):
    for top in (anyzero, deepspeed):
        assert find_spec(f"{top.__name__}.nebula") is None
        with pytest.raises(AttributeError, match=r"ZenFlowCPUAdam.*not built"):
            _ = top.ops.adam.ZenFlowCPUAdam
        with pytest.raises(ImportError, match="nothing"):
            exec(f"from {top.__name__}.utils import nothing")
    assert find_spec("deepspeed.zero.flat") is None  # anyzero's private modules


def test_it_will_not_stand_in_once_deepspeed_itself_is_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", torch)
    with pytest.raises(AnyzeroError, match="anyzero as-deepspeed"):
        stand_in_here()
