"""Give a model its weights, in their dtype and their place: whole, sharded or split."""

from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from anyzero._torch_private import apply_to_tensors
from anyzero.checkpoint.export.lazy import Lazy
from anyzero.checkpoint.export.state_dict import byte_count
from anyzero.checkpoint.failures import failing_together
from anyzero.checkpoint.weights.matching import Match, match_weights
from anyzero.checkpoint.weights.sources import open_weights
from anyzero.comm import init_distributed
from anyzero.config import parse_config
from anyzero.config.inference_schema import InferenceConfig
from anyzero.engine.inference.dtypes import casts_for
from anyzero.engine.inference.quantising import choose_weights, quantise
from anyzero.engine.inference.splitting import ModelSplit
from anyzero.engine.initialization import initialize, meta
from anyzero.engine.initialization.meshes import shape_of_mesh
from anyzero.engine.initialization.split_record import record_of
from anyzero.engine.initialization.splitting import plan_splits
from anyzero.errors import ConfigError
from anyzero.hal.accelerator import get_accelerator, get_host_accelerator
from anyzero.mesh.coordinator import Coordinator
from anyzero.zero import owners
from anyzero.zero.agreement.joining import meet_earlier_engines
from anyzero.zero.early_shard import early_shard_of
from anyzero.zero.init.context import finish_construction
from anyzero.zero.params.placeholder import make_placeholder
from anyzero.zero.plan.storage import Formats
from anyzero.zero.sharded_param import sharded_param_of

_WORTH_RETURNING = 1 << 22  # bytes


@torch.no_grad()
def place_whole(model: nn.Module, config: InferenceConfig) -> None:
    """Each rank has a model of its own, so this makes no collective and needs no process group."""
    parse_config(_training_config(config))  # which warns of an offload that needs stage 3
    for name, parameter in model.named_parameters():
        if early_shard_of(parameter):
            raise ConfigError(
                f"{name} was sharded by zero.Init, as from_pretrained does while an "
                'HfDeepSpeedConfig has stage 3. Pass zero={"stage": 3}, with any offload_param.'
            )
    device = "cpu" if config.keep_module_on_host else get_accelerator().current_device_name()
    choose = (
        partial(choose_weights, model, config.quant.weight) if config.quantises_weights else dict
    )
    choose()  # so that a refusal comes before the cast, which may tie or replace weights
    match = _check_and_cast(model, config)
    _load(model, match, device, but_not=(), formats=choose())
    if not (config.keep_module_on_host or any(map(sharded_param_of, model.parameters()))):
        nn.Module.to(model, device)  # transformers' own `to` refuses a quantised model


@torch.inference_mode(False)
@torch.no_grad()
def place_sharded(model: nn.Module, config: InferenceConfig) -> None:
    """Weights on the meta device go from their files to their shards, a unit at a time."""
    init_distributed()
    meet_earlier_engines(None, "init_inference()")
    coordinator = Coordinator.of()
    finish_construction(model)
    with coordinator.failing_together():
        match = _check_and_cast(model, config)
        unread = {p: name for name, p in model.named_parameters() if p.is_meta}
        _load(model, match, "cpu", but_not=unread, formats={})
    coordinator.require_same(list(unread.values()), "Build the model on the meta device on all.")
    in_files = {p: _InFile(name, match.tensors[name], coordinator) for p, name in unread.items()}
    with _standing_in(model, in_files):
        initialize(model=model, config=_training_config(config))


@torch.inference_mode(False)
@torch.no_grad()
def place_split(model: nn.Module, config: InferenceConfig, split: ModelSplit) -> None:
    """Each rank reads or keeps only its boxes."""
    init_distributed()
    meet_earlier_engines(None, "init_inference()")
    finish_construction(model)
    coordinator = Coordinator.of()
    training = _training_config(config) | split.sections
    with coordinator.failing_together():
        settings = parse_config(training)
    shape = shape_of_mesh(None, settings, None, coordinator)
    with coordinator.failing_together():
        if split.sections:  # a model that cannot be split must not have been cast
            plan_splits(model, settings, shape, coordinator.rank, None)
        match = _check_and_cast(model, config)
    engine = initialize(model=model, config=training, mpu=split.mpu, checkpoint=match)[0]
    if record := record_of(model):
        record.engine = engine


