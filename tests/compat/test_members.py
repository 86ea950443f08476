"""DeepSpeed's other members of the engine and its optimizer, and its config objects."""

import copy
import csv
import gc
import math
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyzero as deepspeed
from anyzero.compat.members import GETTERS, NEVER_ON
from anyzero.errors import ConfigError
from anyzero.monitor.monitor import MonitorMaster
from anyzero.runtime.zero.config import DeepSpeedZeroConfig
from anyzero.runtime.zero.offload_config import OffloadDeviceEnum, OffloadStateTypeEnum
from anyzero.runtime.zero.offload_states import get_state_devices
from tests.support.parity import Recipe, run_steps
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

CONFIG = {
    "train_batch_size": 8,
    "gradient_accumulation_steps": 2,
    "steps_per_print": 10,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.5, "betas": [0.8, 0.9]}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5}},
    "fp16": {"enabled": True, "initial_scale_power": 4},
    "zero_optimization": {
        "stage": 3,
        "stage3_max_live_parameters": 2e6,
        "contiguous_gradients": False,
        "offload_optimizer": {"device": OffloadDeviceEnum.cpu},
    },
}


def new_engine(model=None, **arguments):
    return deepspeed.initialize(model=model or nn.Linear(2, 2), config=CONFIG, **arguments)[0]


def getters_give_the_config_or_deepspeeds_default():
    engine = new_engine()
    expected = {
        "steps_per_print": 10,
        "wall_clock_breakdown": False,
        "optimizer_name": "adamw",
        "optimizer_params": CONFIG["optimizer"]["params"],
        "scheduler_name": "WarmupLR",
        "zero_max_live_parameters": 2_000_000,
        "zero_reduce_bucket_size": 500_000_000,
        "zero_contiguous_gradients": False,
        "zero_reduce_scatter": True,
        "zero_overlap_comm": True,
        "zero_offload_param": None,
        "zero_cpu_offload": True,
        "zero_nvme_offload_optimizer": False,
        "zero_optimization_partition_weights": True,
        "dynamic_loss_scale": True,
        "get_data_types": (torch.float16, torch.float32),
        "get_data_parallel_rank": dist.get_rank(),
    }
    assert repr({name: getattr(engine, name)() for name in expected}) == repr(expected)
    unset = {name for name in GETTERS if getattr(engine, name)() is None}
    assert unset == {
        "flops_profiler_output_file",
        "log_level",
        "torch_autocast_dtype",
        "zero_offload_param",
    }
    assert not any(getattr(engine, name)() for name in NEVER_ON)
    assert engine.zero_offload_optimizer().device == OffloadDeviceEnum.cpu
    assert [tuple(betas) for betas in engine.get_mom()] == [(0.8, 0.9)]
    assert engine.optimizer.cur_scale == engine.optimizer.loss_scaler.cur_scale == 16
    assert engine.data_parallel_group is dist.group.WORLD
    engine.set_train_batch_size(12)
    assert (engine._config.train_batch_size, engine._config.gradient_accumulation_steps) == (12, 3)

    model = nn.Linear(2, 2)
    given = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    engine = new_engine(model, optimizer=given)
    assert (engine.optimizer_name(), engine.get_mom()) == ("SGD", [0.5])
    assert engine.basic_optimizer is given


def what_is_lacking_is_absent_and_is_not_blamed_on_the_model():
    model = nn.Linear(2, 2)
    model.loss_scale = "the model's own"
    engine = new_engine(model)
    assert engine.loss_scale == "the model's own"
    for owner, name, message in [
        (engine, "get_compile_time", "not built DeepSpeed's engine.get_compile_time. DeepCompile"),
        (engine, "_configure_optimizer", "anyzero's engine has no attribute '_configure_optim"),
        (engine.optimizer, "fp16_groups", "not built DeepSpeed's optimizer.fp16_groups. Read"),
        (engine.optimizer, "ipg_buckets", "anyzero's optimizer has no attribute 'ipg_buckets'"),
    ]:
        assert not hasattr(owner, name)
        with pytest.raises(AttributeError, match=message) as caught:
            getattr(owner, name)
        assert "Linear" not in str(caught.value)
    assert copy.copy(engine).module is model


def an_engine_on_a_mesh_gives_its_groups():
    config = {"train_micro_batch_size_per_gpu": 1}
    engine = deepspeed.initialize(model=nn.Linear(2, 2), config=config, mesh={"sp": 2})[0]
    assert engine.mp_world_size == 2
    assert dist.get_process_group_ranks(engine.data_parallel_group) == [dist.get_rank()]
    assert (
        engine.get_sequence_parallel_group() is engine.seq_data_parallel_group is dist.group.WORLD
    )


