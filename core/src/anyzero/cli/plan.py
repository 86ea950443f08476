"""`anyzero plan`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from anyzero.cli.terminal import errors_as_messages, show
from anyzero.errors import ConfigError

_MOST = 1 << 20


def _count(about: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(min=1, max=_MOST, metavar="N", help=about)
    return option


def _size(about: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar="SIZE", help=about)
    return option


def plan(
    model: Annotated[
        str,
        typer.Argument(
            help="A parameter count, as 7B or 7e9; or a Hugging Face config.json or its folder."
        ),
    ],
    ranks: Annotated[int | None, _count("In all. Default: this machine's devices.")] = None,
    ranks_per_host: Annotated[int | None, _count("How many share a host.")] = None,
    device_memory: Annotated[str | None, _size("As 80GiB. Default: this machine's.")] = None,
    host_memory: Annotated[str | None, _size("Of each host. Default: this machine's.")] = None,
    nvme_path: Annotated[Path | None, typer.Option(help="A folder to offload to.")] = None,
    nvme_space: Annotated[str | None, _size("On each host. Default: what is free there.")] = None,
    dtype: Annotated[
        str | None, typer.Option(help="bf16, fp16 or fp32. Default: the device's best.")
    ] = None,
    accumulation: Annotated[int, _count("Micro-batches in a step.")] = 1,
    optimizer: Annotated[str, typer.Option(help="AdamW, Adam, Lion, Adagrad or SGD.")] = "AdamW",
    output: Annotated[Path, typer.Option("--output", "-o", help="The config to write.")] = Path(
        "anyzero_config.json"
    ),
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the output if it exists.")
    ] = False,
) -> None:
    """Show what fits in memory, and write the fastest such config. Exit with 1 if nothing fits."""
    from anyzero.tools.plan.machine import describe_machine
    from anyzero.tools.plan.models import model_from
    from anyzero.tools.plan.setups import Training
    from anyzero.tools.plan.survey import Survey

    with errors_as_messages():
        machine = describe_machine(
            ranks, ranks_per_host, device_memory, host_memory, nvme_path, nvme_space
        )
        training = Training.named(dtype or machine.best_dtype, optimizer, accumulation)
        survey = Survey(model_from(model), training, machine)
        show(survey)
        if survey.fastest is None:
            raise typer.Exit(1)
        config = training.config(survey.fastest, machine.nvme_path)
        try:
            with output.open("w" if overwrite else "x", encoding="utf-8") as file:
                file.write(json.dumps(config, indent=2) + "\n")
        except FileExistsError:
            raise ConfigError(
                f"{output} exists, so no config was written. Give --overwrite, or another --output."
            ) from None
    show(f"Wrote {output}. Set its micro-batch size and learning rate.")
