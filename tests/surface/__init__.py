"""The public surface as sorted text. `python -m tests.surface` rewrites its snapshot."""

from pathlib import Path

from tests.surface import commands_and_settings as others
from tests.surface import python_names
from tests.surface.decisions import is_withheld

SNAPSHOT = Path(__file__).with_name("snapshot.txt")
SECTIONS = (
    python_names.under_anyzero,
    python_names.under_deepspeed,
    others.commands,
    others.variables,
    others.config_keys,
)


def describe():
    """One line for each thing: its name, and after a colon what it is."""
    return "\n".join(
        "".join(f"{name}: {what}\n" for name, what in sorted(section()) if not is_withheld(name))
        for section in SECTIONS
    )


def entries(text):
    return dict(line.split(": ", 1) for line in text.splitlines() if line)


def differences(promised, present):
    """The lines of two descriptions that can break a user's program, and those that only add."""
    old, new = entries(promised), entries(present)
    breaks = [f"removed {name}: {what}" for name, what in old.items() if name not in new]
    additions = []
    for name, what in new.items():
        if name in old:
            if what != old[name]:
                breaks.append(f"changed {name}: {old[name]} -> {what}")
        elif what.startswith("abstract") and name.rpartition(".")[0] in old:
            breaks.append(f"required of every subclass {name}: {what}")
        else:
            additions.append(f"added {name}: {what}")
    return breaks, additions
