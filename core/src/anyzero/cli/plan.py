"""`anyzero plan`."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from anyzero.cli.terminal import errors_as_messages, show
from anyzero.errors import ConfigError

if TYPE_CHECKING:
    from anyzero.tools.plan.machine import Machine
    from anyzero.tools.plan.measured import Measured
    from anyzero.tools.plan.setups import Training

_MOST = 1 << 20
_SIZES = "pp dp sp tp ep stage hpz schedule stages_per_rank".split()
_FIGURES = (
    "device_speed memory_bandwidth link_bandwidth link_latency network_bandwidth network_latency"
).split()
_OF_DRAWING = "draw pp schedule stages_per_rank accumulation".split()


def _count(about: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(min=1, max=_MOST, metavar="N", help=about)
    return option


def _size(about: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar="SIZE", help=about)
    return option


def _figure(unit: str, about: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar=unit, help=about)
    return option


def plan(
    context: typer.Context,
    model: Annotated[
        str | None,
        typer.Argument(
            help="A parameter count, as 7B or 7e9; or a Hugging Face config.json or its folder."
        ),
    ] = None,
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
    optimizer: Annotated[
        str, typer.Option(help="AdamW, Adam, Lion, Adagrad, SGD, or a 1-bit one, as OneBitAdam.")
    ] = "AdamW",
    narrow_masters: Annotated[
        bool, typer.Option("--narrow-masters", help="Keep no fp32 master weights.")
    ] = False,
    state_dtype: Annotated[str, typer.Option(help="The optimizer's: fp32, bf16 or fp8.")] = "fp32",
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
    base_format: Annotated[
        str | None, typer.Option(help="With --lora, quantise the frozen weights: as int8 or int4.")
    ] = None,
    quantised_gathers: Annotated[
        bool, typer.Option("--quantised-gathers", help="Gather weights in 8 bits.")
    ] = False,
    quantised_reductions: Annotated[
        bool, typer.Option("--quantised-reductions", help="Send gradients in 4 bits.")
    ] = False,
    loco: Annotated[
        bool, typer.Option("--loco", help="Feed those gradients' rounding errors back.")
    ] = False,
    trainer: Annotated[
        bool, typer.Option("--trainer", help="Write the config for transformers' Trainer.")
    ] = False,
    global_batch: Annotated[
        int | None, _count("Sequences in a step. With it, the plan chooses the mesh.")
    ] = None,
    dp: Annotated[int | None, _count("Fix the number of data replicas.")] = None,
    tp: Annotated[int | None, _count("Fix the tensor-parallel size.")] = None,
    sp: Annotated[int | None, _count("Fix the sequence-parallel size.")] = None,
    ep: Annotated[int | None, _count("Fix the expert-parallel size.")] = None,
    pp: Annotated[int | None, _count("Fix the pipeline's ranks. 1 rules it out.")] = None,
    stage: Annotated[
        int | None, typer.Option(min=0, max=3, metavar="N", help="Fix the ZeRO stage.")
    ] = None,
    hpz: Annotated[int | None, _count("Fix the size of stage 3's groups. 1 is none.")] = None,
    schedule: Annotated[
        str | None, typer.Option(help="1f1b, interleaved, zero_bubble or zero_bubble_v.")
    ] = None,
    stages_per_rank: Annotated[int | None, _count("Fix the stages that each rank runs.")] = None,
    device_speed: Annotated[str | None, _figure("SPEED", "Of a rank, as 400TFLOPS.")] = None,
    memory_bandwidth: Annotated[str | None, _figure("RATE", "Of a rank, as 2.5TB/s.")] = None,
    link_bandwidth: Annotated[str | None, _figure("RATE", "Of a rank, within its host.")] = None,
    link_latency: Annotated[str | None, _figure("TIME", "Within a host, as 2us.")] = None,
    network_bandwidth: Annotated[str | None, _figure("RATE", "Of a host, as 200Gbit/s.")] = None,
    network_latency: Annotated[str | None, _figure("TIME", "Between hosts, as 10us.")] = None,
    cluster: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="From `anyzero bench`. Its figures become the defaults."),
    ] = None,
    draw: Annotated[
        bool,
        typer.Option(
            "--draw", help="Draw the pipeline's schedule. With no model, draw that of --pp ranks."
        ),
    ] = False,
) -> None:
    """Show what fits in memory, and write the fastest such config. Exit with 1 if nothing fits.

    With --global-batch and --sequence-length, it also chooses how to split the model.
    """
    given = _options_given(context)
    if model is None:
        _check_options_of_drawing(given)
        with errors_as_messages():
            _draw_alone(schedule, stages_per_rank, given["pp"], given.get("accumulation"))
        return
    _check_options_of_plan(given)

    from anyzero.tools.plan.activations import Batch
    from anyzero.tools.plan.adapters import Lora
    from anyzero.tools.plan.machine import describe_machine
    from anyzero.tools.plan.measured import Measured
    from anyzero.tools.plan.narrow_state import WIDE, NarrowState
    from anyzero.tools.plan.quantised_collectives import QuantisedCollectives
    from anyzero.tools.plan.setups import Training

    with errors_as_messages():
        measured = Measured.read(cluster) if cluster else None
        if measured:
            ranks = ranks or measured.ranks
            ranks_per_host = ranks_per_host or min(ranks, measured.ranks_per_host)
            device_memory = device_memory or (
                str(measured.device_memory) if measured.device_memory else None
            )
            host_memory = host_memory or str(measured.host_memory)
        machine = describe_machine(
            ranks, ranks_per_host, device_memory, host_memory, nvme_path, nvme_space
        )
        training = Training.named(dtype or machine.best_dtype, optimizer, accumulation)
        collectives = QuantisedCollectives(quantised_gathers, quantised_reductions, loco)
        training = replace(training, collectives=collectives)
        if sequence_length:
            training = replace(training, batch=Batch(micro_batch or 1, sequence_length, recompute))
        if rank := lora or qlora:
            adapters = Lora(rank, lora_targets or "all-linear", bool(qlora), base_format)
            training = replace(training, lora=adapters)
        if global_batch and training.is_one_bit:
            raise ConfigError(
                f"{training.optimizer} cannot split a model. Leave out --global-batch."
            )
        narrow = NarrowState.named(narrow_masters, state_dtype, training.dtype)
        if training.is_one_bit and narrow != WIDE:
            raise ConfigError(
                f"{training.optimizer} has no narrow state. "
                "Leave out --narrow-masters and --state-dtype."
            )
        training = replace(training, narrow=narrow)
        if global_batch:
            config, advice = _choose_mesh(model, training, machine, given, measured)
        else:
            config, advice = _choose_tier(model, training, machine, trainer)
        try:
            with output.open("w" if overwrite else "x", encoding="utf-8") as file:
                file.write(json.dumps(config, indent=2) + "\n")
        except FileExistsError:
            raise ConfigError(
                f"{output} exists, so no config was written. Give --overwrite, or another --output."
            ) from None
    show(f"Wrote {output}.{advice}")


def _options_given(context: typer.Context) -> dict[str, Any]:
    sources = {name: context.get_parameter_source(name) for name in context.params}
    given = (name for name, source in sources.items() if source and source.name != "DEFAULT")
    return {name: context.params[name] for name in given}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _check_options_of_drawing(given: Collection[str]) -> None:
    if "draw" not in given:
        raise typer.BadParameter("Give a MODEL to plan for, or --draw and --pp to draw a schedule.")
    if "pp" not in given:
        raise typer.BadParameter("With no MODEL, --draw needs --pp.")
    for name in given:
        if name not in _OF_DRAWING:
            raise typer.BadParameter(f"{_flag(name)} needs a MODEL.")


def _check_options_of_plan(given: Collection[str]) -> None:
    if "sequence_length" not in given and ("micro_batch" in given or "recompute" in given):
        raise typer.BadParameter("--micro-batch and --recompute need --sequence-length.")
    if "lora" in given and "qlora" in given:
        raise typer.BadParameter("Give --lora or --qlora, not both.")
    if "lora_targets" in given and not ("lora" in given or "qlora" in given):
        raise typer.BadParameter("--lora-targets needs --lora or --qlora.")
    if "base_format" in given and "lora" not in given:
        raise typer.BadParameter("--base-format needs --lora.")
    if "loco" in given and "quantised_reductions" not in given:
        raise typer.BadParameter("--loco needs --quantised-reductions.")
    if "global_batch" in given and "sequence_length" not in given:
        raise typer.BadParameter("--global-batch needs --sequence-length.")
    for name in given:
        if name in (*_SIZES, *_FIGURES, "draw") and "global_batch" not in given:
            raise typer.BadParameter(f"{_flag(name)} needs --global-batch and --sequence-length.")
        if name in ("nvme_path", "nvme_space") and "global_batch" in given:
            raise typer.BadParameter(
                f"A mesh is planned without offload. Leave out {_flag(name)} or --global-batch."
            )


def _draw_alone(
    schedule: str | None, stages_per_rank: int | None, ranks: int, micro_batches: int | None
) -> None:
    from anyzero.tools.plan.meshes.drawing import draw
    from anyzero.tools.plan.meshes.strategies import orders_for

    schedule = schedule or ("interleaved" if (stages_per_rank or 1) > 1 else "1f1b")
    show(draw(orders_for(schedule, stages_per_rank)[0], ranks, micro_batches or 2 * ranks))


def _choose_tier(
    model: str, training: "Training", machine: "Machine", for_trainer: bool
) -> tuple[dict[str, Any], str]:
    """Show the survey, and return the config with what is left for the user to do."""
    from anyzero.tools.plan.models import model_from
    from anyzero.tools.plan.survey import Survey

    show(survey := Survey(model_from(model), training, machine))
    if survey.fastest is None:
        raise typer.Exit(1)
    if for_trainer:
        config = training.trainer_config(survey.fastest, machine.nvme_path)
        advice = (
            " Give TrainingArguments the dtype, micro-batch and accumulation that were planned."
        )
    else:
        config = training.config(survey.fastest, machine.nvme_path)
        advice = f" Set its {'' if training.batch else 'micro-batch size and '}learning rate."
    if training.batch and training.batch.recomputes:
        advice += " Switch on the model's gradient checkpointing."
    return config, advice


def _choose_mesh(
    model: str,
    training: "Training",
    machine: "Machine",
    given: Mapping[str, Any],
    measured: "Measured | None",
) -> tuple[dict[str, Any], str]:
    """Show the search, and return the config with what is left for the user to do."""
    from anyzero.tools.plan.meshes.drawing import draw
    from anyzero.tools.plan.meshes.report import instructions, report
    from anyzero.tools.plan.meshes.search import Search
    from anyzero.tools.plan.meshes.strategies import Request
    from anyzero.tools.plan.models import model_from
    from anyzero.tools.plan.speeds import describe_cluster

    fixed = {name: given.get(name) for name in (*_SIZES, "micro_batch", "accumulation")}
    request = Request(given["global_batch"], **fixed, for_trainer="trainer" in given)
    request.check(machine.ranks)
    figures = {name: given.get(name) for name in _FIGURES}
    cluster = describe_cluster(machine, training.dtype, figures, measured)
    search = Search(model_from(model), training, machine, cluster, request)
    show(report(search, best := search.fastest()))
    if best is None:
        raise typer.Exit(1)
    if "draw" in given and best.pp == 1:
        show("\nThe plan has no pipeline, so there is no schedule to draw.")
    elif "draw" in given:
        show(f"\n{draw(best.order, best.pp, best.enough_micro_batches)}")
    show("")
    return best.config(training, request.for_trainer), f"\n{instructions(search, best)}"
