"""DeepSpeed's objects for a script's own events, and for an engine's throughput."""

from collections.abc import Iterable
from typing import SupportsFloat

import torch.distributed as dist

from anyzero.compat.configs import DeepSpeedMonitorConfig
from anyzero.engine.monitor.monitor import Pace
from anyzero.engine.monitor.writers import Writers


class MonitorMaster:
    """What writes a script's events to every monitor that is switched on. Only rank 0 writes."""

    def __init__(self, monitor_config: DeepSpeedMonitorConfig) -> None:
        is_first = not dist.is_initialized() or dist.get_rank() == 0
        self.enabled = monitor_config.enabled
        self._writers = Writers(monitor_config._section) if is_first else None

    @classmethod
    def _sharing(cls, writers: Writers | None, enabled: bool) -> "MonitorMaster":
        """An engine's, whose monitors are open already."""
        master = cls.__new__(cls)
        master.enabled, master._writers = enabled, writers
        return master

    def write_events(self, event_list: Iterable[tuple[str, SupportsFloat, int]]) -> None:
        """Each event is a name, a value, and its place on the x axis."""
        if self._writers:
            for name, value, position in event_list:
                self._writers.write({name: float(value)}, position)


class ThroughputTimer:
    """An engine's `tput_timer`."""

    def __init__(self, pace: Pace, batch_size: int) -> None:
        self.batch_size, self.epoch_count = batch_size, 0
        self._pace = pace

    def update_epoch_count(self) -> None:
        self.epoch_count += 1

    def avg_samples_per_sec(self) -> float:
        """Over all ranks, by the clock on the wall. It is `-inf` until there is a figure."""
        steps_per_second = self._pace.steps_per_second()
        return float("-inf") if steps_per_second is None else self.batch_size * steps_per_second
