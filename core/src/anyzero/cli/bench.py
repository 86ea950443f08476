"""`anyzero bench`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from anyzero.cli.terminal import errors_as_messages, show


def bench(
    folder: Annotated[
        Path | None, typer.Option(help="Also measure the disk that has this folder, on each host.")
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path(
        "anyzero_cluster.json"
    ),
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the output if it exists.")
    ] = False,
    max_size: Annotated[
        str, typer.Option(metavar="SIZE", help="Of the largest collective and copy.")
    ] = "256MiB",
    file_size: Annotated[
        str, typer.Option(metavar="SIZE", help="What each host writes to the folder.")
    ] = "1GiB",
    seconds: Annotated[
        float, typer.Option(min=0.001, max=3600, help="For each collective at each size.")
    ] = 0.2,
    hostfile: Annotated[
        str | None, typer.Option("--hostfile", "-H", help="As for `anyzero launch`.")
    ] = None,
    num_gpus: Annotated[
        int | None, typer.Option("--num_gpus", min=1, help="Ranks on each host.")
    ] = None,
) -> None:
    """Measure a cluster's devices, collectives and disks, for `anyzero plan --cluster`.

    It starts its own ranks, unless a launcher, srun or mpirun has started it as one of them.
    """
    from anyzero.comm.schedulers import adopt_scheduler_environment
    from anyzero.tools.bench.rank import Bench, BenchRequest
    from anyzero.tools.plan.machine import parse_size

    with errors_as_messages():
        sizes = parse_size(file_size, "--file-size") or 0, parse_size(max_size, "--max-size") or 0
        request = BenchRequest(output, overwrite, folder, *sizes, seconds)
        adopt_scheduler_environment(needs_master=True)
        if "RANK" in os.environ:
            if hostfile is not None or num_gpus:
                raise typer.BadParameter("A launcher has chosen the ranks. Give it those options.")
            Bench(request, show).run()
            return
        request.check_output()
    launcher = {"--hostfile": hostfile, "--num_gpus": num_gpus}
    own = {"--folder": folder, "--output": output, "--max-size": max_size}
    own |= {"--file-size": file_size, "--seconds": str(seconds)}
    command = [sys.executable, "-m", "anyzero", "launch", "--quiet", "--no_local_rank", "--module"]
    command += [f"{flag}={value}" for flag, value in launcher.items() if value is not None]
    command += ["anyzero", "bench", *["--overwrite"] * overwrite]
    command += [f"{flag}={value}" for flag, value in own.items() if value is not None]
    os.execv(sys.executable, command)  # so its signals and its status need no passing on
