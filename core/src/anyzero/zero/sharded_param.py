"""One parameter of an engine, as the code outside `ShardedModel` reaches it."""

from typing import NamedTuple

import torch
from torch import nn

from anyzero.mesh.mesh import RankGroup
from anyzero.zero import owners
from anyzero.zero.model import ShardedModel
from anyzero.zero.moving import move_partition
from anyzero.zero.params.boxes import Boxes
from anyzero.zero.params.encoded import EncodedFlat
from anyzero.zero.params.flat import Flat
from anyzero.zero.params.joined import joined_of
from anyzero.zero.params.rounded import RoundedGatheredFlat
from anyzero.zero.plan.layout import Segment
from anyzero.zero.transport import Transport


class ShardedParam(NamedTuple):
    """The `ParamOwner` of a parameter that an engine has: its flat, and its position in that."""

    model: ShardedModel
    flat: Flat
    position: int

    @property
    def parameter(self) -> nn.Parameter:
        return self.flat.parameters[self.position]

    @property
    def segment(self) -> Segment:
        return self.flat.layout.segments[self.position]

    @property
    def name(self) -> str:
        return self.segment.name

    @property
    def key(self) -> tuple[int, str]:
        return self.model.serial_number, self.name

    @property
    def shape(self) -> torch.Size:
        return self.parameter.shape if self.is_resized else self.segment.shape

    @property
    def is_resized(self) -> bool:
        return self.position in self.flat.resized

    @property
    def transport(self) -> Transport:
        return self.model.transport

    @property
    def copies(self) -> RankGroup:
        return self.flat.group.copies

    @property
    def is_sharded(self) -> bool:
        return not self.flat.resident

    @property
    def is_taken_for_whole(self) -> bool:
        """Below stage 3 no script expects a placeholder, so a state dict's is read when used."""
        return not self.model.policy.shards_weights

    @property
    def is_running(self) -> bool:
        return self.model.gatherer.is_running

    def unshard_if_running(self) -> bool:
        return self.model.unshard_if_running(self.flat)

    def summon(self) -> None:
        self.model.gatherer.free_idle()  # so that ranks stay alike if only some run the model
        self.flat.summon(self.position)

    def dismiss(self) -> bool:
        if self.flat.resident:  # or its neighbours would lose what was assigned to their `.data`
            self.flat.adopt_edits()
        was_written = self.flat.dismiss(self.position)
        self.model.gatherer.note_dismissal()
        return was_written

    def note_alias(self, alias: torch.Tensor) -> None:
        if (joined := joined_of(self.parameter)) and joined.writes:
            joined.writes.add(alias)
        if not (joined and self.flat.resident):
            self.flat.note_alias(self.position, alias)

    def overwrite(self, values: torch.Tensor) -> None:
        self.flat.overwrite(self.position, values)

    def exact_values(self) -> torch.Tensor:
        self.flat.commit_edits()
        return self.flat.exact_values(self.position)

    def move_into(self, whole: torch.Tensor) -> None:
        whole.copy_(self.exact_values())

    def values_alone(self) -> torch.Tensor | None:
        if isinstance(self.flat, EncodedFlat) and self.flat.plan.keeps_whole:
            return self.flat.decode_alone(self.position).cpu()
        if not self.transport.agreement.waits_for_ranks and self.transport.mesh.size > 1:
            return None
        self.model.refuse_if_damaged()
        if isinstance(self.flat, RoundedGatheredFlat):  # a gather would round them
            return self.flat.borrow_exact(self.position)
        gatherer = self.model.gatherer
        depth = len(gatherer.calls)
        try:
            gatherer.enter_forward([])  # since one rank may run a forward alone
            self.unshard_if_running()
            return self.parameter.detach().to("cpu", copy=True)
        finally:
            gatherer.leave_forward(depth)

    @property
    def shard_device(self) -> torch.device:
        return getattr(self.flat.partition, "device", None) or torch.device("cpu")

    def move_shard(self, device: torch.device) -> None:
        move_partition(self.model, self.flat, device)

    @property
    def boxes(self) -> Boxes | None:
        """`None` unless a `ParamSpec` splits it."""
        return self.model.boxes.get(self.name)

    @property
    def unsplit_shape(self) -> tuple[int, ...]:
        """Its shape in the unsplit model."""
        return self.boxes.split.shape if self.boxes else tuple(self.shape)

    def unsplit(self, own: torch.Tensor) -> torch.Tensor:
        """From this rank's weights, gradient or state, those of the unsplit model. Collective."""
        return self.boxes.join(own) if self.boxes else own

    def own_box(self, unsplit: torch.Tensor) -> torch.Tensor:
        return self.boxes.own(unsplit) if self.boxes else unsplit


def boxes_by_tensor(model: ShardedModel) -> dict[torch.Tensor, Boxes]:
    """For each parameter or buffer that is split. A script may have replaced a buffer."""
    if not model.boxes:
        return {}
    named = (*model.module.named_parameters(), *model.module.named_buffers())
    return {tensor: model.boxes[name] for name, tensor in named if name in model.boxes}


def sharded_param_of(parameter: torch.Tensor) -> ShardedParam | None:
    owner = owners.owner_of(parameter)
    return owner if isinstance(owner, ShardedParam) else None
