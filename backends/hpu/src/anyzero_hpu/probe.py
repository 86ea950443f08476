"""Count the cards, or say what is missing. The bridge is imported only where it can be used."""

from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from anyzero.hal.plugins import NoDevice
from anyzero_hpu import cards


def count_devices() -> int:
    package = find_spec("habana_frameworks")
    if package is None:
        raise NoDevice(
            "habana_frameworks is not installed. It comes as habana-torch-plugin, with Intel's "
            "Gaudi software or its Docker images, and not from PyPI"
        )
    folders = package.submodule_search_locations or []  # a lone module has none
    for folder in folders:
        _require_matching_torch(Path(folder, "torch", "required_version.txt"))
    cards.visible_modules()  # the import would stumble over a bad list
    found = cards.count(import_module("habana_frameworks.torch").hpu)
    if not found:
        raise NoDevice(
            "the Gaudi bridge finds no card. Check the habanalabs driver with hl-smi, and in a "
            "container, that the habana runtime passes the cards in"
        )
    return found


def _require_matching_torch(requirement: Path) -> None:
    if requirement.is_file():
        wanted, installed = requirement.read_text().strip(), version("torch")
        if wanted.split(".")[:2] != installed.split(".")[:2]:
            raise NoDevice(
                f"the Gaudi bridge is built for torch {wanted}, and this is torch {installed}. "
                "Install the torch that comes with that release of the Gaudi software"
            )
