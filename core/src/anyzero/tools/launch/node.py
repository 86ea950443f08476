"""Run one host's part of a job, and start it again when any host's part fails."""

import time

from anyzero.tools.launch.job import Job
from anyzero.tools.launch.meeting import POLL_SECONDS, Meeting
from anyzero.tools.launch.notices import say
from anyzero.tools.launch.signals import interruptible
from anyzero.tools.launch.workers import Workers


def run_node(job: Job, node: int) -> tuple[int, int]:
    """The host on which the last attempt failed, and the job's exit status."""
    workers, meeting = Workers(job, node), Meeting(job, node)
    with interruptible():
        for attempt in range(job.max_restarts + 1):
            if attempt and node == 0:
                say(f"Starting every worker again: restart {attempt} of {job.max_restarts}.")
            culprit, status = _run_attempt(workers, meeting, attempt)
            if status == 0:
                break
        meeting.leave()
    return culprit, status


def _run_attempt(workers: Workers, meeting: Meeting, attempt: int) -> tuple[int, int]:
    try:
        with workers.running(attempt, meeting.begin(attempt)):
            status = None
            while True:
                # Ours are looked at last, so that one that died is named even if it came second.
                outcome = meeting.outcome()
                if status is None and (status := workers.status()) is not None:
                    meeting.report(status)
                if outcome:
                    return outcome
                time.sleep(POLL_SECONDS)
    except BaseException:
        meeting.quit()
        raise
