"""Keep a trial from changing the job's files, whatever the script does after `initialize`.

The script is left to believe that all is well. What it writes over an existing file goes to a
temporary one, what it removes stays, and what it creates is removed when the trial ends.
"""

import builtins
import io
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Container
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

from anyzero._imports import when_imported
from anyzero.tools.tune import leftovers
from anyzero.tools.tune._torch_private import replace_archive_opener

_WRITING = os.O_WRONLY | os.O_RDWR
_NOT_FILES = ("/proc/", "/sys/", "/dev/fd/", "/dev/std", "/dev/shm/torch_", "/dev/shm/sem.")


class FileGuard:
    """What stands between this process's Python code and the files that it found."""

    def __init__(self, own_folder: str) -> None:
        self._own_folder = os.path.realpath(own_folder)
        self._created: set[str] = set()
        self._spared: set[str] = set()
        """What the script believes to be gone."""
        self._listing = leftovers.list_in(Path(self._own_folder))
        self._open, self._unlink = builtins.open, os.unlink

    def start(self) -> None:
        """It lasts until the process ends."""
        builtins.open = io.open = self._diverting(self._open)
        os.remove = os.unlink = self._sparing(os.unlink)
        os.rmdir, shutil.rmtree = self._sparing(os.rmdir), self._sparing(shutil.rmtree)
        os.rename, os.replace = self._moving(os.rename), self._moving(os.replace)
        os.mkdir, os.symlink = self._remaking(os.mkdir), self._remaking(os.symlink)
        sys.addaudithook(self._audit)
        # These write from compiled code, where nothing above would see them.
        self._divert_torch_save()
        when_imported("safetensors.torch", self._divert_safetensors)

    def remove_created(self) -> None:
        leftovers.remove(self._created)

    def _is_protected(self, path: Any) -> bool:
        """Whether it is a folder, or a file with something in it, that the trial has not made."""
        if isinstance(path, int) or (name := _absolute(path)).startswith(_NOT_FILES):
            return False
        try:
            mode, size = (found := os.lstat(name)).st_mode, found.st_size
        except (OSError, ValueError):
            return False
        has_content = stat.S_ISDIR(mode) or stat.S_ISLNK(mode) or (stat.S_ISREG(mode) and size > 0)
        return has_content and not (_is_in(name, self._created) or _is_in(name, [self._own_folder]))

    def _leave_empty(self, path: Any) -> None:
        """In place of a save. The script may go on to rename the file."""
        if not os.path.lexists(path):
            self._open(path, "wb").close()

    def _divert_torch_save(self) -> None:
        # Inside `torch.save`, so that it also holds for a script that has imported that by name.
        def open_archive(file: Any) -> Any:
            if isinstance(file, str | os.PathLike):
                self._leave_empty(file)
                return original(self._open(os.devnull, "wb"))
            return original(file)

        original = replace_archive_opener(open_archive)

    def _divert_safetensors(self) -> None:
        def serialize_file(data: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
            self._leave_empty(filename)

        vars(sys.modules["safetensors.torch"])["serialize_file"] = serialize_file

    def _diverting(self, open_file: Callable[..., Any]) -> Any:
        @wraps(open_file)
        def call(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if not (set(mode) & set("wa+") and self._writing_would_harm(file)):
                return open_file(file, mode, *args, **kwargs)
            with tempfile.TemporaryFile() as stand_in:
                if "w" not in mode and "+" in mode:  # the script may read what was there
                    with open_file(file, "rb") as real:
                        shutil.copyfileobj(real, stand_in)
                    stand_in.seek(0)
                return open_file(os.dup(stand_in.fileno()), mode, *args, **kwargs)

        return call

    def _sparing(self, remove: Callable[..., None]) -> Any:
        @wraps(remove)
        def call(path: Any, *args: Any, **kwargs: Any) -> None:
            if kwargs.get("dir_fd") is not None or not self._is_protected(path):
                remove(path, *args, **kwargs)
            else:
                self._spared.add(_absolute(path))

        return call

    def _remaking(self, make: Callable[..., None]) -> Any:
        @wraps(make)
        def call(*args: Any, **kwargs: Any) -> None:
            try:
                make(*args, **kwargs)
            except FileExistsError as error:
                if not _is_in(_absolute(error.filename2 or error.filename), self._spared):
                    raise

        return call

    def _moving(self, move: Callable[..., None]) -> Any:
        @wraps(move)
        def call(src: Any, dst: Any, **kwargs: Any) -> None:
            if self._is_protected(src):
                self._spared.add(_absolute(src))
                if not os.path.lexists(dst):  # a compiler's output, say, which the script now needs
                    with suppress(OSError):
                        shutil.copy2(src, dst)
            elif not self._is_protected(dst):
                move(src, dst, **kwargs)
            elif stat.S_ISDIR(os.lstat(src).st_mode):  # the script may make it again
                shutil.rmtree(src)
            else:
                self._unlink(src)

        return call

    def _writing_would_harm(self, file: Any) -> bool:
        if isinstance(file, int) or _absolute(file).startswith(_NOT_FILES):
            return False
        if not os.path.isfile(file):  # noqa: PTH113
            return False
        # A hard link that the trial has made still leads to the job's own bytes.
        return self._is_protected(os.path.realpath(file)) or os.stat(file).st_nlink > 1  # noqa: PTH116

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        """Note what is created, and refuse whatever has come by a way that is not diverted."""
        if event == "open":
            if args[2] & _WRITING:
                self._refuse(args[0], self._writing_would_harm(args[0]))
                self._note(args[0])
        elif event == "os.mkdir":
            self._note(args[0])
        elif event in ("os.link", "os.symlink"):
            self._note(args[1])
        elif event == "os.rename":
            for path in args[:2]:
                self._refuse(path, self._is_protected(path))
            self._note(args[1])
        elif event in ("os.remove", "os.rmdir"):
            self._refuse(args[0], args[1] in (-1, None) and self._is_protected(args[0]))
        elif event in ("shutil.rmtree", "os.truncate"):
            self._refuse(args[0], self._is_protected(args[0]))

    def _note(self, path: Any) -> None:
        if not isinstance(path, int) and not os.path.lexists(path):
            name = _absolute(path)
            if not name.startswith((*_NOT_FILES, self._own_folder)):
                self._created.add(name)
                leftovers.add_to(self._listing, name)

    def _refuse(self, path: Any, is_harm: bool) -> None:
        if is_harm:
            raise PermissionError(f"A trial of `anyzero tune` may not change {os.fsdecode(path)}.")


def _is_in(name: str, places: Container[str]) -> bool:
    """Whether it is one of those paths, or lies inside one."""
    while name not in places:
        if name == (parent := os.path.split(name)[0]):
            return False
        name = parent
    return True


def _absolute(path: Any) -> str:
    """With the links among its folders followed, but not its own."""
    folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100
    if folder.startswith(_NOT_FILES):
        return f"{folder}/{name}"
    return os.path.join(os.path.realpath(folder), name)  # noqa: PTH118
