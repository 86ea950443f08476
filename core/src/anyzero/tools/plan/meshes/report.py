"""Say what a search has found: a table of the best, and the reasons for the choice."""

import textwrap
from collections.abc import Iterator
from functools import partial

from anyzero.mesh.axes import describe
from anyzero.tools.plan.cluster import Group
from anyzero.tools.plan.machine import show_size
from anyzero.tools.plan.meshes.search import LEAST_GAIN, USABLE_SHARE, Search, Wanted
from anyzero.tools.plan.meshes.strategies import Strategy
from anyzero.tools.plan.speeds import show_cluster, show_seconds

_ROWS = 4
_WIDTH = 100
_HEADINGS = ["Mesh", "Stage", "hpZ", "Schedule", "Micro-batches", "Memory", "Step", "Computing"]
_LEGEND = """\
Each row is the best with its kinds of splitting. Memory is the peak on the fullest rank.
Times are estimates from a model of the cluster, which has never been checked on a GPU."""
_ACTIVITIES = {
    "compute": "computing",
    "tp": "summing split layers' results",
    "sp": "exchanging attention's heads",
    "ep": "sending tokens to experts",
    "zero": "waiting for weights and gradients",
    "pp": "waiting for other stages",
    "optimizer": "in the optimizer",
}
_KINDS = {
    "pp": "a pipeline",
    "sp": "sequence parallelism",
    "tp": "tensor parallelism",
    "ep": "expert parallelism",
}
_STAGES = [
    "Every replica keeps all of its own state, and only gradients are sent.",
    "The optimizer's state is sharded, and gradients are sent once in a step.",
    "Gradients are sharded too, so each micro-batch sends its own.",
    "Weights are sharded too, so each forward and backward gathers them.",
]


def report(search: Search, best: Strategy | None) -> str:
    lines = [*_givens(search), ""]
    if best is None:
        lines += map(_paragraph, _remedies(search))
    else:
        lines += [*_table(search, _rows(search, best)), "", _LEGEND, ""]
        lines.append(_paragraph(f"The plan is {best}. {_spending(search, best)}"))
        lines += (_paragraph(reason, "- ") for reason in _reasons(search, best))
    for axis, refusal in search.refusals.items():
        cause = refusal.partition(". ")[0].rstrip(".")
        lines.append(_paragraph(f"{axis} was left out, since initialize says: {cause}.", "- "))
    return "\n".join(lines)


def instructions(search: Search, best: Strategy) -> str:
    """What the user's script must do for that config."""
    training, steps = search.training, []
    if search.request.for_trainer:
        steps.append(
            f"Give TrainingArguments {training.dtype}, per_device_train_batch_size="
            f"{best.micro_batch} and gradient_accumulation_steps={best.accumulation}."
        )
    else:
        steps.append("Set its learning rate.")
        if best.dp < search.machine.ranks:
            steps.append("Choose each rank's samples by engine.dp_rank and engine.dp_world_size.")
    if best.pp > 1:
        steps.append(
            "Call engine.train_batch(iterator) in place of forward, backward and step. If the "
            "script cannot, plan again with --pp 1."
        )
    if training.batch and training.batch.recomputes:
        steps.append("Switch on the model's gradient checkpointing.")
    if best.stage == 3 or {"pp", "tp", "ep"} & set(best.split_axes):
        steps.append("Build the model under zero.Init, so that no rank holds all of it.")
    return "\n".join(_paragraph(step, "- ") for step in steps)


def _givens(search: Search) -> Iterator[str]:
    batch, machine = search.training.batch, search.machine
    assert batch is not None
    yield f"Model:  {search.parameters:,} parameters, {search.training}"
    yield (
        f"Batch:  {search.request.global_batch:,} x {batch.length:,} tokens in a step, "
        f"{'with' if batch.recomputes else 'without'} recomputation"
    )
    yield machine.show_ranks()
    yield (
        f"Memory: {show_size(machine.memory_of_rank)} for each rank, of which a plan may use "
        f"{USABLE_SHARE:.0%}"
    )
    yield show_cluster(search.cluster)


def _rows(search: Search, best: Strategy) -> list[Strategy]:
    """The best few, and the best that need less change to a script."""
    rows = {best.split_axes: best}
    while len(rows) < _ROWS and (row := search.fastest(lambda s: s.split_axes not in rows)):
        rows[row.split_axes] = row
    for simpler in search.fastest(lambda s: s.pp == 1), search.fastest(lambda s: not s.split_axes):
        if simpler:
            rows.setdefault(simpler.split_axes, simpler)
    return list(rows.values())


