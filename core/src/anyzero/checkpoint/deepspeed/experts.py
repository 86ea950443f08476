"""The experts of DeepSpeed's `MoE` layer and of its AutoEP, under the unsplit model's names.

Each rank numbered its own experts from 0. Here each expert's tensors first get the names that
DeepSpeed's files of single experts use, which number them throughout the layer.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from anyzero.checkpoint.deepspeed.files import ModelRank, config_of
from anyzero.checkpoint.deepspeed.options import ExpertLayout
from anyzero.checkpoint.deepspeed.partitions import Trained
from anyzero.checkpoint.deepspeed.tensors import (
    Block,
    Saved,
    Scattered,
    Values,
    numel,
    rearranged,
    strides_of,
)
from anyzero.errors import CheckpointError

_LIST = "deepspeed_moe.experts.deepspeed_experts."
_STACKED = ("w1", "w2", "w3")


class Experts:
    """The layers of experts that one model rank had."""

    def __init__(self, rank: ModelRank) -> None:
        model = rank.models[0]
        self.tensors: dict[str, Any] = {n: v for file in rank.experts for n, v in file.items()}
        """Those of the files of single experts, which stage 3 does not write."""
        self._config = config_of(model).get("expert_parallel", {})
        self._stacked: dict[str, int] = {}
        """The number of experts in each of AutoEP's layers, by the prefix of its names."""
        for layer in model.get("ds_autoep_layers") or model.get("autoep_layers") or ():
            _require_consecutive(layer)
            self._stacked[layer["expert_key_prefix"].removesuffix("experts")] = layer["num_experts"]
        self._listed: dict[str, dict[int, list[str]]] = {}
        """For each `MoE` layer and each of its experts, the names within that expert."""
        for name in self.tensors:
            if parts := _listed_parts(name):
                self._listed.setdefault(parts[0], {}).setdefault(parts[1], []).append(parts[2])
        expected = sum(model.get("num_experts") or ())
        if not any("fp32_flat_groups" in z for z in rank.zero) and len(rank.experts) != expected:
            raise CheckpointError(
                f"The model had {expected} experts, but there are {len(rank.experts)} files like "
                "layer_0_expert_0_mp_rank_00_model_states.pt. Some are missing, or are left from "
                "another save."
            )

    def has(self, name: str) -> bool:
        """Whether it is an expert's tensor, by the name that a rank gave it."""
        return bool(_listed_parts(name)) or self._stacked_prefix(name) is not None

    def without_second_names(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """AutoEP's block may have its router twice: also under the name that the model gave it."""
        router = self._config.get("router_pattern") or "gate"
        twice = tuple(f"{prefix}{router}." for prefix in self._stacked if router != "router")
        return {name: value for name, value in state.items() if not name.startswith(twice)}

    def require_every_rank(self, trained: Collection[str]) -> None:
        """Stage 0 does not say how many expert ranks it had, but all their experts were trained."""
        for prefix, experts in self._listed.items():
            seen = {
                number
                for number, names in experts.items()
                if any(f"{prefix}{_LIST}{number}.{name}" in trained for name in names)
            }
            if seen and (absent := experts.keys() - seen):
                raise CheckpointError(
                    f"No optimizer has {prefix}{_LIST}{min(absent)}, so a file like "
                    "expp_rank_1_mp_rank_00_optim_states.pt is missing."
                )

    def of_rank(self, beside: str, rank: int, ranks: int) -> dict[str, Values]:
        """An expert rank's own experts, as it named them, if `beside` is their layer's router."""
        if (prefix := beside.removesuffix("deepspeed_moe.gate.wg.weight")) in self._listed:
            count = len(experts := self._listed[prefix]) // ranks
            return {
                f"{prefix}{_LIST}{local}.{name}": Scattered.of(tensor)
                for local, number in enumerate(range(rank * count, (rank + 1) * count))
                for name in experts[number]
                if hasattr(tensor := self.tensors[f"{prefix}{_LIST}{number}.{name}"], "shape")
            }
        if (prefix := beside.removesuffix("router.gate.weight")) not in self._stacked:
            return {}
        count, own = self._stacked[prefix] // ranks, {}
        for name in (f"{prefix}experts.{weight}" for weight in _STACKED):
            each = [self.tensors[f"{name}.{n}"] for n in range(rank * count, (rank + 1) * count)]
            own[name] = Scattered([count, *each[0].shape], [one.reshape(-1) for one in each])
        return dict(own)

    def numbered(self, trained: Trained) -> Iterator[tuple[str, Saved]]:
        """A rank's parameter, as the parts of single experts. Any other stays as it is."""
        name, saved, rank, ranks = trained
        if parts := _listed_parts(name):
            prefix, local, rest = parts
            number = rank * (len(self._listed[prefix]) // ranks) + local
            yield f"{prefix}{_LIST}{number}.{rest}", saved
        elif (layer := self._stacked_prefix(name)) is not None:
            count, *shape = saved.weights.shape
            if count * ranks != self._stacked[layer] or not numel(saved.weights):
                raise ValueError(f"{ranks} ranks cannot each have {count} experts of {name}")
            for local in range(count):
                offset = local * numel(saved.weights) // count
                block = Block([0] * len(shape), shape, 0, offset, strides_of(shape))
                yield f"{name}.{rank * count + local}", rearranged([saved], shape, [block])
        elif rank == 0:
            yield name, saved

    def as_the_model_has_them(
        self, saved: Mapping[str, Saved], layout: ExpertLayout
    ) -> dict[str, Saved]:
        """Undo AutoEP, which replaces a model's whole block with one of its own."""
        result = dict(saved)
        for prefix, count in self._stacked.items():
            inside = [name for name in result if name.startswith(prefix)]
            block = {name.removeprefix(prefix): result.pop(name) for name in inside}
            own = self._original_experts(block, count, layout) | self._original_rest(block)
            result |= {prefix + name: tensor for name, tensor in own.items()}
        return result

    def _stacked_prefix(self, name: str) -> str | None:
        prefix, found, weight = name.rpartition("experts.")
        return prefix if found and weight in _STACKED and prefix in self._stacked else None

    def _original_experts(
        self, block: dict[str, Saved], count: int, layout: ExpertLayout
    ) -> dict[str, Saved]:
        """It takes them out of `block`. w1 is the gate's projection, w3 goes up, and w2 down."""
        config, is_listed = self._config, layout == ExpertLayout.listed
        names = [
            config.get("expert_w1") or ("gate_proj" if is_listed else "gate_up_proj"),
            config.get("expert_w2") or "down_proj",
            config.get("expert_w3", "up_proj" if is_listed else None),
        ]
        w1, w2, w3 = ([block.pop(f"experts.{w}.{n}") for n in range(count)] for w in _STACKED)
        if names[2]:
            sources = {names[0]: [w1], names[1]: [w2], names[2]: [w3]}
        else:
            sources = {names[0]: [w1, w3], names[1]: [w2]}
        module = config.get("expert_pattern") or "experts"
        if is_listed:
            return {
                f"{module}.{number}.{name}.weight": _fused([each[number] for each in fused])
                for number in range(count)
                for name, fused in sources.items()
            }
        is_transposed = layout == ExpertLayout.transposed
        return {
            f"{module}.{name}": _stacked(list(map(_fused, zip(*fused, strict=True))), is_transposed)
            for name, fused in sources.items()
        }

    def _original_rest(self, block: Mapping[str, Saved]) -> dict[str, Saved]:
        config, router = self._config, self._config.get("router_pattern") or "gate"
        # Of DeepSpeed's presets only Qwen's have a gate for the shared expert.
        is_qwen = "shared_experts_gate.weight" in block
        shared = config.get("shared_experts_pattern") or f"shared_expert{'' if is_qwen else 's'}"
        gate = config.get("shared_experts_gate_pattern") or "shared_expert_gate"
        renamed = {"router": router, "shared_experts": shared, "shared_experts_gate": gate}
        original = {}
        for name, tensor in block.items():
            module, _, rest = name.partition(".")
            if module in renamed:
                rest = rest.removeprefix("gate.") if module == "router" else rest
                original[f"{renamed[module]}.{rest}"] = tensor
            else:
                original[name] = tensor
        return original


def as_first_expert(name: str) -> str:
    """The name of the same tensor in expert 0, which the first rank had under that name too."""
    parts = _listed_parts(name)
    return f"{parts[0]}{_LIST}0.{parts[2]}" if parts else name


def _listed_parts(name: str) -> tuple[str, int, str] | None:
    """For a tensor of an `MoE` layer's expert: the layer's prefix, the number, and the rest."""
    prefix, found, inside = name.partition(_LIST)
    match = re.fullmatch(r"(\d+)\.(.+)", inside) if found else None
    return (prefix, int(match[1]), match[2]) if match else None


def _require_consecutive(layer: Mapping[str, Any]) -> None:
    ranks = (layer.get("expert_placement") or {}).get("ranks", ())
    numbers = [n for rank in sorted(ranks, key=lambda r: r["rank"]) for n in rank["experts"]]
    if numbers != list(range(len(numbers))):
        raise CheckpointError(
            f"The ranks did not hold the experts of {layer['module_path']} in their order, which "
            "cannot be imported."
        )


def _fused(matrices: Any) -> Saved:
    """The rows of one matrix, and then those of the next."""
    rows, columns = shape = matrices[0].weights.shape
    blocks = [Block([i * rows, 0], shape, i, 0, [columns, 1]) for i in range(len(matrices))]
    return rearranged(matrices, [len(matrices) * rows, columns], blocks)


def _stacked(matrices: list[Saved], is_transposed: bool) -> Saved:
    rows, columns = matrices[0].weights.shape
    shape, strides = [rows, columns], [columns, 1]
    if is_transposed:
        shape, strides = shape[::-1], strides[::-1]
    blocks = [Block([i, 0, 0], [1, *shape], i, 0, [0, *strides]) for i in range(len(matrices))]
    return rearranged(matrices, [len(matrices), *shape], blocks)
