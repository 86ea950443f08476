"""A vendor's collectives library for the simulated device, as a `torch.distributed` backend."""

import threading
from contextlib import suppress
from datetime import timedelta
from typing import ClassVar

import torch
import torch.distributed as dist

from anyzero_sim import runtime

_REGISTERED_AS = "standin"  # torch will not hand over the names that it has built in, such as nccl


class Library(dist.ProcessGroup):
    """Like NCCL, it takes only device tensors and works on a stream of its own.

    A subclass adds a vendor's traps by overriding `admit`, `stream_for` or `move`.
    """

    def __init__(self, store, rank, ranks, timeout):
        super().__init__(rank, ranks)
        self._gloo = dist.ProcessGroupGloo(store, rank, ranks, timeout)
        self._stream = torch.Stream("sim")

    def admit(self, collective, dtype, reduction):
        """Raise for a call that the vendor refuses. `reduction` is None where there is none."""

    def stream_for(self, collective, opts):
        return self._stream

    def move(self, collective, output, input, transfer):
        """Do the work, on host tensors, through `transfer(output, input)`."""
        transfer(output, input)

    def all_gather_single(self, output, input, opts):
        def transfer(output, input):
            self._gloo.allgather([list(output.chunk(self.size()))], [input.clone()]).wait()

        return self._enqueue("all_gather", output, input, transfer, opts)

    def reduce_scatter_single(self, output, input, opts):
        def transfer(output, input):
            output.copy_(self._reduced(input, opts).chunk(self.size())[self.rank()])

        return self._enqueue("reduce_scatter", output, input, transfer, opts)

    def allreduce(self, tensors, opts):
        def transfer(output, input):
            output.copy_(self._reduced(input, opts))

        return self._enqueue("all_reduce", tensors[0], tensors[0], transfer, opts)

    def broadcast(self, tensors, opts):
        def transfer(output, input):
            self._gloo.broadcast(output, opts.rootRank).wait()

        return self._enqueue("broadcast", tensors[0], tensors[0], transfer, opts)

    def all_to_all_single(self, output, input, output_splits, input_splits, opts):
        def transfer(output, input):
            self._gloo.alltoall_base(output, input, output_splits, input_splits).wait()

        return self._enqueue("all_to_all", output, input, transfer, opts)

    def send(self, tensors, peer, tag):
        def transfer(output, input):
            self._gloo.send([input], peer, tag).wait()

        return self._enqueue("send", tensors[0], tensors[0], transfer)

    def recv(self, tensors, peer, tag):
        def transfer(output, input):
            self._gloo.recv([output], peer, tag).wait()

        return self._enqueue("receive", tensors[0], tensors[0], transfer)

    def barrier(self, opts):
        self._gloo.barrier().wait()
        return _Work(self._stream.record_event())

    def _reduced(self, values, opts):
        total = values.clone()
        self._gloo.allreduce([total], opts.reduceOp).wait()
        return total

    def _enqueue(self, collective, output, input, transfer, opts=None):
        if input.is_cpu or output.is_cpu:
            raise RuntimeError("No backend type associated with device type cpu")
        self.admit(collective, input.dtype, getattr(opts, "reduceOp", None))
        stream = self.stream_for(collective, opts)
        stream.wait_stream(torch.accelerator.current_stream())
        with stream:
            writes = [] if collective == "send" else [output]
            aliases = runtime.load().enqueue_work(f"the library's {collective}", [input], writes)
        self.move(collective, aliases[-1], aliases[0], transfer)
        return _Work(stream.record_event(), output, input)


class Nccl(Library):
    """The traps of NCCL and its kin, after torch's `ProcessGroupNCCL`."""

    supports_splitting = True
    recorded: ClassVar[list[str]] = []
    """The calls whose tensors it gave to `record_stream`, as it does on a stream of its own."""
    _device_in_use = None

    def stream_for(self, collective, opts):
        self._device_in_use = torch.accelerator.current_device_index()
        if opts is not None and not opts.asyncOp:
            return torch.accelerator.current_stream()
        self.recorded.append(collective)
        return self._stream

    def move(self, collective, output, input, transfer):
        try:
            transfer(output, input)
        except RuntimeError:  # a kernel never learns that its peer has gone
            threading.Event().wait()

    def barrier(self, opts):
        bound = self.bound_device_id and self.bound_device_id.index
        guess = dist.get_rank() % torch.accelerator.device_count()
        choices = (*opts.device_ids, bound, self._device_in_use, guess)
        device = next(choice for choice in choices if choice is not None)
        assert device == torch.accelerator.current_device_index(), "it would hang, on another GPU"
        self.move("barrier", None, None, lambda *_: self._gloo.barrier().wait())
        return _Work(self._stream.record_event())

    def shutdown(self):
        """It returns once every rank has called it, or has gone."""
        with suppress(RuntimeError):
            self._gloo.monitored_barrier(timedelta(hours=1))

    # A group that is made while the default one is bound is split from it, by all of its ranks.

    def _get_backend(self, device):
        return self

    def eager_connect_single_device(self, device):
        self.bound_device_id = device
        if dist.group.WORLD.bound_device_id:
            dist.group.WORLD.perform_nocolor_split(device)

    def perform_nocolor_split(self, device):
        self._gloo.monitored_barrier(timedelta(seconds=10))


class _Work:
    def __init__(self, done, *tensors):
        self._done, self._tensors = done, tensors

    def wait(self, timeout=None):
        torch.accelerator.current_stream().wait_event(self._done)
        self._tensors = ()
        return True


def offer_library(name, library=Library):
    """From now on `init_process_group` knows two backends: gloo, and `library` under that name."""
    dist.Backend.register_backend(_REGISTERED_AS, library, devices=["sim"])
    start = dist.init_process_group

    def init_process_group(backend, *args, device_id=None, **kwargs):
        if backend not in (name, "gloo"):
            raise AssertionError(f"Unknown backend type {backend}")
        start(_REGISTERED_AS if backend == name else backend, *args, **kwargs)
        dist.group.WORLD.bound_device_id = device_id  # torch cannot bind a group that is in Python

    dist.init_process_group = init_process_group
