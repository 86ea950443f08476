"""DeepSpeed's topologies, which arrange ranks along named axes, and the grid of their groups."""

from collections import namedtuple
from collections.abc import Collection, Sequence
from itertools import product
from typing import Any

import torch.distributed as dist

from anyzero.errors import ConfigError
from anyzero.hal.collectives import collective_timeout


class ProcessTopology:
    """Ranks that fill named axes as an array is filled, the last axis fastest."""

    def __init__(self, axes: Sequence[str], dims: Sequence[int]) -> None:
        self.axes, self.dims = axes, dims
        make_class: Any = namedtuple  # the fields are not known until now
        self.ProcessCoord = make_class("ProcessCoord", axes)
        self._coordinates = [self.ProcessCoord(*place) for place in product(*map(range, dims))]
        self.mapping = {place: rank for rank, place in enumerate(self._coordinates)}

    def get_rank(self, **coord_kwargs: int) -> int:
        if len(coord_kwargs) != len(self.axes):
            raise ValueError(f"Give each of the axes {self.axes}. For a slice, use filter_match.")
        if (place := self.ProcessCoord(**coord_kwargs)) not in self.mapping:
            raise ValueError(f"No rank is at {coord_kwargs}, since the sizes are {self.dims}.")
        return self.mapping[place]

    def get_coord(self, rank: int) -> Any:
        if not 0 <= rank < self.world_size():
            raise ValueError(f"There is no rank {rank} among the topology's {self.world_size()}.")
        return self._coordinates[rank]

    def get_axis_names(self) -> Sequence[str]:
        return self.axes

    def get_dim(self, axis: str) -> int:
        """The axis's size, or 0 if there is no such axis."""
        return dict(zip(self.axes, self.dims, strict=True)).get(axis, 0)

    def get_rank_repr(
        self,
        rank: int,
        omit_axes: Collection[str] = ("data", "pipe"),
        inner_sep: str = "_",
        outer_sep: str = "-",
    ) -> str:
        """The rank's coordinates, as in `model_01`."""
        places = self.get_coord(rank)._asdict().items()
        return outer_sep.join(f"{a}{inner_sep}{at:02d}" for a, at in places if a not in omit_axes)

    def get_axis_comm_lists(self, axis: str) -> list[list[int]]:
        """All the ranks, in groups whose members differ only along the axis."""
        if axis not in self.axes:
            return []
        groups: dict[Any, list[int]] = {}
        for place, rank in self.mapping.items():
            groups.setdefault(place._replace(**{axis: 0}), []).append(rank)
        return list(groups.values())

    def filter_match(self, **filter_kwargs: int) -> list[int]:
        """The ranks that have those coordinates."""
        wanted = filter_kwargs.items()
        return [r for p, r in self.mapping.items() if all(getattr(p, a) == i for a, i in wanted)]

    def get_axis_list(self, axis: str, idx: int) -> list[int]:
        return self.filter_match(**{axis: idx})

    def world_size(self) -> int:
        return len(self.mapping)

    def __str__(self) -> str:
        return str(self.mapping)


class PipeDataParallelTopology(ProcessTopology):
    """Stages, each with consecutive data ranks."""

    def __init__(self, num_pp: int, num_dp: int) -> None:
        super().__init__(["pipe", "data"], [num_pp, num_dp])


class PipeModelDataParallelTopology(ProcessTopology):
    """Stages, their data ranks, and the consecutive ranks that share each layer's tensors."""

    def __init__(self, num_pp: int, num_mp: int, num_dp: int) -> None:
        super().__init__(["pipe", "data", "model"], [num_pp, num_dp, num_mp])


