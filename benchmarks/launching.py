"""Run one of these scripts on new ranks, which meet over loopback."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import anyzero
from harness import Report

WITHOUT_SHARED_MEMORY = {"ANYZERO_CPU_COLLECTIVES": "gloo"}


def has_deepspeed(python: Path | None) -> bool:
    look = "import importlib.metadata as m; m.version('deepspeed')"
    if python is None or not python.is_file():
        return False
    return subprocess.run([python, "-c", look], capture_output=True).returncode == 0


def run_on_ranks(
    script: str,
    options: Sequence[object],
    ranks: int,
    python: Path = Path(sys.executable),
    variables: Mapping[str, str] | None = None,
    prefix: Sequence[str] = (),
) -> Report:
    """The report that it printed. If there is none, this process exits with the script's error."""
    launcher = [python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {
        "DS_ACCELERATOR": anyzero.get_accelerator().device_type,
        "PATH": f"{python.absolute().parent}{os.pathsep}{os.environ['PATH']}",  # for ninja
        **(variables or {}),
    }
    command = list(map(str, [*launcher, *meeting, Path(__file__).with_name(script), *options]))
    done = subprocess.run([*prefix, *command], env=environment, capture_output=True, text=True)
    lines = [line for line in done.stdout.splitlines() if line.startswith('{"')]
    if not lines:
        sys.exit(f"{script} {' '.join(map(str, options))} failed:\n{done.stderr[-4000:]}")
    print(lines[-1], file=sys.stderr, flush=True)
    report: Report = json.loads(lines[-1])
    return report
