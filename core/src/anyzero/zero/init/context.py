"""`zero.Init`: build a model that is larger than one rank's memory."""

from contextlib import ContextDecorator
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from anyzero.comm import Group, init_distributed
from anyzero.config import Config, ConfigSource, parse_config, read_config
from anyzero.config.zero_schema import Offload
from anyzero.errors import ConfigError
from anyzero.hal.accelerator import get_accelerator
from anyzero.mesh.axes import MeshShape
from anyzero.mesh.coordinator import Coordinator
from anyzero.mesh.mesh import Mesh
from anyzero.mesh.mpu import sharding_group_of_mpu
from anyzero.zero.agreement.joining import agreement_of, meet_earlier_engines
from anyzero.zero.attributes import intercept_attributes
from anyzero.zero.early_shard import early_shard_of
from anyzero.zero.init.construction import Construction
from anyzero.zero.init.pretrained import adapt_from_pretrained
from anyzero.zero.init.quantised_load import QuantisedLoad
from anyzero.zero.offload.folders import check_folder
from anyzero.zero.plan.storage import format_of_grouping
from anyzero.zero.quantised import bitsandbytes, transformers
from anyzero.zero.transport import Transport


class Init(ContextDecorator):
    """Shard each parameter of the modules that are built inside it. Every rank must enter it.

    The weights are those that plain construction gives on rank 0. `dtype` casts them at the end.
    The shards go where the config's `offload_param`, or `remote_device`, says.
    Given a `module` that is already built, it shards that at once. A model that splits itself
    is sharded over the data ranks of its `mpu`.
    """

    _active: ClassVar[list[Construction | None]] = []

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: Group = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: ConfigSource | None = None,
        config: ConfigSource | None = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
    ) -> None:
        if mpu is not None and data_parallel_group is None and enabled:
            data_parallel_group = sharding_group_of_mpu(mpu)
        self._group, self._enabled, self._dtype = data_parallel_group, enabled, dtype
        self._config = config if config_dict_or_path is None else config_dict_or_path
        self._remote_device = str(remote_device)
        if module is not None and enabled:
            with self:
                for inner in module.modules():
                    next(filter(None, self._active)).adopt_all(inner)

    def __enter__(self) -> None:
        is_outermost = self._enabled and not any(self._active)
        self._active.append(self._begin() if is_outermost else None)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if construction := self._active.pop():
            construction.end(failed=kind is not None)
        elif self._enabled and kind is None:  # an inner block leaves its last module sharded too
            next(filter(None, self._active)).close_idle()

    def _begin(self) -> Construction:
        shard_quantised_loads()
        adapt_from_pretrained(_current_construction)
        construction = self._new_construction()
        construction.begin()
        return construction

    def _new_construction(self) -> Construction:
        init_distributed()
        meet_earlier_engines(self._group, "zero.Init()")
        coordinator = Coordinator.of(self._group)
        with coordinator.failing_together():
            config = Config() if self._config is None else parse_config(read_config(self._config))
            offload = self._offload(config)
        mesh = Mesh(MeshShape.data_parallel(coordinator.size), self._group)
        agreement = agreement_of(self._group, config.ranks_may_diverge)
        transport = Transport(get_accelerator(), mesh, agreement)
        intercept_attributes()
        section = config.weight_quantization
        keys = section.quantized_initialization if section.enabled else None
        format = format_of_grouping(keys) if keys else None
        return Construction(transport, offload, self._dtype, format)

    def _offload(self, config: Config) -> Offload:
        offload = config.parameter_offload
        if self._remote_device == "cpu" and not offload.enabled:
            return offload.model_copy(update={"device": "cpu"})
        if "nvme" in (self._remote_device, offload.device):
            if offload.nvme_path is None:
                raise ConfigError(
                    "remote_device='nvme' needs a config with offload_param.nvme_path."
                )
            check_folder("zero_optimization.offload_param", Path(offload.nvme_path), 0)
        return offload


def finish_construction(model: nn.Module) -> None:
    """Take the model to be complete, even inside `zero.Init`. Collective."""
    prepare = get_accelerator().prepare_parameter
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            prepare(module, name, parameter)
    for construction in filter(None, Init._active):
        construction.finish(model)
    for module in model.modules():
        _quantise_if_sharded(module)


def shard_quantised_loads() -> None:
    """From now on, shard transformers' quantised models as they load, where any other would be."""
    transformers.follow_loads(_begin_load)


def _current_construction() -> Construction | None:
    return next(filter(None, Init._active), None)


def _begin_load(model: nn.Module, name: str, config: ConfigSource | None) -> QuantisedLoad | None:
    if construction := _current_construction():
        return QuantisedLoad(model, name, construction)
    if config is None or Init._active:  # then every block that it is in is disabled
        return None
    return QuantisedLoad(model, name, Init(config=config)._new_construction)


def _quantise_if_sharded(layer: nn.Module) -> None:
    """bitsandbytes quantises a weight as it is first moved, which a sharded one has put off."""
    weight = bitsandbytes.quantised_weight(layer)
    if weight is None or not (shard := early_shard_of(weight)) or shard.summons:
        return
    bitsandbytes.take_over(layer, weight, shards_scales=True)
    if not weight.is_packed:
        shard.transport.meet(f"the quantising of {shard.name}")
        shard.unshard()
        weight.quantise(shard.transport.device)
        bitsandbytes.take_over(layer, weight, shards_scales=True)
        shard.shard()
        shard.shard_beside(weight.scales()[0], f"{shard.name}'s scales")
