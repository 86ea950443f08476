"""Read a hostfile, and choose among its hosts and slots."""

import re
from pathlib import Path

from anyzero.errors import LaunchError
from anyzero.tools.launch.job import Hosts
from anyzero.tools.launch.lines import meaningful_lines

MAX_SLOTS = 1024

# MPI's hostfiles may carry further settings, such as max_slots=8.
_ENTRY = re.compile(r"(\S+)\s+slots=([0-9]{1,9})(?:\s+(?!slots=)[\w-]+=\S+)*")
_HOST = re.compile(r"(\w[\w.\\-]*@)?[\w:][\w.:%-]*", re.ASCII)
_CHOICE = re.compile(r"([^:]+)(?::\s*([0-9]{1,4}(?:\s*,\s*[0-9]{1,4})*))?")


def read_hostfile(path: Path) -> Hosts:
    hosts: Hosts = {}
    seen: set[str] = set()
    for place, line in meaningful_lines(path, max_megabytes=1):
        if not (entry := _ENTRY.fullmatch(line.partition("#")[0].rstrip())):
            raise LaunchError(f"{place}: expected `HOST slots=COUNT`, and found {line[:80]!r}.")
        name, slots = entry[1], int(entry[2])
        if not _HOST.fullmatch(name):
            raise LaunchError(
                f"{place}: {name!r} is not a host name. One has letters, digits, dots and "
                "hyphens, and does not begin with a hyphen."
            )
        if name.lower() in seen:
            raise LaunchError(f"{place}: {name} is listed twice. Keep one line for each host.")
        if slots > MAX_SLOTS:
            raise LaunchError(f"{place}: {name} has {slots} slots, and the most is {MAX_SLOTS}.")
        seen.add(name.lower())
        hosts[name] = list(range(slots))
    if not hosts:
        raise LaunchError(f"{path} names no host. Give it a line `HOST slots=COUNT` for each.")
    return hosts


def parse_choice(text: str) -> Hosts:
    """Read the likes of `a@b:0,2`. A host that comes with no slots means all of them."""
    chosen: Hosts = {}
    for part in text.split("@") if text else ():
        if not (choice := _CHOICE.fullmatch(part.strip())):
            raise LaunchError(f"Expected hosts and slots such as a@b:0,2, and found {text!r}.")
        slots = map(int, choice[2].split(",")) if choice[2] else ()
        chosen[choice[1]] = sorted({*chosen.get(choice[1], ()), *slots})
    return chosen


def narrow(pool: Hosts, choice: Hosts, keeps: bool) -> Hosts:
    """The pool with only the chosen slots, or without them."""
    for name, slots in choice.items():
        if name not in pool:
            raise LaunchError(f"There is no host {name!r}. The hosts are {', '.join(pool)}.")
        if absent := sorted({*slots} - {*pool[name]}):
            count = len(pool[name])
            raise LaunchError(f"{name} has no slot {absent[0]}. It has {count}, counted from 0.")
    chosen = {name: slots or pool[name] for name, slots in choice.items()}
    return {
        name: [slot for slot in slots if (slot in chosen.get(name, ())) == keeps]
        for name, slots in pool.items()
    }
