"""Time what anyzero adds to `import torch`. It exits with 1 if a budget is exceeded."""

import argparse
import os
import subprocess
import sys
import time
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table

BASELINE = "import torch"
COMMANDS = {
    BASELINE: ["-c", "import torch"],
    "import torch, anyzero": ["-c", "import torch, anyzero"],
    "get_accelerator()": ["-c", "import anyzero; anyzero.get_accelerator()"],
    "anyzero report": ["-m", "anyzero", "report"],
    "anyzero --help": ["-m", "anyzero", "--help"],
}
BUDGET_SECONDS = {"import torch, anyzero": 0.2, "anyzero report": 1.0}
PROBING_BUDGET = 0.1


def seconds(arguments: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def selection_seconds(backend: str) -> float:
    """Importing and selecting, after torch. A backend chosen by name is the only one loaded."""
    program = (
        "import time, torch; start = time.perf_counter(); import anyzero; "
        "anyzero.get_accelerator(); print(time.perf_counter() - start)"
    )
    environment = os.environ | {"DS_ACCELERATOR": backend}
    return float(subprocess.check_output([sys.executable, "-c", program], env=environment))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    # The commands take turns, so that drift affects all alike. The first round warms the caches.
    _, *timings = [{name: seconds(c) for name, c in COMMANDS.items()} for _ in range(rounds + 1)]
    table = Table("Command", "Median s", "Over import torch", "Budget", box=box.MARKDOWN)
    exceeded = False
    for name in COMMANDS:
        total = median(timing[name] for timing in timings)
        extra = median(timing[name] - timing[BASELINE] for timing in timings)
        budget = BUDGET_SECONDS.get(name)
        exceeded |= budget is not None and extra >= budget
        table.add_row(name, f"{total:.2f}", f"{extra:+.2f}", str(budget or ""))
    Console().print(table)
    probing = median(selection_seconds("") - selection_seconds("cpu") for _ in range(rounds))
    print(f"Selecting among all installed backends, over one: {probing:+.3f} s ({PROBING_BUDGET})")
    return int(exceeded or probing >= PROBING_BUDGET)


if __name__ == "__main__":
    sys.exit(main())
