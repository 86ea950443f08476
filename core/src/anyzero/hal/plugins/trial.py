"""Import a plugin in a spare process first, since nothing can catch `os._exit` or a segfault."""

import subprocess
import sys
import tempfile

from anyzero.hal.plugins.failures import explain_exit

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
