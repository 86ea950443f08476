"""What the launcher itself prints, among its workers' output."""

import sys
from contextlib import suppress

from anyzero._text import printable


def say(message: str) -> None:
    with suppress(OSError):  # the terminal may be gone, and the workers must still be stopped
        sys.stderr.write(f"anyzero launch: {printable(message)}\n")
        sys.stderr.flush()
