"""Decide what a save holds: the manifest, and the ranges of tensors that this rank writes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from typing import Any

import torch

from anyzero._version import __version__
from anyzero.checkpoint.export.description import description_text
from anyzero.checkpoint.failures import on_every_rank
from anyzero.checkpoint.format import boxes, manifest
from anyzero.checkpoint.format.ranges import TensorRange, state_name, weights_name
from anyzero.checkpoint.format.tensor_file import dtype_name
from anyzero.checkpoint.format.values import OPT_IN, Encoder
from anyzero.checkpoint.save import split_module
from anyzero.checkpoint.save.division import Division
from anyzero.checkpoint.state import randomness
from anyzero.checkpoint.state.components import Components
from anyzero.checkpoint.state.host_bytes import HostBytes
from anyzero.checkpoint.state.model import ModelState, is_frozen
from anyzero.checkpoint.state.per_rank import PerRankState
from anyzero.checkpoint.state.split import SplitLayout
from anyzero.errors import warn
from anyzero.mesh.coordinator import Coordinator
from anyzero.mesh.generators import Generator
from anyzero.mesh.param_spec import Distribution
from anyzero.zero.model import ShardedModel
from anyzero.zero.params.local_slice import LocalSlice
from anyzero.zero.sharded_param import ShardedParam

_Report = dict[str, Any]
"""What one rank tells the others of its state, so that all can build the same manifest."""


class Capture:
    """One save's view of the components' state. It copies no weights and writes no file."""

    def __init__(
        self,
        components: Components,
        sharded: ShardedModel,
        generators: Mapping[str, Generator],
        folder_ranks: Sequence[int],
        coordinator: Coordinator | None = None,
    ) -> None:
        """`folder_ranks` see the same folder as this rank, so one writes what several have."""
        self._components, self._sharded, self._generators = components, sharded, generators
        self._mesh = sharded.transport.mesh
        self._coordinator = coordinator or sharded.transport.coordinator
        self._folder_ranks, self._division = folder_ranks, Division(self._mesh, folder_ranks)
        self._layout = SplitLayout(components.module, sharded)
        self._encoder, self._host_bytes = Encoder(), HostBytes()
        self._parameters: list[Any] = []
        self._names: dict[torch.Tensor, str] = {}
        self._ranges: list[TensorRange] = []

    def take(
        self, client_state: Any, exclude_frozen: bool
    ) -> tuple[manifest.Manifest, list[TensorRange]]:
        """The manifest, without its files, and what this rank writes. Collective.

        The ranges read the live state, which must not change until they are written.
        """
        reports = on_every_rank(
            self._coordinator, lambda: self._report(client_state, exclude_frozen)
        )
        if pickled := next((text for report in reports for text in report["pickled"]), None):
            warn(f"{pickled}, is saved as a pickle. To load this checkpoint, {OPT_IN}.")
        draft = self._draft(reports)
        if draft.dropped_gradients:
            warn(
                "This checkpoint is saved in the middle of an accumulation, and does not hold the "
                "gradients so far. Training goes on with them, but a resumed run begins the "
                "accumulation again. Save after an optimizer step to resume exactly."
            )
        return draft, [*self._ranges, *self._values_to_write(reports)]

    def _draft(self, reports: Sequence[_Report]) -> manifest.Manifest:
        states = {name: state for report in reports for name, state in report["states"].items()}
        for parameter in self._parameters:
            parameter["optimizer"] = states.get(parameter["names"][0], {})
        optimizer, scheduler = self._components.optimizer, self._components.lr_scheduler
        tensors = {name: t for report in reports for name, t in report["tensors"].items()}
        split = self._add_split_model(reports, tensors)
        return manifest.Manifest(
            generation=reports[0]["generation"],
            saved_by=f"anyzero {__version__}",
            stage=self._sharded.policy.config.zero_optimization.stage,
            mesh=str(self._mesh.shape) if split or reports[0]["rank"]["coordinates"] else None,
            node_local=len(self._folder_ranks) < self._coordinator.size,
            dropped_gradients=any(report["has_gradients"] for report in reports),
            counters=manifest.Counters(**self._components.train_state.state_dict()),
            transformers_config=reports[0]["transformers_config"],
            pretrained=reports[0]["pretrained"],
            parameters=self._parameters,
            groups=optimizer.members(self._names) if optimizer else [],
            scheduler_class=None if scheduler is None else type(scheduler).__name__,
            ranks=[report["rank"] for report in reports],
            split=split,
            tensors=tensors,
        )

    def _add_split_model(
        self, reports: Sequence[_Report], tensors: dict[str, Any]
    ) -> manifest.SplitModel | None:
        """If the model is split, add the document of the unsplit one to `tensors`."""
        if (layout := self._layout.digest) is None:
            return None
        encoder, reported = Encoder(), [report["entries"] for report in reports]
        name = encoder.document(split_module.joined_entries(reports[0]["entry_names"], reported))
        if name not in tensors:
            document = TensorRange.whole(name, encoder.tensors[name])
            tensors[name] = document.description()
            if self._coordinator.rank == self._folder_ranks[0]:
                self._ranges.append(document)
        table = list(map(boxes.to_pairs, self._layout.numbers))
        return manifest.SplitModel(boxes=table, module=name, layout=layout)

    def _report(self, client_state: Any, exclude_frozen: bool) -> _Report:
        module, is_first = self._components.module, self._coordinator.rank == 0
        model, states = ModelState(module), {}
        for param, names in model.parameters.items():
            self._add_weights(param, names, exclude_frozen)
            state = self._add_optimizer_state(param, names[0])
            if self._reports_state_of(param):
                states[names[0]] = state
        others = model.others_to_save(exclude_frozen)
        entries = {name: self._encoder.encode(value, name) for name, value in others.items()}
        documents = self._documents(entries, client_state)
        self._ranges += split_module.buffer_ranges(others, self._layout)
        self._ranges += PerRankState(self._sharded).ranges()
        described = [*self._ranges, *self._values()]
        report = {
            "generation": manifest.new_generation(),
            "rank": documents.model_dump(),
            "states": states,
            "tensors": {each.tensor: each.description() for each in described},
            "pickled": self._encoder.pickled,
            "has_gradients": any(gradient.used for gradient in self._sharded.reducer.gradients),
            "transformers_config": _transformers_config(module) if is_first else None,
            "pretrained": description_text(module) if is_first else None,
        }
        if self._layout.digest:
            report["entries"] = split_module.entries_to_report(entries, self._layout, self._mesh)
            report["entry_names"] = list(entries) if is_first else None
        return report

    def _reports_state_of(self, param: ShardedParam) -> bool:
        """Whether this rank describes the parameter's optimizer state.

        A rank with no element of a parameter may have no state for it. So the choice falls on
        the first of the ranks that have the first element of a box.
        """
        if not (optimizer := self._components.optimizer):
            return False
        span = optimizer.span_of_state(param.parameter)
        is_empty = optimizer.is_replicated and 0 in param.unsplit_shape
        if not (is_empty or span.start == 0 < span.stop):
            return False
        return self._mesh.shape.index_along(self._axes_of_state(param), self._mesh.rank) == 0

    def _axes_of_state(self, param: ShardedParam) -> tuple[str, ...]:
        """Those along which ranks keep the very same part of the parameter's optimizer state."""
        optimizer = self._components.optimizer
        assert optimizer is not None
        if optimizer.keeps_unsplit_state:
            return ()
        return _same_along(param.flat.plan.distribution, optimizer.is_replicated)

    def _add_weights(self, param: ShardedParam, names: list[str], exclude_frozen: bool) -> None:
        frozen, tensor = is_frozen(param), None
        if not (frozen and exclude_frozen):
            tensor, local = weights_name(names[0]), param.flat.weights_of(param.position)
            axes = _same_along(param.flat.plan.distribution, param.flat.owns_all)
            self._add_range(tensor, param, local, self._layout.number_of(param.boxes), axes)
        self._parameters.append({"names": names, "frozen": frozen, "weights": tensor})
        self._names[param.parameter] = names[0]

    def _add_optimizer_state(self, param: ShardedParam, name: str) -> dict[str, Any]:
        """Returns the state's entry in the manifest."""
        if not (optimizer := self._components.optimizer):
            return {}
        shaped, plain = {}, {}
        box = None if optimizer.keeps_unsplit_state else self._layout.number_of(param.boxes)
        for key, value in optimizer.state_of(param.parameter).items():
            if isinstance(value, LocalSlice):
                shaped[key] = state_name(name, key)
                self._add_range(shaped[key], param, value, box, self._axes_of_state(param))
            else:
                plain[key] = self._encoder.encode(value, f"The optimizer's {key} for {name}")
        return {"shaped": shaped, "plain": plain}

    def _add_range(
        self,
        tensor: str,
        param: ShardedParam,
        local: LocalSlice,
        box: int | None,
        same_along: tuple[str, ...],
    ) -> None:
        shape, encoded = param.unsplit_shape, None
        if local.format:
            encoding = manifest.Encoding(**asdict(local.format))
            encoded = manifest.Tensor(
                dtype=dtype_name(local.dtype), shape=list(shape), encoding=encoding
            )
            local = local.records()
        span = local.span
        byte_count = (span.stop - span.start) * local.dtype.itemsize
        # The manifest lists an empty tensor too.
        if 0 in shape or (byte_count and self._division.is_mine(same_along, byte_count)):
            memory = self._host_bytes.of(local)
            values = local.dtype, shape, span.start, span.stop, local.read, memory
            self._ranges.append(TensorRange(tensor, *values, box, encoded))

    def _documents(self, entries: dict[str, Any], client_state: Any) -> manifest.Rank:
        encoder = self._encoder
        optimizer, scheduler = self._components.optimizer, self._components.lr_scheduler
        documents = manifest.Rank(
            module=encoder.document(entries),
            client=encoder.value(client_state, "client_state"),
            coordinates=randomness.coordinates(self._mesh.shape, self._mesh.rank),
        )
        if optimizer:
            settings = optimizer.settings() | optimizer.own_state()
            documents.optimizer = encoder.value(settings, "optimizer")
        if scheduler is not None:
            documents.scheduler = encoder.value(scheduler.state_dict(), "lr_scheduler")
        if data := self._components.data:
            documents.data = encoder.value(data.state_dict(), "The place in the data")
        documents.random = randomness.documents(encoder, self._generators)
        return documents

    def _values(self) -> list[TensorRange]:
        """The documents, and the tensors that they refer to."""
        return [TensorRange.whole(name, tensor) for name, tensor in self._encoder.tensors.items()]

    def _values_to_write(self, reports: Sequence[_Report]) -> list[TensorRange]:
        """Of the ranks that have the same value, the lowest writes it."""
        rank = self._coordinator.rank
        lower = [reports[other]["tensors"] for other in self._folder_ranks if other < rank]
        return [v for v in self._values() if not any(v.tensor in tensors for tensors in lower)]


@cache
def _same_along(distribution: Distribution, is_unsharded: bool) -> tuple[str, ...]:
    """The axes along which ranks have the very same part of a parameter."""
    return distribution.copy_axes if is_unsharded else distribution.duplicate_axes


def _transformers_config(module: Any) -> str | None:
    """The model's `config.json`, so that an export is all that `from_pretrained` needs."""
    with suppress(AttributeError, TypeError):  # there is none, or JSON cannot hold it
        return str(module.config.to_json_string())
    return None