def _training_config(config: InferenceConfig) -> dict[str, Any]:
    """It names no precision, so each tensor keeps the dtype that it has been cast to."""
    zero = config.zero.model_dump(exclude_unset=True)
    training = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    if config.quantises_weights:
        training["weight_quantization"] = config.quant.weight.model_dump()
    return training


def _check_and_cast(model: nn.Module, config: InferenceConfig) -> Match:
    """Whatever is refused is refused before a weight has changed."""
    match, places = Match({}, {}), config.checkpoint_config
    checkpoint = places.checkpoint_dir if config.checkpoint is None else config.checkpoint
    if checkpoint is not None:
        saved = open_weights(checkpoint, config.base_dir or places.base_dir or "")
        meta.restore_unsaved(model)
        match = match_weights(model, saved)
    meta.refuse_unfilled(model, match.tensors)
    casts = casts_for(model, config)
    for name, parameter in model.named_parameters():
        if sharded_param_of(parameter) and (parameter in casts or checkpoint is not None):
            raise ConfigError(
                f"{name} belongs to an engine, so init_inference can neither cast nor load it. "
                f"Pass dtype={parameter.dtype} and no checkpoint, or pass another model."
            )
    if casts:
        apply_to_tensors(model, lambda tensor: tensor.to(casts.get(tensor, tensor.dtype)))
    return match


def _load(
    model: nn.Module, match: Match, device: str, but_not: Container[torch.Tensor], formats: Formats
) -> None:
    """One tensor at a time, each encoded at once. Those on the meta device are made on `device`."""
    tensors, made = meta.named_tensors(model), {}
    for tensor, saved in {tensors[name]: lazy for name, lazy in match.tensors.items()}.items():
        if tensor in but_not:
            continue
        if owner := owners.owner_of(tensor):
            owner.overwrite(_read(saved).to(tensor.dtype))
        elif tensor.is_meta:
            values = torch.empty_like(tensor, device=device).copy_(_read(saved))
            made[tensor] = meta.in_place_of(tensor, values)
        else:
            tensor.copy_(_read(saved))
        if format := formats.pop(tensor, None):
            quantise({made.get(tensor, tensor): format})
    quantise(formats)
    meta.replace_tensors(model, made)
    meta.load_other_entries(model, match)


def _read(saved: Lazy) -> torch.Tensor:
    # The heap would keep the holes that earlier ones left.
    if byte_count(saved) >= _WORTH_RETURNING:
        get_host_accelerator().empty_cache()
    return saved.contiguous()


@dataclass(frozen=True)
class _InFile:
    """The owner of a parameter whose values are still in a checkpoint.

    It lasts only until `initialize` has read them, and has only what that asks of a `ParamOwner`.
    """

    name: str
    saved: Lazy
    coordinator: Coordinator
    is_running: bool = False

    @property
    def shape(self) -> torch.Size:
        return self.saved.shape

    def unshard_if_running(self) -> bool:
        return False

    def note_alias(self, alias: torch.Tensor) -> None: ...

    def move_into(self, whole: torch.Tensor) -> None:
        """Only rank 0 reads them, since every flat starts from that rank's values. Collective."""
        with failing_together(self.coordinator):
            if self.coordinator.rank == 0:
                whole.copy_(_read(self.saved))


@contextmanager
def _standing_in(model: nn.Module, in_files: Mapping[nn.Parameter, _InFile]) -> Iterator[None]:
    """Put placeholders in the place of meta parameters. If the body fails, those come back."""
    stand_ins: dict[torch.Tensor, Any] = {}
    for parameter, owner in in_files.items():
        empty = torch.empty(0, dtype=parameter.dtype, device="cpu")
        stand_ins[parameter] = meta.in_place_of(parameter, empty)
        owners.register(stand_ins[parameter], partial(cast, owners.ParamOwner, owner))
        make_placeholder(stand_ins[parameter], empty)
    meta.replace_tensors(model, stand_ins)
    try:
        yield
    except BaseException:
        meta.replace_tensors(model, {new: old for old, new in stand_ins.items()})
        raise
