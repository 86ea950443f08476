"""Tags, the `latest` file, and finding a checkpoint in a folder."""

import shlex
from contextlib import suppress
from pathlib import Path, PurePath

from anyzero.checkpoint.format import manifest
from anyzero.checkpoint.format.manifest import DamageError, Manifest
from anyzero.errors import CheckpointError

LATEST, SCRIPT = "latest", "zero_to_fp32.py"
DEEPSPEED_FILES = "*_model_states.pt"
_MAX_TAG_BYTES = 255


def checked_tag(tag: object, origin: str = "The tag") -> str:
    text = str(tag)
    name = PurePath(text).name
    is_one_name = PurePath(text).parts == (name,) and name != ".." and "\\" not in name
    is_plain = name.isprintable() and name == name.strip() and len(name.encode()) <= _MAX_TAG_BYTES
    if not (is_one_name and is_plain):
        raise CheckpointError(
            f"{origin} is {text[:100]!r}. It must be the name of one folder inside the "
            "checkpoint's own, such as 'global_step100'."
        )
    return name


def checked_path(path: Path) -> Path:
    if "\0" in str(path):
        raise CheckpointError(f"The path {str(path)[:200]!r} has a NUL, which no file's name can.")
    return path


def tag_to_save(tag: object, save_latest: bool = True) -> str:
    name = checked_tag(tag)
    if name == SCRIPT or (name == LATEST and save_latest):
        raise CheckpointError(f"The tag cannot be {name!r}, since a file of that name goes there.")
    return name


def latest_tag(root: Path) -> str | None:
    if not (path := root / LATEST).is_file():
        return None
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return checked_tag(file.read(4096).strip(), f"The text of {path}")


def tag_folder(root: Path, tag: object = None) -> Path | None:
    """The folder that was asked for, which may be `root` itself. `None` if nothing is there."""
    checked_path(root)
    if tag is not None:
        folder = root / checked_tag(tag)
        return folder if folder.exists() else None
    if (latest := latest_tag(root)) is not None:
        if not (root / latest).is_dir():
            raise DamageError(f"{root / LATEST} names {root / latest}, which is missing.")
        return root / latest
    return root if (root / manifest.NAME).exists() or any(root.glob(DEEPSPEED_FILES)) else None


def require_folder(root: Path, tag: object = None) -> Path:
    if (folder := tag_folder(root, tag)) is None:
        raise CheckpointError(nothing_found(root, tag))
    return folder


def nothing_found(root: Path, tag: object) -> str:
    lacking = f"no file named {LATEST}" if tag is None else f"no tag {str(tag)!r}"
    tags = ", ".join(folder.name for folder, _ in newest_first(root))
    return f"There is no checkpoint to load: {root} has {lacking}." + (tags and f" It has {tags}.")


def read_manifest(folder: Path) -> Manifest:
    refuse_deepspeeds(folder)
    return manifest.read(folder)


def refuse_deepspeeds(folder: Path) -> None:
    if not (folder / manifest.NAME).exists() and any(folder.glob(DEEPSPEED_FILES)):
        words = ["anyzero", "checkpoint", "import", str(folder.parent), f"{folder.parent}-anyzero"]
        raise CheckpointError(
            f"{folder} was written by DeepSpeed. Convert it, and load the result: "
            + shlex.join([*words, f"--tag={folder.name}"])
        )


def subfolders(root: Path) -> list[Path]:
    """The folders in `root`. Links are left out, so that nothing outside it is removed."""
    return sorted(path for path in root.glob("*") if not path.is_symlink() and path.is_dir())


def newest_first(root: Path, but_not: str | None = None) -> list[tuple[Path, Manifest]]:
    """The checkpoints in `root` whose manifests can be read, but for that generation."""
    found = []
    for folder in subfolders(root):
        with suppress(CheckpointError, OSError):
            if not but_not or manifest.generation_in(folder) != but_not:
                found.append((folder, manifest.read(folder)))
    return sorted(found, key=lambda pair: pair[1].saved_at, reverse=True)
