"""`torch.distributed`'s calls for every backend, and the collectives that a backend implements."""

from torch.distributed import (
    ProcessGroup,
    ReduceOp,
    destroy_process_group,
    get_backend,
    get_group_rank,
    get_process_group_ranks,
    get_rank,
    get_world_size,
    group,
    is_available,
    is_initialized,
    new_group,
    new_subgroups,
)

from anyzero.comm.copies import (
    all_gather,
    all_gather_into_tensor,
    all_to_all,
    all_to_all_single,
    broadcast,
    gather,
    scatter,
)
from anyzero.comm.groups import (
    all_gather_object,
    barrier,
    broadcast_object_list,
    gather_object,
    get_all_ranks_from_group,
    get_global_rank,
    get_local_rank,
    get_world_group,
    has_all_gather_into_tensor,
    has_reduce_scatter_tensor,
    monitored_barrier,
    recv_object_list,
    scatter_object_list,
    send_object_list,
)
from anyzero.comm.messages import P2POp, batch_isend_irecv, irecv, isend, recv, send
from anyzero.comm.operation import Work
from anyzero.comm.process_group import init_distributed
from anyzero.comm.pulse import without_hang_timeout
from anyzero.comm.reductions import all_reduce, reduce, reduce_scatter, reduce_scatter_tensor
from anyzero.comm.summary import log_summary, reset_log
from anyzero.hal.collectives.host_staged import HostStagedCollectives
from anyzero.hal.collectives.interface import (
    DONE,
    Call,
    Collectives,
    Group,
    Handle,
    Kind,
    Reduction,
    SharedBuffer,
    SharedMemory,
    Term,
    collective_timeout,
)
from anyzero.hal.collectives.torch_collectives import TorchCollectives
from anyzero.hal.collectives.traffic import comms_logger, configure

# Other names that torch and DeepSpeed have for the same calls.
all_gather_single = allgather_fn = all_gather_into_tensor
reduce_scatter_single = reduce_scatter_fn = reduce_scatter_tensor
inference_all_reduce = all_reduce

__all__ = [
    "DONE",
    "Call",
    "Collectives",
    "Group",
    "Handle",
    "HostStagedCollectives",
    "Kind",
    "P2POp",
    "ProcessGroup",
    "ReduceOp",
    "Reduction",
    "SharedBuffer",
    "SharedMemory",
    "Term",
    "TorchCollectives",
    "Work",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_object",
    "all_gather_single",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "allgather_fn",
    "barrier",
    "batch_isend_irecv",
    "broadcast",
    "broadcast_object_list",
    "collective_timeout",
    "comms_logger",
    "configure",
    "destroy_process_group",
    "gather",
    "gather_object",
    "get_all_ranks_from_group",
    "get_backend",
    "get_global_rank",
    "get_group_rank",
    "get_local_rank",
    "get_process_group_ranks",
    "get_rank",
    "get_world_group",
    "get_world_size",
    "group",
    "has_all_gather_into_tensor",
    "has_reduce_scatter_tensor",
    "inference_all_reduce",
    "init_distributed",
    "irecv",
    "is_available",
    "is_initialized",
    "isend",
    "log_summary",
    "monitored_barrier",
    "new_group",
    "new_subgroups",
    "recv",
    "recv_object_list",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_fn",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
    "reset_log",
    "scatter",
    "scatter_object_list",
    "send",
    "send_object_list",
    "without_hang_timeout",
]
