"""`load_checkpoint`, from finding the checkpoint to every rank having it."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from anyzero.checkpoint import folder, randomness, whole_weights
from anyzero.checkpoint.manifest import DamageError, Manifest
from anyzero.checkpoint.reader import Reader, intact_alternative
from anyzero.checkpoint.restoration import Restoration, Wanted
from anyzero.checkpoint.state_dict import lazy_state_dict, materialize
from anyzero.checkpoint.team import Team
from anyzero.checkpoint.values import Decoder
from anyzero.errors import CheckpointError, warn
from anyzero.zero.model import ShardedModel

if TYPE_CHECKING:
    from anyzero.checkpoint.methods import CheckpointMethods


@torch.inference_mode(False)  # what it makes is trained on
@torch.no_grad()
def load(
    engine: "CheckpointMethods",
    sharded: ShardedModel,
    team: Team,
    root: Path,
    tag: object,
    wanted: Wanted,
    custom_load_fn: Callable[..., Any] | None,
) -> tuple[str, dict[str, Any]] | tuple[None, None]:
    try:
        found = team.own(lambda: _find(root, tag) if team.rank == 0 else None)
        if (found := sharded.transport.share(found, source=0)) is None:
            return None, None
        reader = Reader(root / found[0], Manifest.model_validate_json(found[1]))
        random = randomness.documents_to_load(reader.manifest.ranks, team, sharded.transport)
        restoration = team.own(lambda: Restoration(engine, sharded, reader, wanted, random))
    except DamageError as error:
        other = team.first(lambda: intact_alternative(root, tag))
        raise CheckpointError(f"{error} Nothing was loaded.{other}") from None
    try:
        if custom_load_fn:
            decoder = Decoder(reader, wanted.allow_pickle)
            whole_weights.load(
                engine.module,
                team,
                lambda: materialize(lazy_state_dict(reader, decoder=decoder)),
                wanted.strict,
                custom_load_fn,
            )
        with sharded.repairing():
            team.each(restoration.apply)
    except CheckpointError as error:
        raise CheckpointError(
            f"{reader.folder} was only partly loaded, so load a checkpoint again before you train "
            f"on. {error}"
        ) from error
    return str(reader.folder), restoration.client_state


def _find(root: Path, tag: object) -> tuple[str, str] | None:
    """Rank 0's answer counts for all, even if another host's copy of the manifest is behind."""
    if (found := folder.tag_folder(root, tag)) is None:
        warn(folder.nothing_found(root, tag))
        return None
    return str(found.relative_to(root)), folder.read_manifest(found).model_dump_json()
