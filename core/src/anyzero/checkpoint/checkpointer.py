"""The calls that save and load a sharded model's run, each from start to end."""

import gc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from anyzero.checkpoint.export import files, whole_weights
from anyzero.checkpoint.export.state_dict import lazy_state_dict, materialize
from anyzero.checkpoint.export.unsplit_entries import UnsplitStateDicts
from anyzero.checkpoint.failures import failing_together, on_rank_zero
from anyzero.checkpoint.format.folder import checked_path, tag_to_save
from anyzero.checkpoint.format.manifest import DamageError, Manifest
from anyzero.checkpoint.format.ranges import TensorRange
from anyzero.checkpoint.format.reader import Reader, intact_alternative
from anyzero.checkpoint.format.values import Decoder
from anyzero.checkpoint.interruptions import is_in_the_models_own_code, work_under_way
from anyzero.checkpoint.load.loader import Loader, LoadOptions, find_checkpoint
from anyzero.checkpoint.save import background
from anyzero.checkpoint.save.background import BackgroundSaver
from anyzero.checkpoint.save.capture import Capture
from anyzero.checkpoint.save.writer import SaveFolder, Writer
from anyzero.checkpoint.state import randomness
from anyzero.checkpoint.state.components import Components
from anyzero.errors import CheckpointError, DamagedStateError, warn
from anyzero.mesh.coordinator import Coordinator
from anyzero.mesh.generators import Generator
from anyzero.optim.optimizer import optimizer_of
from anyzero.zero.model import ShardedModel


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A call makes dozens of objects for each tensor, which Python would search for cycles."""
    if not gc.isenabled():
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()


class Checkpointer:
    """One engine's entry point for saving and loading. It owns the save in the background.

    Every rank makes each call that saves, loads or gathers. An error on one is raised on all.
    """

    def __init__(self, sharded: ShardedModel) -> None:
        self._sharded, self._coordinator = sharded, sharded.transport.coordinator
        self._config = sharded.policy.config
        self.background = BackgroundSaver()
        self._state_dicts = UnsplitStateDicts(sharded)

    @_collector_paused()
    def save(
        self,
        components: Components,
        save_dir: str | os.PathLike[str] | None,
        tag: str,
        client_state: Mapping[str, Any] | None,
        save_latest: bool,
        exclude_frozen: bool,
    ) -> None:
        settings, coordinator = self._config.checkpoint, self._coordinator
        compared = [f"tag={tag!r}"] if settings.tag_validation == "fail" else []
        compared += ["exclude_frozen_parameters=True"] if exclude_frozen else []
        self._refuse_nested("save_checkpoint", only_reads=True)
        with self._call(f"save_checkpoint({', '.join(compared)})"):
            self._refuse_damage_on_any_rank(self._coordinator)
            if any(coordinator.exchange(save_dir is None)) or save_dir is None:
                raise ValueError("save_dir is None. Give every rank the folder to save in.")
            tag = self._rank_zeros_tag(tag)
            with failing_together(coordinator):
                root = checked_path(Path(save_dir)).absolute()
            if settings.use_node_local_storage:
                folder = SaveFolder.on_each_host(root, coordinator)
            else:
                folder = SaveFolder.shared(root, coordinator)
            tag = tag_to_save(tag, save_latest)
            self._sharded.commit_edits()
            capture = Capture(components, self._sharded, self._generators(), folder.ranks)
            draft, ranges = capture.take(dict(client_state or {}), exclude_frozen)
            writer = Writer(
                folder, tag, draft, ranges, coordinator, save_latest, settings.keep_last
            )
            if settings.background:
                self.background.start(writer)
            else:
                writer.run()

    @_collector_paused()
    def load(
        self, components: Components, root: Path, tag: str | None, options: LoadOptions
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """The checkpoint's folder and the client state, or two `None` if there is none."""
        custom = ", custom_load_fn" if options.custom_load_fn else ""
        self._refuse_nested("load_checkpoint", only_reads=False)
        with self._call(f"load_checkpoint(tag={tag!r}{custom})"):
            return self._load(components, root, tag, options)

    @_collector_paused()
    def capture(
        self,
        components: Components,
        client_state: dict[str, Any],
        folder_ranks: Sequence[int],
        coordinator: Coordinator,
    ) -> tuple[Manifest, list[TensorRange]]:
        """What a save would write, for ranks that have just stepped or have finished.

        They talk only through that coordinator, so the process group may be gone.
        """
        if optimizer := optimizer_of(self._sharded):
            optimizer.finish_last_step()
        self._sharded.finish_updates()
        self._refuse_damage_on_any_rank(coordinator)
        self._sharded.commit_edits()
        capture = Capture(components, self._sharded, self._generators(), folder_ranks, coordinator)
        return capture.take(client_state, exclude_frozen=False)

    @_collector_paused()
    def restore(
        self, components: Components, reader: Reader, options: LoadOptions
    ) -> dict[str, Any]:
        """Load from that reader, and return the client state. A `DamageError` changes nothing."""
        with self._call("initialize(), resuming"):
            return self._load_from(reader, components, options)

    def whole_state_dict(self, module: nn.Module, exclude_frozen: bool) -> dict[str, Any] | None:
        """The unsharded state dict on rank 0, and `None` on the others."""
        self._refuse_nested("A gather of the whole state dict", only_reads=True)
        with self._call("a call that gathers the whole state dict"):
            self._refuse_damage_on_any_rank(self._coordinator)
            if not (keep := self._coordinator.rank == 0):
                self._state_dicts.note_left_out()
            return whole_weights.consolidate(module, self._sharded, exclude_frozen, keep)

    def save_whole_state_dict(self, path: Path, state: dict[str, Any] | None) -> None:
        """Rank 0 writes its `state` as one file."""
        with self._call("save_16bit_model()"):
            on_rank_zero(self._coordinator, lambda: files.write_file(path, state or {}))

    def load_whole_state_dict(
        self,
        module: nn.Module,
        read_state: Callable[[], Mapping[str, Any]],
        strict: bool,
        custom_load_fn: Callable[..., Any] | None,
    ) -> None:
        with self._call("load_module_state_dict()"):
            whole_weights.load(module, self._coordinator, read_state, strict, custom_load_fn)

    def wait(self) -> None:
        """Return once the save in the background is on the disk, or raise its error."""
        self.background.join()
        self.background.raise_failure()

    def raise_failure(self) -> None:
        """Raise the error of a save in the background, if it has already failed."""
        self.background.raise_failure()

    def close(self) -> None:
        """Wait for the save in the background, and free its copy of the state."""
        self.wait()
        self.background = BackgroundSaver()

    def _rank_zeros_tag(self, tag: str) -> str:
        """Tags that come from each rank's clock differ now and then, which should cost no save."""
        tags: list[str] = self._coordinator.exchange(tag)
        other = next((rank for rank, theirs in enumerate(tags) if theirs != tags[0]), None)
        if other and self._config.checkpoint.tag_validation == "warn":
            warn(
                f"Rank 0 gave the tag {tags[0]!r}, and rank {other} gave {tags[other]!r}. "
                "The whole checkpoint is saved under rank 0's."
            )
        return tags[0]

    def _generators(self) -> dict[str, Generator]:
        transport = self._sharded.transport
        return randomness.generators(self._sharded.module, transport.accelerator, transport.device)

    def _refuse_nested(self, call: str, only_reads: bool) -> None:
        """Raise, before anything is touched, if a handler or a hook has broken into our work."""
        if (work := work_under_way()) is None:
            return
        # Weights stand still in forward, and whole ones in a backward that needs no other rank.
        if self._sharded.policy.shards_weights:
            is_still = work == "forward" and is_in_the_models_own_code()
        else:
            is_still = work == "forward" or (work == "backward" and self._coordinator.size == 1)
        if not (only_reads and is_still):
            raise CheckpointError(
                f"{call} cannot run in the middle of {work}, as from a signal handler or a hook, "
                "so it did nothing. Set a flag there, and make the call after engine.step()."
            )

    def _refuse_damage_on_any_rank(self, coordinator: Coordinator) -> None:
        """Ctrl-C may cut a step short on one rank, and come just after it on another."""
        damages = coordinator.exchange(self._sharded.damage)
        self._sharded.refuse_if_damaged()
        for rank, damage in enumerate(damages):
            if damage:
                raise DamagedStateError(
                    f"On rank {rank}: {damage.rstrip('.')}. The state may be half updated, so it "
                    "cannot be saved. Mend the cause, and load a checkpoint."
                )

    @contextmanager
    def _call(self, call: str) -> Iterator[None]:
        """Begin once earlier saves have ended and every rank has reached the same call."""
        background.join_all()
        self.wait()
        if not self._sharded.is_training:
            raise CheckpointError(f"This engine was destroyed, so it is too late for {call}.")
        if optimizer := optimizer_of(self._sharded):
            optimizer.finish_last_step()
        self._sharded.finish_updates()  # one that failed is then damage, which a load can mend
        self._sharded.follow_changes()
        with self._sharded.transport.together(call):
            yield

    def _load(
        self, components: Components, root: Path, tag: str | None, options: LoadOptions
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        try:
            if (reader := find_checkpoint(root, tag, self._coordinator)) is None:
                return None, None
            return str(reader.folder), self._load_from(reader, components, options)
        except DamageError as error:
            other = on_rank_zero(self._coordinator, lambda: intact_alternative(root, tag))
            raise CheckpointError(f"{error} Nothing was loaded.{other}") from None

    @torch.inference_mode(False)  # the tensors that it makes will be trained
    @torch.no_grad()
    def _load_from(
        self, reader: Reader, components: Components, options: LoadOptions
    ) -> dict[str, Any]:
        coordinator = self._coordinator
        generators, mesh = self._generators(), self._sharded.transport.mesh
        random = randomness.documents_to_load(reader.manifest.ranks, generators, mesh)
        with failing_together(coordinator):
            loader = Loader(components, self._sharded, reader, options, coordinator)
            state = loader.validate(generators, random)
        try:
            if options.custom_load_fn:
                self._run_custom_load(components.module, reader, options)
            with self._sharded.repairing(), failing_together(coordinator):
                loader.apply(state)
        except CheckpointError as error:
            raise CheckpointError(
                f"{reader.folder} was only partly loaded, so load a checkpoint again before you "
                f"train on. {error}"
            ) from error
        return state.client

    def _run_custom_load(self, module: nn.Module, reader: Reader, options: LoadOptions) -> None:
        def read_state() -> dict[str, Any]:
            decoder = Decoder(reader, options.allow_pickle)
            return materialize(lazy_state_dict(reader, decoder=decoder))

        whole_weights.load(
            module, self._coordinator, read_state, options.strict, options.custom_load_fn
        )
