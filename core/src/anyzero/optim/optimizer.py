"""The optimizer that `initialize` returns."""

import copy
import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch.optim import Optimizer

from anyzero.errors import AnyzeroError, CheckpointError, CommunicationError, ConfigError, warn
from anyzero.optim import methods, rebucketing, settings
from anyzero.optim.grad_stats import GradStats
from anyzero.optim.groups import Pairing
from anyzero.optim.kinds import family_of, is_known
from anyzero.optim.loss_scaler import LossScaler
from anyzero.optim.outcome import Outcome, PendingOutcome
from anyzero.optim.rules.base import Rule
from anyzero.optim.rules.choice import choose_rule
from anyzero.optim.rules.kernels import Kernels
from anyzero.optim.shards import ParamShard, shards_of
from anyzero.optim.state_view import Notes, StateView
from anyzero.zero.model import CUT_SHORT, ShardedModel
from anyzero.zero.offload.arrays import Array
from anyzero.zero.params.flat import Flat
from anyzero.zero.params.local_slice import LocalSlice
from anyzero.zero.plan.precision import low_precision
from anyzero.zero.redirects import redirect_zero_grad, refuse_direct_steps

_DUPLICATES_DIFFER = (
    "Ranks along tp have different gradients for parameters that are not split, so their copies "
    "are drifting apart. Give those ranks the same samples (see engine.dp_rank) and the same "
    "dropout seed, and give sum_over to a parameter whose gradient each of them has only a part of."
)
_DIVERGED = (
    "The ranks' gradients do not belong together, so {} was not applied. Every rank must call "
    "zero_grad at the same points and, with ranks_may_diverge off, run the same modules in the "
    "same order, and change the parameters alike."
)

_logger = logging.getLogger("anyzero")
_by_model = WeakValueDictionary[int, "ShardedOptimizer"]()
_spent = WeakSet[Optimizer]()


