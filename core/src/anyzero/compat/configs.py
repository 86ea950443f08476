"""DeepSpeed's config objects, as read-only views of a validated config.

A class's attributes are DeepSpeed's defaults, for the keys that have none here.
"""

import math
import sys
from collections.abc import Mapping
from operator import attrgetter
from pprint import pformat
from typing import Any, ClassVar, NoReturn, TypeVar

import torch.distributed as dist

from anyzero.config import (
    BatchSizes,
    Config,
    ConfigSource,
    monitor_schema,
    parse_config,
    read_config,
    schema,
    validate,
    zero_schema,
)
from anyzero.config.section import Section
from anyzero.zero.plan.policy import DTYPES

_ViewT = TypeVar("_ViewT", bound="_View")
_MONITORS = ("comet", "csv_monitor", "tensorboard", "wandb")
_DEEPSPEEDS_OPTIMIZERS = (
    "adagrad adam adamw lamb lion muadam muadamw muon musgd onebitadam onebitlamb zerooneadam"
).split()


class _ReadOnly:
    """An object that refuses changes, since no engine would follow them."""

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(
            f"{type(self).__name__}.{name} is read-only. Change the config before initialize."
        )


class _View(_ReadOnly):
    """One section of a config, with its keys as attributes."""

    _schema: ClassVar[type[Section]]
    _section: Any

    def __init__(self, **keys: Any) -> None:
        self._show(validate(self._schema, keys))

    @classmethod
    def _of(cls: type[_ViewT], section: Section) -> _ViewT:
        view = cls.__new__(cls)
        view._show(section)
        return view

    def _show(self, section: Section) -> None:
        vars(self)["_section"] = section
        for name, value in self._values(section).items():
            default = getattr(type(self), name, None)
            if value is None:
                value = default
            elif type(default) is int:  # sizes are written as 5e8, and may be infinite
                value = int(min(value, sys.maxsize))
            vars(self)[name] = value

    def _values(self, section: Any) -> dict[str, Any]:
        return {name: getattr(section, name) for name in type(section).model_fields}

    def __repr__(self) -> str:
        keys = (f"{name}={value!r}" for name, value in vars(self).items() if name != "_section")
        return f"{type(self).__name__}({', '.join(keys)})"


class DeepSpeedZeroOffloadParamConfig(_View):
    """The `offload_param` section."""

    _schema = zero_schema.ParameterOffload

    buffer_count = 5
    buffer_size = 10**8
    max_in_cpu = 10**9


class DeepSpeedZeroOffloadOptimizerConfig(_View):
    """The `offload_optimizer` section."""

    _schema = zero_schema.OptimizerOffload

    buffer_count = 4
    cpuadam_cores_perc = 0.8
    fast_init = pipeline_read = pipeline_write = super_offload = False


class DeepSpeedZeroConfig(_View):
    """The `zero_optimization` section. An offload section that has no effect is `None`."""

    _schema = zero_schema.Zero

    allgather_bucket_size = reduce_bucket_size = 5 * 10**8
    max_live_parameters = max_reuse_distance = sub_group_size = 10**9
    model_persistence_threshold = sys.maxsize
    module_granularity_threshold = 0
    param_persistence_threshold = 10**5
    prefetch_bucket_size = 5 * 10**7
    allgather_partitions = contiguous_gradients = reduce_scatter = True
    ignore_unused_parameters = load_from_fp32_weights = use_multi_rank_bucket_allreduce = True
    elastic_checkpoint = legacy_stage1 = round_robin_gradients = False

    def _values(self, section: Any) -> dict[str, Any]:
        config, values = Config(zero_optimization=section), super()._values(section)
        for name, view, offload in (
            ("offload_optimizer", DeepSpeedZeroOffloadOptimizerConfig, config.optimizer_offload),
            ("offload_param", DeepSpeedZeroOffloadParamConfig, config.parameter_offload),
        ):
            values[name] = view._of(offload) if offload.model_fields_set else None
        if section.overlap_comm is None:
            values["overlap_comm"] = section.stage == 3
        return values


class TensorBoardConfig(_View):
    """The `tensorboard` section."""

    _schema = monitor_schema.FileMonitor


class CSVConfig(_View):
    """The `csv_monitor` section."""

    _schema = monitor_schema.FileMonitor


class WandbConfig(_View):
    """The `wandb` section."""

    _schema = monitor_schema.Wandb


class CometConfig(_View):
    """The `comet` section."""

    _schema = monitor_schema.Comet


class DeepSpeedMonitorConfig(_View):
    """The monitors' sections, and whether any is `enabled`."""

    _schema = Config

    enabled = False

    def _values(self, section: Any) -> dict[str, Any]:
        monitors = {key: getattr(section, key) for key in _MONITORS}
        return monitors | {"enabled": any(monitor.enabled for monitor in monitors.values())}


