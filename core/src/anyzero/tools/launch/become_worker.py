"""Set up a worker's process, then replace it with the user's command.

This runs as a bare script, before the command has any thread that would escape the binding.
"""

import ctypes
import json
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def main(setup_json: str, *command: str) -> None:
    setup = json.loads(setup_json)
    if sys.platform == "linux":  # even a launcher that is killed outright takes its workers along
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.environ.update(setup["variables"][int(os.environ["LOCAL_RANK"])])
    os.environ.update({alias: os.environ[name] for alias, name in setup["aliases"].items()})
    if cpus := setup["cpus"][int(os.environ["LOCAL_RANK"])]:
        os.sched_setaffinity(0, cpus)
    if setup["log_stem"]:
        log = f"{setup['log_stem']}{os.environ['RANK']}.log"
        file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(file, 1)
        os.dup2(file, 2)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"anyzero launch: cannot run {command[0]!r}: {error.strerror}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
