"""Backends that are each wrong in one way. `FAULTS` has what the kit must say of each."""

import ctypes
import os
import time
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist

from anyzero import ops
from anyzero.accelerator import StoragePool
from anyzero.comm import DONE, Kind, Reduction, TorchCollectives
from anyzero.hal.ops.codec_reference import ReferenceCodec
from anyzero.hal.ops.files import ReferenceAsyncIO
from anyzero.hal.ops.narrow_reference import ReferenceNarrowStep
from anyzero.hal.ops.reference import (
    ReferenceAdagrad,
    ReferenceAdam,
    ReferenceLion,
    ReferenceNorm,
    ReferenceSgd,
)
from anyzero_cpu.accelerator import CpuAccelerator
from anyzero_sim.accelerator import SimAccelerator
from anyzero_sim.settings import count_devices


@dataclass(frozen=True)
class Fault:
    member: str
    words: str
    only: tuple = ()
    """The groups to run, or all of them."""
    devices: int = 1
    options: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)


FAULTS = {}


def fault(member, words, only="", env=None, **options):
    def register(accelerator):
        devices = count_devices() if issubclass(accelerator, SimAccelerator) else 1
        groups = tuple(only.split())
        FAULTS[accelerator.__name__] = Fault(member, words, groups, devices, options, env or {})
        return accelerator

    return register


ONE_RANK = "devices dtypes rng memory streams pinning graphs tooling report"


# Accelerator members


@fault("set_rng_state", "the draw after restoring", ranks=2)
class RngStateThatDoesNotRestore(CpuAccelerator):
    def set_rng_state(self, new_state, device_index=None):
        torch.manual_seed(torch.initial_seed())


@fault("manual_seed_all", "a second draw from one seed", "rng")
class SeedThatIsIgnored(CpuAccelerator):
    def manual_seed_all(self, seed): ...


@fault("is_bf16_supported", "it declares bf16", env={"ANYZERO_SIM_WITHOUT": "bf16"}, ranks=1)
class FalseClaimOfBf16(SimAccelerator):
    def is_bf16_supported(self):
        return True


@fault("memory_allocated", "moved by 0 bytes", ONE_RANK)
class MemoryFigureThatStandsStill(CpuAccelerator):
    def memory_allocated(self, device_index=None):
        return 1 << 30


@fault("reset_peak_memory_stats", "left the peak", "memory")
class PeakThatIsNotReset(CpuAccelerator):
    def reset_peak_memory_stats(self, device_index=None): ...


@fault("create_storage_pool", "free left a size", "memory training")
class PoolThatNeverFrees(CpuAccelerator):
    class Pool(StoragePool):
        def free(self, storage): ...

    def create_storage_pool(self):
        return self.Pool()


@fault("synchronize", "non-blocking", ONE_RANK)
class SynchronizeThatDoesNotWait(SimAccelerator):
    def synchronize(self, device_index=None): ...


@fault("record_stream", "the device reported a fault", "streams")
class RecordStreamThatDoesNothing(SimAccelerator):
    def record_stream(self, tensor, stream): ...


@fault("Event", "the device reported a fault", "streams")
class EventThatOrdersNothing(SimAccelerator):
    @property
    def Event(self):
        class Event(self.module.Event):
            def wait(self, stream=None): ...

        return Event


@fault("is_synchronized_device", "non-blocking", "streams")
class FalseClaimOfSynchrony(SimAccelerator):
    def is_synchronized_device(self):
        return True


@fault("replay_graph", "the output for a new input", "graphs")
class GraphThatDoesNotReplay(SimAccelerator):
    def replay_graph(self, graph): ...


@fault("allocate_pinned", "not pinned", "pinning")
class PinningThatDoesNotPin(SimAccelerator):
    def allocate_pinned(self, shape, dtype):
        return torch.empty(shape, dtype=dtype)


@fault("register_host_memory", "is_pinned is false", "pinning")
class RegistrationThatDoesNotPin(CpuAccelerator):
    def register_host_memory(self, address, num_bytes):
        return True


@fault("set_device", "left device 0", "devices", ranks=2)
class EveryRankOnTheFirstDevice(SimAccelerator):
    def set_device(self, device_index):
        super().set_device(0)


@fault("set_visible_devices_envs", "this process's own environment", "devices")
class VisibilityThatLeaks(CpuAccelerator):
    def visible_devices_envs(self):
        return ["BROKEN_VISIBLE_DEVICES"]

    def set_visible_devices_envs(self, current_env, local_accelerator_ids):
        super().set_visible_devices_envs(os.environ, local_accelerator_ids)


