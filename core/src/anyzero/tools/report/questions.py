"""What the report asks an accelerator. Each answer is plain data, whatever the backend returned."""

from __future__ import annotations

from typing import TYPE_CHECKING

from anyzero.tools.report.schema import CollectivesReport, OpReport

if TYPE_CHECKING:
    from anyzero.hal.accelerator import Accelerator


def ops(accelerator: Accelerator) -> dict[str, OpReport]:
    from anyzero.hal.ops import OpBuilder, builders

    found = {}
    for class_name, generic in vars(builders).items():
        if isinstance(generic, type) and OpBuilder in generic.__bases__:
            builder = accelerator.create_op_builder(class_name) or generic()
            if (reason := builder.incompatibility()) is not None:
                found[builder.name] = OpReport(implementation="reference", reason=str(reason))
            else:
                loaded = f"{_class_name(builder.load())} loaded"
                found[builder.name] = OpReport(implementation="native", reason=loaded)
    return found


def collectives(accelerator: Accelerator) -> CollectivesReport:
    return CollectivesReport(
        library=str(accelerator.communication_backend_name()),
        implementation=_class_name(accelerator.create_collectives()),
    )


def device_names(accelerator: Accelerator) -> list[str]:
    names = [str(accelerator.device_name(index)) for index in range(accelerator.device_count())]
    if not names:
        raise LookupError("its probe counts devices, but its accelerator has none")
    return names


def model(index: int, accelerator: Accelerator) -> str:
    return str(accelerator.device_model(index))


def memory(index: int, accelerator: Accelerator) -> tuple[int, int]:
    return int(accelerator.total_memory(index)), int(accelerator.available_memory(index))


def facts(accelerator: Accelerator) -> dict[str, str]:
    return {str(name): str(fact) for name, fact in accelerator.facts().items()}


def variables(accelerator: Accelerator) -> tuple[list[str], list[str]]:
    """The names, and the prefixes of names, of the environment variables that it reads."""
    names, prefixes = accelerator.visible_devices_envs(), accelerator.export_envs()
    return list(map(str, names)), list(map(str, prefixes))


def _class_name(instance: object) -> str:
    return f"{type(instance).__module__}.{type(instance).__name__}"
