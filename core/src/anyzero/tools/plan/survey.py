"""Every setup's needs on one machine: a table, and a choice or some advice."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch import nn

from anyzero.tools.plan.activations import play_back
from anyzero.tools.plan.adapters import with_adapters
from anyzero.tools.plan.machine import Machine, show_size
from anyzero.tools.plan.models import count_parameters
from anyzero.tools.plan.needs import Needs, needs_of
from anyzero.tools.plan.setups import Setup, Training, fastest_first

_HEADINGS = ["Stage", "Optimizer", "Weights", "Device", "(working)"]
_LEGEND = """\
Bytes are for each rank. Device includes the working memory at the peak: weights that are gathered
and gradients that are being reduced. Host memory includes the offload ring."""
_UNCOUNTED = """\
Activations are extra, and so is what torch and the device's driver take: leave room for them."""
_UNCOUNTED_WITH_BATCH = """\
Device also includes what activations add to that peak. What torch and the device's driver take is
extra: leave room for it."""
_MOST_RANKS = 1 << 20


class Survey:
    """One model's needs under every setup, compared with what one machine has."""

    def __init__(self, model: nn.Module, training: Training, machine: Machine) -> None:
        """`model` is on the meta device. It is given the adapters and the dtype of `training`."""
        self._parameters, setups = count_parameters(model), fastest_first(machine.device_is_host)
        if training.is_one_bit:
            setups = [Setup(0)]
        if training.lora:
            model = with_adapters(model, training.lora)
        self._model, self._training, self._machine = model, training, machine
        self._activations = None
        if batch := training.batch:
            trace = training.trace(model, batch, machine.device_is_host)
            self._activations = play_back(trace, batch.size).by_gradient
        self.needs = {setup: self._needs_on(machine, setup) for setup in setups}
        self._shortages = {setup: machine.shortages(needs) for setup, needs in self.needs.items()}
        self.fastest = next((setup for setup, short in self._shortages.items() if not short), None)

    def __str__(self) -> str:
        marks = {
            setup: f"no: {', '.join(short)}" if short else "yes"
            for setup, short in self._shortages.items()
        }
        lines = [f"Model:  {self._parameters:,} parameters, {self._training}"]
        if batch := self._training.batch:
            lines.append(f"Batch:  {batch}")
        lines += [str(self._machine), "", table(self.needs, "Fits", marks), ""]
        if self.fastest is None:
            lines += ["Nothing fits. These would:", *(f"  {way}" for way in self._remedies())]
            if batch:
                ways = "--micro-batch or --sequence-length"
                also = "" if batch.recomputes else ", and so does --recompute"
                lines.append(f"A smaller {ways} needs less{also}.")
        else:
            lines.append(f"The fastest that fits is {self.fastest}.")
            if self.fastest.stage == 3:
                lines.append("Build the model under zero.Init, so that no rank holds all of it.")
        return "\n".join(lines)

    def _needs_on(self, machine: Machine, setup: Setup) -> Needs:
        return needs_of(
            self._model,
            self._training.config(setup),
            self._training.state_tensors,
            machine.ranks,
            device_is_host=machine.device_is_host,
            overlaps=machine.overlaps,
            has_kernels=machine.has_kernels,
            activations=self._activations,
            sizes=machine.sizes,
        )

    def _remedies(self) -> Iterator[str]:
        """For each thing that there is too little of, the least that would do."""
        short = self._shortages
        fewest = min(map(len, short.values()))
        by_size = sorted(short, key=lambda setup: sum(short[setup].values()))
        # Each kind of shortage keeps its smallest setup, which comes last.
        least = {tuple(short[s]): s for s in reversed(by_size) if len(short[s]) == fewest}
        for _, setup in sorted(least.items()):
            amounts = (f"{show_size(size)} of {name}" for name, size in short[setup].items())
            needs_folder = self.needs[setup].disk and not self._machine.nvme_path
            yield f"{' and '.join(amounts)}{' (--nvme-path)' if needs_folder else ''}, for {setup}"
        if Setup(3) in short and (ranks := self._enough_ranks(Setup(3))):
            yield f"{ranks:,} ranks, {self._machine.ranks_per_host:,} on each host, for {Setup(3)}"

    def _enough_ranks(self, setup: Setup) -> int | None:
        machine, needs = self._machine, self.needs[setup]
        while machine.shortages(needs):
            unshardable = replace(needs, state=Counter())
            if machine.shortages(unshardable) or machine.ranks * 2 > _MOST_RANKS:
                return None
            machine = replace(machine, ranks=machine.ranks * 2)
            needs = self._needs_on(machine, setup)
        return machine.ranks


def table(needs: Mapping[Setup, Needs], heading: str, notes: Mapping[Setup, str]) -> str:
    """`heading` and `notes` make its last column."""
    has_batch = any(each.activations for each in needs.values())
    rows = [[*_HEADINGS, *["(activations)"] * has_batch, "Host", "Disk", heading]]
    for setup, each in needs.items():
        on_device = each.device, each.working, *[each.activations] * has_batch
        sizes = map(show_size, (*on_device, each.host, each.disk))
        rows.append(
            [str(setup.stage), setup.optimizer.value, setup.weights.value, *sizes, notes[setup]]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in rows)
    return "\n".join([*lines, "", _LEGEND, _UNCOUNTED_WITH_BATCH if has_batch else _UNCOUNTED])
