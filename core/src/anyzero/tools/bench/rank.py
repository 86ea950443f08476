"""One rank's part in `anyzero bench`. The first prints the tables and writes the file."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from anyzero.comm import init_distributed
from anyzero.errors import ConfigError
from anyzero.hal.accelerator import get_accelerator, get_host_accelerator
from anyzero.hal.host import this_host
from anyzero.mesh.coordinator import Coordinator
from anyzero.tools.bench import collectives, device, disk
from anyzero.tools.bench.clock import Clock
from anyzero.tools.plan.machine import show_size
from anyzero.tools.plan.measured import CollectiveTime, DiskRate, Figures, Measured
from anyzero.tools.plan.speeds import show_rate, show_seconds

_GROUPS = {
    "host": "Within each host",
    "network": "Between hosts, with one rank of each in a group",
    "all": "All together",
}
_WIDTH = 14


@dataclass(frozen=True)
class BenchRequest:
    """The arguments of `anyzero bench`, whose help says what each means. Sizes are in bytes."""

    output: Path
    overwrite: bool
    folder: Path | None
    file_size: int
    max_size: int
    seconds: float

    def check_output(self) -> None:
        if not self.output.parent.is_dir():
            raise ConfigError(f"--output is in {self.output.parent}, which is not a folder.")
        if self.output.exists() and not self.overwrite:
            raise ConfigError(f"{self.output} exists. Give --overwrite, or another --output.")


class Bench:
    """The measurements, which every rank makes together."""

    def __init__(self, request: BenchRequest, show: Callable[[str], None]) -> None:
        init_distributed()
        self._request, self._accelerator = request, get_accelerator()
        self._coordinator = coordinator = Coordinator.of()
        self._show = show if coordinator.rank == 0 else lambda _: None
        self._clock = Clock(self._accelerator, coordinator, request.seconds)
        hosts: dict[str, list[int]] = {}
        for rank, name in enumerate(coordinator.exchange(this_host().network)):
            hosts.setdefault(name, []).append(rank)
        self._hosts, self._neighbours = list(hosts.values()), len(hosts[this_host().network])
        self._figures: dict[str, float] = {}

    def run(self) -> None:
        request, accelerator, coordinator = self._request, self._accelerator, self._coordinator
        with coordinator.failing_together():
            if coordinator.rank == 0:
                request.check_output()
            if request.folder:
                disk.check_folder(request.folder, request.file_size)
        model = accelerator.device_model(accelerator.current_device())
        self._show(f"Ranks:  {coordinator.size:,} on {len(self._hosts):,} host(s), on {model}")
        speeds, times = self._measure_device(), self._measure_collectives()
        rates = self._measure_disk(request.folder) if request.folder else []
        is_host = accelerator.device_type == "cpu"
        measured = Measured(
            version=1,
            device=model,
            ranks=coordinator.size,
            ranks_per_host=max(map(len, self._hosts)),
            device_memory=None
            if is_host
            else min(coordinator.exchange(accelerator.total_memory())),
            host_memory=min(coordinator.exchange(get_host_accelerator().total_memory())),
            device_speeds=speeds,
            figures=Figures(**self._figures),
            collectives=times,
            disk=rates,
        )
        with coordinator.failing_together():
            if coordinator.rank == 0:
                with request.output.open("w" if request.overwrite else "x", encoding="utf-8") as f:
                    f.write(measured.model_dump_json(indent=1) + "\n")
        self._show(f"\nWrote {request.output}. Give it to `anyzero plan` as --cluster.")

    def _measure_device(self) -> dict[str, float]:
        speeds = device.device_speeds(self._accelerator, self._clock)
        figures = device.memory_figures(self._accelerator, self._clock, self._request.max_size)
        self._figures |= figures
        products = (f"{show_rate(speed, 'FLOPS')} in {name}" for name, speed in speeds.items())
        self._show(f"Speed:  {' and '.join(products)}, on each rank")
        copies = f"Memory: {show_rate(figures['memory_bandwidth'], 'B/s')}"
        if "host_bandwidth" in figures:
            copies += f", and {show_rate(figures['host_bandwidth'], 'B/s')} to and from the host's"
        self._show(copies)
        return speeds

    def _measure_collectives(self) -> list[CollectiveTime]:
        found: list[CollectiveTime] = []
        for grouping in collectives.groupings_of(self._hosts):
            self._show(f"\n{_GROUPS[grouping.kind]} ({grouping.size:,} ranks)")
            self._show_row(["Collective", "Size", "Time", "Bus bandwidth"])
            times, largest = [], self._request.max_size
            for time in collectives.time_collectives(
                self._accelerator, self._clock, grouping, largest
            ):
                times.append(time)
                rate = show_rate(collectives.bus_bandwidth(time), "B/s")
                self._show_row(
                    [time.name, show_size(time.nbytes), show_seconds(time.seconds), rate]
                )
            self._figures |= collectives.link_figures(grouping, times)
            found += times
        if not found:
            self._show("\nOne rank has no collectives to measure. --num_gpus starts more.")
        return found

    def _measure_disk(self, folder: Path) -> list[DiskRate]:
        self._show(f"\n{folder}, for the slowest host's ranks together")
        self._show_row(["Request", "In flight", "Write", "Read"])
        rates, size = [], self._request.file_size
        for rate in disk.disk_rates(folder, size, self._coordinator, self._neighbours):
            rates.append(rate)
            speeds = (show_rate(each, "B/s") for each in (rate.write, rate.read))
            self._show_row([show_size(rate.request_bytes), str(rate.depth), *speeds])
        self._figures["disk_bandwidth"] = _both_ways(rates)
        return rates

    def _show_row(self, cells: Iterable[str]) -> None:
        self._show("  ".join(cell.rjust(_WIDTH) for cell in cells))


def _both_ways(rates: Sequence[DiskRate]) -> float:
    """The best rate for work that reads as much as it writes, as an offloaded step does."""
    return max(2 / (1 / rate.write + 1 / rate.read) for rate in rates)
