"""`anyzero launch`, which has the flags of the `deepspeed` command."""

from dataclasses import fields
from typing import Annotated, Any

import typer

from anyzero.cli.terminal import errors_as_messages, new_app
from anyzero.cli.tune import tune_launch
from anyzero.tools.launch.job import MAX_SLOTS, SAVE_TIMEOUT

CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def _flag(names: str, help: str = "", **settings: Any) -> Any:
    """Those with no help are accepted for the sake of existing scripts."""
    return typer.Option(*names.split(), help=help, hidden=not help, show_default=False, **settings)


def launch(
    context: typer.Context,
    script: Annotated[str, typer.Argument(help="The training script.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed on as they are.")] = None,
    hostfile: Annotated[
        str | None, _flag("--hostfile -H", "Lines of `HOST slots=COUNT`. Default: /job/hostfile.")
    ] = None,
    include: Annotated[str, _flag("--include -i", "Use only these, as in a@b:0,2.")] = "",
    exclude: Annotated[str, _flag("--exclude -e", "Use all hosts and slots but these.")] = "",
    num_nodes: Annotated[int, _flag("--num_nodes", "Use the first so many hosts.")] = -1,
    num_gpus: Annotated[
        int, _flag("--num_gpus --num_gpu --num_accelerators", "Ranks a host.", max=MAX_SLOTS)
    ] = -1,
    master_addr: Annotated[str, _flag("--master_addr", "The first host's address.")] = "",
    master_port: Annotated[
        int, _flag("--master_port", "Where ranks meet. Default: 29500.", min=1, max=65535)
    ] = 29500,
    max_restarts: Annotated[
        int,
        _flag("--max_restarts", "Restarts in a row after failures. Default: 0; elastic: 3.", min=0),
    ] = 0,
    elastic_training: Annotated[
        bool, _flag("--elastic_training", "Go on without lost hosts, and take them back.")
    ] = False,
    min_elastic_nodes: Annotated[
        int, _flag("--min_elastic_nodes", "The fewest hosts to run on. Default: 1.")
    ] = -1,
    max_elastic_nodes: Annotated[
        int, _flag("--max_elastic_nodes", "The most hosts to run on. The rest are spares.")
    ] = -1,
    elastic_node_counts: Annotated[
        str, _flag("--elastic_node_counts", "Run only on these numbers of hosts, as in 2,4,8.")
    ] = "",
    host_timeout: Annotated[
        float | None,
        _flag("--host_timeout", "Seconds until a silent host is lost. Default: 120; elastic: 15."),
    ] = None,
    hang_timeout: Annotated[
        float | None,
        _flag("--hang_timeout", "Seconds until a rank that hangs is killed. Also names slow ones."),
    ] = None,
    save_timeout: Annotated[
        float, _flag("--save_timeout", "Seconds to save after SIGTERM or SIGUSR1. Default: 300.")
    ] = SAVE_TIMEOUT,
    module: Annotated[bool, _flag("--module", "SCRIPT is a module, as for python -m.")] = False,
    no_python: Annotated[bool, _flag("--no_python", "SCRIPT is a program.")] = False,
    no_local_rank: Annotated[bool, _flag("--no_local_rank", "Do not pass --local_rank.")] = False,
    no_ssh: Annotated[bool, _flag("--no_ssh", "Start only this host's workers.")] = False,
    node_rank: Annotated[int, _flag("--node_rank", "With --no_ssh, this host's place.")] = -1,
    force_multi: Annotated[bool, _flag("--force_multi", "Use ssh even for one host.")] = False,
    ssh_port: Annotated[int | None, _flag("--ssh_port", "sshd's port.", min=1, max=65535)] = None,
    launcher: Annotated[str, _flag("--launcher")] = "ssh",
    launcher_args: Annotated[str, _flag("--launcher_args", "Options for ssh.")] = "",
    venv_script: Annotated[
        str | None, _flag("--venv_script", "A script to source on the hosts that ssh reaches.")
    ] = None,
    bind_cores_to_rank: Annotated[
        bool, _flag("--bind_cores_to_rank", "Give each rank cores of its own.")
    ] = False,
    bind_core_list: Annotated[
        str | None, _flag("--bind_core_list", "The CPUs to divide, as in 1,3-5.")
    ] = None,
    enable_each_rank_log: Annotated[
        str | None, _flag("--enable_each_rank_log", "A folder for each rank's output.")
    ] = None,
    quiet: Annotated[bool, _flag("--quiet -q", "Report only failures.")] = False,
    log_level: Annotated[str, _flag("--log_level")] = "info",
    no_ssh_check: Annotated[bool, _flag("--no_ssh_check")] = False,
    save_pid: Annotated[
        bool, _flag("--save_pid", "Keep /tmp/PID.deepspeed while it runs.")
    ] = False,
    autotuning: Annotated[
        str, _flag("--autotuning", "`tune` finds the fastest config, and `run` then runs it.")
    ] = "",
) -> None:
    """Run a script on every device of this host, or of the hosts in a hostfile."""
    given = locals()
    with errors_as_messages():
        if autotuning:
            tune_launch(context, autotuning)
            return
        from anyzero.tools.launch.request import LaunchRequest

        flags = {field.name: given[field.name] for field in fields(LaunchRequest)}
        source = context.get_parameter_source("max_restarts")
        if source and source.name == "DEFAULT":  # an elastic job has a default of its own
            flags["max_restarts"] = None
        status = LaunchRequest(**flags).run()
    raise typer.Exit(status)


def main(args: list[str] | None = None) -> None:
    """The command on its own, under whichever name it was started."""
    app = new_app("launch")
    app.command(context_settings=CONTEXT_SETTINGS | {"help_option_names": ["-h", "--help"]})(launch)
    app(args)
