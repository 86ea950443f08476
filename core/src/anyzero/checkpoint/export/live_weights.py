"""Whole copies of a few of a training model's tensors, which leave its state as it is."""

from collections.abc import Sequence

import torch
from torch import nn

from anyzero.checkpoint.export.unsplit_entries import alias_of, unsplit_copy
from anyzero.checkpoint.state.model import ModelState
from anyzero.errors import DamagedStateError
from anyzero.zero.gathered_parameters import GatheredParameters
from anyzero.zero.owners import owner_of, shape_of
from anyzero.zero.params.joined import is_unsplit
from anyzero.zero.sharded_param import boxes_by_tensor

_CALL = "named_weights()"


class LiveWeights:
    """The tensors in a module's state dict, by name, as the unsplit model has them."""

    def __init__(self, module: nn.Module) -> None:
        state = ModelState(module)
        tensors: dict[str, torch.Tensor]
        tensors = {n: p.parameter for p, names in state.parameters.items() for n in names}
        tensors |= {
            n: value for n, value in state.others.items() if isinstance(value, torch.Tensor)
        }
        self._tensors = tensors
        first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
        self.origins = {name: first_names[id(tensor)] for name, tensor in tensors.items()}
        """For every name, the first name of the same tensor."""

        self._models = list(dict.fromkeys(param.model for param in state.parameters))
        self._boxes = {t: b for model in self._models for t, b in boxes_by_tensor(model).items()}
        self.dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
        self.shapes: dict[str, Sequence[int]] = {
            name: boxes.split.shape if (boxes := self._boxes.get(tensor)) else shape_of(tensor)
            for name, tensor in tensors.items()
        }
        owners = filter(None, map(owner_of, tensors.values()))
        self._transport = next((owner.transport for owner in owners), None)

    def is_wanted_by_any_rank(self, wanted: bool) -> bool:
        """Collective. If any rank's weights are half updated, it raises on all."""
        if (transport := self._transport) is None:
            return wanted
        own_damage = next((model.damage for model in self._models if model.damage), None)
        with transport.together(_CALL):
            answers = transport.coordinator.exchange([wanted, own_damage])
        for rank, (_, damage) in enumerate(answers):
            if damage:
                raise DamagedStateError(
                    f"On rank {rank}: {damage.rstrip('.')}. The weights may be half updated, so "
                    "they are not handed out. Mend the cause, and load a checkpoint."
                )
        return any(is_wanted for is_wanted, _ in answers)

    @torch.no_grad()
    def gather(self, names: Sequence[str]) -> dict[str, torch.Tensor]:
        """Copies that the caller may keep and change. Collective."""
        tensors = {name: self._tensors[name] for name in names}
        with GatheredParameters(tensors.values()):
            values = {name: alias_of(tensor) for name, tensor in tensors.items()}
            still_split = {t for t in tensors.values() if t in self._boxes and not is_unsplit(t)}
        device = self._transport.device if self._transport else None
        for name, tensor in tensors.items():
            if tensor in still_split:
                values[name] = unsplit_copy(tensor, self._boxes[tensor], f"{_CALL}, at {name}")
            elif values[name].data_ptr() == tensor.data_ptr():  # the model still uses this memory
                values[name] = values[name].to(device or tensor.device, copy=True)
        return values
