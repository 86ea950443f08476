"""Which frozen weights are kept encoded, and which are sharded or offloaded whatever the stage."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from anyzero.config.weight_schema import Grouping, QuantisedWeights
from anyzero.errors import ConfigError, warn
from anyzero.hal.ops.checks import FLOATS
from anyzero.hal.ops.codec import ELEMENTS, BlockFormat
from anyzero.zero.format_mark import marked_format
from anyzero.zero.offload.places import Place
from anyzero.zero.owners import shape_of
from anyzero.zero.plan.policy import Policy
from anyzero.zero.plan.precision import needing_all_digits
from anyzero.zero.plan.sizes import Sizes

Formats = dict[torch.Tensor, BlockFormat]

_PLACEMENT = "_weight_placement"


class Storage(NamedTuple):
    """How a weight is kept between its uses, beyond what the stage says."""

    format: BlockFormat | None = None
    is_sharded: bool = False
    is_offloaded: bool = False

    @property
    def alignment(self) -> int:
        """In elements. A record has a multiple of 4 bytes, so four are aligned as any flat is."""
        return 4 * self.format.block_size if self.format else 1

    def place(self, policy: Policy) -> Place:
        is_moved = self.is_offloaded and policy.weights_place is Place.DEVICE
        return Place.HOST if is_moved and not policy.device_is_host else policy.weights_place


def place_weight(layer: nn.Module, *, is_sharded: bool, offload_ratio: float) -> None:
    """Ask engines to shard the layer's frozen weight, and to offload that share of such weights."""
    vars(layer)[_PLACEMENT] = is_sharded, offload_ratio


def plan_storage(
    model: nn.Module, trainable: Collection[torch.Tensor], policy: Policy, sizes: Sizes
) -> dict[torch.Tensor, Storage]:
    """The weights that are not kept as they are used. Each needs a unit, at any stage."""
    formats = _of_frozen_weights(model, trainable, policy, sizes)
    formats |= {p: f for p in model.parameters() if (f := marked_format(p)) and p not in trainable}
    if (section := policy.config.weight_quantization).enabled:
        formats |= formats_of_layers(model, section, but_not=trainable)
    storage = {parameter: Storage(format) for parameter, format in formats.items()}
    for weight, is_offloaded in _placed(model, trainable, policy, sizes):
        storage[weight] = Storage(formats.get(weight), True, is_offloaded)
    return storage


def weight_format(element: str, block_size: int | None = None) -> BlockFormat:
    """Unless a size is given, coarser codes get smaller blocks."""
    return BlockFormat(element, block_size or (64 if ELEMENTS[element].bits < 8 else 128))


def format_of_grouping(keys: Mapping[str, object]) -> BlockFormat:
    grouping = Grouping.model_validate(keys)
    if not grouping.symmetric:  # DeepSpeed takes no other value, so all its users' configs have it
        warn(
            "The config has symmetric: false, but the weights get symmetric codes, with a scale "
            "for each group and no offset. A smaller group_size makes up for that."
        )
    return weight_format(f"int{grouping.num_bits}", grouping.group_size)


def formats_of_layers(
    model: nn.Module, section: QuantisedWeights, but_not: Collection[torch.Tensor] = ()
) -> Formats:
    """The weights that an inference config chooses."""
    if section.q_type != "symmetric":
        raise ConfigError("Asymmetric codes are not built. Leave q_type out.")
    if section.q_groups != 1:
        raise ConfigError(
            "Groups have a size here and not a number. Leave q_groups out, and give "
            "post_init_quant or quantized_initialization a group_size."
        )
    exact = _never_encoded(model).union(but_not)
    weights = [(name, p) for name, p in _weights_of_layers(model) if p not in exact]
    formats: Formats = {}
    if keys := section.quantized_initialization:
        formats = dict.fromkeys((p for _, p in weights), format_of_grouping(keys))
    elif not section.post_init_quant:
        ends, format = _weights_at_the_ends(model), weight_format(f"int{section.num_bits}")
        formats = {p: format for _, p in weights if p not in ends}
    formats |= _chosen_by_name(weights, section.post_init_quant)
    if not formats:
        warn("No weight is quantised, since the config chooses no layer that is left untrained.")
    return formats


