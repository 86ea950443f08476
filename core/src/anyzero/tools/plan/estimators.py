"""DeepSpeed's memory estimators. They print the plan's rows for one stage, in bf16 with AdamW."""

import math
from numbers import Real

from torch import nn

from anyzero.errors import ConfigError
from anyzero.tools.plan.machine import show_size
from anyzero.tools.plan.models import MOST_PARAMETERS, count_parameters, transformer_of
from anyzero.tools.plan.needs import GPU_SIZES, needs_of
from anyzero.tools.plan.setups import Training, fastest_first
from anyzero.tools.plan.survey import table


def estimate_zero2_model_states_mem_needs_all_live(
    model: nn.Module,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    """Print what `model` needs at stage 2. The factor is a margin on each host's memory."""
    _print_stage(2, model, num_gpus_per_node, num_nodes, additional_buffer_factor)


def estimate_zero2_model_states_mem_needs_all_cold(
    total_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    """As the live one, for a transformer of that size."""
    model = transformer_of(_count("total_params", total_params))
    _print_stage(2, model, num_gpus_per_node, num_nodes, additional_buffer_factor)


def estimate_zero3_model_states_mem_needs_all_live(
    model: nn.Module,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    """Print what `model` needs at stage 3. It may be sharded already, and one rank may call it."""
    _print_stage(3, model, num_gpus_per_node, num_nodes, additional_buffer_factor)


def estimate_zero3_model_states_mem_needs_all_cold(
    total_params: float,
    largest_layer_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    """As the live one, for a transformer of that size whose embedding is that layer."""
    total = _count("total_params", total_params)
    model = transformer_of(total, _count("largest_layer_params", largest_layer_params, total))
    _print_stage(3, model, num_gpus_per_node, num_nodes, additional_buffer_factor)


def _print_stage(stage: int, model: nn.Module, per_host: int, hosts: int, margin: float) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if not 0 < margin < math.inf:
        raise ConfigError(f"additional_buffer_factor must be positive, not {margin!r}.")
    ranks = _count("num_gpus_per_node", per_host) * _count("num_nodes", hosts)
    training = Training()
    needs = {
        setup: needs_of(
            model, training.config(setup), training.state_tensors, ranks, sizes=GPU_SIZES
        )
        for setup in fastest_first()
        if setup.stage == stage
    }
    totals = {setup: show_size(each.host * per_host * margin) for setup, each in needs.items()}
    print(f"{count_parameters(model):,} parameters, {training}. Ranks: {hosts} x {per_host}\n")
    print(table(needs, f"Whole host x {margin:g}", totals))


def _count(name: str, value: object, most: int = MOST_PARAMETERS) -> int:
    if not isinstance(value, Real) or not 1 <= float(value) <= most:
        raise ConfigError(f"{name} must be a number from 1 to {most:,}, not {value!r}.")
    return round(float(value))
