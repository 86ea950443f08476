"""The accelerator interface, and the accelerators of this process."""

from collections.abc import Callable, Iterable, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from importlib import import_module
from typing import Any, TypeVar, cast

import torch

from anyzero.errors import AcceleratorError, warn
from anyzero.hal.accelerator.null_streams import only_stream
from anyzero.hal.accelerator.ranges import torch_ranges
from anyzero.hal.collectives import Collectives, HostStagedCollectives, TorchCollectives
from anyzero.hal.host import env_flag
from anyzero.hal.ops import CMakeBuild, OpBuilder, builders
from anyzero.hal.plugins.interface import HOST_BACKEND
from anyzero.hal.plugins.selection import accelerator_of, named_backend, selected_backend

SHARING_VARIABLE = "ANYZERO_SHARE_DEVICES"

BuilderT = TypeVar("BuilderT", bound=OpBuilder[Any])


class StoragePool:
    """An allocator that gives a storage its memory and takes it back, leaving its views intact.

    This one leaves reuse to the device's caching allocator.
    """

    def allocate(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        """Give an empty storage at least `nbytes`, uninitialised."""
        storage.resize_(nbytes)

    def free(self, storage: torch.UntypedStorage) -> None:
        """Leave the storage empty."""
        storage.resize_(0)

    def discard(self, storage: torch.UntypedStorage) -> None:
        """Like `free`, for memory that the pool did not give and should not keep."""
        storage.resize_(0)

    def cached_bytes(self) -> int:
        """What the pool itself keeps for reuse."""
        return 0

    def clear(self) -> None:
        """Let go of what the pool keeps."""


class Accelerator:
    """A vendor's devices. It works as it is over a module shaped like `torch.cuda`.

    A backend subclasses it and overrides only where its vendor differs. The members come in three
    parts: what training needs, what tools and scripts ask for, and DeepSpeed's old names.
    """

    _has_failed_to_pin = False
    _compile_backend = "inductor"

    def __init__(self, device_type: str, module: Any) -> None:
        """`module` is the vendor's device module, shaped like `torch.cuda`, or a stand-in."""
        self.device_type = device_type
        self.module = module

    # ==============================================================================================
    # Part 1: what training needs
    # ==============================================================================================

    # Devices

    def device_name(self, device_index: int | None = None) -> str:
        return self.device_type if device_index is None else f"{self.device_type}:{device_index}"

    def device(self, device_index: int | None = None) -> torch.device:
        return torch.device(self.device_name(device_index))

    def device_count(self) -> int:
        return int(self.module.device_count())

    def ranks_can_share_device(self) -> bool:
        """Whether more local ranks than devices may run, as they can on host memory."""
        return self.device_type == "cpu"

    def set_device(self, device_index: int) -> None:
        self.module.set_device(device_index)

    def current_device(self) -> int:
        return int(self.module.current_device())

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self.device_type

    def synchronize(self, device_index: int | None = None) -> None:
        self.module.synchronize(device_index)

    def mark_step(self) -> None:
        """Submit the queued work, on devices that only run it when told."""

    def is_thread_safe(self) -> bool:
        """Whether another thread may use the device while the training thread does."""
        return True

    def prepare_parameter(self, module: torch.nn.Module, name: str, parameter: Any) -> None:
        """Undo what the vendor's package does to a parameter, if it would get in ZeRO's way."""

    # Streams and events. A device that has none gets null ones that work.

    def has_streams(self) -> bool:
        return hasattr(self.module, "Stream")

    @property
    def Stream(self) -> Any:
        return self.module.Stream if self.has_streams() else type(self._only_stream)

    @property
    def Event(self) -> Any:
        return self.module.Event if self.has_streams() else self._only_stream.Event

    def stream(self, stream: Any) -> AbstractContextManager[Any]:
        return self.module.stream(stream) if self.has_streams() else nullcontext()

    def current_stream(self, device_index: int | None = None) -> Any:
        return self.module.current_stream(device_index) if self.has_streams() else self._only_stream

    def record_stream(self, tensor: Any, stream: Any) -> None:
        """Keep the tensor's memory from being reused until `stream` is done with it."""
        if self.has_streams():
            tensor.record_stream(stream)

    @cached_property
    def _only_stream(self) -> Any:
        return only_stream(self.synchronize)

    # Dtypes

    def is_bf16_supported(self) -> bool:
        return True

    def is_fp16_supported(self) -> bool:
        return True

    def supported_dtypes(self) -> list[torch.dtype]:
        """The dtypes that a model can train in."""
        support = {
            torch.float32: True,
            torch.float16: self.is_fp16_supported(),
            torch.bfloat16: self.is_bf16_supported(),
        }
        return [dtype for dtype, supported in support.items() if supported]

    # Device memory

    def create_storage_pool(self) -> StoragePool:
        """Where one engine's gathered weights and unreduced gradients get their memory."""
        return StoragePool()

    def empty_cache(self) -> None:
        self.module.empty_cache()

    # Pinned host memory. A device that cannot pin gets ordinary host memory.

    def has_pinned_memory(self) -> bool:
        return True

    def allocate_pinned(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Every pinned tensor comes from here."""
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self.has_pinned_memory())

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return self.has_pinned_memory() and tensor.is_pinned()

    def pin_memory(
        self, tensor: torch.Tensor, make_copy: bool = True, match_shape: bool = True
    ) -> torch.Tensor:
        if not make_copy:
            return self.pin_empty(
                tensor.shape if match_shape else tensor.numel(), dtype=tensor.dtype
            )
        if not self.has_pinned_memory() or self.is_pinned(tensor):
            return tensor
        return self.pin_empty_like(tensor).copy_(tensor)

    def pin_empty(
        self, *size: Any, dtype: torch.dtype, device: torch.device | str = "cpu"
    ) -> torch.Tensor:
        if torch.device(device).type != "cpu":
            raise ValueError(f"Only host memory can be pinned; pass device='cpu', not {device!r}.")
        shape = torch.empty(*size, device="meta").shape
        try:
            return self.allocate_pinned(shape, dtype)
        except RuntimeError as error:
            unpinned = torch.empty(shape, dtype=dtype, device="cpu")
            if not self._has_failed_to_pin:
                self._has_failed_to_pin = True
                warn(f"Host memory could not be pinned, so copies will be slower: {error}")
            return unpinned

    def pin_empty_like(
        self,
        tensor: torch.Tensor,
        device: torch.device | str = "cpu",
        dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        return self.pin_empty(tensor.shape, dtype=dtype or tensor.dtype, device=device)

    # The random number generator's state, which checkpoints save and recomputation replays

    def get_rng_state(self, device_index: int | None = None) -> torch.Tensor:
        state: torch.Tensor = self.module.get_rng_state(self.device(device_index))
        return state

    def set_rng_state(self, new_state: torch.Tensor, device_index: int | None = None) -> None:
        self.module.set_rng_state(new_state, self.device(device_index))

    # Collectives

    def collectives_library(self) -> str | None:
        """The `torch.distributed` backend for this device's tensors, or `None` if it has none."""
        return "gloo"

    def communication_backend_name(self) -> str:
        """What the process group runs on."""
        return self._usable_library() or "gloo"

    def library_needs_device(self) -> bool:
        """Whether the library guesses a rank's device at a barrier that is a group's first call."""
        return False

    def default_bucket_size(self) -> int:
        """The elements in a bucket of gradients, where the config gives no size."""
        return 1 << 22

    def default_prefetch_size(self) -> int:
        """The elements to gather ahead, where the config gives no size. 0 means one unit."""
        return 0

    def create_collectives(self) -> Collectives:
        """What the engine sends its tensors through."""
        if self._usable_library():
            return TorchCollectives()
        return HostStagedCollectives(self, get_host_accelerator().create_collectives())

    def _usable_library(self) -> str | None:
        # Vendors' libraries refuse two ranks on one device.
        crowded = sharing_was_asked_for() and not self.ranks_can_share_device()
        return None if crowded else self.collectives_library()

    # Kernels and torch.compile

    def op_builder_dir(self) -> str:
        """The name of the module that holds this backend's op builders."""
        return builders.__name__

    def get_op_builder(self, class_name: str) -> type[OpBuilder[Any]] | None:
        """The backend's builder of that name, or the core's where the backend has no kernel."""
        name = builders.DEEPSPEED_NAMES.get(class_name, class_name)
        for module in (import_module(self.op_builder_dir()), builders):
            found = getattr(module, name, None)
            if isinstance(found, type) and issubclass(found, OpBuilder) and hasattr(found, "name"):
                return found
        return None

    def create_op_builder(self, class_name: str) -> OpBuilder[Any] | None:
        builder_class = self.get_op_builder(class_name)
        return builder_class() if builder_class else None

    def has_grouped_mm(self, dtype: torch.dtype) -> bool:
        """Whether torch's `grouped_mm` has a kernel for that dtype, and does not just loop."""
        return False

    def get_compile_backend(self) -> str:
        return self._compile_backend

    # ==============================================================================================
    # Part 2: what the commands and users' scripts ask for
    # ==============================================================================================

    # Launching

    def is_available(self) -> bool:
        return self.device_count() > 0

    def visible_devices_envs(self) -> list[str]:
        """The variables that restrict which devices a process sees."""
        return []

    def set_visible_devices_envs(
        self, current_env: MutableMapping[str, str], local_accelerator_ids: Iterable[int | str]
    ) -> None:
        visible = ",".join(map(str, local_accelerator_ids))
        current_env.update(dict.fromkeys(self.visible_devices_envs(), visible))

    def export_envs(self) -> list[str]:
        """Prefixes of the variables that a launcher should pass on to other hosts."""
        return []

    # Reports, builds and conformance

    def device_model(self, device_index: int) -> str:
        """The product's name."""
        ask_vendor = getattr(self.module, "get_device_name", None)
        return str(ask_vendor(device_index)) if ask_vendor else self.device_type

    def facts(self) -> dict[str, str]:
        """What a bug report needs, such as the versions of the driver and the toolchain.

        A fact that cannot be learnt keeps its key, and its value says why.
        """
        return {}

    def build_extension(self) -> CMakeBuild | None:
        """What compiles this backend's kernels, or `None` if it has none to compile."""
        return None

    def take_faults(self) -> list[str]:
        """The misuses, such as races, that the device has detected since it was last asked."""
        return []

    # Capabilities

    def is_synchronized_device(self) -> bool:
        """Whether an operator has finished when its call returns."""
        return False

    def is_fp64_supported(self) -> bool:
        return True

    def preferred_dtype(self) -> torch.dtype:
        """bf16 where the device has instructions for it, and fp32 where it would be emulated."""
        return torch.bfloat16 if self.is_bf16_supported() else torch.float32

    def is_triton_supported(self) -> bool:
        return False

    def prefer_triton_grouped_mm(self) -> bool:
        return False

    def supported_subchannel_quantization_formats(self) -> tuple[str, ...]:
        return ()

    # Device memory figures, in bytes

    def memory_allocated(self, device_index: int | None = None) -> int:
        return int(self.module.memory_allocated(device_index))

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        return int(self.module.max_memory_allocated(device_index))

    def memory_reserved(self, device_index: int | None = None) -> int:
        return int(self.module.memory_reserved(device_index))

    def max_memory_reserved(self, device_index: int | None = None) -> int:
        return int(self.module.max_memory_reserved(device_index))

    def reset_peak_memory_stats(self, device_index: int | None = None) -> None:
        self.module.reset_peak_memory_stats(device_index)

    def available_memory(self, device_index: int | None = None) -> int:
        return int(self.module.mem_get_info(device_index)[0])

    def total_memory(self, device_index: int | None = None) -> int:
        return int(self.module.mem_get_info(device_index)[1])

    def memory_stats(self, device_index: int | None = None) -> dict[str, Any]:
        return dict(self.module.memory_stats(device_index))

    # Pinning memory that already exists

    def register_host_memory(self, address: int, num_bytes: int) -> bool:
        """Pin a buffer that already exists, and say whether that was possible."""
        return False

    def unregister_host_memory(self, address: int) -> None: ...

    def pin_memory_alignment(self) -> int:
        """The alignment, in bytes, that `register_host_memory` needs."""
        return 1

    def unpin_memory(self, tensor: torch.Tensor) -> None:
        """Nothing to do where pinned memory is unlocked as it is freed."""

    # Seeds

    def manual_seed(self, seed: int) -> None:
        self.module.manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        self.module.manual_seed_all(seed)

    def initial_seed(self) -> int:
        return int(self.module.initial_seed())

    def default_generator(self, device_index: int) -> torch.Generator:
        generator: torch.Generator = self.module.default_generators[device_index]
        return generator

    # Graphs of device work, and the stream that is not captured

    def graph_class(self) -> Callable[[], Any] | None:
        """The vendor's graph class, whose name differs from one to the next."""
        return None

    def is_graph_capture_supported(self) -> bool:
        return self.graph_class() is not None

    def is_current_stream_capturing(self) -> bool:
        return self.is_graph_capture_supported() and bool(self.module.is_current_stream_capturing())

    def create_graph(self) -> Any:
        graph_class = self.graph_class()
        return graph_class() if graph_class else None

    def capture_to_graph(
        self, graph: Any, pool: Any = None, stream: Any = None
    ) -> AbstractContextManager[Any]:
        if graph is None:
            return nullcontext()
        capture: AbstractContextManager[Any] = self.module.graph(graph, pool, stream)
        return capture

    def replay_graph(self, graph: Any) -> None:
        if graph is None:  # doing nothing would leave stale results in the graph's outputs
            raise AcceleratorError(
                f"A {self.device_type} device cannot replay graphs. "
                "Ask is_graph_capture_supported() first, and run the work again where it is false."
            )
        graph.replay()

    def default_stream(self, device_index: int | None = None) -> Any:
        return self.module.default_stream(device_index) if self.has_streams() else self._only_stream

    # Profiling and compiling

    def range_push(self, msg: str, domain: object = None, category: object = None) -> None:
        """Open a named range in torch's profiler. An override adds one in the vendor's."""
        torch_ranges.push(msg)

    def range_pop(self, domain: object = None) -> None:
        torch_ranges.pop()

    def set_compile_backend(self, backend: str) -> None:
        known = torch.compiler.list_backends(exclude_tags=())
        if backend not in known:
            raise ValueError(f"torch.compile has no backend {backend!r}; it has {known}.")
        self._compile_backend = backend

    # ==============================================================================================
    # Part 3: DeepSpeed's old names. They derive from the members above, or from torch, so a
    # backend seldom overrides one.
    # ==============================================================================================

    def memory_cached(self, device_index: int | None = None) -> int:
        return self.memory_reserved(device_index)

    def max_memory_cached(self, device_index: int | None = None) -> int:
        return self.max_memory_reserved(device_index)

    def reset_max_memory_allocated(self, device_index: int | None = None) -> None:
        self.reset_peak_memory_stats(device_index)

    def reset_max_memory_cached(self, device_index: int | None = None) -> None:
        self.reset_peak_memory_stats(device_index)

    def use_host_timers(self) -> bool:
        return self.is_synchronized_device()

    def resolves_data_dependency(self) -> bool:
        return self.is_synchronized_device()

    def handles_memory_backpressure(self) -> bool:
        return self.is_synchronized_device()

    def lazy_call(self, callback: Callable[[], object]) -> None:
        callback()

    def random(self) -> Any:
        return torch.random

    def amp(self) -> Any:
        return torch.amp

    BFloat16Tensor = property(lambda self: _tensor_constructor(self, torch.bfloat16))
    ByteTensor = property(lambda self: _tensor_constructor(self, torch.uint8))
    DoubleTensor = property(lambda self: _tensor_constructor(self, torch.float64))
    FloatTensor = property(lambda self: _tensor_constructor(self, torch.float32))
    HalfTensor = property(lambda self: _tensor_constructor(self, torch.float16))
    IntTensor = property(lambda self: _tensor_constructor(self, torch.int32))
    LongTensor = property(lambda self: _tensor_constructor(self, torch.int64))


def _tensor_constructor(accelerator: Accelerator, dtype: torch.dtype) -> Callable[..., Any]:
    def construct(*arguments: Any) -> torch.Tensor:
        # As in torch.FloatTensor, integers and sizes are a shape, and anything else is data.
        device = accelerator.current_device_name()
        if all(isinstance(argument, int | torch.Size) for argument in arguments):
            shape = arguments or (0,)
            return torch.empty(*shape, dtype=dtype, device=device)
        (data,) = arguments
        return torch.as_tensor(data, dtype=dtype, device=device)

    return construct


def get_accelerator() -> Accelerator:
    """The accelerator that `DS_ACCELERATOR` names, or else the best one that has a device."""
    accelerator: Accelerator = accelerator_of(selected_backend())
    return accelerator


def get_host_accelerator() -> Accelerator:
    """The CPU backend's accelerator, whichever backend is selected."""
    backend = named_backend(HOST_BACKEND, asker="Work on the host needs")
    accelerator: Accelerator = accelerator_of(backend)
    return accelerator


def builder_for(accelerator: Accelerator, default: type[BuilderT]) -> BuilderT:
    """The backend's builder of the same name as `default`, or else the core's own."""
    return cast(BuilderT, accelerator.create_op_builder(default.__name__) or default())


def priority_stream(accelerator: Accelerator) -> Any:
    """A new stream whose work goes ahead of compute's, where the vendor has priorities."""
    try:
        return accelerator.Stream(priority=-1)
    except TypeError:
        return accelerator.Stream()


def sharing_was_asked_for() -> bool:
    """Whether the user lets several ranks run on one device."""
    return env_flag(SHARING_VARIABLE)


def device_for(accelerator: Accelerator, local_rank: int, local_ranks: int) -> int:
    """The index of a local rank's device. It raises if there are too few to go round."""
    devices = accelerator.device_count()
    may_share = accelerator.ranks_can_share_device() or sharing_was_asked_for()
    if local_ranks > devices and not may_share:
        raise AcceleratorError(
            f"This host runs {local_ranks} ranks, and they see {devices} {accelerator.device_type} "
            f"device(s). Start at most {devices}, make more devices visible, or set "
            f"{SHARING_VARIABLE}=1 to share them, with collectives through host memory."
        )
    return local_rank % devices
