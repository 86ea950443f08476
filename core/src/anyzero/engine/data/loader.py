"""The loader whose position is part of a checkpoint, and means the same on any number of ranks."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from anyzero.config import BatchSizes, Config
from anyzero.engine.data.order import Hand, Order, Position, deal, fewest_repeats
from anyzero.engine.data.passes import Pass, Passes
from anyzero.engine.data.rates import ResumedRates
from anyzero.errors import AnyzeroError, CheckpointError, warn
from anyzero.zero.reduce.accumulation import AccumulationState

_EMPTY_PASS = (
    "This pass over the loader is empty, because the job had finished it before it was restarted. "
    "To take batches with next(), take them from loader.repeat() or RepeatingLoader(loader)."
)
_READ_AHEAD = (
    "The script has read further in the loader than the engine has stepped. That is right if it "
    "prefetches. If it skips micro-batches, the position and the losses' weights fall behind: give "
    "each one its backward and step, with a loss of zero."
)


@dataclass(frozen=True)
class Source:
    """The samples, and how they become micro-batches."""

    dataset: Any
    order: Order
    collate_fn: Callable[[list[Any]], Any] | None
    rate_scaling: str = "none"
    """How a step's learning rate follows its number of samples: `linear`, `sqrt` or `none`."""
    has_whole_passes: bool = False
    """For a script that counts: every pass is a whole epoch, and every step is equally long."""


