"""What ssh starts on each host. It reads its job from stdin, then signals, until stdin ends."""

import json
import os
import signal
import sys
from threading import Thread
from typing import BinaryIO

from anyzero.errors import AnyzeroError
from anyzero.tools.launch.agent import run_node
from anyzero.tools.launch.job import JobSpec
from anyzero.tools.launch.process import Signals, say
from anyzero.tools.launch.ssh import LEFT_ON_NOTICE, SSH_FAILED


def main() -> int:
    lifeline, signals = os.fdopen(os.dup(0), "rb"), Signals()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if not (line := lifeline.readline()).endswith(b"\n"):
        return 1  # the job has ended already
    opening = json.loads(line)
    job, node = JobSpec(**opening["job"]), opening["node"]
    Thread(target=_pass_on, args=[lifeline, signals], daemon=True).start()
    try:
        status, message = run_node(job, node, signals)
    except (AnyzeroError, OSError) as error:
        say(f"{job.name_of(node)}: {error}")
        return 1
    if node:  # the first host speaks for the job
        return LEFT_ON_NOTICE if signals.first else 0
    if message:
        say(message)
    return min(status, SSH_FAILED - 1)


def _pass_on(lifeline: BinaryIO, signals: Signals) -> None:
    for line in lifeline:
        signals.receive(int(line))
    signals.receive(signal.SIGHUP)


if __name__ == "__main__":
    sys.exit(main())
