"""Turn a host's slots into devices, within those that a scheduler granted."""

import os
from collections.abc import MutableMapping

from anyzero.errors import LaunchError
from anyzero.hal.accelerator import Accelerator
from anyzero.hal.accelerator.interface import sharing_was_asked_for
from anyzero.tools.launch.job import Hosts


def granted_devices(accelerator: Accelerator) -> list[str]:
    """The visible devices, by the names that `set_visible_devices_envs` takes."""
    # A backend may have several variables, of which some count within others. Those that it
    # rewrites are the ones whose names it takes.
    rewritten = dict(os.environ)
    accelerator.set_visible_devices_envs(rewritten, [0])
    for variable in accelerator.visible_devices_envs():
        if (listing := os.environ.get(variable)) and listing != rewritten.get(variable):
            return [name.strip() for name in listing.split(",") if name.strip()]
    return [str(index) for index in range(accelerator.device_count())]


def local_slots(accelerator: Accelerator, choice: Hosts) -> tuple[Hosts, Hosts]:
    """This host's slots, and the choice among them."""
    granted, chosen = granted_devices(accelerator), choice.get("localhost", [])
    if accelerator.ranks_can_share_device():
        return {"localhost": list(range(max([len(granted) - 1, *chosen]) + 1))}, choice
    if chosen and all(str(slot) in granted for slot in chosen):
        # As in `--include localhost:$VISIBLE_DEVICES`, these are names and not positions.
        choice = choice | {"localhost": [granted.index(str(slot)) for slot in chosen]}
    return {"localhost": list(range(len(granted)))}, choice


def show_only(
    accelerator: Accelerator, host: str, slots: list[int], environment: MutableMapping[str, str]
) -> None:
    """Slot n is the host's n-th visible device."""
    if accelerator.ranks_can_share_device():
        return
    granted = granted_devices(accelerator)
    described = f"{len(granted)} {accelerator.device_type} device(s), {','.join(granted)}"
    are_the_first = slots == list(range(len(slots)))
    if max(slots) >= len(granted):
        if are_the_first and sharing_was_asked_for():
            return
        raise LaunchError(
            f"The job needs {max(slots) + 1} slots on {host}, which may use {described}. "
            "Ask for fewer, or make more devices visible."
        )
    if not (are_the_first or accelerator.visible_devices_envs()):
        raise LaunchError(
            f"{host} has {described}, and their backend cannot hide any. Use slots from 0 up."
        )
    accelerator.set_visible_devices_envs(environment, [granted[slot] for slot in slots])
