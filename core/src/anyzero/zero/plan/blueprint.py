"""The flats that a model will have, worked out without any weights."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch
from torch import nn

from anyzero.hal.ops.codec import BlockFormat
from anyzero.mesh.model_specs import ModelSpecs
from anyzero.mesh.param_spec import Distribution
from anyzero.zero.offload.places import Place, Places
from anyzero.zero.owners import shape_of
from anyzero.zero.plan.blocks import block_size
from anyzero.zero.plan.encodings import EXACT, Rounds, error_bytes, rounds_of
from anyzero.zero.plan.layout import Layout
from anyzero.zero.plan.narrow import state_bytes
from anyzero.zero.plan.policy import Policy
from anyzero.zero.plan.precision import compute_dtypes
from anyzero.zero.plan.sizes import Sizes
from anyzero.zero.plan.storage import Storage, plan_storage
from anyzero.zero.plan.units import Parameters, plan_units

_Kind = tuple[torch.dtype, bool, Distribution, int | None, Storage]
"""What the parameters of one flat have in common."""


@dataclass(frozen=True, eq=False)
class FlatPlan:
    """All that is decided about one flat before it has any memory."""

    parameters: Parameters
    layout: Layout
    nominal_size: int
    """The layout's size for average boxes. Choices that every rank must make alike go by it."""
    distribution: Distribution
    dtype: torch.dtype
    order: int
    """How many of the model's parameters come before its first."""
    trainable: bool
    unit: int | None
    """The index of its unit. A resident flat has none."""
    places: Places
    shares_master: bool = True
    has_narrow_master: bool = False
    """Whether its master is in `dtype`, even if that is narrower than fp32."""
    pipeline_rank: int | None = None
    """The one rank along `pp` that has its parameters, if the others have nothing of them."""
    is_absent: bool = False
    """Whether this rank's boxes are all empty. Its shard group then has nothing to gather."""
    rounds: Rounds = EXACT
    format: BlockFormat | None = None
    """How its frozen weights are encoded between uses, if they are."""
    keeps_whole: bool = False
    """Whether it is in a unit only to be decoded, since every rank keeps all of its records."""

    @property
    def exact_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32) if self.trainable else self.dtype

    @property
    def master_dtype(self) -> torch.dtype:
        return self.dtype if self.has_narrow_master else self.exact_dtype

    def as_stored(self) -> "FlatPlan":
        """The flat that holds its memory between uses. That of encoded weights has bytes."""
        if self.format is None:
            return self
        return replace(
            self,
            layout=self.layout.in_records(self.format),
            nominal_size=self.format.nbytes(self.nominal_size),
            dtype=torch.uint8,
            unit=None if self.keeps_whole else self.unit,
            format=None,
        )


