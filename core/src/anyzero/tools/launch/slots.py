"""Choose among the hosts' slots, and turn them into the devices that a scheduler granted."""

import os
import re
from collections.abc import MutableMapping

from anyzero.errors import LaunchError
from anyzero.hal.accelerator import Accelerator
from anyzero.hal.accelerator.interface import sharing_was_asked_for
from anyzero.tools.launch.job import Hosts, name_hosts

_CHOICE = re.compile(r"([^:]+)(?::\s*([0-9]{1,4}(?:\s*,\s*[0-9]{1,4})*))?")


def parse_choice(text: str) -> Hosts:
    """Read the likes of `a@b:0,2`. A host that comes with no slots means all of them."""
    if not text:
        return {}
    chosen: Hosts = {}
    for part in text.split("@"):
        if not (choice := _CHOICE.fullmatch(part.strip())):
            raise LaunchError(f"Expected hosts and slots such as a@b:0,2, and found {text!r}.")
        slots = map(int, choice[2].split(",")) if choice[2] else ()
        chosen[choice[1]] = sorted({*chosen.get(choice[1], ()), *slots})
    return chosen


def narrow(pool: Hosts, choice: Hosts, keeps: bool) -> Hosts:
    """The pool with only the chosen slots, or without them."""
    for name, slots in choice.items():
        if name not in pool:
            raise LaunchError(f"There is no host {name!r}. The hosts are {name_hosts(pool)}.")
        if absent := sorted({*slots} - {*pool[name]}):
            count = len(pool[name])
            raise LaunchError(f"{name} has no slot {absent[0]}. It has {count}, counted from 0.")
    chosen = {name: set(slots or pool[name]) for name, slots in choice.items()}
    return {
        name: [slot for slot in slots if (slot in chosen.get(name, ())) == keeps]
        for name, slots in pool.items()
    }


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
