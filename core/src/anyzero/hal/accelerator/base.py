"""The accelerator interface, put together from its parts."""

from importlib import import_module
from typing import Any

import anyzero
from anyzero.hal.accelerator.aliases import Aliases
from anyzero.hal.accelerator.dtypes import Dtypes
from anyzero.hal.accelerator.facts import Facts
from anyzero.hal.accelerator.graphs import Graphs
from anyzero.hal.accelerator.pinning import Pinning
from anyzero.hal.accelerator.rng import Rng
from anyzero.hal.accelerator.sharing import sharing_was_asked_for
from anyzero.hal.accelerator.streams import Streams
from anyzero.hal.accelerator.tooling import Tooling
from anyzero.hal.collectives.host_staged import HostStagedCollectives
from anyzero.hal.collectives.interface import Collectives
from anyzero.hal.collectives.torch_collectives import TorchCollectives
from anyzero.hal.ops import CMakeBuild, OpBuilder, builders


class Accelerator(Aliases, Dtypes, Facts, Graphs, Pinning, Rng, Streams, Tooling):
    """A vendor's devices. It works as it is over a module shaped like `torch.cuda`.

    A backend subclasses it and overrides only where its vendor differs.
    """

    def collectives_library(self) -> str | None:
        """The `torch.distributed` backend for this device's tensors, or `None` if it has none."""
        return "gloo"

    def communication_backend_name(self) -> str:
        """What the process group runs on."""
        return self._usable_library() or "gloo"

    def create_collectives(self) -> Collectives:
        if self._usable_library():
            return TorchCollectives()
        host = anyzero.accelerator.get_host_accelerator()
        return HostStagedCollectives(self, host.create_collectives())

    def _usable_library(self) -> str | None:
        # Vendors' libraries refuse two ranks on one device.
        crowded = sharing_was_asked_for() and not self.ranks_can_share_device()
        return None if crowded else self.collectives_library()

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

    def build_extension(self) -> CMakeBuild | None:
        """What compiles this backend's kernels, or `None` if it has none to compile."""
        return None
