"""Ops over a compiled module whose kernels take a stream's handle and device addresses."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from anyzero.ops.cmake import CMakeBuild
from anyzero.ops.contracts import Chunk, NormOp, Op, StepControl
from anyzero.ops.optimizers import AdamGroup, AdamOp


@dataclass(frozen=True)
class PointerKernels:
    """The module `anyzero_<backend>._native`, and the devices on which to launch it."""

    backend: str
    device_type: str
    device_module: Any
    stream_handle: str
    """The attribute of a stream that the kernels take."""

    def project(self) -> CMakeBuild:
        # Not __file__, which in an editable install is apart from what CMake installed.
        installed = distribution(f"anyzero-{self.backend}")
        package = Path(str(installed.locate_file(f"anyzero_{self.backend}")))
        return CMakeBuild(source_dir=package / "sources", package_dir=package)

    def compiler_version(self) -> str | None:
        """Of the compiler that built the module, or `None` if none has. It loads nothing."""
        spec = find_spec(self._module_name)
        record = spec and spec.origin and Path(spec.origin).with_name("compiler-version.txt")
        return record.read_text().strip() if record and record.is_file() else None

    def load(self) -> Any:
        """The module, if the current device accepts a launch. The ImportError says why not."""
        if self.compiler_version() is None:
            raise self.unusable("were not compiled when it was installed")
        try:
            native = import_module(self._module_name)
        except ImportError as error:
            raise self.unusable(f"do not load ({error})") from error
        if not self.device_module.device_count():
            raise ImportError(f"there is no {self.backend} device to run the kernels on")
        scratch = torch.empty(3, dtype=torch.float32, device=self.device_type)
        try:  # a wrong architecture or an old driver fails the launch itself, with no wait
            PointerNorm(self, native)(scratch[2:], scratch[:2])
        except RuntimeError as error:
            raise self.unusable(f"do not run on this device ({error})") from error
        return native

    def unusable(self, problem: str) -> ImportError:
        return ImportError(
            f"the kernels of anyzero-{self.backend} {problem}. With a compiler that suits this "
            f"device and torch on the PATH, run: anyzero build {self.backend}"
        )

    @property
    def _module_name(self) -> str:
        return f"anyzero_{self.backend}._native"


class _PointerOp(Op):
    def __init__(self, kernels: PointerKernels, native: Any = None) -> None:
        self.device_type = kernels.device_type
        self._kernels, self._native = kernels, native or kernels.load()
        self._dtypes = {getattr(torch, name): code for name, code in self._native.DTYPES.items()}

    def _launch(self, kernel: Any, device: torch.device, *arguments: object) -> None:
        module = self._kernels.device_module
        with module.device(device.index):
            stream = module.current_stream(device.index)
            kernel(getattr(stream, self._kernels.stream_handle), *arguments)


class PointerAdam(_PointerOp, AdamOp):
    def run(self, chunk: Chunk, control: StepControl, groups: Sequence[AdamGroup]) -> None:
        weights, table = chunk.weights, control.segments
        self._launch(
            self._native.adam,
            chunk.master.device,
            chunk.master.data_ptr(),
            *(moment.data_ptr() for moment in chunk.state),
            chunk.gradient.data_ptr(),
            self._dtypes[chunk.gradient.dtype],
            0 if weights is None else weights.data_ptr(),
            self._dtypes[torch.float32 if weights is None else weights.dtype],
            chunk.offset,
            chunk.master.numel(),
            table.tensor.data_ptr(),
            control.steps.data_ptr(),
            len(table),
            control.scale.data_ptr(),
            control.skip.data_ptr(),
            groups[: table.group_count],
        )


class PointerNorm(_PointerOp, NormOp):
    def run(self, values: torch.Tensor, totals: torch.Tensor) -> None:
        # torch's allocator reuses it only for later work on the stream that the kernels run on.
        workspace = totals.new_empty(self._native.NORM_WORKSPACE_FLOATS)
        self._launch(
            self._native.norm,
            values.device,
            values.data_ptr(),
            self._dtypes[values.dtype],
            values.numel(),
            workspace.data_ptr(),
            totals.data_ptr(),
        )
