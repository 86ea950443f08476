"""Shard parameters while a model's constructor runs, without its noticing.

A parameter is *open*, which means whole, from when it is made or touched until the constructor
turns to another. So the constructor draws the same random numbers as it would without sharding.
"""

import weakref
from collections.abc import Callable, Container, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.utils.parametrize import ParametrizationList

from anyzero._torch_private import has_own_dispatch, is_viewed
from anyzero.config.zero_schema import Offload
from anyzero.hal.ops.codec import BlockFormat
from anyzero.zero.early_shard import EarlyShard, early_shard_of
from anyzero.zero.format_mark import mark_format
from anyzero.zero.init.state_dict import gather_when_copied
from anyzero.zero.offload.arrays import Array
from anyzero.zero.offload.folders import refusing_folder
from anyzero.zero.offload.places import Place
from anyzero.zero.offload.tiers import Tier
from anyzero.zero.owners import owner_of
from anyzero.zero.params import placeholder
from anyzero.zero.params.packed import Scales, with_scales
from anyzero.zero.params.placeholder import guard_load_state_dict
from anyzero.zero.plan.external import external_parameters
from anyzero.zero.plan.storage import is_weight_of_layer
from anyzero.zero.quantised import bitsandbytes
from anyzero.zero.transport import Transport, summary


