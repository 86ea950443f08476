"""Weight-only quantisation of a model that each rank has whole, with no engine."""

from torch import nn

from anyzero.config.weight_schema import QuantisedWeights
from anyzero.errors import ConfigError
from anyzero.zero.early_shard import early_shard_of
from anyzero.zero.format_mark import mark_format
from anyzero.zero.owners import owner_of
from anyzero.zero.params.encoded_weight import array_of, encode_in_place
from anyzero.zero.plan.storage import Formats, formats_of_layers


def choose_weights(model: nn.Module, section: QuantisedWeights) -> Formats:
    """It changes nothing, so a refusal leaves the model as it was."""
    formats = formats_of_layers(model, section)
    for name, parameter in model.named_parameters():
        if parameter in formats and owner_of(parameter) and not early_shard_of(parameter):
            raise ConfigError(
                f"{name} belongs to an engine, so it is too late to quantise it. Give that engine "
                "a config with weight_quantization, or pass another model."
            )
    return formats


def quantise(formats: Formats) -> None:
    """Each where it is. One that `zero.Init` has sharded is left for `initialize` to encode."""
    for weight, format in formats.items():
        if owner_of(weight):
            mark_format(weight.requires_grad_(False), format)
        elif (array := array_of(weight)) is None or array.format != format:
            encode_in_place(weight, format)
