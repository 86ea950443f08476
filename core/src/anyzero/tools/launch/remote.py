"""What ssh starts on each host. It reads its job from stdin, and stops when stdin ends."""

import json
import os
import signal
import sys
from threading import Thread

from anyzero.errors import AnyzeroError
from anyzero.tools.launch.agent import run_node
from anyzero.tools.launch.job import JobSpec
from anyzero.tools.launch.process import Interrupted, say
from anyzero.tools.launch.ssh import SSH_FAILED


def main() -> int:
    order = json.loads(sys.stdin.readline())
    job, node = JobSpec(**order["job"]), order["node"]
    Thread(target=_stop_at_the_end_of, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    # Only the host that is the cause fails, so that the launcher can name it.
    try:
        culprit, status = run_node(job, node)
    except Interrupted as interruption:
        return interruption.status
    except (AnyzeroError, OSError) as error:
        say(f"{job.name_of(node)}: {error}")
        return 1
    return min(status, SSH_FAILED - 1) if culprit == node else 0


def _stop_at_the_end_of(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    sys.exit(main())
