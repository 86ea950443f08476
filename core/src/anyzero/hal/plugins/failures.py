"""Survive the failure of somebody else's code, and put it into words.

Nothing can catch `os._exit` or a segfault, so a plugin is first imported in a spare process.
"""

import signal
import subprocess
import sys
import tempfile
from traceback import format_exception_only

_LAST_LINES = 5
_PATIENCE_SECONDS = 300
_SURVIVED = 113  # not 0, with which a plugin may well exit
_PROGRAM = """
import os
try:
    __import__({module!r})
finally:
    os._exit({survived})
"""


def python_command(program: str) -> list[str]:
    """Runs `program` in a new interpreter that finds the same modules as this one."""
    path = [str(folder) for folder in sys.path]
    return [sys.executable, "-u", "-c", f"import sys; sys.path[:] = {path!a}\n{program}"]


def fatal_import(module: str) -> str | None:
    """How importing the module would end this process, or `None` if it would return or raise."""
    if module in sys.modules:
        return None
    try:
        with tempfile.TemporaryFile() as output:
            status = subprocess.call(
                python_command(_PROGRAM.format(module=module, survived=_SURVIVED)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=_PATIENCE_SECONDS,
            )
            output.seek(0)
            return None if status == _SURVIVED else explain_exit(status, output.read())
    except subprocess.TimeoutExpired:
        return f"did not finish in {_PATIENCE_SECONDS} s"
    except OSError:
        return None  # that no process can be started is not the plugin's fault


def explain_error(error: BaseException) -> str:
    """The error and its causes. The outermost one alone often hides what is missing."""
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    return "; caused by ".join("".join(format_exception_only(link)).strip() for link in chain)


def explain_exit(status: int, output: bytes) -> str:
    """How a process ended, with the last that it wrote."""
    if status < 0:
        ending = f"crashed the process with signal {-status} ({signal.strsignal(-status)})"
    else:
        ending = f"exited the process with status {status}"
    last_lines = output.decode(errors="replace").strip().splitlines()[-_LAST_LINES:]
    return f"{ending}, after writing: " + "\n".join(last_lines) if last_lines else ending