class Construction:
    """One outermost `zero.Init` block, with the modules and parameters made in it so far."""

    def __init__(
        self,
        transport: Transport,
        offload: Offload,
        dtype: torch.dtype | None,
        format: BlockFormat | None = None,
    ) -> None:
        """With a `format`, the shards of linear layers' and embeddings' weights are encoded."""
        self._transport, self._dtype, self._format = transport, dtype, format
        self._allocate = shard_allocator(offload, transport)
        self._modules: list[weakref.ref[nn.Module]] = []
        self._shards = weakref.WeakKeyDictionary[EarlyShard, None]()
        self._open: dict[EarlyShard, nn.Parameter] = {}
        self._layers = weakref.WeakKeyDictionary[EarlyShard, weakref.ref[nn.Module]]()
        """For each weight that bitsandbytes has quantised, or may do at any time."""
        self._patches = ExitStack()

    def begin(self) -> None:
        self._patches.enter_context(register_module_parameter_registration_hook(self._adopt))
        for start in ("__init__", "__setstate__"):  # deep copies start with the second
            original = getattr(nn.Module, start)
            setattr(nn.Module, start, self._noting_module(original))
            self._patches.callback(setattr, nn.Module, start, original)

    def end(self, *, failed: bool) -> None:
        self._patches.close()
        if not failed:  # after an error the other ranks may not be coming
            modules = list(filter(None, (reference() for reference in self._modules)))
            for module in modules:
                self.adopt_all(module)  # some parameters are put in place without registering
            self._complete(modules, self._shards)
        self._let_go(self._shards)

    def finish(self, model: nn.Module) -> None:
        """Leave one model as the end of the block would, while the block goes on. Collective."""
        members = set(model.modules())
        modules = [module for made in self._modules if (module := made()) and module in members]
        self._modules = [made for made in self._modules if made() not in members]
        for module in modules:
            self.adopt_all(module)
        shards = {s for p in model.parameters() if (s := early_shard_of(p)) and s in self._shards}
        self._complete(modules, shards)
        self._let_go(shards)

    def note(self, modules: Iterable[nn.Module]) -> None:
        """Count modules that were made elsewhere among those of the block."""
        self._modules += map(weakref.ref, modules)

    def shard_now(self, module: nn.Module, name: str, parameter: nn.Parameter, path: str) -> None:
        """Shard one that has its final values, and call it `path` from now on. Collective."""
        self._adopt(module, name, parameter)
        shards = [s for p in with_scales([parameter]) if (s := early_shard_of(p)) in self._open]
        for shard, shard_name in zip(shards, (path, f"{path}'s scales"), strict=False):
            shard.name = shard_name
        self._close(dict.fromkeys(shards, True))

    def adopt_all(self, module: nn.Module) -> None:
        for name, parameter in list(module.named_parameters(recurse=False)):
            self._adopt(module, name, parameter)

    def open(self, shard: EarlyShard) -> None:
        if placeholder.is_placeholder(shard.parameter):
            self.close_idle()
            self._transport.meet(f"zero.Init, which needs all of {shard.name}")
            shard.unshard()
            self._open[shard] = shard.parameter

    def close_idle(self) -> None:
        """Shard the open parameters that nothing is using. Collective."""
        for shard in [shard for shard in self._open if shard in self._layers]:
            layer = self._layers[shard]()
            if layer is not None and bitsandbytes.quantised_weight(layer) is shard.parameter:
                self._adopt_scales(layer, shard.parameter)
        self._close({shard: self._is_idle(shard) for shard in self._open})

    def _complete(self, modules: list[nn.Module], shards: Container[EarlyShard]) -> None:
        for module in modules:
            guard_load_state_dict(module)
            module.register_state_dict_post_hook(gather_when_copied)
        # A loader may have opened them in an order that is not the same on every rank.
        in_order = [early_shard_of(p) for m in modules for p in m.parameters(recurse=False)]
        self._close({s: True for s in (*in_order, *self._open) if s in self._open and s in shards})
        for parameter in _computed_from_outside(modules):
            self._give_back(parameter)

    def _let_go(self, shards: Container[EarlyShard]) -> None:
        for shard in [shard for shard in self._shards if shard in shards]:
            del self._shards[shard]
            shard.end_construction()
            if placeholder.is_placeholder(shard.parameter):
                shard.reshard(self._transport.device, self._dtype)

    def _noting_module(self, start: Callable[..., None]) -> Callable[..., None]:
        def start_and_note(module: nn.Module, *args: Any, **kwargs: Any) -> None:
            self.close_idle()
            start(module, *args, **kwargs)
            self._modules.append(weakref.ref(module))
            self.adopt_all(module)

        return start_and_note

    def _adopt(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is None:
            return
        transport = self._transport
        transport.accelerator.prepare_parameter(module, name, parameter)
        if not owner_of(parameter) and _has_dense_values(parameter):
            if self._format and is_weight_of_layer(module, name, parameter):
                mark_format(parameter, self._format)
            title, everyone = f"{type(module).__name__}.{name}", transport.mesh.everyone
            shard = EarlyShard(parameter, title, transport, everyone, self._allocate, self.open)
            self._shards[shard], self._open[shard] = None, parameter
        if name == "weight" and bitsandbytes.is_quantised(parameter):
            self._adopt_scales(module, parameter)

    def _adopt_scales(self, layer: nn.Module, weight: nn.Parameter) -> None:
        if (shard := early_shard_of(weight)) and shard in self._shards:
            self._layers[shard] = weakref.ref(layer)
            bitsandbytes.take_over(layer, weight, shards_scales=True)
            for name, other in list(layer.named_parameters(recurse=False)):
                if isinstance(other, Scales):
                    self._adopt(layer, name, other)

    def _is_idle(self, shard: EarlyShard) -> bool:
        parameter = shard.parameter
        return not (shard.summons or placeholder.is_in_use(parameter) or is_viewed(parameter))

    def _close(self, votes: dict[EarlyShard, bool]) -> None:
        """Shard those that every rank votes for. A library's thread may still view one on some."""
        if not votes:
            return
        described = [f"{s.name} ({tuple(s.shape)}, {s.parameter.dtype})" for s in votes]
        self._transport.meet(f"zero.Init, which has made {summary(described)}")
        ballots = zip(*self._transport.coordinator.exchange(list(votes.values())), strict=True)
        for shard, ballot in zip(votes, ballots, strict=True):
            if all(ballot):
                shard.shard()
                del self._open[shard]

    def _give_back(self, parameter: nn.Parameter) -> None:
        if (shard := early_shard_of(parameter)) and shard in self._shards:
            self.open(shard)
            del self._open[shard], self._shards[shard]
            shard.give_back()
            parameter.data = parameter.data.to(self._transport.device, self._dtype)


def shard_allocator(offload: Offload, transport: Transport) -> Callable[[int, torch.dtype], Array]:
    """What makes the arrays of early shards, in the place that the section names."""
    # Pinning would only slow it down: the shards move again in `initialize`.
    offload = offload.model_copy(update={"pin_memory": False})
    tier = Tier(offload, transport.accelerator, transport.device)
    return partial(_allocate, tier, Place(offload.device))


def _allocate(tier: Tier, place: Place, length: int, dtype: torch.dtype) -> Array:
    """A model's size is not known until it is built, so its space cannot be claimed beforehand."""
    if place is Place.DISK:
        with refusing_folder("zero_optimization.offload_param", tier.folder, "more bytes"):
            return tier.allocate(place, length, dtype)
    return tier.allocate(place, length, dtype)


def _computed_from_outside(modules: list[nn.Module]) -> list[nn.Parameter]:
    """The declared external parts of a weight that is computed whenever it is looked at.

    transformers looks at its speech models' before `initialize`, and on some ranks only.
    """
    declared = {parameter for module in modules for parameter in external_parameters(module)}
    lists = (module for module in modules if isinstance(module, ParametrizationList))
    return [p for module in lists for p in module.parameters(recurse=False) if p in declared]


def _has_dense_values(parameter: nn.Parameter) -> bool:
    is_made = not nn.parameter.is_lazy(parameter) and not parameter.is_meta
    return is_made and parameter.layout == torch.strided and not has_own_dispatch(parameter)
