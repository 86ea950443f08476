"""Shared memory for groups on one host, and gloo for everything else."""

import os
from typing import Any

from anyzero.comm import DONE, Call, Collectives, Group, Handle, Kind, Reduction, TorchCollectives
from anyzero.errors import CommunicationError, ConfigError
from anyzero_cpu import native
from anyzero_cpu.rendezvous import open_channel

TRANSPORT_VARIABLE = "ANYZERO_CPU_COLLECTIVES"

_COPIES = (Kind.ALL_GATHER, Kind.BROADCAST)
_SUMS = (Kind.REDUCE_SCATTER, Kind.ALL_REDUCE)


def wants_shared_memory() -> bool:
    transport = os.environ.get(TRANSPORT_VARIABLE, "").strip().lower() or "auto"
    if transport not in ("auto", "gloo"):
        raise ConfigError(f"{TRANSPORT_VARIABLE} is {transport!r}. Use auto or gloo.")
    return transport == "auto"


class SharedMemoryCollectives(Collectives):
    def __init__(self) -> None:
        self._wanted = wants_shared_memory()
        self._network = TorchCollectives()
        self._channels: dict[Group, Any] = {}
        self._dtypes: dict[Any, Any] = {}

    def start(self, call: Call) -> Handle:
        channel = self._channel(call.group) if call.kind in _COPIES + _SUMS else None
        if channel is None or not self._suits_shared_memory(call):
            return self._network.start(call)
        try:
            self._run(channel, call)
        except native.load().PeerError as error:
            raise CommunicationError(str(error)) from None
        return DONE

    def overlaps(self, group: Group = None) -> bool:
        # The ranks' own cores do the copying, so starting early would only cost memory.
        return self._channel(group) is None

    def close(self) -> None:
        for channel in filter(None, self._channels.values()):
            channel.close()
        self._channels.clear()

    def _channel(self, group: Group) -> Any:
        if group not in self._channels:
            self._channels[group] = open_channel(group, self._network, self._wanted)
            if self._channels[group]:
                self._dtypes = native.dtype_codes()
        return self._channels[group]

    def _suits_shared_memory(self, call: Call) -> bool:
        summable = call.reduction is Reduction.SUM and call.input.dtype in self._dtypes
        return call.input.is_cpu and (call.kind in _COPIES or summable)

    def _run(self, channel: Any, call: Call) -> None:
        output, input = call.output.data_ptr(), call.input.data_ptr()
        length, dtype = call.output.numel(), self._dtypes.get(call.input.dtype)
        match call.kind:
            case Kind.ALL_GATHER:
                channel.all_gather(output, input, call.input.nbytes)
            case Kind.BROADCAST:
                channel.broadcast(output, call.input.nbytes, call.peer)
            case Kind.REDUCE_SCATTER:
                channel.reduce_scatter(output, input, length, dtype)
            case Kind.ALL_REDUCE:
                channel.all_reduce(output, length, dtype)
