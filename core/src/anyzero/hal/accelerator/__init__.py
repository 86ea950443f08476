"""Devices, streams, memory, RNG and graphs, behind one interface."""

from anyzero.hal.accelerator.base import Accelerator
from anyzero.hal.accelerator.current import get_accelerator, get_host_accelerator
from anyzero.hal.accelerator.storage import StoragePool

__all__ = ["Accelerator", "StoragePool", "get_accelerator", "get_host_accelerator"]
