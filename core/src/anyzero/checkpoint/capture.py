"""What an engine saves: the draft of the manifest, and this rank's spans."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from anyzero._version import __version__
from anyzero.checkpoint import manifest, randomness
from anyzero.checkpoint.model_state import ModelState, is_frozen
from anyzero.checkpoint.spans import Span, state_name, weights_name
from anyzero.checkpoint.team import Team
from anyzero.checkpoint.values import OPT_IN, Encoder
from anyzero.errors import warn
from anyzero.zero.model import ShardedModel
from anyzero.zero.owners import ShardedParam
from anyzero.zero.params.local_slice import LocalSlice

if TYPE_CHECKING:
    from anyzero.checkpoint.methods import CheckpointMethods


class Capture:
    def __init__(self, engine: "CheckpointMethods", sharded: ShardedModel, team: Team) -> None:
        self._engine, self._sharded, self._team = engine, sharded, team
        self._encoder = Encoder()
        self._parameters: list[Any] = []
        self._names: dict[Any, str] = {}
        self._shards: list[Span] = []
        self._replicas: list[Span] = []

    def take(self, client_state: Any, exclude_frozen: bool) -> tuple[manifest.Manifest, list[Span]]:
        """Collective. The spans read the engine's own memory."""
        reports = self._team.each(lambda: self._report(client_state, exclude_frozen))
        if pickled := next((text for report in reports for text in report["pickled"]), None):
            warn(f"{pickled}, is saved as a pickle. To load this checkpoint, {OPT_IN}.")
        if dropped_gradients := any(report["has_gradients"] for report in reports):
            warn(
                "This checkpoint is saved in the middle of an accumulation, and does not hold the "
                "gradients so far. Training goes on with them, but a resumed run begins the "
                "accumulation again. Save after an optimizer step to resume exactly."
            )
        states = {name: state for report in reports for name, state in report["states"].items()}
        for parameter in self._parameters:
            parameter["optimizer"] = states.get(parameter["names"][0], {})
        counters = {name: getattr(self._engine, name) for name in manifest.Counters.model_fields}
        optimizer, scheduler = self._engine.optimizer, self._engine.lr_scheduler
        draft = manifest.Manifest(
            generation=reports[0]["generation"],
            saved_by=f"anyzero {__version__}",
            stage=self._sharded.policy.config.zero_optimization.stage,
            node_local=len(self._team.site) < len(reports),
            dropped_gradients=dropped_gradients,
            counters=manifest.Counters(**counters),
            transformers_config=reports[0]["transformers_config"],
            parameters=self._parameters,
            groups=optimizer.members(self._names) if optimizer else [],
            scheduler_class=scheduler and type(scheduler).__name__,
            ranks=[report["rank"] for report in reports],
            tensors={name: t for report in reports for name, t in report["tensors"].items()},
        )
        return draft, [*self._shards, *self._own_replicas(), *self._own_values(reports)]

    def _report(self, client_state: Any, exclude_frozen: bool) -> dict[str, Any]:
        model, is_first = ModelState(self._engine.module), self._team.rank == 0
        states = {}
        for placement, names in model.parameters.items():
            frozen = is_frozen(placement)
            weights = placement.flat.weights_of(placement.position)
            saved = None if frozen and exclude_frozen else weights_name(names[0])
            if saved:
                self._add(saved, weights, placement)
            self._parameters.append({"names": names, "frozen": frozen, "weights": saved})
            self._names[placement.parameter] = names[0]
            state = self._optimizer_state(names[0], placement)
            # The rank that has a parameter's first element speaks for it.
            if is_first if placement.flat.owns_all else weights.span.start == 0 < weights.span.stop:
                states[names[0]] = state
        rank = self._documents(model, client_state)
        described = [*self._shards, *(self._replicas if is_first else ()), *self._values()]
        return {
            "generation": manifest.new_generation(),
            "rank": rank.model_dump(),
            "states": states,
            "tensors": {span.tensor: span.description() for span in described},
            "pickled": self._encoder.pickled,
            "has_gradients": any(gradient.used for gradient in self._sharded.reducer.gradients),
            "transformers_config": _transformers_config(self._engine.module) if is_first else None,
        }

    def _optimizer_state(self, name: str, placement: ShardedParam) -> dict[str, Any]:
        shaped, plain, optimizer = {}, {}, self._engine.optimizer
        for key, value in optimizer.state_of(placement.parameter).items() if optimizer else ():
            if isinstance(value, LocalSlice):
                shaped[key] = state_name(name, key)
                self._add(shaped[key], value, placement)
            else:
                plain[key] = self._encoder.encode(value, f"The optimizer's {key} for {name}")
        return {"shaped": shaped, "plain": plain}

    def _add(self, name: str, holding: LocalSlice, placement: ShardedParam) -> None:
        shape, held = placement.segment.shape, holding.span
        span = Span(name, holding.dtype, shape, held.start, held.stop, holding.read)
        if placement.flat.owns_all:
            self._replicas.append(span)
        elif span.byte_count or not shape.numel():
            self._shards.append(span)

    def _documents(self, model: ModelState, client_state: Any) -> manifest.Rank:
        encoder, optimizer = self._encoder, self._engine.optimizer
        scheduler = self._engine.lr_scheduler
        return manifest.Rank(
            module=encoder.entries(model.others),
            client=encoder.value(client_state, "client_state"),
            optimizer=encoder.value(optimizer.settings(), "optimizer") if optimizer else None,
            scheduler=scheduler and encoder.value(scheduler.state_dict(), "lr_scheduler"),
            random=randomness.documents(encoder, self._sharded.transport),
        )

    def _values(self) -> list[Span]:
        return [Span.whole(name, tensor) for name, tensor in self._encoder.tensors.items()]

    def _own_values(self, reports: Sequence[dict[str, Any]]) -> list[Span]:
        """Of the ranks at a site that have the same value, the first writes it."""
        earlier = [reports[rank]["tensors"] for rank in self._team.site if rank < self._team.rank]
        return [s for s in self._values() if not any(s.tensor in tensors for tensors in earlier)]

    def _own_replicas(self) -> Iterator[Span]:
        """The ranks at a site share out what they all have."""
        loads = dict.fromkeys(self._team.site, 0)
        for span in self._replicas:
            rank = min(loads, key=loads.__getitem__)
            loads[rank] += span.byte_count
            if rank == self._team.rank:
                yield span


def _transformers_config(module: Any) -> str | None:
    """So that an export is all that `from_pretrained` needs."""
    with suppress(AttributeError, TypeError):  # there is none, or JSON cannot hold it
        return str(module.config.to_json_string())
    return None