class ShardedOptimizer(Optimizer):
    """An optimizer that steps on this rank's shards, with the settings of a torch optimizer.

    The two share their parameter groups, so a scheduler may be attached to either.
    """

    def __init__(self, optimizer: Optimizer, model: ShardedModel, kernels: Kernels) -> None:
        super().__init__([{"params": []}], optimizer.defaults)
        self.optimizer = optimizer
        self.param_groups, self.state = optimizer.param_groups, optimizer.state
        self.last_step: PendingOutcome | None = None
        self._votes: Callable[[], Sequence[int]] = tuple
        self._last_outcome: Outcome | None = None
        self._owes_error, self._applied_steps = False, 0
        self._model, self._norm_op = model, kernels.norm
        self._scaler = LossScaler(model.policy.config, model.transport.device)
        model.reducer.use_scaler(self._scaler)
        self._notes: Notes = {}
        self.take_shards(kernels)
        redirect_zero_grad(optimizer)
        refuse_direct_steps(optimizer)
        optimizer.register_load_state_dict_post_hook(partial(_after_load, model.serial_number))
        if not is_known(optimizer):
            methods.redirect(optimizer, also_on=self)
        # Kernels that add in any order leave the same gradient a little different on each rank.
        is_exact = (
            low_precision(model.policy.config) is None
            and not model.policy.config.torch_autocast.enabled
        )
        self._rounding = 1e-5 if is_exact else 2e-3
        _by_model[model.serial_number] = self

    def take_shards(self, kernels: Kernels) -> None:
        """Step on the flats that the model has, with the state that whole parameters have."""
        optimizer, model = self.optimizer, self._model
        self._shards = shards_of(model.reducer.gradients, optimizer)
        self._params: dict[torch.Tensor, ParamShard] = {
            param.parameter: param for shard in self._shards for param in shard.params
        }
        for gradient in model.reducer.gradients:
            for error in gradient.errors:  # a rule may add its own, of values that are not scaled
                error.scaler = self._scaler
        rule = choose_rule(optimizer, self._shards, model, kernels)
        self._rule: Rule | None = rule
        self._errors = [error for shard in self._shards for error in shard.gradient.errors]
        for param in self._params.values():
            rule.adopt_state(param)
        self._view = StateView(rule, self._params, self._notes)
        self._show_state(self._view)
        if not is_known(optimizer) and rule.is_replicated:
            self._take_rank_zeros_state()

    def keep_state_not_loaded(self) -> None:
        """The caller's optimizer has loaded a state dict, which may lack the sharded state."""
        if self._rule is not None:
            self._view.fill_in(vars(self.optimizer)["state"])

    def drop_shards(self) -> None:
        """Let go of the flats, and of the state that belongs to their shards."""
        if (rule := self._rule) is None:
            return
        self._settle_last_step()
        for stand_in in rule.stand_ins:
            rule.store.pop(stand_in, None)
        self._show_state(rule.store)
        self._rule, self._shards, self._params, self._errors = None, [], {}, []
        del self._view

    @property
    def loss_scale(self) -> float:
        """What the engine multiplies the loss by, and the step divides out: 1 outside fp16."""
        return self._scaler.scale

    @property
    def last_outcome(self) -> Outcome | None:
        self._settle_last_step()
        return self._last_outcome

    @property
    def overflow(self) -> bool:
        """Whether the last step was skipped, because a gradient was infinite or NaN."""
        return self.last_outcome is not None and self.last_outcome.skipped

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        """Unscale, clip and apply the accumulated gradients, and clear them. Collective."""
        if closure is not None or self._rule is None:
            raise AnyzeroError("This optimizer takes no closure, and needs its engine undestroyed.")
        self.finish_last_step()
        self._settle()
        self._model.before_step()
        transport, configured = self._model.transport, self._model.policy.config.gradient_clipping
        max_norm = min(filter(None, [configured, self._model.reducer.script_max_norm]), default=0)
        is_late, worst = self._reads_late(self._rule), None
        with self._model.stepping(self.views_of_master):
            scale, votes, unreduced = self.loss_scale, self._votes(), self._rule.measure_unreduced()
            stats = GradStats(
                self._shards, self._norm_op, transport, max_norm, scale, is_late, votes, unreduced
            )
            self._rule.applied_steps = self._applied_steps
            self._rule.step(stats)
            for error in self._errors:
                error.commit(stats.skip)
            if not is_late and stats.outcome.skipped:
                worst = stats.find_worst()
        transport.accelerator.mark_step()
        self._view.settle()
        if not is_late and stats.outcome.diverged:
            raise CommunicationError(_DIVERGED.format("this step"))
        self.last_step = stats.pending
        stats.pending.then(partial(self._note, worst))

    def finish_last_step(self) -> None:
        """Settle it, and raise if it failed. Ranks read at different times, but all call this."""
        if (step := self.last_step) is None:
            return
        step.settle()
        if step.is_torn:
            self._model.damage, self.last_step = self._model.damage or CUT_SHORT, None
        if self._owes_error:
            self._owes_error = False
            self._model.reducer.clear()
            raise CommunicationError(_DIVERGED.format("the last step"))

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._model.reducer.zero_grad()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "optimizer"):
            self.optimizer.add_param_group(param_group)
        else:  # torch's constructor is calling
            super().add_param_group(param_group)

    def release(self) -> None:
        self.drop_shards()
        self._notes.clear()
        self.state.clear()

    # ---- State and settings, whatever the rule. None of these is collective. ---------------------

    def state_of(self, parameter: torch.Tensor) -> dict[str, Any]:
        """A `LocalSlice` for each tensor shaped like the parameter, and other values as they are.

        It is empty before the parameter's first step, and may be on a rank that holds none of it.
        """
        if not self._rule or not (param := self._params.get(parameter)):
            return {}
        self._settle(param)
        return self._rule.state_of(param)

    def span_of_state(self, parameter: torch.Tensor) -> slice:
        """The positions in the flattened parameter for which this rank keeps state."""
        param = self._params.get(parameter)
        return self._rule.span_of(param) if param and self._rule else slice(0, 0)

    @property
    def is_replicated(self) -> bool:
        """Whether every rank keeps all of the state."""
        return self._rule is not None and self._rule.is_replicated

    @property
    def keeps_unsplit_state(self) -> bool:
        """Whether one rank of the job keeps each parameter's state, in the unsplit shape."""
        return self._rule is not None and self._rule.keeps_unsplit_state

    def check_state(self, parameter: torch.Tensor, keys: Collection[str]) -> None:
        """Raise if state with these keys is another optimizer's."""
        if not keys or not self._rule or not (param := self._params.get(parameter)):
            return
        given, expected = set(keys) - {"step"}, set(self._rule.keys_of(param)) - {"step"}
        if given == expected:
            return
        # A stranger's keys may vary with a tensor's size or age, so any in common will do.
        may_fit = not is_known(self.optimizer) and (given & expected or not expected)
        if not may_fit:
            raise CheckpointError(
                f"The optimizer state of {param.segment.name} has {sorted(given)}, but this "
                f"{type(self.optimizer).__name__} keeps {sorted(expected)}. {settings.ADVICE}"
            )

    @torch.no_grad()
    def prepare_state(
        self, parameter: torch.Tensor, shaped: Mapping[str, torch.dtype], plain: Mapping[str, Any]
    ) -> dict[str, LocalSlice]:
        """Replace the parameter's state, and return a `LocalSlice` to write for each of `shaped`.

        Empty arguments reset it. A parameter that is not trained has no state, and gets none.
        """
        self.check_state(parameter, [*shaped, *plain])
        if not self._rule or not (param := self._params.get(parameter)):
            return {}
        self._settle(param)
        return self._rule.replace_state(param, shaped, plain)

    def settings(self) -> dict[str, Any]:
        """A copy of all that belongs to no one parameter."""
        rounding = {}
        if self._model.policy.config.narrow_keys:
            self._settle_last_step()
            rounding["applied_steps"] = self._applied_steps
        return rounding | {
            "family": family_of(self.optimizer),
            "param_groups": [settings.of_group(group) for group in self.param_groups],
            "shared_state": copy.deepcopy(self._shared_state()),
            "loss_scaler": self._scaler.state(),
        }

    def own_state(self) -> dict[str, Any]:
        """What a checkpoint adds to this rank's settings, as after 0/1 Adam's local steps."""
        own = self._rule.own_state() if self._rule else {}
        return {"own_state": own} if own else {}

    def load_own_state(self, saved: Mapping[str, Any]) -> None:
        """From such settings, after the weights and the rest of the state."""
        if self._rule:
            self._rule.load_own_state(saved.get("own_state", {}))

    def members(self, names: Mapping[torch.Tensor, str]) -> list[list[str]]:
        """For each group, the names of those of its parameters that train and have one."""
        named = self._params.keys() & names.keys()
        return [[names[p] for p in group["params"] if p in named] for group in self.param_groups]

    def fit_settings(self, saved: Mapping[str, Any], pairing: Pairing) -> dict[str, Any]:
        """The saved settings in the order of our groups. It raises if they are another's."""
        pairing.require_same_groups()
        own = [settings.of_group(group) for group in self.param_groups]
        fitted = {**saved, "param_groups": pairing.arrange(saved["param_groups"], own)}
        self._check_settings(fitted)
        return fitted

    def load_settings(self, saved: Mapping[str, Any]) -> None:
        self._check_settings(saved)
        for group, values in zip(self.param_groups, saved["param_groups"], strict=True):
            settings.load_group(group, values)
        for key in self._shared_state():
            del self._store()[key]
        for key, value in copy.deepcopy(saved.get("shared_state", {})).items():
            self._store()[key] = self._placed(value)
        self._settle_last_step()
        self._applied_steps = saved.get("applied_steps", self._applied_steps)
        self._scaler.load(saved.get("loss_scaler"))

    def state_dict(self) -> dict[str, Any]:
        """The settings and this rank's share of the state. As in torch, tensors are not copies."""
        state = {}
        for parameter, param in self._params.items():
            if values := self.state_of(parameter):
                shaped = {k: v.read() for k, v in values.items() if isinstance(v, LocalSlice)}
                plain = {key: value for key, value in values.items() if key not in shaped}
                state[param.segment.name] = {"shaped": shaped, "plain": plain}
        about = {"layout": self._layout(), "members": self._own_members()}
        return {**about, "state": state, **self.settings()}

    @torch.inference_mode(False)
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own = self._own_share_of(state_dict)
        nothing: dict[str, Any] = {"shaped": {}, "plain": {}}
        saved = {p: own.get(x.segment.name, nothing) for p, x in self._params.items()}
        for parameter, state in saved.items():
            self.check_state(parameter, [*state["shaped"], *state["plain"]])
        pairing = Pairing(state_dict["members"], self._own_members())
        self.load_settings(self.fit_settings(state_dict, pairing))
        for parameter, state in saved.items():
            # They may be views of the very state that is being replaced.
            shaped = {key: values.clone() for key, values in state["shaped"].items()}
            dtypes = {key: values.dtype for key, values in shaped.items()}
            for key, local in self.prepare_state(parameter, dtypes, state["plain"]).items():
                local.write(local.span.start, shaped[key])

    def assemble_state(self, parameter: torch.Tensor, local: LocalSlice) -> torch.Tensor:
        """A whole tensor from what `state_of` gave each rank. Unlike the others, collective."""
        assert self._rule is not None
        return self._rule.assemble(self._params[parameter], local)

    def state_tensors(self) -> list[Array]:
        return self._rule.state_tensors() if self._rule else []

    def views_of_master(self, flat: Flat) -> list[torch.Tensor]:
        return self._rule.views_of_master(flat) if self._rule else []

    # ---- Internals -------------------------------------------------------------------------------

    def _settle_last_step(self) -> None:
        if self.last_step:
            self.last_step.settle()

    def _reads_late(self, rule: Rule) -> bool:
        """Whether the host may go on without a step's outcome. It is alike on every rank."""
        accelerator = self._model.transport.accelerator
        can_run_ahead = accelerator.has_streams() and accelerator.has_pinned_memory()
        is_needed = rule.needs_outcome or self._scaler.is_dynamic
        return can_run_ahead and not (is_needed or self._model.policy.device_is_host)

    def _note(self, worst: int | None, outcome: Outcome) -> None:
        if outcome.diverged:
            self._owes_error = True
            _logger.error(_DIVERGED.format("a step"))
            return
        self._last_outcome = outcome
        if outcome.duplicates_spread > self._rounding:
            self._rounding = math.inf  # once is enough
            warn(_DUPLICATES_DIFFER)
        if (worst := outcome.worst if worst is None else worst) is not None:
            self._scaler.note_overflow(list(self._params.values())[worst].segment.name)
        elif outcome.applied:
            self._applied_steps += 1
            self._scaler.update(overflow=False)
            if self.optimizer not in _spent and self.state_tensors():
                _spent.add(self.optimizer)

    def _check_settings(self, saved: Mapping[str, Any]) -> None:
        settings.check(saved, self.param_groups, family_of(self.optimizer))

    def _shared_state(self) -> dict[Any, Any]:
        """What the optimizer keeps under other keys than parameters, such as a count of steps."""
        return {k: v for k, v in self._store().items() if not isinstance(k, torch.Tensor)}

    def _store(self) -> dict[Any, Any]:
        if self._rule is None:
            return self.state
        self._settle()
        return self._rule.store

    def _show_state(self, state: Any) -> None:
        self.state = vars(self.optimizer)["state"] = state

    def _settle(self, param: ParamShard | None = None) -> None:
        """Take in what the script has done to the state, or to that of one parameter."""
        # torch's `load_state_dict` replaces both of these, and a script may replace the state.
        self.param_groups = self.optimizer.param_groups
        for given in (self.state, vars(self.optimizer)["state"]):
            if given is not self._view:
                self._show_state(self._view)
                self._view.replace(given)
        self._view.settle(param)

    def _placed(self, value: Any) -> Any:
        is_array = isinstance(value, torch.Tensor) and value.dim()
        return value.to(self._model.transport.device) if is_array else value

    def _own_members(self) -> list[list[str]]:
        return self.members({p: param.segment.name for p, param in self._params.items()})

    def _own_share_of(self, state_dict: dict[str, Any]) -> Any:
        if (layout := state_dict.get("layout")) == self._layout():
            return state_dict["state"]
        params = {param.segment.name: param for param in self._params.values()}
        if not rebucketing.may_have_other_buckets(self._model.flats, params, layout):
            raise CheckpointError(
                "This is not the state of this rank's shards: it is from another rank, stage, "
                "number of ranks or model, or from a torch optimizer. Use engine.save_checkpoint "
                "and engine.load_checkpoint, or load a torch optimizer's state before initialize."
            )
        spans = {name: self.span_of_state(param.parameter) for name, param in params.items()}
        return rebucketing.redistribute(state_dict, params, spans, self._model.transport)

    def _layout(self) -> dict[str, str]:
        rule = self._rule
        spans = ((p.segment, rule.span_of(p)) for p in self._params.values() if rule)
        rank = self._model.transport.mesh.rank
        where = {name: f" in {b.split.boxes[rank]}" for name, b in self._model.boxes.items()}
        return {
            s.name: f"{x.start}:{x.stop} of {[*s.shape]}{where.get(s.name, '')}" for s, x in spans
        }

    def _take_rank_zeros_state(self) -> None:
        """Give every rank the same state. Its own may come from weights that have been replaced."""
        transport, state = self._model.transport, []
        for parameter, param in self._params.items():
            slices = (v for v in self.state_of(parameter).values() if isinstance(v, LocalSlice))
            state.append((param.flat.group.copies, [local.read() for local in slices]))
        sizes = [[tensor.nbytes for tensor in tensors] for _, tensors in state]
        everyone = transport.coordinator.exchange(sizes)
        firsts = [everyone[copies.members[0]][i] for i, (copies, _) in enumerate(state)]
        if any(transport.coordinator.exchange(firsts != sizes)):
            raise ConfigError("The ranks' optimizers have different state. Load it on every rank.")
        for copies, tensors in state:
            for tensor in tensors:
                transport.broadcast(on_device := tensor.to(transport.device), copies)
                tensor.copy_(on_device)


def has_lost_its_state(optimizer: Optimizer) -> bool:
    """Whether an engine has stepped with it, and so has its state, in shards."""
    return optimizer in _spent


def optimizer_of(model: ShardedModel) -> ShardedOptimizer | None:
    return _by_model.get(model.serial_number)


def all_optimizers() -> list[ShardedOptimizer]:
    """Those of every engine in this process."""
    return list(_by_model.values())


def send_votes(optimizer: ShardedOptimizer, votes: Callable[[], Sequence[int]]) -> None:
    """Have each step add these counts up over the ranks, in its all-reduce of the norm."""
    optimizer._votes = votes


def _after_load(serial_number: int, optimizer: Optimizer) -> None:
    if stepper := _by_model.get(serial_number):
        stepper.keep_state_not_loaded()
