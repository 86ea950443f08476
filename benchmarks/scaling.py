"""How anyzero fares as a job grows. Each case prints a line of JSON.

size     From a tenth of the parameters to all. Target: overhead, memory and set-up at most 11x.
ranks    State on 4 and 8 ranks, over the ZeRO paper's formula. Target: within 5%.
time     Memory over 1,000 steps of a small model. Target: flat after the tenth.
crowded  Eight ranks on these cores, shared memory over gloo. Target: at most 1.5.
"""

import argparse
import json
from statistics import median

from harness import Report
from launching import WITHOUT_SHARED_MEMORY, run_on_ranks

A_TENTH = ["--width=256", "--layers=7"]


def size(repeats: int) -> Report:
    rounds = [
        [run_on_ranks("train_step.py", ["anyzero", *model], 2) for model in (A_TENTH, [])]
        for _ in range(repeats)
    ]
    return {
        figure: round(median(large[figure] / small[figure] for small, large in rounds), 1)
        for figure in ("parameters", "overhead_ms", "peak_mib", "setup_ms")
    }


def ranks(repeats: int) -> Report:
    return {f"{count} ranks": run_on_ranks("state_memory.py", [], count) for count in (4, 8)}


def time(repeats: int) -> Report:
    return run_on_ranks("long_run.py", [], 2)


def crowded(repeats: int) -> Report:
    def step_ms(variables: dict[str, str]) -> float:
        options = ["anyzero", *A_TENTH, "--steps=5"]
        return float(run_on_ranks("train_step.py", options, 8, variables=variables)["step_ms"])

    ratios = [step_ms({}) / step_ms(WITHOUT_SHARED_MEMORY) for _ in range(repeats)]
    return {"step_ms": round(median(ratios), 2)}


CASES = {case.__name__: case for case in (size, ranks, time, crowded)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3, help="of the cases that are timed")
    args = parser.parse_args()
    for name in args.cases:
        print(json.dumps({"case": name} | CASES[name](args.repeats)), flush=True)
