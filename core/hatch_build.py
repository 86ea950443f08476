"""Hatchling, with requirements that point at the other distributions of this source tree."""

import os
import re
import subprocess
from pathlib import Path
from typing import Any

from hatchling import build as hatchling
from hatchling.build import *  # noqa: F403 - the PEP 517 hooks that are not overridden
from hatchling.metadata.plugin.interface import MetadataHookInterface

_BUILDING_SDIST = "ANYZERO_BUILDING_SDIST"
_NAMES = {"core": "anyzero", "drop-in": "deepspeed"}
_VERSIONS = {"drop-in": "0.20.3+anyzero"}
_MONITOR_EXTRAS = {"tensorboard": ["tensorboard"], "wandb": ["wandb"]}


def build_sdist(  # type: ignore[no-redef]
    sdist_directory: str, config_settings: dict[str, Any] | None = None
) -> str:
    # An sdist outlives the checkout, and a metadata hook is not told what it is building.
    os.environ[_BUILDING_SDIST] = "1"
    return hatchling.build_sdist(sdist_directory, config_settings)


class SiblingRequirements(MetadataHookInterface):
    """Turns the folders listed in this hook's settings into requirements."""

    def update(self, metadata: dict[str, Any]) -> None:
        repository = Path(self.root, self.config["repository"]).resolve()

        def requirements(folders: list[str]) -> list[str]:
            return [_requirement(repository, folder, metadata["version"]) for folder in folders]

        if "dependencies" in self.config:
            metadata["dependencies"] = requirements(self.config["dependencies"])
        metadata["optional-dependencies"] = {
            extra: requirements(folders)
            for extra, folders in self.config["optional-dependencies"].items()
        } | _MONITOR_EXTRAS


def _requirement(repository: Path, folder: str, version: str) -> str:
    name = _NAMES.get(folder, f"anyzero-{Path(folder).name}")
    version = _VERSIONS.get(folder, version)
    if _BUILDING_SDIST in os.environ or not (repository / folder / "pyproject.toml").is_file():
        return f"{name}=={version}"
    if _is_pips_clone(repository):
        # pip deletes its clone but may cache this wheel, so name the origin instead.
        origin = _git(repository, "config", "remote.origin.url")
        origin = origin.replace("file:///", "file://localhost/", 1)  # pip 23.2 wants a host
        origin = origin.replace(" ", "%20")
        commit = _git(repository, "rev-parse", "HEAD")
        return f"{name} @ git+{origin}@{commit}#subdirectory={folder}"
    return f"{name} @ {(repository / folder).as_uri()}"


def _is_pips_clone(repository: Path) -> bool:
    temporary = re.search(r"pip-(install|wheel|download|req-build)-", str(repository))
    return bool(temporary) and (repository / ".git").exists()


def _git(repository: Path, *arguments: str) -> str:
    return subprocess.check_output(["git", "-C", repository, *arguments], text=True).strip()
