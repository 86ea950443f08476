"""A `Cluster` from the command line's figures, and those figures as text."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from anyzero.errors import ConfigError
from anyzero.tools.plan.cluster import Cluster
from anyzero.tools.plan.machine import Machine
from anyzero.tools.plan.measured import Measured


class _Quantity(NamedTuple):
    """A kind of figure: the units that it may be given in, and what an error says of it."""

    units: Mapping[str, float]
    least: float
    most: float
    advice: str


def _with_prefixes(units: Mapping[str, float]) -> dict[str, float]:
    prefixes = {prefix: 1000.0**power for power, prefix in enumerate("KMGTP", 1)}
    prefixes |= {f"{prefix}i": 1024.0**power for power, prefix in enumerate("KMGTP", 1)}
    prefixes |= {"": 1, "k": 1e3}
    return {p + name: size * scale for name, size in units.items() for p, scale in prefixes.items()}


_SPEED = _Quantity(
    _with_prefixes(dict.fromkeys(["FLOPS", "FLOP/s", "flops"], 1)),
    least=1e6,
    most=1e20,
    advice="a speed of at least 1MFLOPS with its unit, as 400TFLOPS",
)
_BANDWIDTH = _Quantity(
    _with_prefixes({"B/s": 1, "bit/s": 1 / 8, "bps": 1 / 8}),
    least=1e3,
    most=1e18,
    advice="a rate of at least 1kB/s in B/s or in bit/s, as 25GB/s or 200Gbit/s",
)
_LATENCY = _Quantity(
    {"s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9},
    least=0,
    most=10,
    advice="a time of up to 10s with its unit, as 10us or 2ms",
)
_QUANTITIES = {"speed": _SPEED, "bandwidth": _BANDWIDTH, "latency": _LATENCY}
_FIGURE = re.compile(r"(\d*\.?\d+(?:e[-+]?\d+)?) ?(\S+)")

_CPU_FIGURES = {
    "device_speed": 80e9,
    "memory_bandwidth": 10e9,
    "link_bandwidth": 5e9,
    "link_latency": 20e-6,
    "network_bandwidth": 10e9 / 8,
    "network_latency": 100e-6,
}
_FP32_SPEED = 50e12  # a GPU's matrix units take only 16 bits


def describe_cluster(
    machine: Machine, dtype: str, given: Mapping[str, str | None], measured: Measured | None = None
) -> Cluster:
    """`given` has the user's text for fields of `Cluster`. The rest are measured, or usual."""
    figures = {"device_speed": _FP32_SPEED} if dtype == "fp32" else {}
    figures |= _CPU_FIGURES if machine.device_is_host else {}
    figures |= measured.figures_for(dtype) if measured else {}
    figures |= {name: _parse(name, text) for name, text in given.items() if text is not None}
    return replace(Cluster(ranks=machine.ranks, ranks_per_host=machine.ranks_per_host), **figures)  # type: ignore[arg-type]


def show_cluster(cluster: Cluster) -> str:
    def link(bandwidth: float, latency: float) -> str:
        return f"{show_rate(bandwidth, 'B/s')} and {show_seconds(latency)}"

    speed, memory = (
        show_rate(cluster.device_speed, "FLOPS"),
        show_rate(cluster.memory_bandwidth, "B/s"),
    )
    return (
        f"Speed:  {speed} on each rank, and {memory} to its memory\n"
        f"Links:  {link(cluster.link_bandwidth, cluster.link_latency)} within a host, "
        f"{link(cluster.network_bandwidth, cluster.network_latency)} from a host to the others"
    )


def show_seconds(seconds: float) -> str:
    unit, size = (
        ("s", 1) if seconds >= 0.9995 else ("ms", 1e-3) if seconds >= 1e-3 else ("us", 1e-6)
    )
    value = seconds / size
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def show_rate(value: float, unit: str) -> str:
    power = max((power for power in range(6) if value >= 1000**power), default=0)
    return f"{value / 1000**power:.4g} {' kMGTP'[power].strip()}{unit}"


def _parse(name: str, text: str) -> float:
    quantity, match = _QUANTITIES[name.rpartition("_")[2]], _FIGURE.fullmatch(text.strip())
    if match and match[2] in quantity.units:
        value = float(match[1]) * quantity.units[match[2]]
        if quantity.least <= value <= quantity.most:
            return value
    raise ConfigError(f"--{name.replace('_', '-')} is {text!r}. Give {quantity.advice}.")
