"""Shard a quantised model's parameters as they are loaded, for a script that may not expect it.

Under DeepSpeed such a model is whole until `initialize`. So a script may load it on one rank, or
read its weights and run it without gathering them, and none of that may hang or go wrong.
"""

import weakref
from collections.abc import Callable
from functools import cached_property, partial

from torch import nn

from anyzero.comm import init_distributed
from anyzero.errors import AnyzeroError, warn
from anyzero.mesh.coordinator import PATIENCE_SECONDS, all_come
from anyzero.zero.early_shard import EarlyShard, early_shard_of
from anyzero.zero.init.construction import Construction
from anyzero.zero.params.packed import Packed
from anyzero.zero.params.placeholder import guard_state_dict

_WHOLE = "`with anyzero.zero.Init(enabled=False):`"


class QuantisedLoad:
    """One model's loading. Each parameter is sharded as it comes, if every rank is loading it."""

    def __init__(
        self, model: nn.Module, name: str, shard_by: Construction | Callable[[], Construction]
    ) -> None:
        """It shards by the `Construction` of a block that it is in, or else makes one."""
        self._model, self._name, self._shard_by = weakref.ref(model), name, shard_by

    def take(self, module: nn.Module, name: str, parameter: nn.Parameter, path: str) -> None:
        if self._construction:
            self._construction.shard_now(module, name, parameter, path)

    def finish(self) -> None:
        if not (self._construction and (model := self._model())):
            return
        self._construction.note(model.modules())
        self._construction.finish(model)
        for module in model.modules():
            module.register_state_dict_post_hook(guard_state_dict)
        for shard in filter(None, map(early_shard_of, model.parameters())):
            shard.on_read = partial(_make_whole, shard)

    @cached_property
    def _construction(self) -> Construction | None:
        """Not made sooner, since the default device is meta while the model is being built."""
        if isinstance(self._shard_by, Construction):
            return self._shard_by
        init_distributed()
        if all_come(f"load {self._name}"):
            return self._shard_by()
        warn(
            f"Not every rank began to load {self._name} within {PATIENCE_SECONDS:.0f} s, so it is "
            "loaded whole. To shard it as it loads, call torch.distributed.barrier() first. To "
            f"load it on some ranks only, with no wait, do so inside {_WHOLE}."
        )
        return None


def _make_whole(shard: EarlyShard) -> None:
    """The script has read the parameter, as if it were an ordinary one."""
    if not all_come(f"read {shard.name}", shard.transport.coordinator):
        raise AnyzeroError(
            f"{shard.name} was sharded as it was loaded, and not every rank has read it. Read it "
            f"on all of them, or after initialize, or load the model inside {_WHOLE}."
        )
    if isinstance(shard.parameter, Packed):
        warn(
            "Quantised weights were used before initialize, so every rank now has them whole. "
            "To keep them sharded, run the model only after initialize."
        )
    shard.transport.meet(f"a reading of {shard.name}")
    shard.give_back()
