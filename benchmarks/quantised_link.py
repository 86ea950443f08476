"""Time train_step.py over a slow link, without and with ZeRO++'s quantised collectives.

The ranks run on gloo in a network namespace of their own, whose loopback `tc tbf` limits. All their
bytes share that one link. It needs what slow_link.py needs. Options that are not listed here, such
as --steps 3 or --stage 2, go to train_step.py.
"""

import argparse
import json
import sys
from pathlib import Path

from rich.console import Console

from harness import preferred_dtype
from launching import WITHOUT_SHARED_MEMORY, run_on_ranks
from results import markdown_table
from slow_link import in_new_namespace
from slow_link_step import BUCKET

TARGET = 2
QUANTISED = {"zero_quantized_weights": True, "zero_quantized_gradients": True}
QUANTISED |= {"allow_rounded_parameters": True}  # for --stage 1 or 2
CHOICES = {"Exact": {}, "Quantised": QUANTISED, "With LoCo": QUANTISED | {"zeropp_loco_param": {}}}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--megabits", type=int, default=1000)
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default=preferred_dtype())
    parser.add_argument("--ranks", type=int, default=2)
    args, options = parser.parse_known_args()
    limit = f"tc qdisc add dev lo root tbf rate {args.megabits}mbit {' '.join(BUCKET)}"
    prefix = [*in_new_namespace(), "sh", "-c", f'{limit} && exec "$@"', "sh"]
    variables = WITHOUT_SHARED_MEMORY | {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}

    table, reports = markdown_table("Collectives", "Step ms", "Speed-up", "Peak MiB", "Loss"), {}
    for name, zero in CHOICES.items():
        arguments = ["anyzero", f"--dtype={args.dtype}", f"--zero={json.dumps(zero)}", *options]
        reports[name] = report = run_on_ranks(
            "train_step.py", arguments, args.ranks, Path(sys.executable), variables, prefix
        )
        speed_up = reports["Exact"]["step_ms"] / report["step_ms"]
        cells = f"{report['step_ms']:,}", f"{speed_up:.2f}", f"{report['peak_mib']:,}"
        table.add_row(name, *cells, str(report["loss"]))
    link = f"{args.ranks} ranks in {args.dtype} share {args.megabits:,} Mbit/s."
    Console(markup=False, highlight=False, width=200).print(
        f"{link} The target is {TARGET}.", table
    )


if __name__ == "__main__":
    main()
