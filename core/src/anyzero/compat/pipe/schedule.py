"""DeepSpeed's schedules and their instructions, for scripts that study or run them themselves.

The engine does not read these. It follows `pipeline.schedule`.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Any

from anyzero.compat.logs import call_to_str

__all__ = [
    "BackwardPass",
    "BufferOpInstruction",
    "CommitP2P",
    "DataParallelSchedule",
    "DualPipeVSchedule",
    "ForwardPass",
    "InferenceSchedule",
    "LoadMicroBatch",
    "OptimizerStep",
    "PipeInstruction",
    "PipeSchedule",
    "RecvActivation",
    "RecvGrad",
    "ReduceGrads",
    "ReduceTiedGrads",
    "SendActivation",
    "SendGrad",
    "TrainSchedule",
]


class PipeInstruction:
    """One thing for a stage to do. Its keyword arguments become its attributes."""

    def __init__(self, **kwargs: Any) -> None:
        self.name, self.kwargs = type(self).__name__, kwargs
        vars(self).update(kwargs)

    def __repr__(self) -> str:
        return call_to_str(self.name, **self.kwargs)


class OptimizerStep(PipeInstruction):
    """Update the weights."""


class ReduceGrads(PipeInstruction):
    """Average the gradients over the data ranks."""


class ReduceTiedGrads(PipeInstruction):
    """Add up the gradients of the weights that stages share."""


class CommitP2P(PipeInstruction):
    """Start the sends and receives that are queued, and wait for them."""


class BufferOpInstruction(PipeInstruction):
    """An instruction for the micro-batch that is in one of the stage's buffers."""

    def __init__(self, buffer_id: int, **kwargs: Any) -> None:
        super().__init__(buffer_id=buffer_id, **kwargs)


class LoadMicroBatch(BufferOpInstruction):
    """Read it from the data."""


class ForwardPass(BufferOpInstruction):
    """Run its forward."""


class BackwardPass(BufferOpInstruction):
    """Run its backward."""


class SendActivation(BufferOpInstruction):
    """Send its output to the next stage."""


class RecvActivation(BufferOpInstruction):
    """Receive its input from the stage before."""


class SendGrad(BufferOpInstruction):
    """Send its input's gradient to the stage before."""


class RecvGrad(BufferOpInstruction):
    """Receive its output's gradient from the next stage."""


_Step = list[PipeInstruction]


class PipeSchedule(ABC):
    """One stage's instructions for a batch, in steps that all stages take together."""

    def __init__(self, micro_batches: int, stages: int, stage_id: int) -> None:
        self.micro_batches = self.num_micro_batches = micro_batches
        self.stages = self.num_stages = stages
        self.stage_id = self.stage = stage_id
        self.prev_stage, self.next_stage = stage_id - 1, stage_id + 1
        self.is_first_stage, self.is_last_stage = stage_id == 0, stage_id == stages - 1

    @abstractmethod
    def steps(self) -> Iterator[_Step]: ...

    def num_pipe_buffers(self) -> int:
        return self.micro_batches

    def __iter__(self) -> Iterator[_Step]:
        return iter(self.steps())

    def _valid_micro_batch(self, micro_batch_id: int) -> bool:
        return 0 <= micro_batch_id < self.micro_batches

    def _valid_stage(self, stage_id: int) -> bool:
        return 0 <= stage_id < self.stages

    def _buffer_idx(self, micro_batch_id: int) -> int:
        return micro_batch_id % self.num_pipe_buffers()


class InferenceSchedule(PipeSchedule):
    """Forwards alone, through two buffers in turn."""

    def steps(self) -> Iterator[_Step]:
        for step in range(self.micro_batches + self.stages - 1):
            current = step - self.stage_id
            runs, buffer = self._valid_micro_batch(current), current % 2
            sends = self._valid_micro_batch(current - 1) and not self.is_last_stage
            # Neighbours go in opposite orders, so that blocking calls pair up.
            messages: _Step = [SendActivation(1 - buffer)] * sends
            messages += [RecvActivation(buffer)] * (runs and not self.is_first_stage)
            loads = runs and (self.is_first_stage or self.is_last_stage)
            yield [
                *[LoadMicroBatch(buffer)] * loads,
                *(reversed(messages) if self.stage_id % 2 else messages),
                *[ForwardPass(buffer)] * runs,
            ]

    def num_pipe_buffers(self) -> int:
        return 2


