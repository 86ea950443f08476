"""Take in optimizer state dicts that the ranks saved with buckets of another size.

The first release kept every bucket small, so a large model's shards then covered other ranges.
"""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from anyzero.errors import CheckpointError
from anyzero.mesh.mesh import RankGroup
from anyzero.optim.shards import ParamShard
from anyzero.zero.params.flat import Flat
from anyzero.zero.plan import units
from anyzero.zero.transport import Transport

Entry = dict[str, dict[str, Any]]
"""One parameter's state on one rank, as `shaped` slices and `plain` values."""


def may_have_other_buckets(
    flats: Sequence[Flat], params: Mapping[str, ParamShard], layout: object
) -> bool:
    """Whether the model is large enough for large buckets, and the layout is of its parameters."""
    resident = sum(flat.plan.nominal_size for flat in flats if flat.resident)
    is_large = resident // units.FEWEST_LARGE_BUCKETS > units.SMALL_BUCKET
    return is_large and isinstance(layout, Mapping) and layout.keys() == params.keys()


def redistribute(
    state_dict: Mapping[str, Any],
    params: Mapping[str, ParamShard],
    spans: Mapping[str, slice],
    transport: Transport,
) -> dict[str, Entry]:
    """The state of this rank's `spans`, from the dicts that all the ranks have. Collective."""
    state = {}
    with transport.together("load_state_dict(), with other buckets"):
        layouts = transport.coordinator.exchange(state_dict["layout"])
        with transport.coordinator.failing_together():
            holders = {name: _holders(name, param, layouts) for name, param in params.items()}
        for name, param in params.items():
            own, among = state_dict["state"].get(name), param.flat.group.ranks
            entries = [_from_rank(rank, own, among, transport) for rank in holders[name]]
            if entries and (first := entries[0]):
                wholes = (
                    (k, torch.cat([e["shaped"][k] for e in entries])) for k in first["shaped"]
                )
                shaped = {key: whole[spans[name]].clone() for key, whole in wholes}
                state[name] = {"shaped": shaped, "plain": first["plain"]}
    return state


def _holders(name: str, param: ParamShard, layouts: list[dict[str, str]]) -> list[int]:
    """The ranks of its shard group whose saved spans make up the parameter, in order."""
    spans, end = [], 0
    for rank, member in enumerate(param.flat.group.ranks.members):
        span, _, shape = layouts[member][name].partition(" of ")
        start, stop = map(int, span.split(":"))
        if shape == str([*param.segment.shape]) and start < stop:
            spans.append((start, stop, rank))
    for start, stop, _ in sorted(spans):
        end = stop if start == end else -1
    if end != param.segment.shape.numel():
        raise CheckpointError(
            f"The ranks' optimizer state dicts do not make up {name}: they are from another stage, "
            "number of ranks or model. Use engine.save_checkpoint and engine.load_checkpoint."
        )
    return [rank for *_, rank in sorted(spans)]


def _from_rank(source: int, own: Entry | None, among: RankGroup, transport: Transport) -> Any:
    file = io.BytesIO()
    if among.rank == source:
        torch.save(own, file)
    size = torch.tensor([file.tell()], device=transport.device)
    transport.broadcast(size, among, source)
    data = torch.empty(int(size), dtype=torch.uint8, device=transport.device)
    if among.rank == source:
        data.copy_(torch.frombuffer(file.getbuffer(), dtype=torch.uint8))
    transport.broadcast(data, among, source)
    torch.frombuffer(received := bytearray(len(data)), dtype=torch.uint8).copy_(data)
    return torch.load(io.BytesIO(received), map_location="cpu", weights_only=True)
