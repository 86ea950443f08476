"""Whether a trial really ran with the settings that it was given.

A script that builds its own batches takes no notice of the config's micro-batch. With more
accumulation or less, it would then train on another global batch, and seem faster for it.
"""

from collections.abc import Iterator

from anyzero.tools.tune.candidates import Candidate
from anyzero.tools.tune.trial import Outcome

_MAP_IT = "name its flag in autotuning.arg_mappings"


def ignored_choices(
    candidate: Candidate, outcome: Outcome, given: Candidate, first: Outcome, is_trainer: bool
) -> Iterator[tuple[str, str]]:
    """Each choice that the script did not follow, with the evidence.

    `first` is the outcome of the job as it was `given`.
    """
    if outcome.running is None:
        return
    for name, value in outcome.running.choices.items():
        if value != candidate.choices[name]:
            yield name, f"the script sets it itself; if by a flag, {_MAP_IT}"
    if not outcome.measurement:
        return
    if candidate.accumulation != given.accumulation:
        count = outcome.measurement.micro_batches
        if count * given.accumulation != candidate.accumulation * _passes(first, given):
            yield "accumulation", f"the script ran {count} in a step, not {candidate.accumulation}"
    # The Trainer refuses a config that differs from its loader, whose batches may be packed.
    if candidate.micro_batch != given.micro_batch and not is_trainer:
        shape = outcome.input_shape
        if shape is None:
            yield "micro-batch", "the model's input could not be seen, to check its size"
        elif not _has_scaled(shape, candidate.micro_batch, first.input_shape, given.micro_batch):
            yield (
                "micro-batch",
                f"the model got an input of {shape} for a micro-batch of {candidate.micro_batch}. "
                f"Size batches by engine.train_micro_batch_size_per_gpu(), or {_MAP_IT}",
            )


def _passes(first: Outcome, given: Candidate) -> int:
    """The backward passes in a step. A script may make several for each micro-batch."""
    return first.measurement.micro_batches if first.measurement else given.accumulation


def _has_scaled(shape: list[int], size: int, old_shape: list[int] | None, old_size: int) -> bool:
    """Whether the first dimension that differs has done so in proportion."""
    if old_shape is None:
        return size in shape[:2]
    changes = ((new, old) for new, old in zip(shape, old_shape, strict=False) if new != old)
    new, old = next(changes, (1, 1))
    return new * old_size == old * size
