"""The reports of several runs of each engine, and tables of them."""

from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from rich import box
from rich.table import Table

from harness import Report

NAMES = {"anyzero": "anyzero", "deepspeed": "DeepSpeed", "fsdp2": "FSDP2", "ddp": "DDP"}
PEERS = [engine for engine in NAMES if engine != "anyzero"]
_FIGURES = {"step_ms": "Step ms", "overhead_ms": "Overhead ms", "peak_mib": "Peak MiB"}
_RATIOS = [("overhead_ms", "deepspeed"), ("overhead_ms", "fsdp2"), ("peak_mib", "deepspeed")]


class Case(NamedTuple):
    engine: str
    stage: int
    on_gloo: bool = False

    @property
    def name(self) -> str:
        return NAMES[self.engine] + " on gloo" * self.on_gloo


class Spread(NamedTuple):
    median: float
    least: float
    most: float

    def __str__(self) -> str:
        return f"{self.median:,.0f} ({self.least:,.0f} to {self.most:,.0f})"


@dataclass(frozen=True)
class Results:
    reports: dict[Case, list[Report]]

    def spread(self, case: Case, figure: str) -> Spread:
        values = [report[figure] for report in self.reports[case]]
        return Spread(median(values), min(values), max(values))

    def table(self) -> Table:
        ratios = [f"{_FIGURES[figure].split()[0]} / {NAMES[peer]}" for figure, peer in _RATIOS]
        table = markdown_table(
            "Engine", "Stage", *_FIGURES.values(), *ratios, "Step / floor", "Loss"
        )
        for case, reports in self.reports.items():
            table.add_row(
                case.name,
                str(case.stage),
                *(str(self.spread(case, figure)) for figure in _FIGURES),
                *(self._ratio(case, figure, peer) for figure, peer in _RATIOS),
                f"{median(map(_over_floor, reports)):.3f}",
                str(reports[0]["loss"]),
            )
        return table

    def _ratio(self, case: Case, figure: str, engine: str) -> str:
        peer = Case(engine, case.stage)
        theirs = self.spread(peer, figure).median if peer in self.reports else 0
        return f"{self.spread(case, figure).median / theirs:.3f}" if theirs > 0 else ""


def _over_floor(report: Report) -> float:
    """By the overhead, whose paired differences leave out the floor's drift."""
    return float(1 + report["overhead_ms"] / max(report["floor_ms"], 1))


def breakdown_table(stages: dict[int, Report]) -> Table:
    table = markdown_table("Stage", *(part.capitalize() for part in next(iter(stages.values()))))
    for stage, parts in stages.items():
        table.add_row(str(stage), *(f"{ms:,.0f}" for ms in parts.values()))
    return table


def markdown_table(first: str, *others: str) -> Table:
    table = Table(first, box=box.MARKDOWN)
    for heading in others:
        table.add_column(heading, justify="right")
    return table