def the_timer_counts_epochs_and_samples_and_does_not_keep_the_engine():
    engine = Recipe().new_engine(1)
    engine.tput_timer.update_epoch_count()
    timer = engine.tput_timer
    with mock.patch("anyzero.engine.monitor.monitor.perf_counter", side_effect=[1, 50, 51, 54]):
        run_steps(engine, range(2))
        assert timer.avg_samples_per_sec() == -math.inf
        run_steps(engine, range(2))
    assert timer.epoch_count == 1
    assert timer.avg_samples_per_sec() == 2 * engine.train_batch_size() / 4
    reference = weakref.ref(engine)
    del engine
    gc.collect()
    assert reference() is None


def a_scripts_events_reach_the_monitors_once(folder):
    section = {"enabled": True, "output_path": folder, "job_name": "run"}
    engine = Recipe(extra_config={"csv_monitor": section}).new_engine(0)
    assert engine.monitor.enabled and not new_engine().monitor.enabled
    engine.monitor.write_events([("Eval/loss", torch.tensor(0.5), 3)])
    config = deepspeed.DeepSpeedConfig(engine.config)
    MonitorMaster(config.monitor_config).write_events([("Eval/loss", 0.25, 4)])
    dist.barrier()
    with (folder / "run" / "Eval_loss.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [["step", "loss"], ["3", "0.5"], ["4", "0.25"]]
    assert (config.world_size, config.train_batch_size) == (2, engine.train_batch_size())


def test_on_two_ranks(subtests, tmp_path):
    scenarios = [
        getters_give_the_config_or_deepspeeds_default,
        what_is_lacking_is_absent_and_is_not_blamed_on_the_model,
        an_engine_on_a_mesh_gives_its_groups,
        the_timer_counts_epochs_and_samples_and_does_not_keep_the_engine,
        partial(a_scripts_events_reach_the_monitors_once, tmp_path),
    ]
    run_scenarios(subtests, partial(run_on, "gloo", 2), scenarios)


def devices_around_an_offload():
    engine = Recipe(optimizer=lambda model: torch.optim.Adam(model.parameters())).new_engine(3)
    run_steps(engine, [0])
    states = OffloadStateTypeEnum.optim_states, OffloadStateTypeEnum.lp_params

    def devices():
        return [{device.type for device in get_state_devices(engine, state)} for state in states]

    assert devices() == [{"sim"}, {"sim"}]
    engine.offload_states(include=states[:1], device=OffloadDeviceEnum.cpu)
    assert devices() == [{"cpu"}, {"sim"}]
    engine.reload_states()
    assert devices() == [{"sim"}, {"sim"}]


def test_the_enums_move_state_and_its_devices_can_be_read():
    run_on("sim", 1, devices_around_an_offload)


def test_a_config_object_validates_works_out_the_batch_and_cannot_be_changed(capsys):
    mpu = mock.Mock(**{"get_data_parallel_world_size.return_value": 4})
    config = deepspeed.DeepSpeedConfig(CONFIG | {"comet": {"api_key": "secret"}}, mpu)
    assert (config.train_micro_batch_size_per_gpu, config.world_size) == (1, 4)
    assert (config.zero_enabled, config.zero_optimization_stage) == (True, 3)
    assert (config.fp16_enabled, config.gradient_clipping) == (True, 1)
    assert config.zero_config.offload_optimizer.buffer_count == 4
    config.print("Mine")
    printed = capsys.readouterr().out
    assert "'train_batch_size': 8" in printed and "secret" not in printed
    assert copy.deepcopy(config).scheduler_name == "WarmupLR"
    with pytest.raises(AttributeError, match="read-only"):
        config.gradient_clipping = 0
    with pytest.raises(AttributeError, match="not built"):
        _ = config.nebula_config
    with pytest.raises(ConfigError, match="batch sizes disagree"):
        deepspeed.DeepSpeedConfig(CONFIG | {"train_batch_size": 7})


def test_a_section_takes_old_names_and_refuses_bad_values():
    zero = DeepSpeedZeroConfig(stage=2, cpu_offload=True, stage3_prefetch_bucket_size=1.5e3)
    assert (zero.offload_optimizer.device, zero.offload_param) == ("cpu", None)
    assert (zero.prefetch_bucket_size, zero.overlap_comm) == (1500, False)
    with pytest.raises(ConfigError, match="stage is 4"):
        DeepSpeedZeroConfig(stage=4)
