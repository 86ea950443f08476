"""Watch, fail or kill a save at any of its calls to the file system."""

import errno
import io
import os
import signal
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch


def disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def file_calls(at=None, fault=None):
    """Gives the list of calls. `fault` runs in place of the one whose index is `at`."""
    calls, real_open = [], Path.open

    def note(kind, subject):
        calls.append((kind, subject))
        if len(calls) - 1 == at:
            fault()

    class File(io.FileIO):
        def write(self, data):
            half = super().write(data[: len(data) // 2])
            note("write", self.name)
            return half + super().write(data[half:])

    def open_file(path, mode="r", **options):
        return File(str(path), mode) if mode == "wb" else real_open(path, mode, **options)

    def watched(kind, real, subject):
        def call(*arguments, **options):
            if (name := subject(*arguments)) is not None:
                note(kind, name)
            return real(*arguments, **options)

        return call

    replacements = [
        (Path, "open", open_file),
        (os, "fsync", watched("sync", os.fsync, lambda file: os.fstat(file).st_ino)),
        (Path, "replace", watched("rename", Path.replace, lambda _, target: str(target))),
        (Path, "unlink", watched("remove", Path.unlink, lambda p: str(p) if p.exists() else None)),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(patch.object(*replacement))
        yield calls
