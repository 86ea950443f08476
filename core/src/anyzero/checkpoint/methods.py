"""The engine's methods for saving and loading."""

import os
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from anyzero.checkpoint import background, export, loading, whole_weights
from anyzero.checkpoint.background import BackgroundSaver
from anyzero.checkpoint.capture import Capture
from anyzero.checkpoint.folder import tag_to_save
from anyzero.checkpoint.publication import Publication
from anyzero.checkpoint.restoration import Wanted
from anyzero.checkpoint.team import Team
from anyzero.errors import CheckpointError, warn
from anyzero.optim.optimizer import ShardedOptimizer
from anyzero.zero.model import ShardedModel

Folder = str | os.PathLike[str]


class CheckpointMethods:
    module: nn.Module
    optimizer: ShardedOptimizer | None
    lr_scheduler: Any
    global_steps: int
    global_samples: int
    skipped_steps: int
    _sharded: ShardedModel
    _saver: BackgroundSaver | None = None

    def save_checkpoint(
        self,
        save_dir: Folder,
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Save all that is needed to resume, in `save_dir/tag`. Every rank must call it."""
        tag = f"global_step{self.global_steps}" if tag is None else str(tag)
        root, settings = Path(save_dir).absolute(), self._sharded.policy.config.checkpoint
        excluding = ", exclude_frozen_parameters=True" if exclude_frozen_parameters else ""
        with self._checkpoint_call(f"save_checkpoint(tag={tag!r}{excluding})", root) as team:
            tag = tag_to_save(tag, save_latest)
            self._sharded.settle()
            capture = Capture(self, self._sharded, team)
            draft, spans = capture.take(dict(client_state or {}), exclude_frozen_parameters)
            publication = Publication(
                root, tag, draft, spans, team, save_latest, settings.keep_last
            )
            if settings.background:
                self._saver = self._saver or BackgroundSaver()
                self._saver.start(publication, self._sharded.transport.group)
            else:
                publication.run()
        return True

    def load_checkpoint(
        self,
        load_dir: Folder,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Callable[..., Any] | None = None,
        *,
        allow_pickle: bool = False,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """The checkpoint's folder and the client state, or two `None`. Every rank must call it."""
        wanted = Wanted(
            strict=load_module_strict,
            by_name=custom_load_fn is None,
            optimizer=load_optimizer_states and not load_module_only,
            scheduler=load_lr_scheduler_states and not load_module_only,
            position=not load_module_only,
            allow_pickle=allow_pickle,
        )
        tag, custom = tag if tag is None else str(tag), ", custom_load_fn" if custom_load_fn else ""
        with self._checkpoint_call(f"load_checkpoint(tag={tag!r}{custom})") as team:
            root = Path(load_dir)
            return loading.load(self, self._sharded, team, root, tag, wanted, custom_load_fn)

    def wait_for_checkpoint(self) -> None:
        """Return once a save in the background is on the disk, or raise its error."""
        if self._saver:
            self._saver.join()
            self._saver.raise_failure()

    def save_16bit_model(
        self,
        save_dir: Folder,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Write the whole state dict as one file, and say if it did. Every rank must call it."""
        path, is_sharded = Path(save_dir, save_filename), self._sharded.policy.shards_weights
        if is_sharded and not self.zero_gather_16bit_weights_on_model_save():
            warn(f"{path} is not written, since stage3_gather_16bit_weights_on_model_save is off.")
            return False
        state = self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)
        with self._checkpoint_call("save_16bit_model()") as team:
            team.first(lambda: export.write_file(path, state or {}))
        return True

    save_fp16_model = save_16bit_model

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return self._sharded.policy.config.zero_optimization.gather_16bit_weights_on_model_save

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """The whole state dict on rank 0, and `None` on the others. Every rank must call it."""
        with self._checkpoint_call("a call that gathers the whole state dict"):
            return whole_weights.consolidate(self.module, self._sharded, exclude_frozen_parameters)

    def module_state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        """The model's own `state_dict`. At stage 3, call it inside `GatheredParameters`."""
        state: dict[str, Any] = self.module.state_dict(
            destination=destination, prefix=prefix, keep_vars=keep_vars
        )
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if exclude_frozen_parameters and not parameter.requires_grad:
                state.pop(prefix + name, None)
        return state

    def load_module_state_dict(
        self,
        checkpoint: Mapping[str, Any],
        strict: bool = True,
        custom_load_fn: Callable[..., Any] | None = None,
        fetch_z3_params: bool = False,
    ) -> None:
        """Load the whole tensors in `checkpoint["module"]`. Every rank must call it."""
        with self._checkpoint_call("load_module_state_dict()") as team:
            whole_weights.load(
                self.module, team, lambda: checkpoint["module"], strict, custom_load_fn
            )

    @contextmanager
    def _checkpoint_call(self, call: str, root: Path | None = None) -> Iterator[Team]:
        """`root` is the folder that the call writes to."""
        background.join_all()
        self.wait_for_checkpoint()
        if not self._sharded.is_training:
            raise CheckpointError(f"This engine was destroyed, so it is too late for {call}.")
        transport = self._sharded.transport
        with transport.together(call):
            site: Any = range(transport.ranks)
            if root and self._sharded.policy.config.checkpoint.use_node_local_storage:
                here = [socket.gethostname(), os.environ.get("GROUP_RANK"), str(root)]
                site = [rank for rank, at in enumerate(transport.exchange(here)) if at == here]
            yield Team(transport.rank, transport.exchange, site)

    def _raise_failed_save(self) -> None:
        """Each of the engine's calls begins with this."""
        if self._saver:
            self._saver.raise_failure()

    def _finish_saving(self) -> None:
        """Wait for a save that runs in the background, and free its snapshot."""
        self.wait_for_checkpoint()
        self._saver = None
