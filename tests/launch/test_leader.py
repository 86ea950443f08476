"""The leader's decisions, on hosts and a clock that the test plays."""

import random
import signal

import pytest

from anyzero.tools.launch.diagnosis import SlowRanks, hung_ranks
from anyzero.tools.launch.job import ARRIVAL_SECONDS, LOOPBACK, JobSpec
from anyzero.tools.launch.leader import STEADY_SECONDS, Leader
from anyzero.tools.launch.messages import Blame, Failure, Phase, Pulse, Report, WorkersState

TIMEOUT = 15


class Cluster:
    """Hosts that do as they are ordered, and whose workers end when the test says."""

    def __init__(self, up="abc", sizes=(1, 2, 3), restarts=2):
        hosts = {name: [0] for name in "abc"}
        job = JobSpec(
            hosts, [], [], False, LOOPBACK, 1, restarts, False, None, None, list(sizes), TIMEOUT
        )
        self.leader, self.now = Leader(job, lambda attempt: attempt), 0
        self.reports, self.up = {}, set()
        for name in up:
            self.boot(name)
        self.tick()

    def boot(self, name):
        self.up.add(node := "abc".index(name))
        self.reports[node] = Report(launcher=f"{name} at {self.now}")

    def kill(self, name):
        self.up.discard("abc".index(name))

    def set(self, names, **changes):
        for node in map("abc".index, names):
            self.reports[node] = self.reports[node].model_copy(update=changes)

    def exit(self, names, status, blame=None, summary="", **facts):
        failures = [] if blame is None else [Failure(status=status, blame=blame, summary=summary)]
        self.set(names, workers=WorkersState(statuses=[status], failures=failures, **facts))

    def tick(self, seconds=1):
        self.now += seconds
        for node in self.up:
            self.set("abc"[node], beat=self.reports[node].beat + 1)
        self.order = order = self.leader.decide(self.reports, self.now)
        for node in self.up & order.members.keys():
            report = self.reports[node]
            is_called = order.members[node] == report.launcher and report.attempt < order.attempt
            if is_called and not report.signal:
                self.set("abc"[node], attempt=order.attempt, workers=WorkersState(is_running=True))
        return order.phase

    @property
    def members(self):
        return "".join("abc"[node] for node in self.order.members)


def test_a_lost_host_costs_no_restart_and_one_that_returns_is_saved_for():
    cluster = Cluster(restarts=0)
    cluster.kill("b")
    cluster.exit("ac", 1, Blame.EFFECT)
    assert cluster.tick() is Phase.STOP  # it cannot tell yet whether b has failed or is lost
    assert (cluster.tick(TIMEOUT), cluster.members) == (Phase.RUN, "ac")
    cluster.boot("b")
    assert cluster.tick() is cluster.tick(10_000) is Phase.SAVE
    cluster.exit("ac", 75, can_save=True)
    assert (cluster.tick(), cluster.members) == (Phase.RUN, "abc")
    cluster.exit("abc", 0)
    assert (cluster.tick(), cluster.order.status) == (Phase.END, 0)


@pytest.mark.parametrize(("can_save", "phase"), [(True, Phase.END), (False, Phase.RUN)])
def test_status_0_after_a_call_to_save_is_the_end_only_of_workers_that_save(can_save, phase):
    cluster = Cluster("ab")
    assert (cluster.order.phase, cluster.tick(TIMEOUT)) == (Phase.GATHER, Phase.RUN)
    cluster.boot("c")
    assert cluster.tick() is Phase.SAVE
    cluster.exit("ab", 0, can_save=can_save)
    assert cluster.tick() is phase


def test_a_spare_takes_a_lost_hosts_place_and_only_allowed_sizes_run():
    cluster = Cluster(sizes=[2])
    assert (cluster.tick(), cluster.members) == (Phase.RUN, "ab")
    cluster.kill("b")
    cluster.exit("a", 143)
    assert (cluster.tick(TIMEOUT + 1), cluster.members) == (Phase.RUN, "ac")
    cluster.boot("b")
    assert cluster.tick() is Phase.RUN
    cluster.exit("ac", 1, Blame.RAISED)
    assert (cluster.tick(), cluster.members) == (Phase.RUN, "ac")


