"""Make the unsplit model's buffers and extra state from those of the ranks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from anyzero.checkpoint.format.ranges import TensorRange, buffer_name
from anyzero.checkpoint.state.split import SplitLayout
from anyzero.errors import warn
from anyzero.mesh.mesh import Mesh


def entries_to_report(
    encoded: Mapping[str, Any], layout: SplitLayout, mesh: Mesh
) -> dict[str, Any]:
    """Those of this rank's entries that the unsplit model takes, or that are compared with them."""
    stages, entries = mesh.members_along(["pp"]), {}
    for name, value in encoded.items():
        if name in layout.buffers:
            if mesh.rank == 0:
                entries[name] = {"tensor": buffer_name(name)}
        elif mesh.rank in (holders := layout.holders_of(name)) and holders[0] in stages:
            entries[name] = value
    return entries


def buffer_ranges(others: Mapping[str, Any], layout: SplitLayout) -> Iterator[TensorRange]:
    """This rank's boxes of the split buffers, if it has a part of the same copy as rank 0."""
    for name, boxes in layout.buffers.items():
        if isinstance(values := others.get(name), torch.Tensor) and 0 in boxes.among.members:
            own = TensorRange.whole(buffer_name(name), values.detach())
            yield own._replace(shape=boxes.split.shape, box=layout.number_of(boxes))


def joined_entries(names: Sequence[str], reported: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Each entry as the first rank that reports it has it. `names` gives their order."""
    entries: dict[str, Any] = {}
    differing = None
    for theirs in reported:
        for name, value in theirs.items():
            if entries.setdefault(name, value) != value:
                differing = differing or name
    if differing:
        warn(
            f"{differing} differs between the pipeline's stages, and nothing says which has it "
            "right. An export, and a job on another mesh, get the first stage's. Keep it in the "
            "layer that updates it."
        )
    return {name: entries[name] for name in names if name in entries} | entries
