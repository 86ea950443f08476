"""A pipeline's schedule, as text."""

from anyzero.errors import ConfigError
from anyzero.parallel.pipeline.schedules.schedule import Kind
from anyzero.parallel.pipeline.schedules.simulation import simulate
from anyzero.tools.plan.meshes.strategies import Order

_WIDTH = 90
_MOST_FORWARDS = 1 << 14


def draw(order: Order, ranks: int, micro_batches: int) -> str:
    """With equal stages, and with a backward that takes twice as long as a forward."""
    if ranks * order.stages_per_rank * micro_batches > _MOST_FORWARDS:
        raise ConfigError(
            f"A drawing is for up to {_MOST_FORWARDS:,} forwards. Give a smaller --pp or "
            "--accumulation."
        )
    schedule = order.make(ranks, micro_batches)
    timetable, columns = simulate(schedule), len(str(micro_batches - 1)) + 2
    rows, width = timetable.draw(columns), _WIDTH - _WIDTH % columns
    labels = [f"rank {rank}".ljust(len(f"rank {ranks - 1}")) for rank in range(ranks)]
    lines = [f"{order} on {ranks} ranks, with {micro_batches} micro-batches:", ""]
    for start in range(0, len(rows[0]), width):
        parts = (row[start : start + width].rstrip() for row in rows)
        lines += [*(f"{label}  {part}" for label, part in zip(labels, parts, strict=True)), ""]
    legend = "F is a forward and B a backward, by micro-batch. Dots are bubbles."
    if Kind.WEIGHTS in schedule.kinds:
        legend += " W gives the weights' gradients."
    if order.stages_per_rank > 1:
        legend += "\nEvery second one of a rank's stages is in lower case."
    idle = max(map(timetable.idle, range(ranks))) / timetable.length
    live = max(map(schedule.most_live, range(ranks))) / order.stages_per_rank
    summary = (
        f"A rank is idle for {idle:.0%} of the step, and keeps the activations of up to {live:g} "
        "micro-batches."
    )
    return "\n".join([*lines, legend, summary])
