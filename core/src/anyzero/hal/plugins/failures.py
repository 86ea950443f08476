"""Put into words how somebody else's code failed."""

import signal
from traceback import format_exception_only

_LAST_LINES = 5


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
