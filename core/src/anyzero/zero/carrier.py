"""Carry gradients or optimizer state from one layout of a model's flats to the next."""

import io
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from anyzero.mesh.mesh import RankGroup
from anyzero.zero.offload.arrays import stored
from anyzero.zero.params.flat import Flat
from anyzero.zero.params.local_slice import LocalSlice
from anyzero.zero.transport import Transport


class _Share(NamedTuple):
    """What one rank has of a parameter's values, as it tells the others."""

    shaped: dict[str, tuple[str, int, int]]
    """The dtype and the span of each value that is shaped like the parameter."""
    plain_bytes: int


class _Parcel(NamedTuple):
    """This rank's share of one parameter's values."""

    shaped: dict[str, LocalSlice]
    plain: bytes
    shape: torch.Size
    among: RankGroup | None
    """The ranks that have the rest, unless each has it all."""


class Carrier:
    """A holder of each parameter's values, off the device, until the new flats have room for them.

    Every rank packs the same parameters, calls `close`, and then unpacks the same ones, in one
    order. Only one value is whole at a time.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._parcels: dict[torch.Tensor, _Parcel] = {}
        self._shares: dict[torch.Tensor, list[_Share]] = {}
        self._devices: dict[str, str] = {}

    def __contains__(self, parameter: torch.Tensor) -> bool:
        return parameter in self._parcels

    def pack(
        self,
        parameter: torch.Tensor,
        flat: Flat,
        position: int,
        values: Mapping[str, Any],
        is_replicated: bool,
    ) -> None:
        """Keep for `parameter` the values that have belonged to that place in a flat."""
        shaped = {k: _off_device(v) for k, v in values.items() if isinstance(v, LocalSlice)}
        plain = io.BytesIO()
        if others := {key: value for key, value in values.items() if key not in shaped}:
            torch.save(others, plain)
        among = None if is_replicated else flat.group.ranks
        shape = flat.layout.segments[position].shape
        self._parcels[parameter] = _Parcel(shaped, plain.getvalue(), shape, among)

    def close(self) -> None:
        """Learn what the other ranks have. Collective."""
        coordinator, device = self._transport.coordinator, str(self._transport.device)
        self._devices = dict.fromkeys(coordinator.exchange(device), device)
        everyone = coordinator.exchange(list(map(_share_of, self._parcels.values())))
        for index, (parameter, parcel) in enumerate(self._parcels.items()):
            ranks = parcel.among.members if parcel.among else [coordinator.rank]
            self._shares[parameter] = [_Share(*everyone[rank][index]) for rank in ranks]

    def dtypes_of(self, parameter: torch.Tensor) -> dict[str, torch.dtype]:
        """Of the values that are shaped like the parameter."""
        shaped = (item for share in self._shares[parameter] for item in share.shaped.items())
        return {key: getattr(torch, dtype) for key, (dtype, _, _) in shaped}

    def unpack_plain(self, parameter: torch.Tensor) -> dict[str, Any]:
        """The other values, as the first rank that had any had them. Collective."""
        parcel, sizes = self._parcels[parameter], [s.plain_bytes for s in self._shares[parameter]]
        if not any(sizes):
            return {}
        source = next(rank for rank, size in enumerate(sizes) if size)
        buffer = bytearray(parcel.plain[: sizes[source]].ljust(sizes[source]))
        if parcel.among:
            on_host = torch.frombuffer(buffer, dtype=torch.uint8)
            on_device = on_host.to(self._transport.device, copy=True)
            self._transport.broadcast(on_device, parcel.among, source)
            on_host.copy_(on_device)
        plain: dict[str, Any] = torch.load(io.BytesIO(buffer), self._devices, weights_only=False)
        return plain

    def unpack_shaped(self, parameter: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        """Each value that is shaped like the parameter, whole. It comes last. Collective."""
        dtypes, parcel = self.dtypes_of(parameter), self._parcels.pop(parameter)
        for key, dtype in dtypes.items():
            whole = torch.zeros(parcel.shape.numel(), dtype=dtype, device=self._transport.device)
            if local := parcel.shaped.get(key):
                whole[local.span].copy_(local.read())
            for source, share in enumerate(self._shares[parameter]):
                _, start, stop = share.shaped.get(key, ("", 0, 0))
                if parcel.among and start < stop:
                    self._transport.broadcast(whole[start:stop], parcel.among, source)
            yield key, whole.view(parcel.shape)


def _share_of(parcel: _Parcel) -> _Share:
    shaped = {
        key: (str(local.dtype).removeprefix("torch."), local.span.start, local.span.stop)
        for key, local in parcel.shaped.items()
    }
    return _Share(shaped, len(parcel.plain))


def _off_device(local: LocalSlice) -> LocalSlice:
    """What is in host memory or in a file stays there."""
    if not isinstance(array := stored(local.arrays[0]), torch.Tensor) or array.is_cpu:
        return local
    start, span = local.segment.start, local.span
    in_flat = slice(start + span.start, start + span.stop)
    return LocalSlice(local.segment, in_flat, [local.read().cpu()])
