"""Put the script's real model to the plan: which layouts it can have, and what each one needs."""

import json
import math
import shutil
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from anyzero.config import Config
from anyzero.config.loading import review
from anyzero.config.tuning_schema import Autotuning
from anyzero.engine.initialization.splitting import SplitPlan
from anyzero.engine.trials import Job
from anyzero.errors import ConfigError
from anyzero.hal.accelerator import get_accelerator, get_host_accelerator
from anyzero.hal.host import this_host
from anyzero.mesh.axes import SHARD_AXES, MeshShape
from anyzero.mesh.model_specs import ModelSpecs
from anyzero.mesh.param_spec import Box
from anyzero.optim.rules.kernels import load_kernels
from anyzero.parallel.pipeline.layout.blocks import repeated_blocks
from anyzero.tools.plan.needs import BackendSizes, needs_of
from anyzero.tools.plan.setups import fastest_first
from anyzero.tools.tune.candidates import (
    ACCUMULATION,
    GLOBAL_BATCH,
    NO_OFFLOAD,
    Candidate,
    Layout,
    changed,
)
from anyzero.tools.tune.clients import calling_client
from anyzero.tools.tune.limits import check_tunable, kept_choices, most_accumulation
from anyzero.tools.tune.messages import Hardware, ModelFacts, Planned, Survey
from anyzero.zero.owners import owner_of, shape_of
from anyzero.zero.plan.precision import compute_dtypes

_USUAL_STATE_TENSORS = 2  # Adam's, for an optimizer that has no fused op to ask


def timed_steps(section: Autotuning) -> tuple[int, int]:
    """The first and the last, counted from 1. A step is timed from the end of the one before."""
    first, last = max(2, section.start_profile_step), section.end_profile_step
    if last < first:
        raise ConfigError(
            f"autotuning.end_profile_step is {last}, so no step would be timed. "
            f"Make it at least {first}."
        )
    return first, last


def survey_of(
    job: Job, document: dict[str, Any], folder: Path, nvme_path: str | None
) -> Survey | None:
    """`None` on all ranks but the first. Collective."""
    check_tunable(job)
    hosts, have_folder = zip(*job.coordinator.exchange([this_host(), folder.is_dir()]), strict=True)
    if job.coordinator.rank != 0:
        return None
    config, client = job.config, calling_client()
    paths = config.autotuning, config.optimizer_offload, config.parameter_offload
    nvme_path = nvme_path or next((str(each.nvme_path) for each in paths if each.nvme_path), None)
    hardware = _hardware(job, hosts.count(hosts[0]), nvme_path, all(have_folder))
    kept, model = kept_choices(job), _model_facts(job)
    # A script's dict may hold what JSON cannot, such as a dtype.
    written = json.loads(json.dumps(document, default=_as_json))
    planner = _Planner(job, written, nvme_path, hardware, model.state_tensors)
    axes = () if "mesh" in kept else ("tp", "ep") if client else ("tp", "sp", "ep")
    return Survey(
        document=written,
        client=client,
        given=Candidate.of(config, job.batch_sizes),
        global_batch=job.batch_sizes.total,
        replicas=job.batch_sizes.ranks,
        kept=kept,
        most_accumulation=most_accumulation(job),
        nvme_path=nvme_path,
        planned=list(planner.plan(axes)),
        model=model,
        hardware=hardware,
    )


