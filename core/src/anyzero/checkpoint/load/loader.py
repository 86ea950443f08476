"""Load a checkpoint into a run's components: first check all that this rank needs, then write."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from anyzero.checkpoint.failures import on_rank_zero
from anyzero.checkpoint.format import folder
from anyzero.checkpoint.format.boxes import Runs
from anyzero.checkpoint.format.manifest import parse, read_text
from anyzero.checkpoint.format.reader import Reader
from anyzero.checkpoint.format.values import Decoder
from anyzero.checkpoint.load import fitting, schedules
from anyzero.checkpoint.load.encoded import fill_encoded
from anyzero.checkpoint.progress import Progress
from anyzero.checkpoint.state.components import Components
from anyzero.checkpoint.state.host_bytes import SMALL_BYTES, HostBytes
from anyzero.checkpoint.state.model import ModelState
from anyzero.checkpoint.state.per_rank import PerRankState
from anyzero.checkpoint.state.split import SplitLayout
from anyzero.errors import warn
from anyzero.mesh.coordinator import Coordinator
from anyzero.mesh.generators import Generator
from anyzero.optim.groups import Pairing
from anyzero.optim.optimizer import ShardedOptimizer
from anyzero.zero.model import ShardedModel
from anyzero.zero.params.local_slice import LocalSlice
from anyzero.zero.sharded_param import ShardedParam

_MOST_KEPT_BYTES = 32 << 20


@dataclass(frozen=True)
class LoadOptions:
    """What the caller of `load_checkpoint` asked for."""

    strict: bool
    optimizer: bool
    scheduler: bool
    train_state: bool
    """The counters and the random number generators."""
    allow_pickle: bool
    custom_load_fn: Callable[..., Any] | None
    """The caller's own way to load the model, in place of matching by name."""


class _Need(NamedTuple):
    """What this rank reads of one stored tensor: a span of its box, or of all of it."""

    tensor: str
    start: int
    stop: int
    box: Runs | None

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop)


@dataclass
class ValidatedState:
    """The small state that a rank will load, decoded and checked.

    Weights, and optimizer state of their shape, are too large to hold twice. They are only
    verified, and `Loader.apply` reads them again.
    """

    others: dict[str, Any]
    """The module's buffers and extra state."""
    client: dict[str, Any]
    was_damaged: bool
    """Whether a step or a load had been cut short before this load began."""
    optimizer: Any = None
    """The optimizer's settings. If there are none, its state is not loaded either."""
    plain: dict[ShardedParam, dict[str, Any]] = field(default_factory=dict)
    """Each parameter's optimizer state that is not shaped like it, such as its step count."""
    scheduler: Any = None
    data: dict[str, Any] | None = None
    own_data: dict[str, Any] | None = None
    random: list[tuple[Generator, Any]] = field(default_factory=list)
    small: dict[_Need, bytes] = field(default_factory=dict)
    """The bytes of small spans, so that those are read only once."""
    byte_count: int = 0
    """How much this rank reads of the weights, and of the state of their shape."""


def find_checkpoint(root: Path, tag: str | None, coordinator: Coordinator) -> Reader | None:
    """A reader of the checkpoint that rank 0 finds, if it finds one. Collective.

    All ranks use rank 0's manifest, because another host's own copy may be out of date.
    """

    def find() -> tuple[str, str] | None:
        if (path := folder.tag_folder(root, tag)) is None:
            warn(folder.nothing_found(root, tag))
            return None
        folder.refuse_deepspeeds(path)
        return str(path.relative_to(root)), read_text(path)

    if (found := on_rank_zero(coordinator, find)) is None:
        return None
    name, text = found
    return Reader(root / name, parse(text, root / name))


