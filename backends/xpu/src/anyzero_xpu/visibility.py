"""Level Zero's affinity mask."""

import re
from collections.abc import Iterable, MutableMapping

from anyzero.errors import ConfigError

MASK, HIERARCHY = "ZE_AFFINITY_MASK", "ZE_FLAT_DEVICE_HIERARCHY"


def restrict(environment: MutableMapping[str, str], devices: Iterable[int | str]) -> None:
    """A mask only filters: whatever its order, the devices keep the driver's."""
    names = [str(device).strip() for device in devices]
    if not names:
        raise ConfigError(f"{MASK} cannot hide every device. Set DS_ACCELERATOR=cpu instead.")
    for name in names:
        if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", name):
            raise ConfigError(f"{MASK} takes indices, or card.tile pairs, and not {name!r}.")
        if "." in name and environment.get(HIERARCHY) != "COMPOSITE":
            raise ConfigError(
                f"{name!r} names a tile of a card, which needs {HIERARCHY}=COMPOSITE. "
                "Without it each tile has an index of its own."
            )
    environment[MASK] = ",".join(dict.fromkeys(names))