# Crashes and hangs


@fault("empty_cache", "crashed with SIGSEGV", ONE_RANK)
class Crash(CpuAccelerator):
    def empty_cache(self):
        ctypes.string_at(0)


@fault("range_pop", "hung: no answer in 3 s", "rng tooling.ranges report", timeout=3)
class Hang(CpuAccelerator):
    def range_pop(self, domain=None):
        time.sleep(3600)


@fault("create_accelerator", "exited with code 0")
class ExitOnCreation(CpuAccelerator):
    def __init__(self):
        os._exit(0)


@fault("communication_backend_name", "nosuchlibrary", "devices collectives training")
class UnknownLibrary(CpuAccelerator):
    def communication_backend_name(self):
        return "nosuchlibrary"


# Kernels


class _WithKernel(CpuAccelerator):
    """Its one native op is the class within it that is named like a builder, such as `Adam`."""

    def op_builder_dir(self):
        return ops.builders.__name__

    def get_op_builder(self, class_name):
        generic = super().get_op_builder(class_name)
        return self.builders.get(generic, generic)

    def __init_subclass__(cls):
        (name,) = (name for name, value in vars(cls).items() if isinstance(value, type))
        generic, op = getattr(ops, f"{name}Builder"), getattr(cls, name)
        cls.builders = {
            generic: type(generic.__name__, (generic,), {"load_native": lambda _: op()})
        }


@fault("AdamBuilder", "wrote 1 element past the end of exp_avg")
class KernelThatOverruns(_WithKernel):
    class Adam(ReferenceAdam):
        def run(self, chunk, control, groups):
            super().run(chunk, control, groups)
            mean = chunk.state[0]
            mean.as_strided([1], [1], mean.storage_offset() + len(mean)).mul_(groups[0].beta1)


@fault("AdamBuilder", "left alone", "ops.adam.fp32 ops.norm.fp32")
class KernelThatIgnoresSkip(_WithKernel):
    class Adam(ReferenceAdam):
        def run(self, chunk, control, groups):
            super().run(chunk, replace(control, skip=torch.tensor([False])), groups)


@fault("AdamBuilder", "master has", "ops.adam.fp32")
class KernelWithEpsilonMisplaced(_WithKernel):
    class Adam(ReferenceAdam):
        def run(self, chunk, control, groups):
            super().run(chunk, control, [g._replace(eps=g.eps / 0.001**0.5) for g in groups])


@fault("AdamBuilder", "rounded to nearest", "ops.adam.bf16")
class KernelThatTruncates(_WithKernel):
    class Adam(ReferenceAdam):
        def run(self, chunk, control, groups):
            super().run(chunk, control, groups)
            chunk.weights.copy_((chunk.master.view(torch.int32) & -65536).view(torch.float32))


@fault("LionBuilder", "master has", "ops.lion.fp32")
class LionWithOneBeta(_WithKernel):
    class Lion(ReferenceLion):
        def run(self, chunk, control, groups):
            super().run(chunk, control, [g._replace(beta1=g.beta2) for g in groups])


@fault("AdagradBuilder", "master has", "ops.adagrad.fp32")
class AdagradThatNeverDecays(_WithKernel):
    class Adagrad(ReferenceAdagrad):
        def run(self, chunk, control, groups):
            super().run(chunk, control, [g._replace(lr_decay=0) for g in groups])


@fault("SgdBuilder", "master has", "ops.sgd.fp32")
class SgdWithNoFirstStep(_WithKernel):
    class Sgd(ReferenceSgd):
        def run(self, chunk, control, groups):
            super().run(chunk, replace(control, steps=control.steps * 2), groups)


@fault("AsyncIOBuilder", "what was read", "ops.async_io")
class FileOpThatAssumesAlignment(_WithKernel):
    class AsyncIO(ReferenceAsyncIO):
        def start(self, request):
            return super().start(replace(request, offset=request.offset & -512))


@fault("NormBuilder", "the non-finite count", "ops.norm")
class NormThatMissesNan(_WithKernel):
    class Norm(ops.NormOp):
        def run(self, values, totals):
            totals += torch.stack([values.float().square().sum(), values.isinf().any()])


@fault("NormBuilder", "1 off alignment", "ops.norm.fp32")
class NormThatAssumesAlignment(_WithKernel):
    class Norm(ReferenceNorm):
        def run(self, values, totals):
            super().run(values.as_strided(values.shape, [1], values.storage_offset() & -4), totals)


