"""Tell from all ranks' pulses which one hangs, and which is slow. The rest only wait for those."""

from collections import defaultdict
from statistics import median, median_low

from anyzero.comm.pulse import TIMED_STEPS
from anyzero.tools.launch.messages import Pulse

_MOST_NAMED = 8
_SLOW_SHARE = 0.15
"""The share of a step by which a slow rank's work exceeds that of the median rank."""


def hung_ranks(pulses: list[Pulse], timeout: float) -> dict[int, str]:
    """The ranks to blame, each with what is wrong with it.

    While any rank makes progress the others may be waiting for it, in ways that cannot be seen.
    So until the whole job stands still, only a rank that is frozen is known to hang.
    """
    is_still = all(pulse.still_seconds >= timeout for pulse in pulses)
    frozen = [p for p in pulses if p.frozen_seconds >= (timeout / 2 if is_still else timeout)]
    if frozen:
        return {pulse.rank: _why_frozen(pulse) for pulse in frozen[:_MOST_NAMED]}
    if not is_still:
        return {}
    # On a device, a rank waits for its collectives wherever it next reads a result, in no call.
    behind = _behind(pulses)
    outside = [pulse for pulse in pulses if not pulse.is_in_call]
    suspects = [pulse for pulse in outside if pulse.rank in behind] or outside
    why = f"it has made no progress for {timeout:g} seconds"
    if not suspects:
        suspects = [pulse for pulse in pulses if pulse.rank in behind] or pulses
        why += ", and every rank is waiting for another"
    elif len(suspects) < len(pulses):
        why += ", and other ranks wait for it"
    return {pulse.rank: why for pulse in suspects[:_MOST_NAMED]}


def _why_frozen(pulse: Pulse) -> str:
    seconds = f"{pulse.frozen_seconds:.0f} seconds"
    if pulse.is_stopped:
        return f"it has been stopped for {seconds}, by a signal or a debugger"
    return f"none of its threads has run Python for {seconds}, as when C code holds the GIL"


def _behind(pulses: list[Pulse]) -> set[int]:
    """The ranks that owe others a collective. If any is owed none itself, only those."""
    counts = defaultdict[str, dict[int, int]](dict)
    for pulse in pulses:
        for group, count in pulse.collectives.items():
            counts[group][pulse.rank] = count
    owing, owed = set[int](), set[int]()
    for by_rank in counts.values():
        if (least := min(by_rank.values())) < max(by_rank.values()):
            for rank, count in by_rank.items():
                (owing if count == least else owed).add(rank)
    return owing - owed or owing


class SlowRanks:
    """What finds the ranks whose own work took too long in every one of the last timed steps.

    All ranks take as long over a step, since they wait for each other. A slow one waits least.
    """

    def __init__(self) -> None:
        self._named: set[int] = set()

    def news(self, pulses: list[Pulse]) -> dict[int, str]:
        """Those that have not been named before, each with its figures."""
        timed = [pulse for pulse in pulses if pulse.work]
        if len(timed) < 2:
            return {}
        steps = sorted(set.intersection(*(set(pulse.work) for pulse in timed)))[-TIMED_STEPS:]
        if len(steps) < TIMED_STEPS:
            return {}
        usual = {step: median_low([pulse.work[step][0] for pulse in timed]) for step in steps}
        found = {}
        for pulse in timed:
            work = [(*pulse.work[step], usual[step]) for step in steps]
            is_slow = all(own - others > _SLOW_SHARE * whole for own, whole, others in work)
            if is_slow and pulse.rank not in self._named:
                self._named.add(pulse.rank)
                own, _, others = map(median, zip(*work, strict=True))
                found[pulse.rank] = (
                    f"is slow, and holds up the job. From step {min(steps)} to {max(steps)}, its "
                    f"own work took {own:.3g} s a step, and the median rank's {others:.3g} s."
                )
        return found
