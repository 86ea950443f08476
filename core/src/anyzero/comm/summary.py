"""What the comms logger has counted, as a table."""

from typing import Any

import torch.distributed as dist

from anyzero.hal.collectives.traffic import Tally, comms_logger

_HEADINGS = {
    "count": "Count",
    "total_latency_ms": "Total (ms)",
    "avg_latency_ms": "Mean (ms)",
    "tput_avg_gbps": "Gbit/s",
    "total_straggler_ms": "Straggler (ms)",
}


def log_summary(show_straggler: bool = False, return_dict: bool = False) -> dict[str, Any] | None:
    """Rank 0 prints its table. With `show_straggler`, every rank must call this."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    mine = dict(comms_logger.tallies)
    everyone = [mine] * ranks
    if show_straggler and ranks > 1:
        dist.all_gather_object(everyone, mine)
    summary: dict[str, dict[int, dict[str, float]]] = {}
    for key, tally in sorted(mine.items()):
        name, nbytes = key
        figures = summary.setdefault(name, {})[nbytes] = _figures(tally, nbytes)
        if show_straggler:
            # The rank that comes last waits least, so its time is that of the transfer alone.
            seconds = [theirs[key].seconds for theirs in everyone if key in theirs]
            figures["total_straggler_ms"] = (max(seconds) - min(seconds)) * 1e3
    if rank == 0:
        _print(summary, show_straggler)
    metadata = {"rank": rank, "world_size": ranks}
    return {"summary": summary, "metadata": metadata} if return_dict else None


def reset_log() -> None:
    comms_logger.tallies.clear()


def _figures(tally: Tally, nbytes: int) -> dict[str, float]:
    return {
        "count": tally.count,
        "total_latency_ms": tally.seconds * 1e3,
        "avg_latency_ms": tally.seconds * 1e3 / tally.count,
        "tput_avg_gbps": 8e-9 * nbytes * tally.count / tally.seconds if tally.seconds else 0.0,
    }


def _print(summary: dict[str, dict[int, dict[str, float]]], show_straggler: bool) -> None:
    headings = list(_HEADINGS.values())[: None if show_straggler else -1]
    rows = [["Call", "Bytes", *headings]]
    for name, sizes in summary.items():
        for nbytes, figures in sizes.items():
            count, *rest = figures.values()
            rows.append([name, f"{nbytes:,}", str(count), *(f"{value:.3f}" for value in rest)])
    width = max(len(row[0]) for row in rows)
    for name, *cells in rows:
        print(name.ljust(width) + "".join(cell.rjust(16) for cell in cells), flush=True)
