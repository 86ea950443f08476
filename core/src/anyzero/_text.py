"""Showing text that somebody else wrote, in a log that may be broken."""

import os
import sys
from contextlib import suppress
from typing import TextIO


def log_line(text: str, stream: TextIO | None = None) -> None:
    """Print a line, by default on standard error. If it cannot be written, it is dropped."""
    stream = stream or sys.stderr
    with suppress(OSError, ValueError, RuntimeError):  # full, closed, or in a print that we broke
        if stream and any(stream is own for own in (sys.__stdout__, sys.__stderr__)):
            # What is left in Python's buffer fails again at exit, and turns the status into 120.
            stream.flush()
            os.write(stream.fileno(), f"{text}\n".encode(stream.encoding, "backslashreplace"))
        else:
            print(text, file=stream, flush=True)


def printable(text: object) -> str:
    """The text with control characters spelled out, so that a terminal obeys none of them."""
    return "".join(
        character if character.isprintable() or character in "\n\t" else ascii(character)[1:-1]
        for character in str(text)
    )


def brief(value: object, longest: int = 200) -> str:
    """Its `repr`, without the middle if that is long, so that an error stays short."""
    text = repr(value)
    return text if len(text) <= longest else f"{text[: longest // 2]}...{text[-longest // 2 :]}"
