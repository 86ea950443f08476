"""Error feedback: what rounding took from a rank's values is added to the next that it sends."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch

from anyzero.hal.ops import BlockFormat, CodecOp
from anyzero.zero.encoded.gather import records_of


class Feedback(NamedTuple):
    """How errors are fed back."""

    format: BlockFormat
    """That in which they are kept."""
    beta: float = 0.0
    """What is fed back is a running mean of the errors, and the past has this weight in it."""
    reset_steps: int | None = None
    """It starts again from zero after so many steps."""


class Scaler(Protocol):
    """Whatever decides the factor that the values carry, as gradients carry the loss scale."""

    scale: float


class FedBackError:
    """The rounding error of one flat tensor that a rank encodes again and again.

    A new error is pending until `commit`, so gradients that no step applies leave no trace. It is
    kept without the loss scale, which may change between steps.
    """

    def __init__(
        self, length: int, feedback: Feedback, codec: CodecOp, device: torch.device
    ) -> None:
        self._feedback, self._codec = feedback, codec
        self.records = torch.zeros(feedback.format.nbytes(length), dtype=torch.uint8, device=device)
        self.age = torch.zeros(1, dtype=torch.int32, device=device)
        """The steps that have been applied since it was last reset."""
        self.scaler: Scaler | None = None
        self._pending, self._is_pending = torch.empty_like(self.records), False

    @property
    def nbytes(self) -> int:
        return self.records.nbytes + self._pending.nbytes

    def encode(self, values: torch.Tensor, encoded: torch.Tensor, format: BlockFormat) -> None:
        """Encode the values plus the error, and work out the next error.

        A block of zeros is sent as it is and keeps its error. So a parameter that was not used, or
        an embedding's row that was not looked up, still has no gradient.
        """
        before, kept_as = self._pending if self._is_pending else self.records, self._feedback.format
        for span in chunks_of(values):
            errors = (records_of(records, span, kept_as) for records in (before, self._pending))
            self._encode_chunk(values[span], records_of(encoded, span, format), format, *errors)
        self._is_pending = True

    def commit(self, skip: torch.Tensor) -> None:
        """A step has been made, unless `skip` says otherwise. The host need not know which."""
        words = self.records.view(torch.int32)
        if self._is_pending:
            self._is_pending = False
            torch.where(skip, words, self._pending.view(torch.int32), out=words)
        if steps := self._feedback.reset_steps:
            self.age.add_(~skip)
            is_due = self.age >= steps
            words.masked_fill_(is_due, 0)
            self.age.masked_fill_(is_due, 0)

    def discard(self) -> None:
        """The values that were encoded since the last step are not going to be applied."""
        self._is_pending = False

    def _encode_chunk(
        self,
        values: torch.Tensor,
        encoded: torch.Tensor,
        format: BlockFormat,
        error_before: torch.Tensor,
        error_after: torch.Tensor,
    ) -> None:
        codec, (kept_as, beta, _) = self._codec, self._feedback
        loss_scale = self.scaler.scale if self.scaler else 1.0
        wanted = values.to(torch.float32, copy=True).view(-1, format.block_size)
        error = torch.empty_like(wanted)
        codec.decode(error_before, error.view(-1), kept_as)
        largest, smallest = wanted.amax(1, keepdim=True), wanted.amin(1, keepdim=True)
        is_used = ((largest != 0) | (smallest != 0)).float()
        wanted.addcmul_(error, is_used, value=loss_scale)
        codec.encode(wanted.view(-1), encoded, format)
        codec.decode(encoded, wanted.view(-1), format, factor=-1.0, add=True)
        # A script may mend a gradient that overflowed, and have the step applied after all.
        missed = wanted.nan_to_num_(0.0, 0.0, 0.0)
        if loss_scale != 1:
            missed.div_(loss_scale)
        error.lerp_(missed, is_used.mul_(1 - beta))
        codec.encode(error.view(-1), error_after, kept_as)


def chunk_length(on_host: bool) -> int:
    """For work in fp32. The host's chunk stays in its cache, and a device's is worth a launch."""
    return 1 << 17 if on_host else 1 << 24


def chunks_of(values: torch.Tensor) -> Iterator[slice]:
    """Spans of whole blocks that cover them."""
    size = chunk_length(values.is_cpu)
    return (slice(start, min(start + size, len(values))) for start in range(0, len(values), size))
