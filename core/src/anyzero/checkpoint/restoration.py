"""Load a checkpoint into an engine: first check all that this rank needs, and then write."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from anyzero.checkpoint import matching, randomness, schedules
from anyzero.checkpoint.model_state import ModelState
from anyzero.checkpoint.progress import Progress
from anyzero.checkpoint.reader import Reader
from anyzero.checkpoint.values import Decoder
from anyzero.errors import warn
from anyzero.optim.groups import Pairing
from anyzero.zero.model import ShardedModel
from anyzero.zero.owners import ShardedParam
from anyzero.zero.params.local_slice import LocalSlice

if TYPE_CHECKING:
    from anyzero.checkpoint.methods import CheckpointMethods


@dataclass(frozen=True)
class Wanted:
    strict: bool
    by_name: bool
    """Not so if the caller's own function loads the model."""
    optimizer: bool
    scheduler: bool
    position: bool
    """The counters and the random number generators."""
    allow_pickle: bool


class Restoration:
    """Making one reads and verifies, but changes nothing. It makes no collective call."""

    def __init__(
        self,
        engine: "CheckpointMethods",
        sharded: ShardedModel,
        reader: Reader,
        wanted: Wanted,
        random: Mapping[str, str],
    ) -> None:
        self._engine, self._sharded, self._reader, self._wanted = engine, sharded, reader, wanted
        saved, transport = reader.manifest.ranks, sharded.transport
        own = saved[transport.rank if len(saved) == transport.ranks else 0]
        decoder = Decoder(reader, wanted.allow_pickle)

        self._found_damage = bool(sharded.damage)
        self._model = ModelState(engine.module)
        self._others = {n: decoder.decode(v) for n, v in decoder.document(own.module).items()}
        if wanted.by_name:
            matching.require_fit(self._model, reader.manifest, self._others, wanted.strict)
        self._pairs = matching.match(self._model, reader.manifest)
        self.client_state: dict[str, Any] = decoder.value(own.client)

        def part(name: str, is_wanted: bool, document: str | None) -> Any:
            if is_wanted and document is None:
                warn(f"{reader.folder} has no state for the {name}, which is left as it is.")
            return decoder.value(document) if is_wanted and document else None

        optimizer, has_scheduler = engine.optimizer, engine.lr_scheduler is not None
        self._settings = part("optimizer", wanted.optimizer and bool(optimizer), own.optimizer)
        self._schedule = part("scheduler", wanted.scheduler and has_scheduler, own.scheduler)
        self._plain: dict[ShardedParam, dict[str, Any]] = {}
        names: dict[torch.Tensor, str] = {p.parameter: x.names[0] for p, x in self._pairs.items()}
        pairing = Pairing(reader.manifest.groups, optimizer.members(names) if optimizer else [])
        if self._schedule is not None:
            scheduler = engine.lr_scheduler
            schedules.require_same_kind(self._schedule, reader.manifest.scheduler_class, scheduler)
            self._schedule = schedules.arranged(self._schedule, scheduler.state_dict(), pairing)
        if optimizer and self._settings:
            self._settings = optimizer.fit_settings(self._settings, pairing)
            for placement, parameter in self._pairs.items():
                state = parameter.optimizer
                optimizer.check_state(placement.parameter, [*state.shaped, *state.plain])
                self._plain[placement] = {k: decoder.decode(v) for k, v in state.plain.items()}
        self._random = [
            (generator, decoder.value(random[name]))
            for name, generator in randomness.generators(transport).items()
            if wanted.position and name in random
        ]

        progress = self._progress("Verifying")
        for tensor, span in self._needs():
            for _, chunk in reader.chunks(tensor, span):
                progress.advance(chunk.nbytes)

    def apply(self) -> None:
        """Call it within `ShardedModel.repairing`."""
        if self._wanted.by_name:
            self._model.load_others(self._others)
        self._apply_schedule()
        progress = self._progress("Loading")
        for placement in self._model.parameters:
            for tensor, holding in self._prepare_state(placement):
                for start, chunk in self._reader.chunks(tensor, holding.span):
                    holding.write(start, chunk)
                    progress.advance(chunk.nbytes)
            self._apply_weights(placement, progress)
        self._apply_counters()
        for generator, state in self._random:
            generator.set(state)

    def _needs(self) -> Iterator[tuple[str, slice]]:
        for placement, parameter in self._pairs.items():
            has_state = placement in self._plain and placement.flat.trainable
            state = parameter.optimizer.shaped.values() if has_state else ()
            for tensor in filter(None, [parameter.weights, *state]):
                yield tensor, placement.flat.weights_of(placement.position).span

    def _progress(self, activity: str) -> Progress:
        sizes = ((s.stop - s.start) * self._reader.dtype(t).itemsize for t, s in self._needs())
        is_first = self._sharded.transport.rank == 0
        return Progress(f"{activity} {self._reader.folder}", sum(sizes), shown=is_first)

    def _apply_weights(self, placement: ShardedParam, progress: Progress) -> None:
        if placement not in self._pairs or not (tensor := self._pairs[placement].weights):
            return
        holding = placement.flat.weights_of(placement.position)
        for start, chunk in self._reader.chunks(tensor, holding.span):
            if not self._wanted.by_name:  # where it chose these weights, add their master's digits
                chosen, low = holding.read(slice(start, start + len(chunk))), placement.flat.dtype
                chosen = chosen.cpu()
                chunk = torch.where(chunk.to(low) == chosen.to(low), chunk.to(chosen), chosen)
            holding.write(start, chunk)
            progress.advance(chunk.nbytes)

    def _prepare_state(self, placement: ShardedParam) -> list[tuple[str, LocalSlice]]:
        """A parameter that the checkpoint lacks starts its state afresh."""
        if not self._engine.optimizer:
            return []
        if not self._settings:
            if self._found_damage:  # half-updated state is worse than none
                self._engine.optimizer.prepare_state(placement.parameter, {}, {})
            return []
        shaped = self._pairs[placement].optimizer.shaped if placement in self._pairs else {}
        plain = self._plain.get(placement, {})
        dtypes = {key: self._reader.dtype(tensor) for key, tensor in shaped.items()}
        holdings = self._engine.optimizer.prepare_state(placement.parameter, dtypes, plain)
        return [(shaped[key], holding) for key, holding in holdings.items()]

    def _apply_schedule(self) -> None:
        optimizer, scheduler = self._engine.optimizer, self._engine.lr_scheduler
        if self._schedule is not None:
            scheduler.load_state_dict(self._schedule)
        if optimizer and self._settings:
            optimizer.load_settings(self._settings)
        elif optimizer and self._schedule is not None and hasattr(scheduler, "get_last_lr"):
            # torch's schedulers leave the rate to the optimizer's state, which is not loaded.
            settings = optimizer.settings()
            for group, rate in zip(settings["param_groups"], scheduler.get_last_lr(), strict=False):
                group["lr"] = float(rate)
            optimizer.load_settings(settings)

    def _apply_counters(self) -> None:
        engine, manifest = self._engine, self._reader.manifest
        if self._wanted.position:
            for name, count in manifest.counters:
                setattr(engine, name, count)
            if manifest.dropped_gradients:
                warn(
                    f"{self._reader.folder} was saved in the middle of an accumulation, without "
                    "its gradients. That accumulation begins again with the next micro-batch."
                )
        # The next micro-batch begins an accumulation, whatever their length is now.
        cadence = self._sharded.cadence
        cadence.counted_from, cadence.is_mid_accumulation = cadence.micro_steps, False
        self._sharded.reducer.clear()
