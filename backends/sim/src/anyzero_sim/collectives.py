"""The device's own collectives. Like NCCL's they are work on a stream, and the host never waits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from anyzero.hal.collectives import Call, Collectives, Handle, Kind
from anyzero_sim import runtime


class StreamCollectives(Collectives):
    """Collectives that are enqueued on the current stream. `host` moves their data."""

    def __init__(self, host: Collectives) -> None:
        self._host = host
        self._message_stream: torch.Stream | None = None

    def start(self, call: Call) -> Handle:
        if call.kind is Kind.BARRIER:
            torch.accelerator.current_stream().synchronize()  # NCCL's barrier blocks the host too
            return self._host.start(call)
        if call.kind in (Kind.SEND, Kind.RECEIVE):
            staged = _stage(call)
            return _Enqueued(_Delivery(self._host.start(staged), [call], [staged]))
        # Later work on this stream runs at once, and must find the result there.
        self._host.start(_enqueue(call)).wait()
        return _Enqueued(None)

    def start_uneven(
        self, call: Call, output_sizes: Sequence[int], input_sizes: Sequence[int]
    ) -> Handle:
        self._host.start_uneven(_enqueue(call), output_sizes, input_sizes).wait()
        return _Enqueued(None)

    def start_batch(self, calls: Sequence[Call]) -> Handle:
        """As NCCL's, it has its own stream, so to touch its tensors before `wait` is a race."""
        current = torch.accelerator.current_stream()
        if self._message_stream is None:
            self._message_stream = torch.Stream(current.device)
        self._message_stream.wait_stream(current)
        with self._message_stream:
            staged = [_stage(call) for call in calls]
            return _Enqueued(_Delivery(self._host.start_batch(staged), calls, staged))

    def close(self) -> None:
        self._host.close()


def _enqueue(call: Call) -> Call:
    """Tell the race detector of the call, and return it with host tensors over the same memory."""
    is_root = call.kind is Kind.BROADCAST and torch.distributed.get_rank(call.group) == call.peer
    writes = [] if call.kind is Kind.SEND or is_root else [call.output]
    aliases = runtime.load().enqueue_work(f"the {call.kind.value}", [call.input], writes)
    return replace(call, input=aliases[0], output=aliases[-1])


def _stage(message: Call) -> Call:
    """Enqueue a send or a receive, and return it with a host tensor of its own."""
    alias = _enqueue(message).input
    data = alias.clone() if message.kind is Kind.SEND else torch.empty_like(alias)
    return replace(message, input=data, output=data)


class _Enqueued:
    """The handle of an enqueued call. To wait is to order the current stream after it."""

    def __init__(self, unfinished: Handle | None) -> None:
        self._unfinished = unfinished
        self._stream = torch.accelerator.current_stream()
        self._done = self._stream.record_event()

    def wait(self) -> None:
        unfinished = self._unfinished  # it keeps the tensors until the wait is in the stream
        if unfinished is not None:
            with self._stream:
                unfinished.wait()
            self._unfinished, self._done = None, self._stream.record_event()
        torch.accelerator.current_stream().wait_event(self._done)


@dataclass(frozen=True)
class _Delivery:
    """The handle of messages. They arrive only in `wait`, so two ranks may both receive first."""

    handle: Handle
    calls: Sequence[Call]
    staged: Sequence[Call]

    def wait(self) -> None:
        self.handle.wait()
        for call, staged in zip(self.calls, self.staged, strict=True):
            if call.kind is Kind.RECEIVE:
                _enqueue(call).output.copy_(staged.output)