def _as_json(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else str(getattr(value, "value", value))


def _model_facts(job: Job) -> ModelFacts:
    dtypes, parameters = compute_dtypes(job.model, job.config), list(job.model.parameters())
    nbytes = {p: shape_of(p).numel() * dtypes[p].itemsize for p in parameters}
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    op = load_kernels(get_accelerator(), job.optimizer).step
    return ModelFacts(
        weight_bytes=sum(nbytes.values()),
        trained_bytes=sum(nbytes[parameter] for parameter in trained),
        trained=sum(shape_of(parameter).numel() for parameter in trained),
        state_tensors=len(op.state_names) if op else _USUAL_STATE_TENSORS,
        tensors=len(parameters),
        blocks=max(1, sum(map(len, repeated_blocks(job.model).values()))),
    )


def _hardware(job: Job, neighbours: int, nvme_path: str | None, shares_folder: bool) -> Hardware:
    accelerator, ranks = get_accelerator(), job.coordinator.size
    is_host = accelerator.device_type == "cpu"
    weights = sum(
        shape_of(p).numel() * p.element_size() // (ranks if owner_of(p) else 1)
        for p in job.model.parameters()
        if accelerator.on_accelerator(p)
    )
    folder = Path(nvme_path or ".").absolute()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    return Hardware(
        ranks=ranks,
        ranks_per_host=neighbours,
        device_is_host=is_host,
        rank_memory=accelerator.total_memory() // (neighbours if is_host else 1),
        host_memory=get_host_accelerator().total_memory(),
        other_memory=max(0, accelerator.memory_allocated() - weights),
        nvme_space=shutil.disk_usage(nearest).free if nvme_path else 0,
        shares_folder=shares_folder,
    )


class _Planner:
    """What lists the layouts that `initialize` would accept for one job, with their needs."""

    def __init__(
        self,
        job: Job,
        document: dict[str, Any],
        nvme_path: str | None,
        hardware: Hardware,
        state_tensors: int,
    ) -> None:
        self._job, self._document, self._nvme_path = job, document, nvme_path
        self._hardware, self._state_tensors = hardware, state_tensors
        self._given = Layout.of(job.config)

    def plan(self, axes: tuple[str, ...]) -> Iterator[Planned]:
        """With the job's own mesh, and with the model split along one of those axes, or none."""
        for mesh, share, shards in self._meshes(axes):
            for layout, accumulates in product(self._layouts(mesh, shards), (False, True)):
                document = self._document_for(layout) | {ACCUMULATION: 1 + accumulates}
                if layout == self._given or not review(document).errors:
                    yield self._planned(layout, document, share, shards)

    def _meshes(self, axes: tuple[str, ...]) -> Iterator[tuple[Layout, float, int]]:
        """Each, with the share of the model that a rank has, and the ranks that shard that."""
        job, ranks = self._job, self._hardware.ranks
        given = Layout(0, **self._given.mesh)  # type: ignore[arg-type]
        shards = job.shape.size_of(SHARD_AXES)
        if not axes:  # a script that splits its own model has given us only this rank's share
            cuts = job.config.tensor_parallel.size * job.shape.size_of(["pp"])
            yield given, 1 / (cuts * given.ep), shards // given.ep
            return
        sizes = [size for size in range(2, ranks + 1) if ranks % size == 0]
        splits = (
            Layout(0, **{axis: size})  # type: ignore[arg-type]
            for axis, size in product(axes, sizes)
            if axis == "ep" or size <= self._hardware.ranks_per_host
        )
        for mesh in dict.fromkeys([given, Layout(0), *splits]):
            if share := self._share_on(mesh):
                yield mesh, share, ranks // (mesh.tp * mesh.ep)

    def _share_on(self, mesh: Layout) -> float | None:
        """`None` if the model cannot be split in that way."""
        if not mesh.mesh:
            return 1
        model, data = self._job.model, self._hardware.ranks // (mesh.tp * mesh.sp)
        shape = MeshShape({"dp": data, "sp": mesh.sp, "tp": mesh.tp, "ep": mesh.ep})
        try:
            specs = SplitPlan(model, self._config_for(mesh), shape, rank=0).specs
        except ConfigError:
            return None
        sizes = {parameter: shape_of(parameter).numel() for parameter in model.parameters()}
        boxes = {t: math.prod(Box.of(s.ranges).sizes) for t, s in specs.items() if s.ranges}
        return sum(boxes.get(p, size) for p, size in sizes.items()) / max(1, sum(sizes.values()))

    def _layouts(self, mesh: Layout, shards: int) -> list[Layout]:
        hardware, given = self._hardware, self._given
        found = [given] if mesh.mesh == given.mesh else []
        for stage, *places in fastest_first(hardware.device_is_host):
            optimizer, weights = (place.value for place in places)
            layout = mesh._replace(stage=stage, optimizer=optimizer, weights=weights)
            is_idle = shards == mesh.ep == 1 and stage > 0 and layout.offload == (NO_OFFLOAD,) * 2
            if is_idle or ("nvme" in layout.offload and not self._nvme_path):
                continue
            found.append(layout)
            # Groups keep the gathers off the network.
            is_spread = 1 < hardware.ranks_per_host < shards == hardware.ranks
            is_even = hardware.ranks % hardware.ranks_per_host == 0
            if stage == 3 and weights == NO_OFFLOAD and not mesh.mesh and is_spread and is_even:
                found.append(layout._replace(hpz=hardware.ranks_per_host))
        return list(dict.fromkeys(found))

    def _planned(
        self, layout: Layout, document: dict[str, Any], share: float, shards: int
    ) -> Planned:
        hardware, accelerator = self._hardware, get_accelerator()
        shape = MeshShape.data_parallel(shards)
        if 1 < layout.hpz < shards and shards % layout.hpz == 0:
            shape = shape.with_replicas(shards // layout.hpz)
        needs = needs_of(
            self._job.model,
            document,
            self._state_tensors,
            shards,
            device_is_host=hardware.device_is_host,
            overlaps=not hardware.device_is_host or hardware.ranks > hardware.ranks_per_host,
            sizes=BackendSizes(
                accelerator.default_bucket_size(), accelerator.default_prefetch_size()
            ),
            specs=ModelSpecs(shape),
        )
        return Planned(
            layout=layout,
            accumulates=document[ACCUMULATION] > 1,
            device=round(share * needs.device),
            host=round(share * needs.host),
            disk=round(share * needs.disk),
        )

    def _document_for(self, layout: Layout) -> dict[str, Any]:
        changes = layout.changes_from(self._given, self._nvme_path)
        return changed(self._document, changes | {GLOBAL_BATCH: None, "elasticity": None})

    def _config_for(self, layout: Layout) -> Config:
        return review(self._document_for(layout)).config