class ResumableLoader:
    """What `initialize` returns for `training_data=`, under `auto_dir` or `data_efficiency`.

    Reading from it moves nothing. The position moves when the engine steps, by one global batch,
    and a new pass begins there. Each micro-batch's loss is weighted by its share of the batch.
    """

    def __init__(
        self,
        source: Source,
        config: Config,
        sizes: BatchSizes,
        rank: int,
        accumulation: AccumulationState,
        optimizer: Optimizer | None,
        is_pipeline: bool,
    ) -> None:
        """`rank` counts only the ranks that have different samples."""
        self.dataset, self.collate_fn = source.dataset, source.collate_fn
        self.order, self.drop_last = source.order, config.dataloader_drop_last
        self.sizes = sizes
        self.post_process: Callable[[Any, Position], Any] | None = None
        """It changes each micro-batch, and is told where the micro-batch's step ends."""
        adapts = config.gradient_accumulation_steps is None and config.managed_gradient_accumulation
        self.may_shorten_steps = adapts and not (is_pipeline or source.has_whole_passes)
        """Whether a short batch may take fewer micro-batches than the others."""
        self.position = Position()
        """Where the last step ended."""
        self._config, self._rank = config, rank
        self._accumulation, self._optimizer = accumulation, optimizer
        self._passes, self._has_whole_passes = Passes(), source.has_whole_passes
        self._asked_epoch: int | None = None
        self._loads, self._is_just_loaded = 0, False
        self._resumed_rates: ResumedRates | None = None

    # ---- For the script --------------------------------------------------------------------------

    @property
    def sampler(self) -> "ResumableLoader":
        """For scripts that call `loader.sampler.set_epoch`."""
        return self

    @property
    def batch_size(self) -> int:
        return self.sizes.micro

    @property
    def loss_weight(self) -> float:
        """The weight that the next backward gives its loss. It is 1 in a full, even batch."""
        return self._accumulation.weight

    @property
    def steps_per_epoch(self) -> int:
        full, rest = divmod(self.order.packs_per_epoch(), self.sizes.total)
        return full + bool(rest and not self.drop_last)

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch the next pass is. Without it, the epochs follow each other."""
        self._asked_epoch = epoch

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """The micro-batches of a whole epoch on this rank, wherever the position is."""
        full, rest = divmod(self.order.packs_per_epoch(), self.sizes.total)
        last = self._rounds(rest) if rest and not self.drop_last else 0
        return full * self._rounds(self.sizes.total) + last

    def __iter__(self) -> Generator[Any, None, str | None]:
        this = self._passes.begin()
        try:
            if (start := self._start_of(this)) is None:
                self._asked_epoch = None
                return _EMPTY_PASS
            yield from self._serve(this, start, is_endless=False)
            this.is_exhausted = True
            return None
        finally:
            self._passes.end(this)
            self._announce_shares()

    def repeat(self) -> Iterator[Any]:
        """Epoch after epoch from the position, with equally many micro-batches in each step."""
        self.may_shorten_steps = False  # such a script may count them
        this = self._passes.begin()
        try:
            yield from self._serve(this, self.position, is_endless=True)
        finally:
            self._passes.end(this)

    # ---- For the engine --------------------------------------------------------------------------

    def current_hand(self) -> Hand | None:
        """This rank's part of the next step's batch, once the script has begun to read it."""
        source = self._passes.feeding()
        return source.served[0] if source else None

    def check_step(self) -> int | None:
        """Before an update: how many samples it stands for, if they came from this loader."""
        if (hand := self.current_hand()) is None:
            warn(
                "The engine steps on data that it has not just had from its loader, so the "
                "position in the data stays where it is. Loop over the loader itself, and not "
                "over a list or an itertools.cycle of it."
            )
            return None
        accumulation = self._accumulation
        if not accumulation.counts_steps and accumulation.backward_passes != len(hand.shares):
            raise AnyzeroError(
                f"This step comes after {accumulation.backward_passes} backward passes, but the "
                f"loader's batch has {len(hand.shares)} micro-batches. Run one backward for each, "
                "and set gradient_accumulation_steps to the number that the script accumulates."
            )
        return hand.batch.sample_count

    def note_step(self) -> None:
        if source := self._passes.feeding():
            self.position = source.served.popleft().batch.end
            if source.served:
                warn(_READ_AHEAD)
            self._passes.note_step(source)
            if source.steps == 1 and source.asked_epoch == self._asked_epoch:
                self._asked_epoch = None  # only now, or a look at one batch would use it up
        self._resumed_rates, self._is_just_loaded = None, False
        self._accumulation.restart()
        self._announce_shares()

    def state_dict(self) -> dict[str, Any]:
        return {
            "order": self.order.identity,
            "position": tuple(self.position),
            "passes": self._passes.state_dict(),
            "batch_size": self.sizes.total,
            "batch_keys": self._batch_keys(),
        }

    def check_state(self, state: dict[str, Any]) -> None:
        for name, value in self.order.identity.items():
            if (saved := state["order"].get(name)) != value:
                raise CheckpointError(
                    f"The checkpoint's place in the data is of no use here: its {name} was "
                    f"{saved}, and is now {value}. Go on with the same data and settings. Or begin "
                    "a new run from its weights: use another auto_dir, and load it with "
                    "load_module_only=True."
                )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = Position(*state["position"])
        self._loads, self._is_just_loaded = self._loads + 1, True
        self._passes.forget_served()
        self._announce_shares()
        if state["batch_keys"] == self._batch_keys() and state["batch_size"] != self.sizes.total:
            # The ranks have changed and not the config, so the batch stays what it was.
            self.sizes = BatchSizes.holding(state["batch_size"], self.sizes.micro, self.sizes.ranks)
            self._accumulation.set_accumulation_steps(steps := self.sizes.accumulation_steps)
            if self._config.gradient_accumulation_steps not in (None, steps):
                warn(
                    f"gradient_accumulation_steps is now {steps}, to keep the checkpoint's batch "
                    f"of {self.sizes.total}. To choose another, set train_batch_size."
                )
        if self._config.checkpoint.auto_dir and not self._passes.count:
            self._passes.load_state_dict(state["passes"])
            self._resumed_rates = ResumedRates(self._optimizer) if self._optimizer else None

    # ---- Where a pass begins ---------------------------------------------------------------------

    def _start_of(self, this: Pass) -> Position | None:
        """It is `None` for a pass that the job had finished before it was restarted."""
        passes, position = self._passes, self.position
        asked = this.asked_epoch = self._asked_epoch
        if passes.was_look(this):
            asked = None  # should it train after all, it must not go back in the data
        elif passes.is_repeated(this):
            if self._resumed_rates:
                self._resumed_rates.note_pass()
            if this.number < passes.stopped_in if asked is None else asked < position.epoch:
                warn(
                    f"The job had come to epoch {position.epoch}, counted from 0, so the passes "
                    "over the loader before that one are empty. If the script works out its first "
                    "epoch itself, it must call loader.sampler.set_epoch(epoch) before each pass."
                )
                return None
            passes.catch_up(this)
            if asked in (None, position.epoch):
                if self._resumed_rates:
                    self._resumed_rates.restore()
                return position if self._take(position) else None
        elif ahead := passes.read_ahead():
            warn(_READ_AHEAD)
            position = ahead.batch.end
        goes_on = not (self._has_whole_passes and passes.trained and not self._is_just_loaded)
        if goes_on and asked in (None, position.epoch) and self._take(position):
            return position
        return position.start_of(position.epoch + 1 if asked is None else asked)

    # ---- Reading ---------------------------------------------------------------------------------

    def _serve(self, this: Pass, position: Position, is_endless: bool) -> Iterator[Any]:
        """Yield from the position on. After a load or a new batch size, plan the rest again."""
        done = 0 if self._passes.read_ahead() else self._accumulation.place
        while True:
            loads, sizes, planned = self._loads, self.sizes, deque[tuple[Hand, bool]]()
            indices = self._plan(position, done, is_endless, planned)
            for micro_batch in self._read(indices, position):
                hand, is_first = planned.popleft()
                if self._loads != loads or (is_first and self.sizes != sizes):
                    break
                if is_first:
                    this.served.append(hand)
                    self._announce_shares()
                position = hand.batch.end
                yield self.post_process(micro_batch, position) if self.post_process else micro_batch
            else:
                if self._loads == loads:
                    return
            position, done = self.position if self._loads != loads else position, 0

    def _plan(
        self, position: Position, done: int, is_endless: bool, planned: deque[tuple[Hand, bool]]
    ) -> Iterator[list[int]]:
        """Each micro-batch's samples. `planned` gets its hand, and whether it comes first."""
        while hand := self._take(position) or (
            is_endless and self._take(position.start_of(position.epoch + 1))
        ):
            for index, samples in enumerate(hand.micro_batches[done:]):
                planned.append((hand, index == 0))
                yield samples
            position, done = hand.batch.end, 0

    def _take(self, position: Position) -> Hand | None:
        sizes = self.sizes
        batch = self.order.take(position, sizes.total)
        if batch is None or (self.drop_last and len(batch.packs) < sizes.total):
            return None
        rounds = self._rounds(len(batch.packs))
        return deal(batch, self._rank, sizes.ranks, rounds, self.order.keeps_neighbours)

    def _rounds(self, packs: int) -> int:
        if self.may_shorten_steps and packs < self.sizes.total:
            return fewest_repeats(packs, self.sizes)
        return self.sizes.accumulation_steps

    def _read(self, indices: Iterator[list[int]], position: Position) -> Iterator[Any]:
        efficiency = self._config.data_efficiency
        sampling = efficiency.data_sampling
        # Without a generator of its own, it would take the workers' seed from the script's.
        seed = hash((efficiency.seed, position.epoch, position.offset, self._rank))
        return iter(
            DataLoader(
                self.dataset,
                batch_sampler=indices,
                collate_fn=self.collate_fn,
                num_workers=sampling.num_workers if efficiency.is_sampling else 0,
                pin_memory=sampling.pin_memory and efficiency.is_sampling,
                generator=torch.Generator().manual_seed(seed),
            )
        )

    def _announce_shares(self) -> None:
        hand = self.current_hand()
        shares = self._accumulation.shares = hand.shares if hand else ()
        if 0 < len(shares) < self.sizes.accumulation_steps and self.may_shorten_steps:
            warn(
                f"The epoch's last batch is short, so its step comes after {len(shares)} "
                f"micro-batches and not {self.sizes.accumulation_steps}. If the script counts them "
                "itself, take them from loader.repeat(), or give gradient_accumulation_steps."
            )

    def _batch_keys(self) -> list[Any]:
        config = self._config
        elastic = config.elasticity
        return [
            config.train_batch_size,
            config.train_micro_batch_size_per_gpu,
            config.gradient_accumulation_steps,
            elastic.model_dump_json() if elastic.enabled else None,
        ]
