"""Give each part of a model to the stages that use it."""

from bisect import bisect_right
from difflib import get_close_matches
from itertools import pairwise

import torch
from torch import nn

from anyzero.config.pipeline_schema import Pipeline
from anyzero.errors import ConfigError
from anyzero.parallel.pipeline._torch_private import saved_buffers
from anyzero.parallel.pipeline.layout.blocks import planned_blocks, repeated_blocks
from anyzero.parallel.pipeline.layout.costs import cost_of, even_bounds
from anyzero.parallel.pipeline.layout.mentions import Part
from anyzero.parallel.pipeline.layout.order import Order


class Division:
    """An unmodified model's stages. It follows from shapes alone, so it is alike on every rank."""

    def __init__(self, model: nn.Module, section: Pipeline, stages: int) -> None:
        self.model, self.stages = model, stages
        self._named = _named_parts(model)
        self.names = {part: name for name, part in reversed(self._named.items())}
        if isinstance(section.split, tuple):
            cuts = [self._module_named(name) for name in section.split]
            order = Order(model, cuts)
            starts = self._named_starts(order, cuts)
        else:
            cuts = self._blocks(section.split)
            order = Order(model, cuts)
            starts = self._even_starts(order, cuts)
        self.opened = list(order.opened)
        self._users: dict[Part, set[int]] = {}
        for at, part in enumerate(order.uses):
            if part not in order.opened:
                self._users.setdefault(part, set()).add(bisect_right(starts, at))
        for part in (*order.anywhere, *self._shared(section.shared)):
            self._users[part] = set(range(stages))
        self.layers = {m: users for m, users in self._users.items() if isinstance(m, nn.Module)}
        """The stages that may call each layer."""

    def tensor_users(self) -> dict[torch.Tensor, set[int]]:
        """The stages that use each parameter, and each buffer that checkpoints have."""
        users: dict[torch.Tensor, set[int]] = {t: set() for t in _state(self.model)}
        for part, stages in self._users.items():
            for tensor in _state(part) if isinstance(part, nn.Module) else [part]:
                users.get(tensor, set()).update(stages)
        return users

    def _blocks(self, way: str | None) -> list[nn.Module]:
        kind = type(self.model).__name__
        lists = {} if way == "blocks" else planned_blocks(self.model)
        if way == "pp_plan" and not lists:
            raise ConfigError(f'{kind} has no pp_plan. Set pipeline.split to "blocks".')
        lists = lists or repeated_blocks(self.model)
        blocks = [block for blocks in lists.values() for block in blocks]
        if not blocks and self.stages > 1:
            raise ConfigError(
                f"{kind} has no list of two or more blocks to make {self.stages} stages of. In "
                "pipeline.split, list the module at which each stage but the first begins."
            )
        if len(blocks) < self.stages > 1:
            where = " and ".join(self.names[container] or kind for container in lists)
            raise ConfigError(
                f"The pipeline has {self.stages} stages, but {where} has only {len(blocks)} "
                "blocks. Use fewer stages, or list their first modules in pipeline.split."
            )
        return blocks

    def _even_starts(self, order: Order, blocks: list[nn.Module]) -> list[int]:
        """A stage may begin at any block, or after the last: a large head is worth a stage."""
        if self.stages == 1:
            return []
        uses, is_block = order.uses, set(blocks).__contains__
        places = [at for at, part in enumerate(uses) if is_block(part)]
        last = set(uses[places[-1]].modules())  # type: ignore[union-attr]
        after = [at for at in range(places[-1], len(uses)) if uses[at] not in last][:1]
        config = getattr(self.model, "config", None)
        config = getattr(config, "text_config", config)
        layers = {p for p in uses if isinstance(p, nn.Module) and p not in order.opened}
        costs: dict[Part, int] = {layer: cost_of(layer, config) for layer in layers}
        pieces = [0, *places[1:], *after, len(uses)]
        sums = [sum(costs.get(part, 0) for part in uses[a:b]) for a, b in pairwise(pieces)]
        return [pieces[bound] for bound in even_bounds(sums, self.stages)[1:-1]]

    def _named_starts(self, order: Order, cuts: list[nn.Module]) -> list[int]:
        places: dict[Part, int] = {}
        for at, part in enumerate(order.uses):
            places.setdefault(part, at)
        # A list that is called in a loop has no place of its own, but its first item has.
        starts = [min(places[m] for m in cut.modules() if m in places) for cut in cuts]
        for cut, (start, stop) in zip(cuts, pairwise([0, *starts]), strict=True):
            if all(part in order.opened for part in order.uses[start:stop]):
                raise ConfigError(
                    f"pipeline.split leaves the stage before {self.names[cut]} empty. List the "
                    "first module of each stage but the first, in the order in which they run."
                )
        return starts

    def _module_named(self, name: str) -> nn.Module:
        part = self._part_named(name, "split")
        if not isinstance(part, nn.Module) or part is self.model:
            raise ConfigError(f"pipeline.split names {name!r}, which is no module in the model.")
        return part

    def _shared(self, names: tuple[str, ...]) -> list[Part]:
        """The layers and the tensors that are named, or are inside a module that is."""
        parts: list[Part] = []
        for part in (self._part_named(name, "shared") for name in names):
            if isinstance(part, nn.Module):
                parts += [module for module in part.modules() if module in self._users]
            parts += _state(part) if isinstance(part, nn.Module) else [part]
        return parts

    def _part_named(self, name: str, key: str) -> Part:
        if name not in self._named:
            nearest = get_close_matches(name, self._named, n=1)
            advice = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise ConfigError(f"pipeline.{key} names {name!r}, which the model lacks.{advice}")
        return self._named[name]


def _named_parts(model: nn.Module) -> dict[str, Part]:
    kinds = (model.named_modules, model.named_parameters, model.named_buffers)
    return {name: part for named in kinds for name, part in named(remove_duplicate=False)}


def _state(module: nn.Module) -> list[torch.Tensor]:
    buffers = (buffer for inner in module.modules() for buffer in saved_buffers(inner).values())
    return [*module.parameters(), *buffers]