def _table(search: Search, strategies: list[Strategy]) -> list[str]:
    rows = [_HEADINGS]
    for strategy in strategies:
        seconds = search.timing.step(strategy)
        rows.append(
            [
                describe(strategy.mesh),
                str(strategy.stage),
                str(strategy.hpz or "-"),
                str(strategy.order) if strategy.pp > 1 else "-",
                f"{strategy.accumulation} of {strategy.micro_batch}",
                show_size(search.memory.peak(strategy).device),
                show_seconds(seconds.total),
                f"{seconds.compute / seconds.total:.0%}",
            ]
        )
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]


def _spending(search: Search, strategy: Strategy) -> str:
    seconds = search.timing.step(strategy)
    parts = sorted(seconds._asdict().items(), key=lambda item: -item[1])
    shown = [
        f"{show_seconds(t)} {_ACTIVITIES[name]}" for name, t in parts if t > seconds.total / 200
    ]
    return f"A step takes about {show_seconds(seconds.total)}: {', '.join(shown)}."


def _reasons(search: Search, best: Strategy) -> Iterator[str]:
    """For each choice, what it does, and what the best would be without it."""

    def otherwise(condition: str, wanted: Wanted) -> str:
        return _otherwise(search, best, condition, wanted)

    for axis in best.split_axes:
        without = otherwise(f"Without {_KINDS[axis]}", partial(_lacks, axis))
        yield f"{axis} {getattr(best, axis)}: {_effect(search, best, axis)}{without}"
    if not best.split_axes and (split := otherwise("With any", lambda s: bool(s.split_axes))):
        yield (
            "No splitting: ZeRO alone fits, and each kind of splitting must save "
            f"{LEAST_GAIN:.0%} of the time.{split}"
        )
    if best.pp > 1 and best.order.schedule != "1f1b":
        plain = otherwise(
            "With 1f1b", lambda s: s.sizes == best.sizes and s.order.schedule == "1f1b"
        )
        yield f"{best.order}: It has smaller bubbles than 1f1b.{plain}"
    if best.dp * best.sp > 1:
        lower = otherwise(
            "On this mesh at a lower stage",
            lambda s: s.sizes == best.sizes and s.stage < best.stage,
        )
        yield f"Stage {best.stage}: {_STAGES[best.stage]}{lower}"
    if best.hpz:
        where = _where(search, Group(best.hpz, best.tp))
        without = otherwise(
            "Without groups", lambda s: s.sizes == best.sizes and s.stage == 3 and not s.hpz
        )
        yield f"hpZ {best.hpz}: Weights are gathered among only {best.hpz} ranks, {where}.{without}"


def _lacks(axis: str, strategy: Strategy) -> bool:
    return axis not in strategy.split_axes


def _effect(search: Search, best: Strategy, axis: str) -> str:
    part, where = f"1/{getattr(best, axis)}", _where(search, best.group(axis))
    return {
        "pp": f"A rank has about {part} of the layers, and stages send only activations, {where}.",
        "sp": f"A rank has {part} of each sequence, and attention exchanges heads {where}.",
        "tp": f"A rank has {part} of each layer, and the layer's results are summed {where}.",
        "ep": f"A rank has {part} of the experts, and tokens travel to them {where}.",
    }[axis]


def _where(search: Search, group: Group) -> str:
    return "between hosts" if search.cluster.spans_hosts(group) else "within a host"


def _otherwise(search: Search, best: Strategy, condition: str, wanted: Wanted) -> str:
    """A sentence on the best of the others, after a space. It is empty if there are none."""
    if (other := search.fastest(wanted)) is None:
        if (smallest := search.smallest(wanted)) is None:
            return ""
        needed = show_size(search.memory.peak(smallest).device)
        usable = show_size(round(search.usable_memory))
        return f" {condition}, nothing fits: it would take about {needed} of the usable {usable}."
    ours, theirs = search.timing.step(best), search.timing.step(other)
    text = f" {condition}, the best step takes {show_seconds(theirs.total)}"
    extra, name = max((getattr(theirs, name) - getattr(ours, name), name) for name in _ACTIVITIES)
    if theirs.total > ours.total and extra > ours.total / 200:
        text += f", and spends {show_seconds(extra)} more {_ACTIVITIES[name]}"
    return f"{text}."


def _remedies(search: Search) -> Iterator[str]:
    smallest, batch = search.smallest(), search.training.batch
    assert smallest is not None and batch is not None
    needs = search.memory.peak(smallest)
    yield (
        f"Nothing fits. The smallest is {smallest}, in micro-batches of {smallest.micro_batch}. It "
        f"takes {show_size(needs.device)}, of which {show_size(needs.activations)} is activations, "
        f"so a rank must have {show_size(needs.device / USABLE_SHARE)}."
    )
    ways = "More --ranks or a smaller --sequence-length need less"
    yield f"{ways}{'' if batch.recomputes else ', and so does --recompute'}."
    yield "To see what fits with offload, leave out --global-batch."


def _paragraph(text: str, bullet: str = "") -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_on_hyphens=False,
    )