class TrainSchedule(PipeSchedule):
    """1F1B: a stage's steps are for a forward and for a backward in turn."""

    def steps(self) -> Iterator[_Step]:
        count, done = 2 * (self.micro_batches + self.stages - 1), -1
        for step in range(count):
            is_forward = (step - self.stage_id) % 2 == 0
            # A micro-batch takes one step for each stage, on its way out and on its way back.
            delay = self.stage_id if is_forward else 2 * self.stages - 1 - self.stage_id
            current = (step - delay) // 2
            runs, buffer = self._valid_micro_batch(current), self._buffer_idx(current)
            sends, sent = self._valid_micro_batch(done), self._buffer_idx(done)
            todo: _Step = []
            if is_forward:
                if not self.is_first_stage:
                    todo = [*[SendGrad(sent)] * sends, *[RecvActivation(buffer)] * runs]
                loads = runs and (self.is_first_stage or self.is_last_stage)
                todo += [*[LoadMicroBatch(buffer)] * loads, *[ForwardPass(buffer)] * runs]
            else:
                if not self.is_last_stage:
                    todo = [*[RecvGrad(buffer)] * runs, *[SendActivation(sent)] * sends]
                todo += [BackwardPass(buffer)] * runs
            yield todo + _ending() if step == count - 1 else todo
            done = current

    def num_pipe_buffers(self) -> int:
        return max(2, min(self.stages - self.stage_id, self.micro_batches))


class DataParallelSchedule(PipeSchedule):
    """Gradient accumulation, with no pipeline."""

    def steps(self) -> Iterator[_Step]:
        for left in reversed(range(self.micro_batches)):
            ending = [] if left else [ReduceGrads(), OptimizerStep()]
            yield [LoadMicroBatch(0), ForwardPass(0), BackwardPass(0), *ending]

    def num_pipe_buffers(self) -> int:
        return 1


class DualPipeVSchedule(PipeSchedule):
    """DeepSeek's V. A rank's `phase` 0 is its stage on the way out, and 1 that on the way back."""

    def __init__(
        self, micro_batches: int, stages: int, stage_id: int, forward_only: bool = False
    ) -> None:
        if micro_batches < 2 * stages:
            raise ValueError(
                f"DualPipeV on {stages} ranks needs at least {2 * stages} micro-batches, "
                f"not {micro_batches}."
            )
        super().__init__(micro_batches, stages, stage_id)
        self.forward_only = forward_only

    def num_pipe_buffers(self) -> int:
        return 2 * self.micro_batches

    def steps(self) -> Iterator[_Step]:
        counts = Counter[str]()
        for words in self._outline():
            yield [todo for word in words.split() for todo in self._instructions(word, counts)]
        yield [CommitP2P(), *([] if self.forward_only else _ending())]

    def _outline(self) -> list[str]:
        """Each step, in words. F0 is phase 0's forward, <F0 receives for it, and >F0 sends.

        `|` commits, and so does `W`, where the paper computes the weights' gradients.
        """
        before, after = self.stage_id + 1, self.stages - self.stage_id - 1
        b0, b1 = "<B0 | B0 >B0", "<B1 | B1 >B1"
        out, back = "<B1 | F0 B1 >F0 >B1", "<F1 <B0 | F1 B0 >F1 >B0"
        # Where the V turns, the last warm-up forward is sent only with the first backward.
        last_send, opening = (">F1", out) if after else ("", "| F0 >F1 <B1 | B1 >F0 >B1")
        return [
            *["<F0 | F0 >F0"] * (2 * after),
            "<F0",
            *[f"| F0 <F0 <F1 | F1 {send} >F0" for send in [">F1"] * (before - 1) + [last_send]],
            *[f"{b1} <F1 W | F1 >F1"] * after,
            f"{opening} {back}",
            *[f"<F0 {out} {back}"] * (self.micro_batches - 2 * self.stages + self.stage_id),
            *[f"{b1} {back}"] * after,
            *[f"{b1} {b0}"] * before,
            *[f"W {b0}"] * after,
            *["W"] * before,
        ]

    def _instructions(self, word: str, counts: Counter[str]) -> _Step:
        if self.forward_only and (word == "W" or "B" in word):
            return []
        if word in ("|", "W"):
            return [CommitP2P()]
        kind, phase = word[:-1], int(word[-1])
        faces_first_rank = (kind in ("<F", ">B")) == (phase == 0)
        if kind[0] in "<>" and (self.is_first_stage if faces_first_rank else self.is_last_stage):
            return []
        buffer = phase * self.micro_batches + counts[word]
        counts[word] += 1
        loads = word == "F0" and self.is_first_stage
        return [*[LoadMicroBatch(buffer)] * loads, _KINDS[kind](buffer, phase=phase)]


_KINDS: dict[str, type[BufferOpInstruction]] = {
    "F": ForwardPass,
    "<F": RecvActivation,
    ">F": SendActivation,
    "B": BackwardPass,
    "<B": RecvGrad,
    ">B": SendGrad,
}


def _ending() -> _Step:
    return [ReduceTiedGrads(), ReduceGrads(), OptimizerStep()]
