"""The report as plain lines that survive being pasted."""

from collections.abc import Iterable, Iterator

from anyzero.tools.report.schema import BackendReport, DeviceReport, Report

Row = tuple[str, str]


def as_text(report: Report) -> str:
    sections = [("Selection", _selection(report))]
    sections += [(f"Backend {name}", _backend(entry)) for name, entry in report["backends"].items()]
    for name, missing in report["not_installed"].items():
        rows = [("evidence", missing["evidence"]), ("cure", missing["install"])]
        sections.append((f"Not installed: {name}", iter(rows)))
    sections += [("Machine", _machine(report)), ("Environment", _environment(report))]
    return "\n\n".join(_section(title, rows) for title, rows in sections)


def _section(title: str, rows: Iterable[Row]) -> str:
    rows = list(rows)
    width = max(len(label) for label, _ in rows)
    # Later lines are indented, so that a plugin's text cannot pass for a row of the report.
    indent = "\n" + " " * (width + 4)
    lines = [f"  {label:{width}}  {value}".rstrip().replace("\n", indent) for label, value in rows]
    return "\n".join([title.replace("\n", " "), *lines])


def _selection(report: Report) -> Iterator[Row]:
    selected = report["selected"]
    yield "selected", f"{selected}: {report['selected_because']}" if selected else "none"
    for problem in report["problems"]:
        yield "PROBLEM", problem
    if not report["problems"]:
        yield "training", "can start"


def _backend(entry: BackendReport) -> Iterator[Row]:
    yield "status", f"{entry['status']}: {entry['reason']}"
    yield "from", entry["distribution"]
    if entry["status"] == "available":
        priority = entry["priority"]
        yield "priority", "none: it is chosen only by name" if priority is None else str(priority)
    for device in entry["devices"]:
        yield f"device {device['name']}", _device(device)
    for name, op in entry["ops"].items():
        yield f"op {name}", f"{op['implementation']}: {op['reason']}"
    if collectives := entry["collectives"]:
        yield "collectives", f"{collectives['library']}, through {collectives['implementation']}"
    yield from entry["facts"].items()
    for gap in entry["unknown"]:
        yield "not learnt", gap


def _device(device: DeviceReport) -> str:
    total, available = device["total_memory"], device["available_memory"]
    memory = "memory unknown" if total is None or available is None else _room(available, total)
    return f"{device['model'] or 'model unknown'}, {memory}"


def _machine(report: Report) -> Iterator[Row]:
    for name, version in report["versions"].items():
        yield name, version or "not available"
    if shared := report["shared_memory"]:
        yield "shared memory", f"{_room(shared['available'], shared['total'])} in {shared['path']}"
    else:
        yield "shared memory", "none is mounted"


def _environment(report: Report) -> Iterator[Row]:
    for name, value in report["environment"].items():
        yield name, value or "(empty)"
    if not report["environment"]:
        yield "no variable that matters is set", ""


def _room(available: int, total: int) -> str:
    unit, size = ("GiB", 2**30) if total >= 2**30 else ("MiB", 2**20)
    return f"{available / size:.1f} of {total / size:.1f} {unit} free"
