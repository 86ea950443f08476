"""The configs and meshes in which a 1-bit optimizer cannot run."""

from torch.optim import Optimizer

from anyzero.config import Config
from anyzero.errors import ConfigError, warn
from anyzero.mesh.model_specs import ModelSpecs
from anyzero.optim.classes.one_bit import OneBitLamb, OneBitOptimizer


def check_one_bit(
    optimizer: Optimizer | None, config: Config, specs: ModelSpecs | None = None
) -> None:
    """Raise if it is such an optimizer, and does not suit the config or the mesh of `specs`."""
    if not isinstance(optimizer, OneBitOptimizer):
        return
    name, zero = type(optimizer).__name__, config.zero_optimization
    exact = "Lamb" if isinstance(optimizer, OneBitLamb) else "AdamW"
    if zero.stage:
        raise ConfigError(
            f"{name} needs all of the momentum on every rank, so it runs only at stage 0, and "
            f"zero_optimization.stage is {zero.stage}. Set that to 0, or use {exact} with "
            "zero_quantized_gradients."
        )
    if zero.zero_quantized_gradients:
        raise ConfigError(
            f"{name} needs exact gradients for its variance, and rounds the rest by itself. "
            "Switch zero_optimization.zero_quantized_gradients off."
        )
    if max(config.parallel_sizes.values(), default=1) > 1 or (specs and _is_split(specs)):
        raise ConfigError(
            f"{name} is not built for a model that is split by tensors, sequences, experts or "
            f"pipeline stages. Use {exact}, or give every rank the whole model."
        )


def warn_of_transport(comm_backend_name: str, cuda_aware: bool) -> None:
    """DeepSpeed's other names all mean the device's own library, which is what is used."""
    if comm_backend_name == "mpi" or cuda_aware:
        warn(
            "comm_backend_name 'mpi' and cuda_aware have no effect: a 1-bit optimizer sends with "
            "the accelerator's own collectives. Remove them."
        )


def _is_split(specs: ModelSpecs) -> bool:
    mesh = specs.mesh
    sharing = (mesh.size_of(distribution.shard_axes) for distribution in specs.distributions)
    return bool(specs.splits) or mesh.size_of(["sp"]) > 1 or any(n < mesh.size for n in sharing)
