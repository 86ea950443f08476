"""What `anyzero checkpoint inspect` shows. It does not import torch."""

import math
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from anyzero.checkpoint.format.description import description_in
from anyzero.checkpoint.format.folder import read_manifest, require_folder
from anyzero.checkpoint.format.trainer_output import locate, trainer_saves

_ONLY_IF_ANY = ("architecture", "adapters", "trainer_saves", "mesh")


def summarize(path: Path, tag: str | None) -> dict[str, Any]:
    folder = require_folder(*locate(path, tag))
    manifest = read_manifest(folder)
    parameters, description = manifest.parameters, description_in(manifest, folder)
    return {
        "folder": str(folder),
        "trainer_saves": [save.name for save in trainer_saves(path)],
        "architecture": description.architecture,
        "adapters": list(description.adapters),
        **manifest.model_dump(mode="json", include={"saved_at", "saved_by", "stage", "node_local"}),
        "format_version": manifest.version,
        "ranks": len(manifest.ranks),
        "mesh": manifest.mesh,
        **manifest.counters.model_dump(),
        "dropped_gradients": manifest.dropped_gradients,
        "optimizer_state": sorted(
            {key for p in parameters for key in [*p.optimizer.shaped, *p.optimizer.plain]}
        ),
        "has_scheduler": manifest.ranks[0].scheduler is not None,
        "files": len(manifest.files),
        "bytes": sum(map(manifest.file_size, manifest.files)),
        "parameters": [
            {
                "names": p.names,
                "frozen": p.frozen,
                "weights": p.weights and manifest.tensors[p.weights].model_dump(exclude_none=True),
            }
            for p in parameters
        ],
    }


def as_text(summary: dict[str, Any]) -> str:
    parameters = summary["parameters"]
    elements = sum(math.prod(p["weights"]["shape"]) for p in parameters if p["weights"])
    facts = summary | {
        "trainer_saves": ", ".join(summary["trainer_saves"]),
        "adapters": ", ".join(summary["adapters"]),
        "optimizer_state": ", ".join(summary["optimizer_state"]) or "none",
        "bytes": f"{summary['bytes']:,} ({decimal(summary['bytes'])})",
        "parameters": f"{elements:,} in {len(parameters)} tensors",
    }
    lines = [
        f"{key:<18} {value}" for key, value in facts.items() if value or key not in _ONLY_IF_ANY
    ]
    for parameter in parameters:
        weights = parameter["weights"]
        held = f"{weights['dtype']} {weights['shape']}" if weights else "excluded"
        if encoding := weights and weights.get("encoding"):
            held += f", as {encoding['element']} in blocks of {encoding['block_size']}"
        frozen = ", frozen" if parameter["frozen"] else ""
        lines.append(f"  {' = '.join(parameter['names'])}: {held}{frozen}")
    return "\n".join(lines)