class PipelineParallelGrid:
    """This rank's place in a topology, and its process groups. Making one is collective."""

    def __init__(self, topology: ProcessTopology | None = None, process_group: Any = None) -> None:
        self.global_rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self._topo = topology = topology or _nearly_square(self.world_size)
        if topology.world_size() != self.world_size:
            raise ConfigError(
                f"The topology has {topology.world_size()} ranks, as {topology.axes} of sizes "
                f"{topology.dims}, but the job has {self.world_size}."
            )
        place = topology.get_coord(self.global_rank)._asdict()
        self.stage_id: int = place.get("pipe", 0)
        self.data_parallel_id: int = place.get("data", 0)
        self._slice_id: int = place.get("model", 0)
        self.pipe_parallel_size = topology.get_dim("pipe") or 1
        self.data_parallel_size = topology.get_dim("data") or 1
        self.model_parallel_size = self.slice_parallel_size = topology.get_dim("model") or 1
        self.is_first_stage = self.stage_id == 0
        self.is_last_stage = self.stage_id == self.pipe_parallel_size - 1

        alone = [[rank] for rank in range(self.world_size)]
        self.pipe_groups = topology.get_axis_comm_lists("pipe") or alone
        self.dp_groups = topology.get_axis_comm_lists("data") or alone
        self.model_groups = topology.get_axis_comm_lists("model") or alone
        replicas = [sorted(ranks) for ranks in zip(*self.dp_groups, strict=True)]
        self.pp_group, self.pp_proc_group = self._join(self.pipe_groups)
        self.dp_group, self.dp_proc_group = self._join(self.dp_groups)
        self.slice_group, self.slice_proc_group = self._join(self.model_groups)
        replica, self.ds_model_proc_group = self._join(replicas)
        self.ds_model_rank, self.ds_model_world_size = replica.index(self.global_rank), len(replica)
        rings = (zip(ranks, [*ranks[1:], ranks[0]], strict=True) for ranks in self.pipe_groups)
        self.p2p_groups = sorted([rank, following] for ring in rings for rank, following in ring)

    def _join(self, groups: list[list[int]]) -> tuple[list[int], Any]:
        own = next(ranks for ranks in groups if self.global_rank in ranks)
        return own, dist.new_subgroups_by_enumeration(groups, collective_timeout())[0]

    def __deepcopy__(self, memo: dict[int, Any]) -> "PipelineParallelGrid":
        return self

    def __call__(self) -> "PipelineParallelGrid":
        return self

    def topology(self) -> ProcessTopology:
        return self._topo

    def stage_to_global(self, stage_id: int, **kwargs: int) -> int:
        """The rank at that stage, whose other coordinates are this rank's unless they are given."""
        own = self._topo.get_coord(self.global_rank)._asdict()
        return self._topo.get_rank(**own | kwargs | {"pipe": stage_id})

    def get_global_rank(self) -> int:
        return self.global_rank

    def get_stage_id(self) -> int:
        return self.stage_id

    def get_pipe_parallel_world_size(self) -> int:
        return self.pipe_parallel_size

    def get_pipe_parallel_group(self) -> Any:
        return self.pp_proc_group

    def get_data_parallel_rank(self) -> int:
        return self.data_parallel_id

    def get_data_parallel_world_size(self) -> int:
        return self.data_parallel_size

    def get_data_parallel_group(self) -> Any:
        return self.dp_proc_group

    def get_data_parallel_group_ranks(self) -> list[int]:
        return self.dp_group

    # "Model" means all the ranks of one replica, and "slice" those that share a layer's tensors.

    def get_model_parallel_rank(self) -> int:
        return self.ds_model_rank

    def get_model_parallel_world_size(self) -> int:
        return self.ds_model_world_size

    def get_model_parallel_group(self) -> Any:
        return self.ds_model_proc_group

    def get_slice_parallel_rank(self) -> int:
        return self._slice_id

    def get_slice_parallel_world_size(self) -> int:
        return self.slice_parallel_size

    def get_slice_parallel_group(self) -> Any:
        return self.slice_proc_group

    get_data_parallel_id = get_data_parallel_rank
    get_pipe_parallel_rank = get_pipeline_model_parallel_rank = get_stage_id
    get_pipeline_model_parallel_world_size = get_pipe_parallel_world_size
    get_tensor_model_parallel_rank = get_slice_parallel_rank
    get_tensor_model_parallel_world_size = get_slice_parallel_world_size


def _nearly_square(ranks: int) -> ProcessTopology:
    """The prime factors go to the stages and to the data ranks in turn."""
    sizes = [1, 1]
    for turn, factor in enumerate(_prime_factors(ranks)):
        sizes[turn % 2] *= factor
    return PipeDataParallelTopology(*sizes)


def _prime_factors(number: int) -> list[int]:
    if number < 1:
        raise ValueError(f"{number} has no prime factors. Give a positive number.")
    factor = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return [factor, *_prime_factors(number // factor)] if factor else []