def test_a_job_takes_a_size_that_its_config_fits_at_no_cost_in_restarts():
    cluster = Cluster(restarts=0)
    cluster.kill("b")
    cluster.exit("ac", 137)
    assert (cluster.tick(TIMEOUT + 1), cluster.members) == (Phase.RUN, "ac")
    cluster.exit("ac", 1, Blame.RAISED, rank_counts=[1, 3])
    assert (cluster.tick(), cluster.members) == (Phase.RUN, "a")
    assert cluster.tick() is Phase.RUN  # c waits, and is no reason to save
    cluster.boot("b")
    assert cluster.tick() is Phase.SAVE
    cluster.exit("a", 75, can_save=True)
    assert (cluster.tick(), cluster.members) == (Phase.RUN, "abc")
    cluster.exit("abc", 1, Blame.RAISED, rank_counts=[2])
    assert cluster.tick() is Phase.END


def test_too_few_hosts_are_waited_for_and_then_named():
    cluster = Cluster(sizes=[3])
    cluster.kill("c")
    cluster.exit("ab", 143)
    assert cluster.tick(TIMEOUT + 1) is cluster.tick(ARRIVAL_SECONDS - 1) is Phase.GATHER
    assert (cluster.tick(2), cluster.order.status) == (Phase.END, 1)
    assert cluster.order.message.startswith("c did not come")


@pytest.mark.parametrize(
    ("sizes", "host", "phase"),
    [([1, 2, 3], "b", Phase.RUN), ([1, 2, 3], "a", Phase.END), ([], "b", Phase.END)],
)
def test_a_notice_ends_the_job_unless_it_can_do_without_that_host(sizes, host, phase):
    cluster = Cluster(sizes=sizes)
    cluster.set(host, signal=signal.SIGTERM)
    assert cluster.tick() is Phase.SAVE
    cluster.exit("abc", 75, can_save=True)
    assert cluster.tick() is phase
    assert cluster.members == "ac" if phase is Phase.RUN else cluster.order.status == 75


def test_workers_that_save_on_a_signal_of_their_own_end_the_job():
    cluster = Cluster()
    cluster.exit("abc", 75, can_save=True)
    assert (cluster.tick(), cluster.order.status) == (Phase.END, 75)


@pytest.mark.parametrize(("status", "ending"), [(0, 143), (1, 143), (75, 75)])
def test_a_script_that_handles_sigterm_itself_does_not_seem_to_have_finished(status, ending):
    cluster = Cluster(sizes=[])
    cluster.set("a", signal=signal.SIGTERM)
    assert cluster.tick() is Phase.SAVE
    cluster.exit("abc", status)
    assert (cluster.tick(), cluster.order.status) == (Phase.END, ending)


def test_a_job_succeeds_only_once_every_host_has():
    cluster = Cluster(sizes=[])
    cluster.exit("ab", 0)
    assert cluster.tick() is Phase.RUN
    cluster.exit("c", 0)
    assert (cluster.tick(), cluster.order.status) == (Phase.END, 0)


@pytest.mark.parametrize("status", [7, 75])
def test_the_first_failure_stops_the_other_hosts_and_gives_the_status(status):
    cluster = Cluster(sizes=[], restarts=0)
    cluster.exit("b", status, Blame.EXITED)
    assert cluster.tick() is Phase.STOP
    cluster.exit("ac", 1, Blame.EXITED)
    assert (cluster.tick(), cluster.order.status) == (Phase.END, status)


def test_a_launcher_that_leaves_a_job_of_fixed_hosts_ends_it_and_is_named():
    cluster = Cluster(sizes=[])
    cluster.set("b", has_left=True)
    assert cluster.tick() is Phase.STOP
    cluster.exit("ac", 143)
    assert (cluster.tick(), cluster.order.status) == (Phase.END, 1)
    assert cluster.order.message == "The job was stopped on b."