class Loader:
    """One rank's part in loading a checkpoint. It sends no message to the others.

    `validate` changes nothing, so a checkpoint that any rank refuses leaves all as they were.
    Call `apply` only once every rank has validated.
    """

    def __init__(
        self,
        components: Components,
        sharded: ShardedModel,
        reader: Reader,
        options: LoadOptions,
        coordinator: Coordinator,
    ) -> None:
        self._components, self._sharded = components, sharded
        self._reader, self._options = reader, options
        self._rank, self._ranks = coordinator.rank, coordinator.size
        self._decoder = Decoder(reader, options.allow_pickle)
        self._host_bytes = HostBytes()
        self._model = ModelState(components.module)
        self._layout = SplitLayout(components.module, sharded)
        self._per_rank = PerRankState(sharded)
        self._pairs = fitting.match(self._model, reader.manifest)

    def validate(
        self, generators: Mapping[str, Generator], random_documents: Mapping[str, str]
    ) -> ValidatedState:
        """Raise unless the checkpoint fits, and every byte that this rank needs is intact."""
        manifest, decoder, options = self._reader.manifest, self._decoder, self._options
        optimizer, scheduler = self._components.optimizer, self._components.lr_scheduler
        documents = manifest.ranks[self._rank if len(manifest.ranks) == self._ranks else 0]

        others = self._read_others()
        if options.custom_load_fn is None:
            fitting.require_same_quantisation(self._model, self._reader, others)
            fitting.require_fit(self._model, manifest, others, options.strict)
            others = self._as_the_model_has_them(others)
        state = ValidatedState(others, decoder.value(documents.client), bool(self._sharded.damage))

        if options.optimizer and optimizer:
            state.optimizer = self._decode_or_warn(documents.optimizer, "optimizer")
        if options.scheduler and scheduler is not None:
            state.scheduler = self._decode_or_warn(documents.scheduler, "scheduler")
        pairing = self._pair_groups()
        if state.scheduler is not None:
            schedules.require_same_kind(state.scheduler, manifest.scheduler_class, scheduler)
            state.scheduler = schedules.arranged(state.scheduler, scheduler.state_dict(), pairing)
        if optimizer and state.optimizer:
            state.optimizer = optimizer.fit_settings(state.optimizer, pairing)
            state.plain = self._validate_optimizer_state(optimizer)
        if options.train_state and self._components.data:
            # Scripts single out rank 0, so on another number of ranks the rest follow the last.
            alike = self._rank if len(manifest.ranks) == self._ranks or not self._rank else -1
            state.data, state.own_data = (
                decoder.value(name) if (name := manifest.ranks[rank].data) else None
                for rank in (0, alike)
            )
            self._components.data.check_state(state.data)
        if options.train_state:
            state.random = [
                (generator, decoder.value(random_documents[name]))
                for name, generator in generators.items()
                if name in random_documents
            ]

        self._verify(list(self._needs(state)), state)
        return state

    def apply(self, state: ValidatedState) -> None:
        """Replace the components' state. Call it within `ShardedModel.repairing`."""
        if self._options.custom_load_fn is None:
            self._model.load_others(state.others)
        self._apply_settings(state)
        progress = self._progress("Loading", state)
        for param in self._model.parameters:
            for tensor, local in self._prepare_optimizer_state(param, state):
                need = _need(tensor, local.span, self._box_of_state(param))
                self._fill(local, need, state, progress)
            self._apply_weights(param, state, progress)
        self._per_rank.load(self._reader if state.optimizer else None)
        optimizer = self._components.optimizer
        if optimizer and state.optimizer and self._options.custom_load_fn is None:
            optimizer.load_own_state(state.optimizer)
        self._apply_train_state()
        if self._components.data and state.data is not None:
            self._components.data.load_state_dict(state.data, state.own_data)
        for generator, saved in state.random:
            generator.set(saved)

    def _read_others(self) -> dict[str, Any]:
        """This rank's own if the saved ranks held what ours do, and else the unsplit model's."""
        manifest, decoder = self._reader.manifest, self._decoder
        layout = manifest.split.layout if manifest.split else None
        if (len(manifest.ranks), layout) == (self._ranks, self._layout.digest):
            own = decoder.entries(manifest.ranks[self._rank].module)
            return {name: decoder.decode(value) for name, value in own.items()}
        unsplit = decoder.entries(manifest.module)
        return {name: self._own_part(name, value) for name, value in unsplit.items()}

    def _own_part(self, name: str, encoded: Any) -> Any:
        """An entry of the unsplit model. Of a split buffer, only this rank's box is read."""
        if (boxes := self._layout.buffers.get(name)) is None:
            return self._decoder.decode(encoded)
        tensor = encoded.get("tensor") if isinstance(encoded, dict) else None
        if isinstance(tensor, str) and (stored := self._reader.manifest.tensors.get(tensor)):
            fitting.require_shape(name, stored.shape, boxes.split.shape)
            return self._reader.whole(tensor, box=boxes.box.ranges)
        value = self._decoder.decode(encoded)
        shape = list(value.shape) if isinstance(value, torch.Tensor) else None
        fitting.require_shape(name, shape, boxes.split.shape)
        return boxes.own(value)

    def _as_the_model_has_them(self, others: dict[str, Any]) -> dict[str, Any]:
        """A saved parameter may be a buffer here, as a weight's scales are below stage 3."""
        reader, model = self._reader, self._model
        saved = ((n, p.weights) for p in reader.manifest.parameters for n in p.names if p.weights)
        others = others | {
            n: self._own_part(n, {"tensor": t}) for n, t in saved if n in model.others
        }
        left_out = fitting.scales_left_out(model, reader.manifest)
        return {name: value for name, value in others.items() if name not in left_out}

    def _decode_or_warn(self, document: str | None, component: str) -> Any:
        if document is None:
            warn(f"{self._reader.folder} has no state for the {component}, which is left as it is.")
        return self._decoder.value(document) if document else None

    def _pair_groups(self) -> Pairing:
        """Which of the saved optimizer's parameter groups goes with each of ours."""
        optimizer = self._components.optimizer
        names: dict[torch.Tensor, str] = {
            param.parameter: saved.names[0] for param, saved in self._pairs.items()
        }
        if not optimizer:
            return Pairing(self._reader.manifest.groups, [])
        of_experts = [i for i, group in enumerate(optimizer.param_groups) if group.get("moe")]
        return Pairing(self._reader.manifest.groups, optimizer.members(names), of_experts)

    def _validate_optimizer_state(
        self, optimizer: ShardedOptimizer
    ) -> dict[ShardedParam, dict[str, Any]]:
        """Returns the state that is not shaped like its parameter."""
        plain = {}
        for param, saved in self._pairs.items():
            state = saved.optimizer
            optimizer.check_state(param.parameter, [*state.shaped, *state.plain])
            span = optimizer.span_of_state(param.parameter)
            # It may be large, so a rank that keeps none of the parameter's state reads little.
            plain[param] = {
                key: self._decoder.decode(
                    value if span.stop > span.start or key == "step" else None
                )
                for key, value in state.plain.items()
            }
        return plain

    def _box_of_state(self, param: ShardedParam) -> Runs | None:
        optimizer = self._components.optimizer
        return None if optimizer and optimizer.keeps_unsplit_state else _box_of(param)

    def _needs(self, state: ValidatedState) -> Iterator[_Need]:
        if state.optimizer:
            for name, own in self._per_rank.stored_in(self._reader).items():
                yield _Need(name, 0, len(own), None)
        for param, saved in self._pairs.items():
            span = param.flat.weights_of(param.position).span
            if saved.weights:
                yield _need(saved.weights, span, _box_of(param))
            if param in state.plain and (optimizer := self._components.optimizer):
                span, box = optimizer.span_of_state(param.parameter), self._box_of_state(param)
                for tensor in saved.optimizer.shaped.values():
                    yield _need(tensor, span, box)

    def _verify(self, needs: list[_Need], state: ValidatedState) -> None:
        reader, room = self._reader, _MOST_KEPT_BYTES
        sizes = [(need.stop - need.start) * reader.dtype(need.tensor).itemsize for need in needs]
        state.byte_count = sum(sizes)
        progress = self._progress("Verifying", state)
        for need, size in zip(needs, sizes, strict=True):
            for memory in reader.verified(need.tensor, need.span, need.box):
                progress.advance(len(memory))
                if len(memory) == size <= SMALL_BYTES and (room := room - size) >= 0:
                    state.small[need] = bytes(memory)

    def _fill(
        self, local: LocalSlice, need: _Need, state: ValidatedState, progress: Progress
    ) -> None:
        dtype = self._reader.dtype(need.tensor)
        if local.format:
            fill_encoded(local, self._reader, need.tensor, need.box)
            progress.advance((need.stop - need.start) * dtype.itemsize)
            return
        if not (kept := state.small.get(need)):
            for start, chunk in self._reader.chunks(need.tensor, need.span, need.box):
                local.write(start, chunk)
                progress.advance(chunk.nbytes)
            return
        is_plain_copy = len(local.arrays) == 1 and local.dtype == dtype
        if is_plain_copy and (memory := self._host_bytes.of(local)):
            memory[:] = kept
        else:
            local.write(need.start, torch.frombuffer(bytearray(kept), dtype=dtype))
        progress.advance(len(kept))

    def _progress(self, activity: str, state: ValidatedState) -> Progress:
        activity = f"{activity} {self._reader.folder}"
        return Progress(activity, state.byte_count, shown=self._rank == 0)

    def _apply_settings(self, state: ValidatedState) -> None:
        optimizer, scheduler = self._components.optimizer, self._components.lr_scheduler
        if state.scheduler is not None:
            scheduler.load_state_dict(state.scheduler)
        if optimizer and state.optimizer:
            optimizer.load_settings(state.optimizer)
        elif optimizer and state.scheduler is not None and hasattr(scheduler, "get_last_lr"):
            # torch's schedulers leave the rate to the optimizer's state, which is not loaded.
            settings = optimizer.settings()
            for group, rate in zip(settings["param_groups"], scheduler.get_last_lr(), strict=False):
                group["lr"] = float(rate)
            optimizer.load_settings(settings)

    def _prepare_optimizer_state(
        self, param: ShardedParam, state: ValidatedState
    ) -> list[tuple[str, LocalSlice]]:
        """Make room for a parameter's state. Returns each stored tensor and where it goes.

        A parameter that the checkpoint lacks starts its state afresh.
        """
        optimizer = self._components.optimizer
        if not optimizer:
            return []
        if not state.optimizer:
            if state.was_damaged:  # half-updated state is worse than none
                optimizer.prepare_state(param.parameter, {}, {})
            return []
        shaped = self._pairs[param].optimizer.shaped if param in self._pairs else {}
        dtypes = {key: self._reader.dtype(tensor) for key, tensor in shaped.items()}
        prepared = optimizer.prepare_state(param.parameter, dtypes, state.plain.get(param, {}))
        return [(shaped[key], local) for key, local in prepared.items()]

    def _apply_weights(
        self, param: ShardedParam, state: ValidatedState, progress: Progress
    ) -> None:
        if param not in self._pairs or not (tensor := self._pairs[param].weights):
            values = state.others.get(self._model.parameters[param][0])  # it was saved as a buffer
            if isinstance(values, torch.Tensor) and self._options.custom_load_fn is None:
                param.flat.weights_of(param.position).write_share_of(param.own_box(values))
            return
        local = param.flat.weights_of(param.position)
        need = _need(tensor, local.span, _box_of(param))
        if self._options.custom_load_fn is None:
            self._fill(local, need, state, progress)
            return
        if local.format:  # it has no room for more digits than the function has loaded
            return
        for start, chunk in self._reader.chunks(tensor, need.span, need.box):
            loaded = local.read(slice(start, start + len(chunk))).cpu()
            local.write(start, _with_saved_precision(loaded, chunk, param.flat.dtype))
            progress.advance(chunk.nbytes)

    def _apply_train_state(self) -> None:
        train_state, manifest = self._components.train_state, self._reader.manifest
        if self._options.train_state:
            train_state.load_state_dict(manifest.counters.model_dump())
            if manifest.dropped_gradients:
                warn(
                    f"{self._reader.folder} was saved in the middle of an accumulation, without "
                    "its gradients. That accumulation begins again with the next micro-batch."
                )
        else:
            train_state.restart_accumulation()
        self._sharded.reducer.clear()


def _need(tensor: str, span: slice, box: Runs | None) -> _Need:
    return _Need(tensor, span.start, span.stop, box)


def _box_of(param: ShardedParam) -> Runs | None:
    return boxes.box.ranges if (boxes := param.boxes) else None


def _with_saved_precision(
    loaded: torch.Tensor, saved: torch.Tensor, compute_dtype: torch.dtype
) -> torch.Tensor:
    """The weights that a `custom_load_fn` loaded, with the digits that rounding took from them.

    It writes to parameters of `compute_dtype`. Where it wrote the saved value, rounded, the exact
    one takes its place. Where it wrote something else, that stays.
    """
    is_unchanged = saved.to(compute_dtype) == loaded.to(compute_dtype)
    return torch.where(is_unchanged, saved.to(loaded), loaded)
