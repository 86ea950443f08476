"""Time a step over a slow link, to see how well its bytes overlap with its compute.

The ranks run on gloo in a network namespace of their own, whose loopback `tc tbf` limits. All their
bytes share that one link. Its rate is such that anyzero's bytes take as long as its step does
without the limit, so that a step takes 1 times that with perfect overlap, and 2 with none. The
other engines then get the same link.

It needs Linux, util-linux and iproute2, and either root or user namespaces. Options that are not
listed here, such as --steps 5, go to slow_link_step.py.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from rich.console import Console

from harness import Report, preferred_dtype
from launching import WITHOUT_SHARED_MEMORY, has_deepspeed, run_on_ranks
from results import NAMES, markdown_table
from slow_link_step import network_namespace

TARGET = 1.3
PEERS = ["deepspeed", "fsdp2"]


def in_new_namespace() -> list[str]:
    """What to put before a command. This process exits with the reason if that cannot work."""
    os.environ["PATH"] += f"{os.pathsep}/usr/sbin{os.pathsep}/sbin"
    if missing := [tool for tool in ("unshare", "ip", "tc") if not shutil.which(tool)]:
        sys.exit(f"Cannot find {' or '.join(missing)}. Install util-linux and iproute2.")
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    prefix = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    limit = "tc qdisc add dev lo root tbf rate 1gbit burst 1mb latency 1s".split()
    if (trial := subprocess.run([*prefix, *limit], capture_output=True, text=True)).returncode:
        sys.exit(f"Cannot make a network namespace with a limited link:\n{trial.stderr}")
    return prefix


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--deepspeed-python", type=Path, help="a Python that has DeepSpeed")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default=preferred_dtype())
    parser.add_argument("--ranks", type=int, default=2)
    args, options = parser.parse_known_args()
    prefix, console = in_new_namespace(), Console(markup=False, highlight=False, width=200)
    options = [f"--dtype={args.dtype}", f"--outer-namespace={network_namespace()}", *options]
    variables = WITHOUT_SHARED_MEMORY | {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}

    def run(engine: str, *more: str) -> Report:
        python = args.deepspeed_python if engine == "deepspeed" else Path(sys.executable)
        arguments = [engine, *options, *more]
        return run_on_ranks("slow_link_step.py", arguments, args.ranks, python, variables, prefix)

    peers = list(args.peers)
    if "deepspeed" in peers and not has_deepspeed(args.deepspeed_python):
        peers.remove("deepspeed")
        console.print("DeepSpeed is left out: --deepspeed-python names no Python that has it.")
    ours = run("anyzero")
    reports = [ours, *(run(peer, f"--megabits={ours['megabits']}") for peer in peers)]

    figures = {
        "step_mib": "MiB sent",
        "bytes_ms": "Bytes alone ms",
        "free_ms": "Step ms, no limit",
        "limited_ms": "Step ms",
    }
    table = markdown_table("Engine", *figures.values(), "Step / anyzero's with no limit")
    for report in reports:
        cells = (f"{report[figure]:,.0f}" for figure in figures)
        ratio = report["limited_ms"] / ours["free_ms"]
        table.add_row(NAMES[report["engine"]], *cells, f"{ratio:.2f}")
    link = f"{args.ranks} ranks in {args.dtype} share {ours['megabits']:,.0f} Mbit/s."
    console.print(f"{link} anyzero's target is {TARGET}.", table)


if __name__ == "__main__":
    main()
