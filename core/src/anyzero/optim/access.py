"""Reading and writing a whole parameter's optimizer state."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from anyzero.errors import AnyzeroError
from anyzero.optim.optimizer import optimizer_of
from anyzero.zero.params.local_slice import LocalSlice
from anyzero.zero.sharded_param import ShardedParam, sharded_param_of


def safe_get_full_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor | None:
    """A copy of state such as "exp_avg", or `None` if no engine trains it. Collective."""
    if (owner := sharded_param_of(param)) is None or not owner.flat.trainable:
        return None
    with _state(owner, optim_state_key, "safe_get_full_optimizer_state") as local:
        optimizer = optimizer_of(owner.model)
        assert optimizer is not None
        values = optimizer.assemble_state(param, local)
        return values if optimizer.keeps_unsplit_state else owner.unsplit(values)


def safe_set_full_optimizer_state(
    param: torch.Tensor, value: torch.Tensor, optim_state_key: str
) -> None:
    """Replace state such as "exp_avg" by a value that is the same on every rank. Collective."""
    if (owner := sharded_param_of(param)) is None:
        raise AnyzeroError("No engine holds this parameter, so it has no optimizer state to set.")
    shape = torch.Size(owner.unsplit_shape)
    call = f"safe_set_full_optimizer_state with {value.numel()} values"
    with _state(owner, optim_state_key, call) as local:
        if fits := value.shape in (shape, (shape.numel(),)):
            optimizer, value = optimizer_of(owner.model), value.reshape(shape)
            assert optimizer is not None
            local.write_share_of(value if optimizer.keeps_unsplit_state else owner.own_box(value))
    if not fits:
        raise ValueError(
            f"{owner.segment.name} has the shape {tuple(shape)}, not {tuple(value.shape)}."
        )


@contextmanager
def _state(owner: ShardedParam, key: str, call: str) -> Iterator[LocalSlice]:
    """This rank's slice of the state. A rank that has none learns its dtype from the others."""
    transport, segment = owner.model.transport, owner.segment
    optimizer = optimizer_of(owner.model)
    state = optimizer.state_of(owner.parameter) if optimizer else {}
    mine = {k: str(v.dtype) for k, v in state.items() if isinstance(v, LocalSlice)}
    with transport.together(f"{call} for the {key} of {segment.name}"):
        everyone = transport.coordinator.exchange(mine)
        dtypes = {k: dtype for theirs in everyone for k, dtype in theirs.items()}
        if key in dtypes:
            dtype = getattr(torch, dtypes[key].removeprefix("torch."))
            nothing = torch.empty(0, dtype=dtype, device=transport.device)
            yield state.get(key) or LocalSlice(segment, slice(0, 0), [nothing])
            return
    has = f"It has {', '.join(dtypes)}" if dtypes else "It has none until it is first stepped"
    raise AnyzeroError(f"{segment.name} has no optimizer state {key!r} of its own shape. {has}.")
