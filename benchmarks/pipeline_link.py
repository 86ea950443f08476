"""Compare a pipeline with stage 3, on the same model and batch, between two hosts on a slow link.

The hosts are two network namespaces, each with one rank. A veth pair joins them, and `tc tbf`
limits it in each direction. Stage 3 runs the pipeline's micro-batches, and then again with one
large micro-batch on each rank, which takes more memory and sends less. The exit status is 1 if the
losses differ.

It needs Linux, util-linux and iproute2, and either root or user namespaces. Options that are not
listed here, such as --width 128, go to pipeline_link_step.py.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rich.console import Console

from harness import Report
from launching import WITHOUT_SHARED_MEMORY
from results import markdown_table
from slow_link import in_new_namespace
from slow_link_step import BUCKET

ADDRESSES, INTERFACE, PORT = ["10.77.0.1", "10.77.0.2"], "eth0", 29500
LOSS_TOLERANCE = 1e-3


@contextmanager
def two_hosts(megabits: float) -> Iterator[list[list[str]]]:
    """For each, what to put before a command. A namespace lasts until its holder's input ends."""
    hold = ["sh", "-c", "echo ready && exec cat"]
    with ExitStack() as holders:

        def new_host(prefix: list[str]) -> tuple[int, list[str]]:
            holder = subprocess.Popen(prefix + hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            holders.enter_context(holder)
            if not (holder.stdout and holder.stdout.readline()):
                sys.exit("Cannot make a network namespace.")
            as_root = ["--user", "--preserve-credentials"] if os.geteuid() else []
            return holder.pid, ["nsenter", f"--target={holder.pid}", "--net", *as_root]

        _, first = new_host(in_new_namespace())
        pid, second = new_host([*first, "unshare", "--net"])
        pair = f"ip link add name {INTERFACE} type veth peer name {INTERFACE} netns {pid}"
        subprocess.run(first + pair.split(), check=True)
        for host, address in zip((first, second), ADDRESSES, strict=True):
            for command in (
                "ip link set lo up",
                f"ip address add {address}/24 dev {INTERFACE}",
                f"ip link set {INTERFACE} up",
                f"tc qdisc add dev {INTERFACE} root tbf rate {megabits:f}mbit {' '.join(BUCKET)}",
            ):
                subprocess.run(host + command.split(), check=True)
        yield [first, second]


def run_on_hosts(hosts: list[list[str]], options: list[str]) -> dict[str, Report]:
    script = [sys.executable, str(Path(__file__).with_name("pipeline_link_step.py")), *options]
    variables = WITHOUT_SHARED_MEMORY | {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": INTERFACE}
    meeting = [f"--nnodes={len(hosts)}", f"--master-addr={ADDRESSES[0]}", f"--master-port={PORT}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", *meeting, "--no-python"]
    with ExitStack() as stack:
        launched = []
        for index, host in enumerate(hosts):
            command = [*host, *launcher, f"--node-rank={index}", *script]
            process = subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE)
            launched.append(stack.enter_context(process))
            stack.callback(process.terminate)
        output = launched[0].communicate()[0].decode()
        if launched[0].returncode or launched[1].wait():
            sys.exit("pipeline_link_step.py failed.")
    reports: dict[str, Report] = json.loads(output.splitlines()[-1])
    return reports


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--megabits", type=float, default=1000, help="each way, in a second")
    args, options = parser.parse_known_args()
    with two_hosts(args.megabits) as hosts:
        reports = run_on_hosts(hosts, [f"--interface={INTERFACE}", *options])

    sharded = reports["stage 3"]
    table = markdown_table("", "MiB on the link", "Step ms", "Speed / stage 3's", "Loss")
    for name, report in reports.items():
        speed = f"{sharded['step_ms'] / report['step_ms']:.2f}"
        figures = f"{report['step_mib']:,.1f}", f"{report['step_ms']:,.0f}"
        table.add_row(name, *figures, speed, str(report["loss"]))
    console = Console(markup=False, highlight=False, width=200)
    console.print(f"Two hosts on a link of {args.megabits:,.0f} Mbit/s, in fp32.", table)
    if any(abs(each["loss"] / sharded["loss"] - 1) > LOSS_TOLERANCE for each in reports.values()):
        sys.exit("The losses differ.")


if __name__ == "__main__":
    main()
