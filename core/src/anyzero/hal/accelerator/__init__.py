"""Devices, streams, memory, RNG and graphs, behind one interface."""

from anyzero.hal.accelerator.interface import (
    Accelerator,
    StoragePool,
    get_accelerator,
    get_host_accelerator,
)

__all__ = ["Accelerator", "StoragePool", "get_accelerator", "get_host_accelerator"]
