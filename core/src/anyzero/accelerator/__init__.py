"""Devices, streams, memory, RNG and graphs, behind one interface."""

from anyzero.accelerator.base import Accelerator
from anyzero.accelerator.current import get_accelerator, get_host_accelerator
from anyzero.accelerator.storage import StoragePool

__all__ = ["Accelerator", "StoragePool", "get_accelerator", "get_host_accelerator"]