# DeepSpeedConfig's attributes that our config has under another name.
_RENAMED = {
    "activation_checkpointing_config": "activation_checkpointing",
    "bfloat16_config": "bf16",
    "bfloat16_enabled": "bf16.enabled",
    "buffer_dtype": "data_types.buffer_dtype",
    "float16_config": "fp16",
    "flops_profiler_config": "flops_profiler",
    "fp16_enabled": "fp16.enabled",
    "grad_accum_dtype": "grad_accum_dtype",  # which is no key, but what takes effect
    "load_universal_checkpoint": "checkpoint.load_universal",
    "param_dtype": "data_types.param_dtype",
    "scheduler_name": "scheduler.type",
    "torch_autocast_enabled": "torch_autocast.enabled",
    "use_node_local_storage": "checkpoint.use_node_local_storage",
    "zero_optimization_stage": "zero_optimization.stage",
}
_DEFAULTS = {
    "dump_state": False,
    "gradient_predivide_factor": 1.0,
    "load_universal_checkpoint": False,
    "memory_breakdown": False,
    "prescale_gradients": False,
    "zero_allow_untested_optimizer": False,
    "zero_force_ds_cpu_optimizer": True,
}


class DeepSpeedConfig(_ReadOnly):
    """A config, validated and with its batch sizes worked out. Top-level keys are attributes."""

    _param_dict: dict[str, Any]
    _settings: Config

    def __init__(self, config: ConfigSource, mpu: Any = None, mesh_device: Any = None) -> None:
        document = read_config(config)
        settings = parse_config(document)
        world = dist.get_world_size() if dist.is_initialized() else 1
        if hasattr(mpu, "get_data_parallel_world_size"):
            ranks = mpu.get_data_parallel_world_size()
        elif mpu is not None:
            ranks = world // mpu.get_sequence_parallel_world_size()
        elif mesh_device is not None:
            ranks = mesh_device["data_parallel"].size()
        else:
            sizes = (size for axis, size in settings.parallel_sizes.items() if axis != "ep")
            ranks = max(world // math.prod(sizes), 1)
        self._show(
            document, settings, BatchSizes.resolve(settings, ranks, settings.has_resumable_loader)
        )

    @classmethod
    def _of(
        cls, document: dict[str, Any], settings: Config, sizes: BatchSizes
    ) -> "DeepSpeedConfig":
        view = cls.__new__(cls)
        view._show(document, settings, sizes)
        return view

    def _show(self, document: dict[str, Any], settings: Config, sizes: BatchSizes) -> None:
        vars(self).update(
            _param_dict=document,
            _settings=settings,
            global_rank=dist.get_rank() if dist.is_initialized() else 0,
            world_size=sizes.ranks,
            train_batch_size=sizes.total,
            train_micro_batch_size_per_gpu=sizes.micro,
            gradient_accumulation_steps=sizes.accumulation_steps,
        )

    @property
    def zero_config(self) -> DeepSpeedZeroConfig:
        return DeepSpeedZeroConfig._of(self._settings.zero_optimization)

    @property
    def zero_enabled(self) -> bool:
        return self._settings.zero_optimization.stage > 0

    @property
    def monitor_config(self) -> DeepSpeedMonitorConfig:
        return DeepSpeedMonitorConfig._of(self._settings)

    @property
    def optimizer_name(self) -> str | None:
        name = self._settings.optimizer.type
        return name.lower() if name and name.lower() in _DEEPSPEEDS_OPTIMIZERS else name

    @property
    def optimizer_params(self) -> dict[str, Any] | None:
        return _params_of(self._settings.optimizer)

    @property
    def scheduler_params(self) -> dict[str, Any] | None:
        return _params_of(self._settings.scheduler)

    @property
    def steps_per_print(self) -> float | None:
        steps = self._settings.steps_per_print
        return int(steps) if steps is not None and steps.is_integer() else steps

    @property
    def communication_data_type(self) -> Any:
        return DTYPES.get(self._settings.communication_data_type or "")

    @property
    def torch_autocast_dtype(self) -> Any:
        return DTYPES.get(self._settings.torch_autocast.dtype or "")

    def print(self, name: str) -> None:
        """Print the keys that were given, under a heading."""
        given = self._settings.model_dump(exclude_unset=True)
        print(f"{name}:\n{pformat(given, sort_dicts=False)}")

    def __getattr__(self, name: str) -> Any:
        if name not in _RENAMED and name not in Config.model_fields:
            raise AttributeError(
                f"anyzero's DeepSpeedConfig has no {name!r}. If DeepSpeed's has it, it is not "
                "built: read the key from the config's dict."
            )
        value = attrgetter(_RENAMED.get(name, name))(self._settings)
        return _DEFAULTS.get(name) if value is None else value


def _params_of(section: schema.Named) -> dict[str, Any] | None:
    return section.params if "params" in section.model_fields_set else None


def get_gradient_clipping(param_dict: Mapping[str, Any]) -> float:
    return validate(Config, param_dict).gradient_clipping
