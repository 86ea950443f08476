"""What the tuner prints: the job, a row for each trial, and the choice or what is short."""

from collections.abc import Iterator, Sequence

from anyzero.mesh.axes import describe
from anyzero.tools.plan.machine import show_size
from anyzero.tools.plan.speeds import show_seconds
from anyzero.tools.tune.candidates import NO_OFFLOAD, Candidate
from anyzero.tools.tune.search import LEAST_GAIN, Search
from anyzero.tools.tune.trial import Ending, Outcome

_COLUMNS = {
    "Trial": 5,
    "Stage": 5,
    "Offload": 9,
    "Mesh": 7,
    "Micro-batches": 13,
    "Recompute": 9,
    "Memory": 10,
    "Step": 8,
    "Samples/s": 9,
}
_LONGEST_CAUSE = 200


def introduction(search: Search) -> str:
    survey, candidates = search.survey, search.candidates
    hardware, ruled_out = survey.hardware, sum(bool(search.shortages(c)) for c in candidates)
    lines = [
        f"Job:    {survey.model.trained:,} trained parameters, and a global batch of "
        f"{survey.global_batch:,}",
        f"Ranks:  {hardware.ranks:,}, which may each use {show_size(search.limit)}",
        f"Space:  {len(candidates):,} candidates, of which the plan rules out {ruled_out:,}",
        *(kept_line(name, reason) for name, reason in search.kept.items()),
        "",
        _line(list(_COLUMNS), ""),
    ]
    return "\n".join(lines)


def kept_line(choice: str, reason: str) -> str:
    return f"Kept:   the {choice}, because {reason}"


def row(search: Search, candidate: Candidate, outcome: Outcome) -> str:
    """Of a trial that has ended."""
    layout = candidate.layout
    places = [place for place in layout.offload if place != NO_OFFLOAD]
    cells = [
        str(outcome.number),
        str(layout.stage),
        ("/".join(layout.offload) if layout.weights in places else "".join(places)) or "-",
        _mesh_of(candidate) or "-",
        f"{candidate.accumulation} of {candidate.micro_batch}",
        "yes" if candidate.recompute else "no",
    ]
    notes = ["as given"] if candidate == search.survey.given else []
    notes += ["again"] * (candidate in search.repeats)
    if outcome.ending is Ending.MEASURED and (measurement := outcome.measurement):
        rate = search.survey.global_batch / measurement.seconds
        cells += [show_size(measurement.peak), show_seconds(measurement.seconds), f"{rate:,.1f}"]
        if measurement.peak > search.limit:
            notes.append("over the limit")
        elif candidate == search.best and not notes:
            notes.append("the fastest so far")
    else:
        cause = " ".join(outcome.cause.split())[:_LONGEST_CAUSE]
        cells += ["-"] * 3
        notes.append(outcome.ending.value + (f": {cause}" if cause else ""))
    return _line(cells, ", ".join(notes))


def in_words(candidate: Candidate) -> str:
    layout = candidate.layout
    places = zip(("the optimizer", "the weights"), layout.offload, strict=True)
    parts = [
        f"stage {layout.stage}",
        *(f"{what} on {place}" for what, place in places if place != NO_OFFLOAD),
        *filter(None, [_mesh_of(candidate)]),
        f"micro-batches of {candidate.micro_batch}",
        *["recomputation"] * candidate.recompute,
    ]
    return ", ".join(parts)


def verdict(search: Search, best: Candidate) -> str:
    given, fitting, time_of = search.survey.given, search.fitting, search.times.corrected
    text = "No trial was faster than the job as it was given."
    if best != given:
        text = f"The fastest is trial {search.outcomes[best].number}: {in_words(best)}."
        if given in fitting:
            text += f" It is {time_of(given) / time_of(best):.2f} times as fast as the job was."
    shortest = {c: min(trial.seconds for trial in search.runs[c]) for c in fitting}
    if min(shortest.values()) < (1 - LEAST_GAIN) * shortest[best]:
        text += (
            "\nTimes vary on this machine, so each trial was judged by the others' too. "
            "A higher autotuning.end_profile_step makes them surer."
        )
    return text


def shortfall(search: Search) -> str:
    """Why there is no result."""
    if search.next():
        return "No trial has fitted so far, and others still may. Allow more with --trials."
    endings = {outcome.ending for outcome in search.outcomes.values()}
    if endings <= {Ending.FAILED, Ending.HUNG, Ending.IGNORED}:
        return "No trial came to its end. The table says why."
    return "\n".join(["Nothing fits.", *_what_is_short(search), *_remedies(search)])


def _what_is_short(search: Search) -> Iterator[str]:
    measured, limit = search.measured, show_size(search.limit)
    if measured:
        least = min(measured, key=lambda candidate: measured[candidate].peak)
        peak = measured[least].peak
        yield (
            f"Memory is short by {show_size(peak - search.limit)} on each rank: the limit is "
            f"{limit}, and the least that a trial took is {show_size(peak)}, with "
            f"{in_words(least)}."
        )
    for ending, memory, amount in (
        (Ending.OUT_OF_MEMORY, "device", search.survey.hardware.rank_memory),
        (Ending.OUT_OF_HOST_MEMORY, "host", search.survey.hardware.host_memory),
    ):
        ran_out = [c for c, outcome in search.outcomes.items() if outcome.ending is ending]
        if ran_out and not measured:
            yield (
                f"The {memory}'s memory is short: its {show_size(amount)} ran out even with "
                f"{in_words(ran_out[-1])}."
            )
    # For each thing that there is too little of, the least that would do.
    short = {c: s for c in search.candidates if len(s := search.shortages(c)) == 1}
    by_size = sorted(short, key=lambda c: (-min(short[c].values())[0], -c.micro_batch))
    for name, candidate in {name: c for c in by_size for name in short[c]}.items():
        needed, present = short[candidate][name]
        if name != "memory on each rank" or all(map(search.shortages, search.candidates)):
            yield (
                f"Before activations, {in_words(candidate)} would need {show_size(needed)} of "
                f"{name}, and there is {show_size(present)}."
            )


def _remedies(search: Search) -> Iterator[str]:
    ways = ["more ranks", "shorter samples"]
    if not search.survey.nvme_path:
        ways.append("--nvme-path, to offload to a disk")
    if search.limit < search.survey.hardware.rank_memory:
        ways.append("a higher --memory-limit")
    yield f"These may help: {'; '.join(ways)}."


def _mesh_of(candidate: Candidate) -> str:
    layout = candidate.layout
    sizes = layout.mesh | ({"hpZ": layout.hpz} if layout.hpz > 1 else {})
    return describe(sizes) if sizes else ""


def _line(cells: Sequence[str], note: str) -> str:
    return "  ".join([*map(str.rjust, cells, _COLUMNS.values()), note]).rstrip()
