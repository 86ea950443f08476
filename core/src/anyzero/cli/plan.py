"""`anyzero plan`."""

import json
from dataclasses import replace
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
    sequence_length: Annotated[int | None, _count("In tokens. It adds activations.")] = None,
    micro_batch: Annotated[int | None, _count("Sequences on each rank. Default: 1.")] = None,
    recompute: Annotated[
        bool, typer.Option("--recompute", help="Each block is an activation checkpoint.")
    ] = False,
    lora: Annotated[int | None, _count("Train only LoRA adapters of this rank.")] = None,
    qlora: Annotated[int | None, _count("As --lora, on a 4-bit base.")] = None,
    lora_targets: Annotated[
        str | None, typer.Option(help="As q_proj,v_proj. Default: all-linear.")
    ] = None,
    trainer: Annotated[
        bool, typer.Option("--trainer", help="Write the config for transformers' Trainer.")
    ] = False,
) -> None:
    """Show what fits in memory, and write the fastest such config. Exit with 1 if nothing fits."""
    if (micro_batch or recompute) and not sequence_length:
        raise typer.BadParameter("--micro-batch and --recompute need --sequence-length.")
    if lora and qlora:
        raise typer.BadParameter("Give --lora or --qlora, not both.")
    if lora_targets and not (lora or qlora):
        raise typer.BadParameter("--lora-targets needs --lora or --qlora.")

    from anyzero.tools.plan.activations import Batch
    from anyzero.tools.plan.adapters import Lora
    from anyzero.tools.plan.machine import describe_machine
    from anyzero.tools.plan.models import model_from
    from anyzero.tools.plan.setups import Training
    from anyzero.tools.plan.survey import Survey

    with errors_as_messages():
        machine = describe_machine(
            ranks, ranks_per_host, device_memory, host_memory, nvme_path, nvme_space
        )
        training = Training.named(dtype or machine.best_dtype, optimizer, accumulation)
        if sequence_length:
            training = replace(training, batch=Batch(micro_batch or 1, sequence_length, recompute))
        if rank := lora or qlora:
            training = replace(training, lora=Lora(rank, lora_targets or "all-linear", bool(qlora)))
        survey = Survey(model_from(model), training, machine)
        show(survey)
        if survey.fastest is None:
            raise typer.Exit(1)
        config = (training.trainer_config if trainer else training.config)(
            survey.fastest, machine.nvme_path
        )
        try:
            with output.open("w" if overwrite else "x", encoding="utf-8") as file:
                file.write(json.dumps(config, indent=2) + "\n")
        except FileExistsError:
            raise ConfigError(
                f"{output} exists, so no config was written. Give --overwrite, or another --output."
            ) from None
    if trainer:
        left = "Give TrainingArguments the dtype, micro-batch and accumulation that were planned."
    else:
        left = f"Set its {'' if training.batch else 'micro-batch size and '}learning rate."
    also = " Switch on the model's gradient checkpointing." if recompute else ""
    show(f"Wrote {output}. {left}{also}")
