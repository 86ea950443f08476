"""A model on the meta device, from a parameter count or a Hugging Face config."""

import math
import re
from pathlib import Path

from torch import nn

from anyzero.errors import ConfigError
from anyzero.tools.plan.hugging_face import model_of_config
from anyzero.zero.owners import shape_of

_FEWEST_PARAMETERS, MOST_PARAMETERS = 10**3, 10**14
_MULTIPLES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
_COUNT = re.compile(r"([-+]?(?:\d{1,3}(?:[,_]\d{3})+|\d*\.?\d+)(?:e[-+]?\d+)?) ?([kmbt]?)", re.I)
_ASPECT = 128  # a transformer's width for each layer of depth
_MOST_LAYERS, _VOCABULARY = 128, 32_000


def model_from(text: str) -> nn.Module:
    if match := _COUNT.fullmatch(text.strip()):
        count = float(match[1].replace(",", "")) * _MULTIPLES[match[2].lower()]
        _check_count(count, repr(text))
        return transformer_of(round(count))
    path = Path(text)
    file = path / "config.json" if path.is_dir() else path
    if not file.is_file():
        raise ConfigError(
            f"{text!r} is neither a parameter count, as 7B, 350M or 7e9, nor a config.json or a "
            "folder with one. Nothing is downloaded: for a model on the Hub, fetch its config.json."
        )
    model = model_of_config(file)
    _check_count(count_parameters(model), str(file))
    return model


def count_parameters(model: nn.Module) -> int:
    return sum(shape_of(parameter).numel() for parameter in model.parameters())


def _check_count(count: float, source: str) -> None:
    if not _FEWEST_PARAMETERS <= count <= MOST_PARAMETERS:
        raise ConfigError(
            f"{source} gives {count:g} parameters. A plan is for 1K to 100T, as in 7B or 7e9."
        )


def transformer_of(count: int, embedding: int | None = None) -> nn.Module:
    """It has a Llama's proportions and about `count` parameters. It cannot be run."""
    layers = min(max(2, round((count / (12 * _ASPECT**2)) ** (1 / 3))), _MOST_LAYERS)
    # A layer has about 12 squares of the width, and the embedding and the head up to 8 each.
    width = max(1, math.isqrt((count - (embedding or 0)) // (12 * layers + 16)))
    words = min(_VOCABULARY, 8 * width)
    ends = [_matrix(1, embedding)] if embedding else [_matrix(words, width) for _ in range(2)]
    each = (count - sum(map(count_parameters, ends))) / layers
    hidden = max(1, round((each - 4 * width**2) / (3 * width)))
    heights = [width] * 4 + [hidden] * 3
    blocks = (nn.Sequential(*(_matrix(rows, width) for rows in heights)) for _ in range(layers))
    return nn.Sequential(ends[0], *blocks, *ends[1:])


def _matrix(rows: int, columns: int) -> nn.Module:
    return nn.Linear(columns, rows, bias=False, device="meta")
