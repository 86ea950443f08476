"""Fill in the template. Its files end in `.in`, so that no tool takes them for our own code."""

import keyword
import re
from pathlib import Path

from anyzero.errors import ConfigError
from anyzero.hal.plugins import HAL_VERSION
from anyzero.hal.plugins.hints import is_shipped

_TEMPLATE = Path(__file__).parent / "template"
_PLACEHOLDER = re.compile(r"@(\w+)@")
# An identifier that is also legal in a distribution's name.
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*")


def write_backend(name: str, folder: Path) -> str:
    """Write `anyzero-NAME` into a new or empty folder, and return the name in lower case."""
    name = _checked_name(name)
    _check_folder(folder)
    values = {
        "name": name,
        "Name": name.title().replace("_", ""),
        "hal_version": str(HAL_VERSION),
    }
    renamed = {"package": f"anyzero_{name}", "gitignore": ".gitignore"}
    for template in sorted(_TEMPLATE.rglob("*.in")):
        parts = template.relative_to(_TEMPLATE).with_suffix("").parts
        target = folder.joinpath(*(renamed.get(part, part) for part in parts))
        text = _PLACEHOLDER.sub(lambda found: values[found[1]], template.read_text("utf-8"))
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("x", encoding="utf-8") as file:
            file.write(text)
    return name


def _checked_name(name: str) -> str:
    if not _NAME.fullmatch(name) or keyword.iskeyword(name.lower()):
        raise ConfigError(
            f"{name!r} cannot name a backend. Use a Python identifier that starts with a letter, "
            "made of ASCII letters and digits with single underscores between, such as acme_x1."
        )
    if is_shipped(name.lower()):
        raise ConfigError(f"anyzero already has a backend called {name!r}. Choose another name.")
    return name.lower()


def _check_folder(folder: Path) -> None:
    if folder.is_dir():
        if any(folder.iterdir()):
            raise ConfigError(f"{folder} is not empty. Name a new or empty folder.")
    elif folder.exists() or folder.is_symlink():
        raise ConfigError(f"{folder} is not a folder. Name a new or empty folder.")