@fault("NarrowStepBuilder", "unlike the reference", "ops.narrow_step.bf16")
class NarrowStepWhoseNoiseFollowsTheShard(_WithKernel):
    class NarrowStep(ReferenceNarrowStep):
        def run(self, step, chunk, control, groups, offsets, key):
            none = ops.NoiseOffsets([0] * len(offsets.values))
            super().run(step, chunk, control, groups, none, key)


@fault("CodecBuilder", "which encoded values are finite", "ops.codec.fp32")
class CodecThatHidesOverflow(_WithKernel):
    class Codec(ReferenceCodec):
        def run_encode(self, values, encoded, format, noise):
            super().run_encode(values.nan_to_num(), encoded, format, noise)


@fault("CodecBuilder", "unlike the reference", "ops.codec.fp32")
class CodecThatNeverRoundsStochastically(_WithKernel):
    class Codec(ReferenceCodec):
        def run_encode(self, values, encoded, format, noise):
            super().run_encode(values, encoded, format, None)


@fault("initialize", "off plain PyTorch", "training.stage3.fp32")
class KernelThatOnlyTrainingChecks(KernelWithEpsilonMisplaced):
    class Adam(ReferenceAdam):
        """Wrong in the last step alone, so that every gradient norm is right."""

        def run(self, chunk, control, groups):
            factor = 1.1 if control.steps.max() == 3 else 1
            super().run(chunk, control, [g._replace(lr=g.lr * factor) for g in groups])


# Collectives


class _WithCollectives(CpuAccelerator):
    """`spoil` handles each call of the kind `kind`, and is given the sound way to make it."""

    def create_collectives(self):
        kind, spoil = self.kind, self.spoil

        class Spoiled(TorchCollectives):
            def start(self, call):
                sound = super().start
                if call.kind is not kind:
                    return sound(call)
                spoil(call, lambda call: sound(call).wait())
                return DONE

        return Spoiled()


@fault("reduce_scatter", "sum")
class ReduceScatterThatAverages(_WithCollectives):
    kind = Kind.REDUCE_SCATTER

    def spoil(self, call, sound):
        sound(call)
        if call.reduction is Reduction.SUM:
            call.output.copy_(call.output / dist.get_world_size(call.group))


@fault("all_reduce", "float64", "collectives.all_reduce")
class AllReduceThatLosesPrecision(_WithCollectives):
    kind = Kind.ALL_REDUCE

    def spoil(self, call, sound):
        narrow = call.input.float()
        sound(replace(call, input=narrow, output=narrow))
        call.output.copy_(narrow)


@fault("all_gather", "in place", "collectives.all_gather")
class AllGatherThatClearsItsOutput(_WithCollectives):
    kind = Kind.ALL_GATHER

    def spoil(self, call, sound):
        call.output.zero_()
        sound(call)


@fault("broadcast", "in a subgroup", "collectives.broadcast collectives.subgroups")
class BroadcastThatTakesGlobalRanks(_WithCollectives):
    kind = Kind.BROADCAST

    def spoil(self, call, sound):
        ranks = dist.get_process_group_ranks(call.group or dist.group.WORLD)
        sound(replace(call, peer=ranks.index(call.peer) if call.peer in ranks else 0))


@fault("barrier", "returned before", "collectives.barrier")
class BarrierThatDoesNotWait(_WithCollectives):
    kind = Kind.BARRIER

    def spoil(self, call, sound): ...


@fault("all_to_all_uneven", "the output", "messages")
class UnevenAllToAllThatSwapsItsParts(CpuAccelerator):
    def create_collectives(self):
        class Spoiled(TorchCollectives):
            def start_uneven(self, call, output_sizes, input_sizes):
                super().start_uneven(call, output_sizes, input_sizes).wait()
                call.output.copy_(torch.cat(call.output.split(output_sizes)[::-1]))
                return DONE

        return Spoiled()


@fault("send_and_receive", "a message", "messages")
class BatchThatReceivesIntoCopies(CpuAccelerator):
    def create_collectives(self):
        class Spoiled(TorchCollectives):
            def start_batch(self, calls):
                return super().start_batch([replace(c, input=c.input.clone()) for c in calls])

        return Spoiled()


@fault("all_to_all", "crashed with SIGABRT (", "collectives.all_to_all collectives.close")
class CollectiveThatKillsOneRank(_WithCollectives):
    kind = Kind.ALL_TO_ALL

    def spoil(self, call, sound):
        if dist.get_rank() == 1:
            os.abort()
        sound(call)
