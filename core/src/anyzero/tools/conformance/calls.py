"""One collective call on guarded buffers, together with the result that it must have."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from anyzero.hal.collectives import DONE, Group, Handle, Reduction
from anyzero.tools.conformance.subject import Subject
from anyzero.tools.conformance.tensors import Guarded, expect_close

_REDUCE = {Reduction.SUM: torch.sum, Reduction.MAX: torch.amax, Reduction.MIN: torch.amin}
_WHOLE_IN_FP32 = 1 << 24  # some libraries reduce integers in fp32


@dataclass(frozen=True)
class Form:
    """One way to make a collective call. `length` is that of one rank's part."""

    member: str
    dtype: torch.dtype = torch.float32
    length: int = 1001
    reduction: Reduction = Reduction.SUM
    in_place: bool = False
    source: int = 0
    shift: int = 0
    group: Group = None

    def __str__(self) -> str:
        words = [f"{self.length} x {str(self.dtype).removeprefix('torch.')}"]
        if "reduce" in self.member:
            words.append(self.reduction.value)
        if self.member in ("broadcast", "send"):
            words.append(f"from rank {self.source}")
        if self.in_place:
            words.append("in place")
        if self.group is not None:
            words.append("in a subgroup")
        return ", ".join([*words, f"{self.shift} off alignment"])


class Trial:
    """One collective call, with the answer that it must give.

    Every rank draws every rank's input from one seed, so each can work out the answer.
    """

    def __init__(self, subject: Subject, form: Form) -> None:
        subject.join()
        self._subject, self._form = subject, form
        self._rank, self._ranks = dist.get_rank(form.group), dist.get_world_size(form.group)
        self._handle: Handle = DONE
        inputs = self._draw_inputs()
        self._wanted = self._answer(inputs)
        blank = torch.ones_like(self._wanted)
        self._given = Guarded("the input", inputs[self._rank], subject.device, form.shift)
        self._result = Guarded("the output", blank, subject.device, form.shift)
        self.input, self.output = self._given.tensor, self._result.tensor
        self._mine = slice(self._rank * form.length, (self._rank + 1) * form.length)
        if form.member in ("all_reduce", "broadcast", "send"):
            self.output, self._result = self.input, self._given
        elif form.in_place and form.member == "all_gather":
            self.input = self.output[self._mine].copy_(self.input)
        elif form.in_place:
            self.output, self._result = self.input[self._mine], self._given

    def run(self) -> None:
        self.start()
        self.wait()
        self.verify()

    def start(self) -> None:
        form, collectives = self._form, self._subject.collectives
        self._subject.focus(form.member, str(form))
        match form.member:
            case "all_gather":
                self._handle = collectives.all_gather(self.output, self.input, form.group)
            case "reduce_scatter":
                self._handle = collectives.reduce_scatter(
                    self.output, self.input, form.group, form.reduction
                )
            case "all_reduce":
                self._handle = collectives.all_reduce(self.input, form.group, form.reduction)
            case "broadcast":
                self._handle = collectives.broadcast(self.input, form.source, form.group)
            case "all_to_all":
                self._handle = collectives.all_to_all(self.output, self.input, form.group)
            case "send" if self._rank == form.source:
                self._handle = collectives.send(self.input, self._destination, form.group)
            case "send" if self._rank == self._destination:
                self._subject.focus("receive", str(form))
                self._handle = collectives.receive(self.output, form.source, form.group)

    def wait(self) -> None:
        self._subject.focus(self._member, str(self._form))
        self._handle.wait()

    def verify(self) -> None:
        member = self._member
        self._subject.focus(member, str(self._form))
        found = self._result.read(member)
        if self._result is not self._given:
            self._given.expect_unchanged(member)
        elif member == "reduce_scatter":
            found = found[self._mine]
        expect_close(member, "the output", found, self._wanted)
        self._subject.expect_no_faults(member)

    @property
    def _destination(self) -> int:
        return (self._form.source + 1) % self._ranks

    @property
    def _member(self) -> str:
        is_receiving = self._form.member == "send" and self._rank == self._destination
        return "receive" if is_receiving else self._form.member

    def _draw_inputs(self) -> torch.Tensor:
        """Whole numbers that use the dtype's precision, yet sum exactly in any order."""
        form, dtype = self._form, self._form.dtype
        if dtype.is_floating_point:
            bound = int(1 / torch.finfo(dtype).eps)
        else:
            bound = _WHOLE_IN_FP32 if "reduce" in form.member else torch.iinfo(dtype).max
        bound = max(2, bound // self._ranks) if "reduce" in form.member else bound
        parts = self._ranks if form.member in ("reduce_scatter", "all_to_all") else 1
        shape = (self._ranks, parts * form.length)
        return torch.randint(-bound if dtype.is_signed else 0, bound, shape, dtype=dtype)

    def _answer(self, inputs: torch.Tensor) -> torch.Tensor:
        form = self._form
        if form.member in ("reduce_scatter", "all_to_all"):
            inputs = inputs.view(self._ranks, self._ranks, -1)[:, self._rank]
        match self._member:
            case "all_gather" | "all_to_all":
                return inputs.flatten()
            case "reduce_scatter" | "all_reduce":
                reduced: torch.Tensor = _REDUCE[form.reduction](inputs, 0)  # type: ignore[operator]
                return reduced.to(form.dtype)
            case "broadcast" | "receive":
                return inputs[form.source]
        return inputs[self._rank]
