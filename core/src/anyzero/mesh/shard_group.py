"""The ranks over which a flat is sharded, and which part of it each has."""

from anyzero.mesh.mesh import Mesh, RankGroup
from anyzero.mesh.param_spec import Distribution


class ShardGroup:
    """The process groups that the parameters with one `Distribution` use. Making it is collective.

    A flat is cut into one shard for each of `ranks`, and a rank updates only its own shard. The
    weights that a rank keeps between uses are its *partition*. Usually that is just its shard.

    With `replicates_weights`, the ranks along `dp_replicate` all keep the same partition, so that
    a gather stays `within` a few ranks. The flat is then cut into a partition for each rank of
    `within`, and each partition into a shard for each rank of `across`. A rank's shard therefore
    lies inside its partition, and no collective has to reorder anything.
    """

    def __init__(self, mesh: Mesh, distribution: Distribution, replicates_weights: bool) -> None:
        shape, axes = mesh.shape, distribution.shard_axes
        self.divisor = distribution.divisor
        self.duplicate_axes = shape.axes_named(distribution.duplicate_axes)
        """Ranks along these, `tp` or `pp`, have the very same shards. The norm counts them once."""
        self.ranks = self.within = mesh.group(axes)
        self.across: RankGroup | None = None
        self._within_axes = distribution.partition_axes(replicates_weights)
        self._across_axes = tuple(axis for axis in axes if axis not in self._within_axes)
        if shape.size_of(self._across_axes) > 1:
            self.within, self.across = mesh.group(self._within_axes), mesh.group(self._across_axes)
        self.copies = mesh.group(distribution.copy_axes)
        """All the ranks that have the same box of these parameters."""
        self.summed = mesh.group(distribution.sum_axes) if distribution.sum_axes else None
        """The ranks whose shards of the gradient are then added up, if there are any."""
        self.split = mesh.group(distribution.split_axes) if distribution.split_axes else None
        """The ranks whose boxes make up the unsplit tensors, if they are split."""

        indices = [self._shard_index_of(mesh, member) for member in self.ranks.members]
        self.shard_index = indices[self.ranks.rank]
        """Which of a flat's equal shards is this rank's."""
        self._owners = {index: rank for rank, index in enumerate(indices)}

    @property
    def acting_alike(self) -> list[RankGroup]:
        """The groups whose ranks all gather, reduce or update these parameters together."""
        return [self.ranks, self.within, *([self.across] if self.across else []), self.copies]

    def rank_with(self, shard_index: int) -> int:
        """The rank in `ranks` that has that shard."""
        return self._owners[shard_index]

    def partition_of(self, length: int) -> slice:
        """This rank's partition of that many elements."""
        size = length // self.within.size
        return slice(self.within.rank * size, (self.within.rank + 1) * size)

    def _shard_index_of(self, mesh: Mesh, rank: int) -> int:
        partition = mesh.shape.index_along(self._within_axes, rank)
        if self.across is None:
            return partition
        return partition * self.across.size + mesh.shape.index_along(self._across_axes, rank)
