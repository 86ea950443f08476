"""Wait for a launcher and its ranks, and leave none of them behind."""

import os
import signal


def wait_for_job(process):
    """The process must lead a session of its own, which is ended if the wait is cut short."""
    try:
        process.wait(900)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)
            process.wait()
