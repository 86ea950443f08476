"""A vendor's collectives library for the simulated device, as a `torch.distributed` backend."""

import torch
import torch.distributed as dist

from anyzero_sim import runtime

_REGISTERED_AS = "standin"  # torch will not hand over the names that it has built in, such as nccl


class Library(dist.ProcessGroup):
    """Like NCCL, it takes only device tensors and works on a stream of its own.

    A subclass adds a vendor's traps by overriding `admit` or `move`.
    """

    def __init__(self, store, rank, ranks, timeout):
        super().__init__(rank, ranks)
        self._gloo = dist.ProcessGroupGloo(store, rank, ranks, timeout)
        self._stream = torch.Stream("sim")

    def admit(self, collective, dtype, reduction):
        """Raise for a call that the vendor refuses. `reduction` is None where there is none."""

    def move(self, collective, output, input, transfer):
        """Do the work, on host tensors, through `transfer(output, input)`."""
        transfer(output, input)

    def all_gather_single(self, output, input, opts):
        def transfer(output, input):
            self._gloo.allgather([list(output.chunk(self.size()))], [input.clone()]).wait()

        return self._enqueue("all_gather", output, input, transfer)

    def reduce_scatter_single(self, output, input, opts):
        def transfer(output, input):
            output.copy_(self._reduced(input, opts).chunk(self.size())[self.rank()])

        return self._enqueue("reduce_scatter", output, input, transfer, opts.reduceOp)

    def allreduce(self, tensors, opts):
        def transfer(output, input):
            output.copy_(self._reduced(input, opts))

        return self._enqueue("all_reduce", tensors[0], tensors[0], transfer, opts.reduceOp)

    def broadcast(self, tensors, opts):
        def transfer(output, input):
            self._gloo.broadcast(output, opts.rootRank).wait()

        return self._enqueue("broadcast", tensors[0], tensors[0], transfer)

    def all_to_all_single(self, output, input, output_splits, input_splits, opts):
        def transfer(output, input):
            self._gloo.alltoall_base(output, input, output_splits, input_splits).wait()

        return self._enqueue("all_to_all", output, input, transfer)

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

    def _enqueue(self, collective, output, input, transfer, reduction=None):
        if input.is_cpu or output.is_cpu:
            raise RuntimeError("No backend type associated with device type cpu")
        self.admit(collective, input.dtype, reduction)
        self._stream.wait_stream(torch.accelerator.current_stream())
        with self._stream:
            writes = [] if collective == "send" else [output]
            aliases = runtime.load().enqueue_work(f"the library's {collective}", [input], writes)
        self.move(collective, aliases[-1], aliases[0], transfer)
        return _Work(self._stream.record_event(), output, input)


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

    def init_process_group(backend, *args, **kwargs):
        if backend not in (name, "gloo"):
            raise AssertionError(f"Unknown backend type {backend}")
        start(_REGISTERED_AS if backend == name else backend, *args, **kwargs)

    dist.init_process_group = init_process_group
