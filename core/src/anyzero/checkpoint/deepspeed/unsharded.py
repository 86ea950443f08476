"""Find whose optimizer state is whose at stage 0, where DeepSpeed only numbers the parameters.

torch records the names if the optimizer was given them. Otherwise a parameter is recognised by
its master weights, which round to the model's. Training in fp32 has no masters.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from anyzero.checkpoint.deepspeed.files import ModelRank, State
from anyzero.checkpoint.deepspeed.partitions import Trained, plain_state
from anyzero.checkpoint.deepspeed.tensors import Saved, Scattered, Values, are_equal, numel
from anyzero.errors import CheckpointError

Weights = Mapping[str, Values]
"""The parameters that a rank may have had, in the model's order."""

_ADVICE = "Pass --weights-only to import it without the optimizer and the scheduler."


class Unsharded:
    """A model rank's optimizer at stage 0. Each expert rank saved all of its own."""

    stage = 0

    def __init__(self, rank: ModelRank, weights_of: Callable[[int, int], Weights]) -> None:
        """`weights_of` takes an expert rank, and the number of those."""
        self._saved = [state["optimizer"] for state in rank.expert_optimizers or rank.models]
        self._weights_of, first = weights_of, self._saved[0]
        inner = first.get("optimizer_state_dict", first)
        self.groups: list[State] = inner["param_groups"]
        self.shared_state = {k: v for k, v in inner["state"].items() if isinstance(k, str)}
        self.loss_scaler = {"cur_hysteresis": 1, "dynamic": first.get("dynamic_loss_scale")} | first

    def parameters(self) -> Iterator[Trained]:
        for rank, saved in enumerate(self._saved):
            weights = self._weights_of(rank, len(self._saved))
            for index in range(len(self.groups)):
                for name, found in _parameters_of(saved, index, weights):
                    yield Trained(name, found, rank, len(self._saved))


def _parameters_of(saved: State, index: int, weights: Weights) -> Iterator[tuple[str, Saved]]:
    inner = saved.get("optimizer_state_dict", saved)
    group = inner["param_groups"][index]
    states = [inner["state"].get(number, {}) for number in group["params"]]
    if "fp32_groups_flat" in saved:  # the optimizer had one flat tensor for the group
        flat, state, offset = saved["fp32_groups_flat"][index], states[0], 0
        keys = [k for k, v in state.items() if isinstance(v, torch.Tensor) and v.dim()]
        for name in _recognised(flat, weights, index):
            shape = weights[name].shape
            shaped = {key: Scattered(shape, [state[key]], offset) for key in keys}
            master: Values = Scattered(shape, [flat], offset)
            yield name, Saved(master, index, shaped, plain_state(state, keys, group))
            offset += numel(master)
        return
    masters: Sequence[Values]
    if "fp32_groups" in saved:
        flats = [master.reshape(-1) for master in saved["fp32_groups"][index]]
        names = _recognised(flats, weights, index)
        masters = [Scattered(weights[n].shape, [f]) for n, f in zip(names, flats, strict=True)]
    else:
        names = _recorded_names(group, weights)
        masters = [weights[name] for name in names]
    for name, master, state in zip(names, masters, states, strict=True):
        shaped = {
            key: Scattered.of(value)
            for key, value in state.items()
            if key != "step" and isinstance(value, torch.Tensor) and value.shape == master.shape
        }
        yield name, Saved(master, index, shaped, plain_state(state, list(shaped), group))


def _recorded_names(group: State, weights: Weights) -> list[str]:
    names: list[str] = group.get("param_names", [])
    if len(names) != len(group["params"]):
        raise CheckpointError(
            "This checkpoint is of stage 0 in fp32, so it does not say which parameter each part "
            "of the optimizer's state belongs to. It would if the optimizer had been given "
            f"model.named_parameters(). {_ADVICE}"
        )
    if unknown := next((name for name in names if name not in weights), None):
        raise CheckpointError(
            f"The optimizer has state for {unknown}, but no file has weights of that name. If it "
            f"is a pipeline's tied layer, pass --tied LAYER=KEY. {_ADVICE}"
        )
    return names


def _recognised(
    masters: torch.Tensor | list[torch.Tensor], weights: Weights, group: int
) -> list[str]:
    """The parameters whose masters lie end to end in these.

    Some may have equal values. So they are sought in the model's order, from each end, and both
    searches must find the same.
    """
    flats = masters if isinstance(masters, list) else [masters]
    total = sum(map(len, flats))

    def search(names: Sequence[str], is_backwards: bool) -> list[str] | None:
        found, left = [], total
        for name in names:
            if 0 < (count := numel(weights[name])) <= left:
                offset = left - count if is_backwards else total - left
                if are_equal(Scattered(weights[name].shape, flats, offset), weights[name]):
                    found.append(name)
                    left -= count
        return None if left else found

    forwards, backwards = search(list(weights), False), search(list(weights)[::-1], True)
    if forwards is None or backwards is None:
        raise CheckpointError(
            f"This checkpoint is of stage 0, so it does not name the parameters of the optimizer's "
            f"group {group}, and they are not the model's in its own order. If a pipeline has a "
            f"tied layer, pass --tied LAYER=KEY. {_ADVICE}"
        )
    for one, other in zip(forwards, reversed(backwards), strict=False):
        if one != other:
            raise CheckpointError(
                f"This checkpoint is of stage 0, so it does not say whether the optimizer's group "
                f"{group} has {one} or {other}, whose values are equal. {_ADVICE}"
            )
    return forwards
