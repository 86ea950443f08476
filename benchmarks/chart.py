"""Draw each engine's overhead and peak memory as bars."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from results import Results

_PANELS = {"overhead_ms": "Overhead of a step, ms", "peak_mib": "Peak memory of a rank, MiB"}
_OURS, _THEIRS = "#1f6feb", "#afb8c1"


def draw(results: Results, caption: str, path: Path) -> None:
    cases = sorted(results.reports, key=lambda case: (-case.stage, case.engine != "anyzero"))
    rows = [index + (cases[0].stage - case.stage) / 2 for index, case in enumerate(cases)]
    colours = [_OURS if case.engine == "anyzero" else _THEIRS for case in cases]
    figure = Figure(figsize=(8.5, 1.3 + 0.24 * rows[-1]), layout="constrained")
    panels = figure.subplots(1, len(_PANELS), sharey=True)
    for axes, (name, title) in zip(panels, _PANELS.items(), strict=True):
        spreads = [results.spread(case, name) for case in cases]
        medians = [spread.median for spread in spreads]
        errors = [[s.median - s.least for s in spreads], [s.most - s.median for s in spreads]]
        bars = axes.barh(rows, medians, xerr=errors, color=colours, error_kw={"linewidth": 0.7})
        axes.bar_label(bars, [f"{median:,.0f}" for median in medians], padding=3, fontsize=9)
        axes.set_title(title, loc="left", fontsize=10)
        axes.set_xticks([])
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(rows, [f"{case.name}, stage {case.stage}" for case in cases], fontsize=9)
    panels[0].invert_yaxis()
    figure.supxlabel(caption, fontsize=8)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "anyzero"}):
        figure.savefig(path, metadata={"Date": None})
