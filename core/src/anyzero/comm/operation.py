"""One call of `anyzero.comm`: it brings tensors to where the group's library can take them."""

from collections.abc import Callable
from datetime import timedelta
from functools import cache
from threading import Lock
from typing import Any

import torch
import torch.distributed as dist

from anyzero.hal.accelerator import get_accelerator
from anyzero.hal.collectives.interface import Collectives, Group
from anyzero.hal.collectives.torch_collectives import TorchCollectives
from anyzero.hal.collectives.traffic import comms_logger, unlogged


class Work:
    """A call that was started. Its outputs are ready once it has been waited for."""

    def __init__(
        self, pending: Any, steps: list[Callable[[], object]], outputs: list[torch.Tensor]
    ) -> None:
        self._pending, self._steps, self._outputs = pending, steps, outputs
        self._lock = Lock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if isinstance(self._pending, dist.Work) and timeout:
            self._pending.wait(timeout)
        elif self._pending is not None:
            self._pending.wait()
        self._pending = None  # a second wait on gloo's send would be for a second message
        self._finish()
        return True

    def is_completed(self) -> bool:
        is_running = isinstance(self._pending, dist.Work) and not self._pending.is_completed()
        return not is_running and self.wait()

    def get_future(self) -> "torch.futures.Future[list[torch.Tensor]]":
        def outputs(library_future: Any) -> list[torch.Tensor]:
            library_future.wait()  # and not the work, which ends only after this callback
            return self._finish()

        if isinstance(self._pending, dist.Work):
            return self._pending.get_future().then(outputs)
        self.wait()
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result(self._outputs)
        return future

    def _finish(self) -> list[torch.Tensor]:
        with self._lock:  # a future's callback runs on the library's thread
            while self._steps:
                self._steps.pop(0)()
        return self._outputs


class Operation:
    """One call of `anyzero.comm`: it stages the tensors, runs the library's call and logs it.

    The keywords after `async_op` are those that DeepSpeed adds to each call, for its logger.
    """

    def __init__(
        self,
        name: str,
        group: Group,
        async_op: bool = False,
        *,
        prof: bool = False,
        log_name: str | None = None,
        debug: object = None,
    ) -> None:
        self.group, self.rank, self.ranks = group, dist.get_rank(group), dist.get_world_size(group)
        self._name, self._is_async, self._always_logged = log_name or name, async_op, prof
        self._steps: list[Callable[[], object]] = []
        self._deliveries: list[Callable[[], object]] = []
        self._outputs: list[torch.Tensor] = []
        self._bytes_read = 0
        pairs = dist.get_backend_config(group).split(",") if self.rank >= 0 else ["cpu:gloo"]
        self._libraries = dict(pair.split(":") for pair in pairs)

    def peer(self, rank: int | None, group_rank: int | None) -> int:
        """The global rank that is meant by one of `dst` and `group_dst`, or the like."""
        if (rank is None) == (group_rank is None):
            raise ValueError(f"{self._name} takes either a global rank or a rank in the group.")
        if rank is not None or self.group is None or self.rank < 0:
            return rank or group_rank or 0
        return dist.get_global_rank(self.group, group_rank or 0)

    def in_group(self, rank: int) -> int:
        return rank if self.group is None else dist.get_group_rank(self.group, rank)

    def reads(self, tensor: torch.Tensor) -> torch.Tensor:
        self._bytes_read += tensor.nbytes
        return tensor.detach().to(self._place_for(tensor)).contiguous()

    @torch.inference_mode(False)  # gloo's threads may not write to what inference mode made
    def writes(self, tensor: torch.Tensor, *, also_reads: bool = False) -> torch.Tensor:
        self._outputs.append(tensor)
        place, tensor = self._place_for(tensor), tensor.detach()
        is_barred = tensor.is_cpu and tensor.is_inference()
        if place == tensor.device and tensor.is_contiguous() and not is_barred:
            return tensor
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, device=place)
        self._deliveries.append(torch.inference_mode()(lambda: tensor.copy_(staged)))
        return staged.copy_(tensor) if also_reads else staged

    def then(self, step: Callable[[], object]) -> None:
        """Do this once the library is done, before the outputs are delivered."""
        self._steps.append(step)

    def is_on_gloo(self, staged: torch.Tensor) -> bool:
        return self._libraries.get(staged.device.type) == "gloo"

    def takes_host_tensors(self) -> bool:
        return "cpu" in self._libraries

    def corrections(self, staged: torch.Tensor) -> Collectives | None:
        """The backend's own collectives, if they mend calls that its library gets wrong."""
        return None if staged.is_cpu else _corrections()

    def run(self, start: Callable[[], Any]) -> Work | None:
        """`start` returns something to wait for, or `None` if it has finished."""
        if self.rank < 0:  # as in torch, a rank outside the group does nothing
            return None
        nbytes = max(self._bytes_read, sum(output.nbytes for output in self._outputs))
        end = comms_logger.begin(self._name, nbytes, self._always_logged)
        with unlogged():
            pending = start()
        work = Work(pending, [*self._steps, *self._deliveries, *filter(None, [end])], self._outputs)
        if self._is_async:
            return work
        work.wait()
        return None

    def _place_for(self, tensor: torch.Tensor) -> torch.device:
        if self._libraries.get(tensor.device.type, "gloo") != "gloo":
            return tensor.device
        if self.takes_host_tensors():  # gloo has only a few of its calls for any other device
            return torch.device("cpu")
        return torch.device(get_accelerator().current_device_name())


@cache
def _corrections() -> Collectives | None:
    collectives = get_accelerator().create_collectives()
    mends = isinstance(collectives, TorchCollectives) and type(collectives) is not TorchCollectives
    return collectives if mends else None
