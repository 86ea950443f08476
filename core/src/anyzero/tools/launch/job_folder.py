"""The folder in a host's memory that holds what must outlive a worker, but not the job."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

_MEMORY = "/dev/shm"

# Its input ends when the launcher does. The pause is for the workers, which die with it.
_JANITOR = 'trap "" HUP INT TERM USR1; read -r line; sleep 1; rm -rf -- "$1"'


@contextmanager
def job_folder() -> Iterator[Path]:
    """A new folder, which is removed even if this process is killed outright."""
    parent = _MEMORY if os.access(_MEMORY, os.W_OK) else None
    folder = tempfile.mkdtemp(prefix="anyzero-job-", dir=parent)
    with Popen(
        ["/bin/sh", "-c", _JANITOR, "anyzero-janitor", folder],
        stdin=PIPE,
        stdout=DEVNULL,
        stderr=DEVNULL,
        cwd="/",
        env={"PATH": os.defpath},
        start_new_session=True,
    ) as janitor:
        try:
            yield Path(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            janitor.kill()