def test_a_failure_that_repeats_ends_the_job_with_the_first_cause(capsys):
    cluster = Cluster()
    for status in (7, 8, 9):
        assert cluster.order.phase is Phase.RUN
        cluster.exit("a", 1, Blame.EFFECT, "an effect", step=500)
        cluster.exit("bc", status, Blame.RAISED, f"cause {status}", step=500)
        cluster.tick(3600)
    assert (cluster.order.phase, cluster.order.status) == (Phase.END, 7)
    assert "The first failure was this. cause 7" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("sizes", "can_save", "seconds", "phase"),
    [
        ([3], False, STEADY_SECONDS, Phase.RUN),
        ([], True, STEADY_SECONDS, Phase.RUN),
        ([], False, STEADY_SECONDS, Phase.END),
        ([3], True, 5, Phase.END),
    ],
)
def test_steady_progress_earns_a_long_run_its_restarts_back(sizes, can_save, seconds, phase):
    cluster = Cluster(sizes=sizes)
    for step in range(1, 30):
        cluster.exit("abc", 137, Blame.KILLED, step=step, can_save=can_save)
        cluster.tick(seconds)
    assert cluster.order.phase is phase


@pytest.mark.parametrize("sizes", [[], [1, 2, 3], [2, 3]])
def test_whatever_happens_attempts_never_overlap_and_a_notice_ends_the_job(sizes):
    for seed in range(150):
        draw, cluster = random.Random(seed), Cluster(sizes=sizes, restarts=5)
        for turn in range(60):
            node = draw.randrange(3)
            name, event = "abc"[node], draw.random()
            if turn == 30 or (event < 0.02 and node):
                cluster.set("a" if turn == 30 else name, signal=signal.SIGTERM)
            elif event < 0.1 and node:
                cluster.kill(name)
            elif event < 0.3 and node not in cluster.order.present:
                cluster.boot(name)
            running = ["abc"[n] for n in cluster.up if cluster.reports[n].workers.is_running]
            if cluster.order.phase is not Phase.RUN:
                running = [each for each in running if turn > 40 or draw.random() < 0.5]
                cluster.exit(running, 75, can_save=True)
            elif event > 0.9 and name in running:
                cluster.exit(name, 1, Blame.RAISED)
            before, attempt = dict(cluster.reports), cluster.order.attempt
            cluster.tick(5)
            if cluster.order.attempt != attempt:
                assert cluster.members[0] == "a" and len(cluster.members) in (sizes or [3]), seed
                assert not any(before[n].workers.is_running for n in cluster.order.members), seed
        assert cluster.order.phase is Phase.END, seed


def still(rank, **facts):
    return Pulse(rank=rank, **{"still_seconds": 60} | facts)


@pytest.mark.parametrize(
    ("pulses", "blamed"),
    [
        ([still(0, is_in_call=True), still(1), still(2, is_in_call=True)], [1]),
        # On a device, those that wait are in `item()`, and have started one more collective.
        ([still(r, collectives={"0": 8 if r == 2 else 9}) for r in range(3)], [2]),
        (
            [
                still(0, collectives={"data": 5}),
                still(1, collectives={"data": 4, "tensor": 8}),
                still(2, collectives={"tensor": 7}),
            ],
            [2],
        ),
        ([still(0, still_seconds=0), still(1), still(2, is_in_call=True)], []),
        ([still(0, still_seconds=0), still(1, frozen_seconds=60, is_in_call=True)], [1]),
        ([still(0), still(1, frozen_seconds=59)], [1]),
        ([still(0, is_in_call=True), still(1, is_in_call=True)], [0, 1]),
        ([], []),
    ],
    ids="host device chain evaluation frozen just-frozen deadlock none".split(),
)
def test_only_the_ranks_that_others_wait_for_are_blamed(pulses, blamed):
    assert list(hung_ranks(pulses, 60)) == blamed


def test_a_rank_is_named_once_and_only_if_it_is_slow_in_every_timed_step():
    def pulses(*seconds):
        own = [[1.0] * len(seconds), seconds, [1.05] * len(seconds)]
        work = [{step: (s, max(seconds)) for step, s in enumerate(each)} for each in own]
        return [Pulse(rank=rank, work=each) for rank, each in enumerate(work)]

    slow_ranks = SlowRanks()
    assert slow_ranks.news(pulses(2, 2, 1, 2, 2)) == {}
    assert slow_ranks.news(pulses(1.1, 1.1, 1.1, 1.1, 1.1)) == {}
    assert list(slow_ranks.news(pulses(1, 2, 2, 2, 2, 2))) == [1]
    assert slow_ranks.news(pulses(2, 2, 2, 2, 2)) == {}
