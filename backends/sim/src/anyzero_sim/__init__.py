"""A simulated asynchronous device. Importing this neither imports torch nor registers it."""

from anyzero_sim.findings import host_synchronisations, take_faults

__all__ = ["host_synchronisations", "take_faults"]