class Blueprint:
    """The plan of a model's units and flats, which the engine and `anyzero plan` both use."""

    def __init__(
        self,
        model: nn.Module,
        trainable: Collection[torch.Tensor],
        policy: Policy,
        specs: ModelSpecs,
    ) -> None:
        self.policy, self.specs, self._trainable = policy, specs, trainable
        self._sizes = Sizes(specs)
        self._storage = plan_storage(model, trainable, policy, self._sizes)
        self.units = plan_units(model, policy, specs, never_resident=self._storage)
        self.dtypes = compute_dtypes(model, policy.config)
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        self._orders = {parameter: order for order, parameter in enumerate(self._names)}
        flats = [flat for bucket in self.units.resident for flat in self._flatten(bucket, None)]
        for index, unit in enumerate(self.units.sharded):
            flats += self._flatten(unit, index)
        self.flats = self._place_optimizer(flats)

    def bytes_per_rank(self, state_tensors: int = 2) -> Counter[Place]:
        """The bytes in each place, if each parameter has that many tensors of optimizer state."""
        return self.weight_bytes() + self.training_bytes(state_tensors)

    def weight_bytes(self, padded: Callable[[int], int] = int) -> Counter[Place]:
        """`padded` gives the room that one array takes, from its bytes."""
        totals = Counter[Place]()
        for flat in map(FlatPlan.as_stored, self.flats):
            length = flat.layout.size // self._partitions_of(flat)
            if flat.unit is None and flat.rounds.weights:  # so its exact shard lies apart
                length += flat.layout.shard_size
            totals[flat.places.weights] += padded(length * flat.dtype.itemsize)
        return totals

    def training_bytes(
        self, state_tensors: int, padded: Callable[[int], int] = int
    ) -> Counter[Place]:
        """Gradients, master weights and optimizer state."""
        totals, policy = Counter[Place](), self.policy
        for flat in (flat for flat in self.flats if flat.trainable):
            layout, place = flat.layout, flat.places.optimizer
            length = layout.shard_size if policy.shards_optimizer else layout.size
            state = state_bytes(policy.config, length, flat.exact_dtype)
            master = 0 if flat.shares_master else length * flat.master_dtype.itemsize
            totals[place] += state_tensors * padded(state) + padded(master)
            if policy.shards_gradients:
                totals[place] += padded(length * policy.gradient_shard_dtype(flat.dtype).itemsize)
            else:
                totals[Place.DEVICE] += layout.size * policy.reduction_dtype(flat.dtype).itemsize
            if flat.rounds.gradients:
                totals[Place.DEVICE] += error_bytes(layout, self._group_size(flat), policy)
        return totals

    def _partitions_of(self, flat: FlatPlan) -> int:
        return 1 if flat.unit is None else self._group_size(flat)

    def _group_size(self, flat: FlatPlan) -> int:
        """How many of its shard group's ranks are `within` one group."""
        axes = flat.distribution.partition_axes(self.policy.replicates_weights)
        return self.specs.mesh.size_of(axes)

    def _flatten(self, parameters: Parameters, unit: int | None) -> list[FlatPlan]:
        kinds = defaultdict[_Kind, Parameters](list)
        for p in parameters:
            distribution, holder = self.specs.distribution_of(p), self._sizes.pipeline_rank(p)
            storage = self._storage.get(p, Storage())
            kinds[self.dtypes[p], p in self._trainable, distribution, holder, storage].append(p)
        flats = []
        for (dtype, trainable, distribution, holder, storage), members in kinds.items():
            shards = self.specs.mesh.size_of(distribution.shard_axes)
            block = block_size(self.policy.config, trainable=trainable)
            block = storage.alignment if storage.format else block
            is_sharded = self.policy.shards_weights or storage.is_sharded
            nominal = (("", torch.Size([self._sizes.mean([p])])) for p in members)
            flat = FlatPlan(
                parameters=members,
                layout=Layout(((self._names[p], shape_of(p)) for p in members), shards, block),
                nominal_size=Layout(nominal, shards, block).size,
                distribution=distribution,
                dtype=dtype,
                order=min(self._orders[p] for p in members),
                trainable=trainable,
                unit=unit,
                places=Places(Place.DEVICE if unit is None else storage.place(self.policy)),
                has_narrow_master=self.policy.config.has_narrow_masters,
                pipeline_rank=holder,
                is_absent=all(p in self.specs.splits and not shape_of(p).numel() for p in members),
                rounds=rounds_of(
                    members, dtype, distribution, self.policy, self.specs.mesh, trainable, unit
                ),
                format=storage.format,
                keeps_whole=unit is not None and not is_sharded,
            )
            flats.append(replace(flat, rounds=EXACT) if flat.format else flat)  # once is enough
        return flats

    def _place_optimizer(self, flats: list[FlatPlan]) -> list[FlatPlan]:
        """Each stage's last flats are offloaded, because backward is done with them first."""
        policy, placed = self.policy, {}
        trained = sorted((f for f in flats if f.trainable), key=lambda flat: -flat.order)
        sizes = Counter[int | None]()
        for flat in trained:
            sizes[flat.pipeline_rank] += flat.nominal_size
        left = {rank: policy.config.optimizer_offload.ratio * size for rank, size in sizes.items()}
        for flat in trained:
            places = flat.places
            if left[flat.pipeline_rank] > flat.nominal_size / 2:
                places = places._replace(optimizer=policy.optimizer_place)
                left[flat.pipeline_rank] -= flat.nominal_size
            shares = flat.dtype == flat.master_dtype and places.can_share_master(
                policy.device_is_host
            )
            placed[flat] = replace(flat, places=places, shares_master=shares)
        return [placed.get(flat, flat) for flat in flats]
