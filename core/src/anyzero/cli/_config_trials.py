"""Check a config's optimizer and scheduler by building them for small weights on the host."""

from collections.abc import Callable, Iterator

import torch

from anyzero.config import Config
from anyzero.config.section import is_auto
from anyzero.errors import ConfigError
from anyzero.optim.from_config.factory import build_optimizer, build_scheduler
from anyzero.optim.probe.needs import require_steppable

_HOST = torch.device("cpu")


def try_optimizer_and_scheduler(config: Config) -> Iterator[str]:
    """What is wrong with them, but for the values that a client is to fill in."""
    for key, build in ("optimizer", _optimizer), ("scheduler", _scheduler):
        if getattr(config, key).type is not None:
            try:
                _build_without_auto(config, key, build)
            except ConfigError as error:
                yield str(error)


def _build_without_auto(config: Config, key: str, build: Callable[[Config], None]) -> None:
    section = getattr(config, key)
    given = {name: value for name, value in section.params.items() if not is_auto(value)}

    def build_with(stand_ins: dict[str, int]) -> None:
        filled = section.model_copy(update={"params": given | stand_ins})
        build(config.model_copy(update={key: filled}))

    try:
        build_with({})
    except ConfigError as error:  # it names any "auto" argument that has no default
        build_with({name: 1 for name in section.params.keys() - given if name in str(error)})


def _optimizer(config: Config) -> None:
    model = torch.nn.Linear(2, 2, device=_HOST)
    optimizer = build_optimizer(config, list(model.parameters()), model)
    require_steppable(optimizer, _HOST)


def _scheduler(config: Config) -> None:
    # A list gives a value for each group, and it is the script that makes the groups.
    lengths = [len(value) for value in config.scheduler.params.values() if isinstance(value, list)]
    groups = [{"params": [torch.zeros(1)]} for _ in range(max([1, *lengths]))]
    build_scheduler(config, torch.optim.Adam(groups))
