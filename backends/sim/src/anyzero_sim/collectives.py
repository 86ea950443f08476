"""The device's own collectives. Like NCCL's they are work on a stream, and the host never waits."""

from dataclasses import dataclass, replace

import torch

from anyzero.hal.collectives import Call, Collectives, Handle, Kind
from anyzero_sim import runtime


class StreamCollectives(Collectives):
    """Collectives that are enqueued on the current stream. `host` moves their data."""

    def __init__(self, host: Collectives) -> None:
        self._host = host

    def start(self, call: Call) -> Handle:
        if call.kind is Kind.BARRIER:
            torch.accelerator.current_stream().synchronize()  # NCCL's barrier blocks the host too
            return self._host.start(call)
        on_host = _enqueue(call)
        if call.kind is Kind.SEND:
            sent = on_host.input.clone()
            return _Enqueued(self._host.start(replace(call, input=sent, output=sent)))
        if call.kind is Kind.RECEIVE:
            received = torch.empty_like(on_host.output)
            handle = self._host.start(replace(call, input=received, output=received))
            return _Enqueued(_Delivery(handle, received, call))
        # Later work on this stream runs at once, and must find the result there.
        self._host.start(on_host).wait()
        return _Enqueued(None)

    def close(self) -> None:
        self._host.close()


def _enqueue(call: Call) -> Call:
    """Tell the race detector of the call, and return it with host tensors over the same memory."""
    is_root = call.kind is Kind.BROADCAST and torch.distributed.get_rank(call.group) == call.peer
    writes = [] if call.kind is Kind.SEND or is_root else [call.output]
    aliases = runtime.load().enqueue_work(f"the {call.kind.value}", [call.input], writes)
    return replace(call, input=aliases[0], output=aliases[-1])


class _Enqueued:
    """The handle of an enqueued call. To wait is to order the current stream after it."""

    def __init__(self, unfinished: Handle | None) -> None:
        self._unfinished = unfinished
        self._stream = torch.accelerator.current_stream()
        self._done = self._stream.record_event()

    def wait(self) -> None:
        if self._unfinished is not None:
            with self._stream:
                self._unfinished.wait()
            self._unfinished, self._done = None, self._stream.record_event()
        torch.accelerator.current_stream().wait_event(self._done)


@dataclass(frozen=True)
class _Delivery:
    """The handle of a receive. It ends only in `wait`, so two ranks may both post one first."""

    handle: Handle
    received: torch.Tensor
    call: Call

    def wait(self) -> None:
        self.handle.wait()
        _enqueue(self.call).output.copy_(self.received)
