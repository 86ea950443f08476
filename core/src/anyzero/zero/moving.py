"""Follow a script that moves a model's weights to host memory and back, a parameter at a time.

Trainers do so to lend the device to an inference server. The memory is a flat's and not a
parameter's, so it is freed only by moving the flat.
"""

from collections.abc import Iterator

import torch

from anyzero.zero.model import ShardedModel
from anyzero.zero.offload.arrays import Array, stored
from anyzero.zero.offload.state_offloader import State
from anyzero.zero.params.encoded import EncodedFlat
from anyzero.zero.params.flat import Flat


def weight_arrays(flat: Flat) -> Iterator[Array]:
    """All that views a flat's weights, besides its parameters."""
    yield from (stored(flat.shard), stored(flat.partition))
    if isinstance(flat, EncodedFlat) and (records := flat.records).resident:
        yield from (*weight_arrays(records), *records.parameters)
    if flat.whole.is_allocated:
        yield from (flat.whole.tensor, *flat.whole.views)


def reload_before_forward(model: ShardedModel) -> None:
    """Resident weights are not gathered, so a module cannot run while they are in host memory."""
    for module in model.module.modules():
        model.offloader.reload_before(module, State.lp_params)


def move_partition(model: ShardedModel, flat: Flat, device: torch.device) -> None:
    """For an assignment to `ds_tensor.data`. Leaving the device is collective."""
    if device.type != "cpu":
        model.offloader.reload(State.lp_params)
    elif isinstance(partition := stored(flat.partition), torch.Tensor) and not partition.is_cpu:
        model.gatherer.release_all()
        with model.transport.together(f"a move of {flat.name} to host memory"):
            flat.refuse_if_summoned()
            flat.commit_edits()
            _offload(model, flat, *(flat.parameters if flat.resident else ()))
        if flat.resident:
            reload_before_forward(model)
        model.pool.clear()


@torch.inference_mode(False)
def follow_parameter(model: ShardedModel, flat: Flat, position: int) -> None:
    """A resident parameter has been given `.data` on the host instead of the device, or back.

    Its flat leaves the device with the last of its parameters, and comes back with the first.
    """
    parameter, view = flat.parameters[position], flat.whole.views[position]
    if flat.resized or parameter.dtype != flat.dtype or parameter.data_ptr() == view.data_ptr():
        return
    if parameter.device == model.transport.device:
        model.offloader.reload(State.lp_params)
        flat.overwrite(position, parameter.detach())
    elif not view.is_cpu and all(
        other.is_cpu and other.dtype == flat.dtype for other in reversed(flat.parameters)
    ):
        flat.wait_for_update()
        _offload(model, flat)
        flat.adopt_edits()  # so that the host too has only one copy


def _offload(model: ShardedModel, flat: Flat, *others: torch.Tensor) -> None:
    tensors = [array for array in weight_arrays(flat) if isinstance(array, torch.Tensor)]
    model.offloader.offload(State.lp_params, [*tensors, *others], pinned=False)
