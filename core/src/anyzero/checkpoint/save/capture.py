"""Decide what a save holds: the manifest, and the ranges of tensors that this rank writes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from anyzero._version import __version__
from anyzero.checkpoint.export.description import description_text
from anyzero.checkpoint.failures import on_every_rank
from anyzero.checkpoint.format import manifest
from anyzero.checkpoint.format.ranges import TensorRange, state_name, weights_name
from anyzero.checkpoint.format.values import OPT_IN, Encoder
from anyzero.checkpoint.state import randomness
from anyzero.checkpoint.state.components import Components
from anyzero.checkpoint.state.host_bytes import HostBytes
from anyzero.checkpoint.state.model import ModelState, is_frozen
from anyzero.errors import warn
from anyzero.mesh.coordinator import Coordinator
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
        generators: Mapping[str, randomness.Generator],
        coordinator: Coordinator,
    ) -> None:
        self._components, self._sharded = components, sharded
        self._generators, self._coordinator = generators, coordinator
        self._encoder, self._host_bytes = Encoder(), HostBytes()
        self._parameters: list[Any] = []
        self._names: dict[torch.Tensor, str] = {}
        self._shards: list[TensorRange] = []  # only this rank has these
        self._replicas: list[TensorRange] = []  # every rank has these

    def take(
        self, client_state: Any, exclude_frozen: bool, folder_ranks: Sequence[int]
    ) -> tuple[manifest.Manifest, list[TensorRange]]:
        """The manifest, without its files, and what this rank writes. Collective.

        `folder_ranks` see the same folder as this rank, so just one of them writes what several
        have. The ranges read the live state, which must not change until they are written.
        """
        reports = on_every_rank(
            self._coordinator, lambda: self._report(client_state, exclude_frozen)
        )
        if pickled := next((text for report in reports for text in report["pickled"]), None):
            warn(f"{pickled}, is saved as a pickle. To load this checkpoint, {OPT_IN}.")
        draft = self._draft(reports, node_local=len(folder_ranks) < self._coordinator.size)
        if draft.dropped_gradients:
            warn(
                "This checkpoint is saved in the middle of an accumulation, and does not hold the "
                "gradients so far. Training goes on with them, but a resumed run begins the "
                "accumulation again. Save after an optimizer step to resume exactly."
            )
        replicas = self._replicas_to_write(folder_ranks)
        values = self._values_to_write(reports, folder_ranks)
        return draft, [*self._shards, *replicas, *values]

    def _draft(self, reports: Sequence[_Report], node_local: bool) -> manifest.Manifest:
        states = {name: state for report in reports for name, state in report["states"].items()}
        for parameter in self._parameters:
            parameter["optimizer"] = states.get(parameter["names"][0], {})
        optimizer, scheduler = self._components.optimizer, self._components.lr_scheduler
        return manifest.Manifest(
            generation=reports[0]["generation"],
            saved_by=f"anyzero {__version__}",
            stage=self._sharded.policy.config.zero_optimization.stage,
            node_local=node_local,
            dropped_gradients=any(report["has_gradients"] for report in reports),
            counters=manifest.Counters(**self._components.train_state.state_dict()),
            transformers_config=reports[0]["transformers_config"],
            pretrained=reports[0]["pretrained"],
            parameters=self._parameters,
            groups=optimizer.members(self._names) if optimizer else [],
            scheduler_class=None if scheduler is None else type(scheduler).__name__,
            ranks=[report["rank"] for report in reports],
            tensors={name: t for report in reports for name, t in report["tensors"].items()},
        )

    def _report(self, client_state: Any, exclude_frozen: bool) -> _Report:
        module = self._components.module
        model, states = ModelState(module), {}
        for param, names in model.parameters.items():
            self._add_weights(param, names, exclude_frozen)
            state = self._add_optimizer_state(param, names[0])
            if self._reports_state_of(param):
                states[names[0]] = state
        documents = self._documents(model.others_to_save(exclude_frozen), client_state)
        described, transformers_config = list(self._shards), None
        if self._coordinator.rank == 0:  # what all ranks have alike needs only one report
            described += self._replicas
            transformers_config = _transformers_config(module)
        described += self._values()
        return {
            "generation": manifest.new_generation(),
            "rank": documents.model_dump(),
            "states": states,
            "tensors": {each.tensor: each.description() for each in described},
            "pickled": self._encoder.pickled,
            "has_gradients": any(gradient.used for gradient in self._sharded.reducer.gradients),
            "transformers_config": transformers_config,
            "pretrained": description_text(module) if self._coordinator.rank == 0 else None,
        }

    def _reports_state_of(self, param: ShardedParam) -> bool:
        """Whether this is the one rank that describes the parameter's optimizer state.

        A rank with no element of a parameter may have no state for it. So the choice falls on
        the lowest rank that has its first element.
        """
        optimizer = self._components.optimizer
        if not optimizer or optimizer.is_replicated:
            return self._coordinator.rank == 0
        span = optimizer.span_of_state(param.parameter)
        return bool(span.start == 0 and span.stop > 0)

    def _add_weights(self, param: ShardedParam, names: list[str], exclude_frozen: bool) -> None:
        frozen, tensor = is_frozen(param), None
        if not (frozen and exclude_frozen):
            tensor = weights_name(names[0])
            self._add_range(
                tensor, param, param.flat.weights_of(param.position), param.flat.owns_all
            )
        self._parameters.append({"names": names, "frozen": frozen, "weights": tensor})
        self._names[param.parameter] = names[0]

    def _add_optimizer_state(self, param: ShardedParam, name: str) -> dict[str, Any]:
        """Returns the state's entry in the manifest."""
        if not (optimizer := self._components.optimizer):
            return {}
        shaped, plain = {}, {}
        for key, value in optimizer.state_of(param.parameter).items():
            if isinstance(value, LocalSlice):
                shaped[key] = state_name(name, key)
                self._add_range(shaped[key], param, value, optimizer.is_replicated)
            else:
                plain[key] = self._encoder.encode(value, f"The optimizer's {key} for {name}")
        return {"shaped": shaped, "plain": plain}

    def _add_range(
        self, tensor: str, param: ShardedParam, local: LocalSlice, is_replica: bool
    ) -> None:
        shape, span = param.segment.shape, local.span
        memory = self._host_bytes.of(local)
        held = TensorRange(tensor, local.dtype, shape, span.start, span.stop, local.read, memory)
        if is_replica:
            self._replicas.append(held)
        elif held.byte_count or not shape.numel():  # the manifest lists an empty tensor too
            self._shards.append(held)

    def _documents(self, others: dict[str, Any], client_state: Any) -> manifest.Rank:
        encoder = self._encoder
        optimizer, scheduler = self._components.optimizer, self._components.lr_scheduler
        documents = manifest.Rank(
            module=encoder.entries(others), client=encoder.value(client_state, "client_state")
        )
        if optimizer:
            documents.optimizer = encoder.value(optimizer.settings(), "optimizer")
        if scheduler is not None:
            documents.scheduler = encoder.value(scheduler.state_dict(), "lr_scheduler")
        documents.random = randomness.documents(encoder, self._generators)
        return documents

    def _values(self) -> list[TensorRange]:
        """The documents, and the tensors that they refer to."""
        return [TensorRange.whole(name, tensor) for name, tensor in self._encoder.tensors.items()]

    def _values_to_write(
        self, reports: Sequence[_Report], folder_ranks: Sequence[int]
    ) -> list[TensorRange]:
        """Of the ranks that have the same value, the lowest writes it."""
        lower = [reports[rank]["tensors"] for rank in folder_ranks if rank < self._coordinator.rank]
        return [v for v in self._values() if not any(v.tensor in tensors for tensors in lower)]

    def _replicas_to_write(self, folder_ranks: Sequence[int]) -> Iterator[TensorRange]:
        """Each goes to the rank that has been given the fewest bytes so far."""
        if len(folder_ranks) == 1:
            yield from self._replicas
            return
        given = dict.fromkeys(folder_ranks, 0)
        for replica in self._replicas:
            rank = min(given, key=given.__getitem__)
            given[rank] += replica.byte_count
            if rank == self._coordinator.rank:
                yield replica


def _transformers_config(module: Any) -> str | None:
    """The model's `config.json`, so that an export is all that `from_pretrained` needs."""
    with suppress(AttributeError, TypeError):  # there is none, or JSON cannot hold it
        return str(module.config.to_json_string())
    return None
