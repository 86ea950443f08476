import importlib
from types import SimpleNamespace

import pytest
import torch

import anyzero
from anyzero.accelerator import Accelerator, get_host_accelerator
from anyzero.ops import AdamOp
from tests.support.ranks import run_alone


@pytest.fixture
def cpu():
    return get_host_accelerator()


def test_it_answers_to_every_name_that_deepspeeds_does(cpu, shared):
    names = (shared / "reference" / "accelerator-members.txt").read_text().split()
    assert len(names) > 70
    assert [name for name in names if not callable(getattr(cpu, name, None))] == []


@pytest.mark.parametrize("name", ["AdamBuilder", "FusedAdamBuilder", "CPUAdamBuilder"])
def test_builders_load_native_ops_under_deepspeeds_names(cpu, name):
    builder = cpu.create_op_builder(name)
    assert builder.is_compatible()
    assert isinstance(builder.load(), AdamOp)
    assert type(builder) is importlib.import_module(cpu.op_builder_dir()).AdamBuilder


@pytest.mark.parametrize("name", ["FusedLambBuilder", "OpBuilder", "ops", "NativeAdam", ""])
def test_an_unknown_builder_is_none(cpu, name):
    assert cpu.create_op_builder(name) is None


def test_the_cmake_driver_finds_its_sources(cpu):
    assert (cpu.build_extension().source_dir / "CMakeLists.txt").is_file()


def test_the_base_class_works_over_a_vendors_module():
    module = SimpleNamespace(current_device=lambda: 3, mem_get_info=lambda index: (5 + index, 9))
    accelerator = Accelerator("cuda", module)
    assert accelerator.current_device_name() == "cuda:3"
    assert accelerator.device(1) == torch.device("cuda", 1)
    assert (accelerator.available_memory(1), accelerator.total_memory(1)) == (6, 9)
    assert not accelerator.create_op_builder("FusedAdamBuilder").is_compatible()


def test_old_tensor_constructors_take_data_or_a_shape(cpu):
    assert torch.equal(cpu.LongTensor([2, 3]), torch.tensor([2, 3]))
    assert cpu.HalfTensor(2, 3).shape == (2, 3)
    assert cpu.ByteTensor().shape == (0,)


def selected_name():
    assert anyzero.get_accelerator() is get_host_accelerator()
    return anyzero.get_accelerator().device_name()


def test_the_cpu_backend_is_found_as_a_plugin():
    assert run_alone(selected_name, env={"DS_ACCELERATOR": " CPU\n"}) == "cpu"
