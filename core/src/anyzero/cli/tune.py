"""`anyzero tune`, and the launcher's `--autotuning`."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from anyzero._text import printable
from anyzero.cli.terminal import errors_as_messages, plain_console, show
from anyzero.errors import LaunchError

CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def tune(
    command: Annotated[
        list[str], typer.Argument(help="What starts the job, as `anyzero launch train.py ...`.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Default: autotuning_results/ds_config_optimal.json."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the --output if it exists.")
    ] = False,
    memory_limit: Annotated[
        str | None, typer.Option(metavar="SIZE", help="For a rank. Default: 90% of its device.")
    ] = None,
    nvme_path: Annotated[Path | None, typer.Option(help="A folder to try offloading to.")] = None,
    keep: Annotated[
        str, typer.Option(help="Any of stage,offload,micro-batch,recomputation,mesh to leave be.")
    ] = "",
    trials: Annotated[int | None, typer.Option(min=1, help="The most to run. Default: 50.")] = None,
    timeout: Annotated[
        float | None,
        typer.Option(
            min=1, metavar="SECONDS", help="A trial with no progress for so long has hung."
        ),
    ] = None,
    exhaustive: Annotated[bool, typer.Option("--exhaustive", help="Try every candidate.")] = False,
    cluster: Annotated[
        Path | None, typer.Option(metavar="FILE", help="From `anyzero bench`, for the estimates.")
    ] = None,
    run: Annotated[bool, typer.Option("--run", help="Then run the job with the result.")] = False,
) -> None:
    """Find a job's fastest config by short trials, and write it. Exit with 1 if nothing fits."""
    from anyzero.tools.tune.tuner import Tuner, TuneRequest

    kept = [name.strip() for name in keep.split(",") if name.strip()]
    request = TuneRequest(
        command,
        output,
        overwrite,
        memory_limit,
        nvme_path,
        kept,
        trials,
        timeout,
        exhaustive,
        cluster,
    )
    console = plain_console()
    try:
        with errors_as_messages(), _stopping_on_signals(), console.status("") as status:
            job = Tuner(
                request,
                lambda text: console.print(printable(text)),
                lambda text: status.update(text),
            ).tune()
    except _Stopped as stop:
        show("Stopped. No config was written.", stderr=True)
        raise typer.Exit(128 + stop.args[0]) from None
    if job is None:
        raise typer.Exit(1)
    if run:
        _become(job.command, job.variables)


def tune_launch(context: typer.Context, mode: str) -> None:
    """For `anyzero launch --autotuning MODE`: tune that same command, without the flag."""
    if mode not in ("tune", "run"):
        raise LaunchError(f"--autotuning is tune or run, not {mode!r}.")
    given = context.params
    if given["no_ssh"]:
        raise LaunchError(
            "With --no_ssh, each host would choose its own trials. Leave it out, or put "
            "`anyzero tune` before a command that starts every host, such as srun."
        )
    launcher = [sys.executable, "-m", "anyzero", "launch", *_flags_given(context)]
    tune([*launcher, given["script"], *(given["arguments"] or ())], run=mode == "run")


class _Stopped(BaseException):
    """A signal, as an exception that has its number. It stops the trial on its way out."""


@contextmanager
def _stopping_on_signals() -> Iterator[None]:
    from anyzero.tools.launch.process import keeping_handlers

    def stop(number: int, frame: object) -> None:
        raise _Stopped(number)

    with keeping_handlers() as before:
        for number, handler in before.items():
            if (number, handler) != (signal.SIGHUP, signal.SIG_IGN):  # under nohup
                signal.signal(number, stop)
        yield


def _flags_given(context: typer.Context) -> Iterator[str]:
    parameter: Any
    for parameter in context.command.params:
        flag, value = parameter.opts[0], context.params.get(parameter.name)
        if flag.startswith("-") and flag != "--autotuning" and value != parameter.default:
            yield flag if parameter.is_flag else f"{flag}={value}"


def _become(command: list[str], variables: dict[str, str]) -> NoReturn:
    """The job takes this process over, so its signals and exit status need no passing on."""
    sys.stdout.flush()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvpe(command[0], command, os.environ | variables)