def is_weight_of_layer(module: nn.Module, name: str, parameter: torch.Tensor) -> bool:
    """Whether it is the matrix of a linear layer or an embedding, or the matrices of experts."""
    if not _can_be_encoded(parameter) or getattr(module, "max_norm", None) is not None:
        return False
    if isinstance(module, nn.Linear | nn.Embedding) or type(module).__name__ == "Conv1D":  # GPT-2's
        return name == "weight"
    return type(module).__name__.endswith("Experts") and len(shape_of(parameter)) == 3


def _of_frozen_weights(
    model: nn.Module, trainable: Collection[torch.Tensor], policy: Policy, sizes: Sizes
) -> Formats:
    """Vectors, such as norms' weights, would save next to nothing, and rounding them costs most."""
    zero = policy.config.zero_optimization
    if not zero.zero_quantized_nontrainable_weights:
        return {}
    exact = _never_encoded(model).union(trainable, needing_all_digits(model, policy.config))
    chosen = [
        p
        for p in model.parameters()
        if not (p.requires_grad or p in exact) and _can_be_encoded(p) and len(shape_of(p)) > 1
        if sizes.largest([p]) >= zero.param_persistence_threshold
    ]
    if not chosen:
        warn(
            "zero_quantized_nontrainable_weights finds no frozen matrix with at least "
            f"{zero.param_persistence_threshold:,.0f} elements, which is "
            "stage3_param_persistence_threshold. Freeze weights before initialize."
        )
    format = weight_format(zero.nontrainable_weights_format, zero.nontrainable_weights_block_size)
    return dict.fromkeys(chosen, format)


def _can_be_encoded(parameter: torch.Tensor) -> bool:
    return parameter.is_floating_point() and parameter.dtype in FLOATS


def _never_encoded(model: nn.Module) -> set[torch.Tensor]:
    """TorchScript takes no hooks that could decode, and `max_norm` writes in every forward."""
    return {
        parameter
        for module in model.modules()
        if isinstance(module, torch.jit.ScriptModule) or getattr(module, "max_norm", None)
        for parameter in module.parameters(recurse=False)
    }


def _weights_of_layers(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Each with its layer's name. A tied one comes once for each of its layers."""
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            if is_weight_of_layer(module, name, parameter):
                yield path, parameter


def _weights_at_the_ends(model: nn.Module) -> set[torch.Tensor]:
    """Those of the embeddings, and of a transformers model's head."""
    layers: list[object] = [m for m in model.modules() if isinstance(m, nn.Embedding)]
    getters = (getattr(type(m), "get_output_embeddings", None) for m in model.modules())
    layers += [get(m) for m, get in zip(model.modules(), getters, strict=True) if get]
    return {p for layer in layers if isinstance(layer, nn.Module) for p in layer.parameters()}


def _chosen_by_name(
    weights: list[tuple[str, torch.Tensor]], groupings: Mapping[str, Mapping[str, object]]
) -> Formats:
    formats: Formats = {}
    for text, keys in groupings.items():
        format = format_of_grouping(keys)
        if not (chosen := [(name, weight) for name, weight in weights if text in name]):
            warn(f"post_init_quant has {text!r}, which is in the name of no untrained layer.")
        for name, weight in chosen:
            if formats.setdefault(weight, format) != format:
                raise ConfigError(
                    f"post_init_quant quantises the weight of {name} in two ways, one of them "
                    f"under {text!r}. Give longer names, or the same settings."
                )
    return formats


def _placed(
    model: nn.Module, trainable: Collection[torch.Tensor], policy: Policy, sizes: Sizes
) -> Iterator[tuple[torch.Tensor, bool]]:
    """The weights that `place_weight` has asked to shard, and whether each is offloaded too."""
    asked: dict[torch.Tensor, tuple[bool, float]] = {
        own: vars(layer)[_PLACEMENT]
        for layer in model.modules()
        if _PLACEMENT in vars(layer) and (own := layer.get_parameter("weight")) not in trainable
    }
    totals, offloaded = Counter[float](), Counter[float]()
    for weight, (_, ratio) in asked.items():
        totals[ratio] += sizes.mean([weight])
    if policy.replicates_weights and any(totals):
        raise ConfigError(
            "A LoRAConfig offloads base weights, which does not go with zero_hpz_partition_size or "
            "mics_shard_size. Switch one of them off."
        )
    for weight, (is_sharded, ratio) in asked.items():
        is_offloaded = offloaded[ratio] < ratio * totals[ratio]
        offloaded[ratio] += sizes.mean([weight])
        if is_sharded or is_offloaded:
            yield weight, is_offloaded
