"""Find a checkpoint in the output folder of transformers' Trainer, which has one for each save."""

import re
from pathlib import Path

from anyzero.checkpoint.format.folder import LATEST, checked_tag, tag_folder

_SAVE = re.compile(r"checkpoint-([0-9]+)")


def trainer_saves(output: Path) -> list[Path]:
    """The `checkpoint-N` folders in which a save has ended, the highest step first."""
    found = ((_SAVE.fullmatch(path.name), path) for path in output.glob("checkpoint-*"))
    steps = {path: int(match[1]) for match, path in found if match and (path / LATEST).is_file()}
    return sorted(steps, key=steps.__getitem__, reverse=True)


def locate(path: Path, tag: str | None) -> tuple[Path, str | None]:
    """The `save_dir` and the tag that a command's arguments mean.

    In a Trainer's output, the tag may be a `checkpoint-N` folder's name, or a tag in one of those.
    """
    folder = tag_folder(path, tag)
    if folder is not None and tag is None:
        return path, None
    for save in trainer_saves(path):
        if tag is None or save == folder:
            return save, None
        if folder is None and (save / checked_tag(tag)).is_dir():
            return save, tag
    return path, tag
