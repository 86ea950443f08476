"""Decide how each of a model's tensors is cut, and what each of its modules will run."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from anyzero._torch_private import compile_callees_only
from anyzero.config import Config
from anyzero.config.tensor_schema import TensorParallel
from anyzero.errors import ConfigError, warn
from anyzero.mesh.axes import MeshShape
from anyzero.mesh.mesh import Mesh
from anyzero.mesh.param_spec import ParamSpec
from anyzero.parallel.communication import Communicator
from anyzero.parallel.splitting import Splitting, cut, unsplit_shape
from anyzero.parallel.tensor import forwards
from anyzero.parallel.tensor.experts import ExpertsLayout, layouts_of, right_layouts
from anyzero.parallel.tensor.forwards import TensorGroup
from anyzero.parallel.tensor.layers import Layer, Segment, base_of, is_adapted, is_linear, runs_of
from anyzero.parallel.tensor.regions import Layout, Region, caller_of, pair_up
from anyzero.parallel.tensor.styles import COLUMNS, CUTTING, Rule, Rules, Style
from anyzero.parallel.tensor.verdicts import Judge, Verdict, description_of, refusal, unchecked

_SUMMED = ParamSpec(sum_over=("tp",))


def plan_tensor(model: nn.Module, config: Config, shape: MeshShape, rank: int) -> "TensorSplitting":
    """This rank's plan for the config's `tensor_parallel` section."""
    ranks, own = shape.size_of(["tp"]), shape.index_along(["tp"], rank)
    planner = _Planner(model, config.tensor_parallel, ranks, own)
    return planner.plan(divides_experts="ep" in config.parallel_sizes)


class TensorSplitting(Splitting):
    """One rank's plan for a model's tensors."""

    def __init__(self, model: nn.Module, gathers_logits: bool) -> None:
        self._model, self._gathers_logits = model, gathers_logits
        self.specs: dict[torch.Tensor, ParamSpec] = {}
        self.forwards: list[Callable[..., object]] = []
        """Each replaces one module's forward, when it is given the `group`."""
        self.attributes: list[tuple[nn.Module, str, Any]] = []
        self.callers = defaultdict[str, dict[str, str]](dict)
        """For each module that calls split layers, those layers' names by their paths in it."""
        self.preparations = defaultdict[str, list[forwards.Prepare]](list)
        self.head_counts: dict[str, list[int]] = {}
        """For each attention, how many query heads each rank has."""
        self.warnings: dict[str, str] = {}

    def apply(self, mesh: Mesh) -> None:
        group = TensorGroup(Communicator(mesh.group(["tp"])))
        self.roll_call = group.batches.roll_call
        compile_callees_only(forwards.CallerForward.__call__)
        for module, name, value in self.attributes:
            vars(module)[name] = value
        for replace_forward in self.forwards:
            replace_forward(group=group)
        for name, module in self._model.named_modules():
            caller: forwards.CallerForward
            if not name or hasattr(type(module), "get_input_embeddings"):
                layers, gathers = self.callers[name], self._gathers_logits
                caller = forwards.ModelForward(module, group, layers, gathers=gathers)
            elif name in self.callers:
                caller = forwards.CallerForward(module, group, self.callers[name])
            else:
                continue
            caller.preparations = self.preparations[name]
            caller.head_counts = self.head_counts.get(name)
        for message in self.warnings.values():
            warn(message)


class _Alone(NamedTuple):
    """A layer that takes and gives whole activations, so that it may as well stay whole."""

    name: str
    tensors: list[tuple[torch.Tensor, int]]
    segment: Segment
    accept: Callable[[], None]


class _Planner:
    """The state of planning for one model."""

    def __init__(self, model: nn.Module, section: TensorParallel, ranks: int, rank: int) -> None:
        self._model, self._section, self._ranks, self._rank = model, section, ranks, rank
        self._grain = section.tp.tp_grain_size
        self._modules = dict(_parts_of(model, ""))
        self._splitting = TensorSplitting(model, not section.vocab_parallel_lm_head)
        self._rules = self._read_rules()
        self._required: dict[str, str] = {}
        """The layers that a key of the config says must be split, each with that key."""
        self._inner = defaultdict[torch.Tensor, set[nn.Module]](set)
        """The parameters that act on split activations, each with the modules in which it does."""
        self._expert_layouts: dict[Hashable, ExpertsLayout] = {}
        self._uses = defaultdict[torch.Tensor, list[str]](list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self._uses[parameter].append(name)

    def plan(self, divides_experts: bool) -> TensorSplitting:
        head = self._plan_vocabulary()
        layers = [
            Layer(name, module, rule)
            for name, module in self._modules.items()
            if (rule := self._rules.get(name)) and rule.style in CUTTING and is_linear(module)
        ]
        in_regions = self._plan_regions(layers)
        alone = [
            self._linear(layer, layer.module is head) for layer in layers if layer not in in_regions
        ]
        self._plan_alone([each for each in (*alone, *self._embeddings()) if each])
        self._plan_experts([layer.name for layer in layers])
        if not any(spec.split_over for spec in self._splitting.specs.values()):
            raise ConfigError(
                f"tensor_parallel.autotp_size is {self._ranks}, but there is no plan that splits "
                f"any layer of {type(self._model).__name__}. Name its layers in partition_config, "
                'choose a preset_model, or give the model a tp_plan, such as {"mlp.up": "colwise", '
                '"mlp.down": "rowwise"}.'
            )
        self._check_inner_parameters()
        self._check_requests()
        if not divides_experts:
            self._warn_of_whole_experts()
        return self._splitting

    def _check_inner_parameters(self) -> None:
        """One that also acts on whole activations would have that gradient counted on each rank."""
        for parameter, owners in self._inner.items():
            for name in self._uses[parameter]:
                path = name.split(".")
                above = (self._model.get_submodule(".".join(path[:n])) for n in range(len(path)))
                if owners.isdisjoint(above):
                    raise ConfigError(
                        f"{name} is tied to a parameter that acts on split activations, in a "
                        f"{min(type(owner).__name__ for owner in owners)}. Untie them, or give "
                        'its column layers "gather_output": true in '
                        "tensor_parallel.partition_config."
                    )

    def _check_requests(self) -> None:
        """Name each layer that the config asks to have split, and that has stayed whole."""
        for name, rule in self._rules.items():
            module = self._modules.get(name)
            is_asked = rule.is_from_config and rule.style in CUTTING
            if not (is_asked and module is not None and _is_layer(module)):
                continue
            if _weight(module) not in self._splitting.specs:
                reason = (
                    f"{name} cannot be split: it is too narrow, is not a plain layer, or is tied "
                    "to one that is not split in the same way"
                )
                if key := self._required.get(name):
                    raise ConfigError(f"tensor_parallel.{key} is on, but {reason}. Leave it out.")
                self._splitting.warnings.setdefault("whole", f"{reason}. It stays whole.")

    def _read_rules(self) -> dict[str, Rule]:
        """The rule of each module that has one, and of each parameter outside a plain layer."""
        rules, found = Rules(self._model, self._section), {}
        for name, module in self._modules.items():
            prefix = f"{name}." if name else ""
            if _is_layer(module):
                found[name] = rule = rules.of(name, prefix + "weight")
                if (
                    rule is None
                    and is_linear(module)
                    and self._section.partition_config.strict_mode
                ):
                    raise ConfigError(
                        f"The plan does not mention {name}, and strict_mode is on. Add a spec "
                        'for it, with "partition_type": "skip" if it is to stay whole.'
                    )
            else:
                found[name] = rules.of(name)
                is_leaf = not any(True for _ in module.children())
                for own, _ in module.named_parameters(recurse=False):
                    found[prefix + own] = rules.of(prefix + own, *[name] * is_leaf)
        for origin in rules.unmatched():
            self._splitting.warnings[origin] = (
                f"{origin} matches nothing in {type(self._model).__name__}, so it has no effect. "
                "Check it against the names that named_parameters() gives."
            )
        return {name: rule for name, rule in found.items() if rule}

    def _cut(self, tensor: torch.Tensor, dim: int, segments: Sequence[Segment]) -> None:
        spec = cut("tp", unsplit_shape(tensor), dim, runs_of(segments, self._rank))
        self._splitting.specs[tensor] = spec

    def _split_linear(
        self, layer: Layer, segments: Sequence[Segment], forward: Callable[..., object], caller: str
    ) -> None:
        for tensor, dim in layer.cut_tensors():
            self._cut(tensor, dim, segments)
        self._splitting.specs |= dict.fromkeys(layer.summed_tensors(), _SUMMED)
        self._splitting.forwards.append(partial(forward, layer, segments=segments))
        self._splitting.callers[caller][layer.name.removeprefix(caller).lstrip(".")] = layer.name

    # ---- Regions ---------------------------------------------------------------------------------

    def _plan_regions(self, layers: list[Layer]) -> set[Layer]:
        """Plan those layers that keep their activations split, and return them."""
        asked = [layer for layer in layers if layer.rule.style in (Style.COLUMN, Style.ROW)]
        # transformers gathers where its own tensor parallelism cannot follow, as in fused layers.
        gathered = [each for each in layers if each not in asked and not each.rule.is_from_config]
        judge, planned = Judge(layers, self._rules), set[Layer]()
        for candidates, generations in ((asked, 2), (gathered, 1)):  # BERT's layers are cousins
            for name, members in pair_up(self._model, candidates, generations):
                if obstacle := next(filter(None, map(self._obstacle_in_region, members)), None):
                    if candidates is asked:
                        raise ConfigError(obstacle)
                    continue
                region = Region(self._model, name, members, self._ranks, self._grain)
                verdict = judge.verdict_on(region)
                if verdict.layout and (verdict.is_rehearsed or candidates is asked):
                    self._split_region(region, verdict.layout, verdict)
                    planned.update(members)
                elif candidates is asked and region.is_attention:
                    raise refusal(region, verdict.flaw)
                elif candidates is asked:
                    self._splitting.warnings.setdefault(
                        type(region.owner).__name__,
                        f"{region} cannot keep its activations split, because {verdict.flaw}. They "
                        "are gathered, which is right but slower, here and in modules like it.",
                    )
        return planned

    def _obstacle_in_region(self, layer: Layer) -> str | None:
        obstacle = layer.obstacle
        for tensor, _ in () if obstacle else layer.cut_tensors():
            if len(uses := self._uses[tensor]) > 1 and len(self._owners_of(uses)) > 1:
                obstacle = f"{uses[0]} and {uses[1]} are tied"
        return obstacle and (
            f"{layer.name} cannot be split, because {obstacle}. Leave it and the layers around it "
            'whole, with "partition_type": "skip" in tensor_parallel.partition_config.'
        )

    def _owners_of(self, parameters: Sequence[str]) -> set[nn.Module]:
        return {self._model.get_submodule(name.rpartition(".")[0]) for name in parameters}

    def _split_region(self, region: Region, layout: Layout, verdict: Verdict) -> None:
        splitting, owner, ranks = self._splitting, region.owner, self._ranks
        for path, layer in region.layers.items():
            forward = forwards.ColumnForward if layer.is_column else forwards.RowForward
            self._split_linear(layer, layout.segments[path], forward, region.name)
        for path, (dim, segment) in layout.cut.items():
            self._cut(owner.get_parameter(path), dim, [segment])
        splitting.specs |= {owner.get_parameter(path): _SUMMED for path in layout.summed}
        for path in (*layout.cut, *sorted(layout.summed)):
            self._inner[owner.get_parameter(path)].add(owner)
        if region.is_attention:
            splitting.head_counts[region.name] = [*map(len, region.heads.of_each_rank(ranks)[0])]
        for (path, name), value in layout.attributes[self._rank].items():
            splitting.attributes.append((owner.get_submodule(path), name, value))
        for path, sizes in verdict.latents.items():
            latent = owner.get_submodule(path)
            splitting.forwards.append(partial(forwards.LatentForward, latent, sizes=sizes))
        for name, module in _parts_of(owner, region.name):
            is_inner = any(path.startswith(f"{region.relative(name)}.") for path in layout.summed)
            if is_adapted(module) and not is_inner and region.relative(name) not in region.layers:
                splitting.callers.setdefault(name, {})  # so that its dropout is alike on all ranks
        splitting.preparations[region.name].append(partial(verdict.prepare, self._rank))

    # ---- Layers on whole activations -------------------------------------------------------------

    def _plan_vocabulary(self) -> nn.Module | None:
        """Settle the rules of the embedding and of the output layer, and return the latter."""
        section, names = self._section, {module: name for name, module in self._modules.items()}
        patterns = section.partition_config.lm_head_patterns
        named = (m for name, m in self._modules.items() if name.rpartition(".")[2] in patterns)
        head = _asking(self._model, "get_output_embeddings") or next(named, None)
        tables = (module for module in names if isinstance(module, nn.Embedding))
        embedding = _asking(self._model, "get_input_embeddings") or next(tables, None)
        for module, wanted, key, style in (
            (head, section.vocab_parallel_lm_head, "lm_head", Style.GATHERED_COLUMN),
            (embedding, section.vocab_parallel_embedding, "embedding", Style.ROW),
        ):
            if wanted and module not in names:
                raise ConfigError(
                    f"tensor_parallel.vocab_parallel_{key} is on, but {type(self._model).__name__} "
                    "has no such layer that can be found. Name it in partition_config instead."
                )
            if wanted is not None and module in names:
                self._rules[names[module]] = Rule(style if wanted else Style.WHOLE, 1, True)
                self._required[names[module]] = f"vocab_parallel_{key}"
        if head in names and embedding in names and _weight(head) is _weight(embedding):
            of_head, of_embedding = (self._rules.get(names[each]) for each in (head, embedding))
            if of_head is None and of_embedding and of_embedding.style is Style.ROW:
                of_head = self._rules[names[head]] = Rule(Style.GATHERED_COLUMN)
            if of_head and of_head.style in CUTTING:
                style = Style.ROW if of_head.style in COLUMNS else Style.COLUMN
                if of_embedding is None or section.vocab_parallel_embedding is not None:
                    self._rules[names[embedding]] = Rule(
                        style, 1, bool(section.vocab_parallel_embedding)
                    )
        return head

    def _linear(self, layer: Layer, is_head: bool) -> _Alone | None:
        parent = layer.name.rpartition(".")[0]
        if isinstance(self._modules[parent], nn.MultiheadAttention):
            raise ConfigError(_uncuttable(layer.name, self._modules[parent]))
        if layer.obstacle or layer.width < self._ranks:
            return None
        forward: Callable[..., object] = forwards.ScatteredRowForward
        if layer.is_column:
            forward = forwards.HeadForward if is_head else forwards.GatheredColumnForward
        segment = Segment.even(layer.width, self._ranks, self._grain)
        accept = partial(
            self._split_linear, layer, [segment], forward, caller_of(self._model, parent)
        )
        return _Alone(layer.name, list(layer.cut_tensors()), segment, accept)

    def _embeddings(self) -> Iterator[_Alone]:
        for name, module in self._modules.items():
            rule = self._rules.get(name)
            if rule and rule.style in CUTTING and _is_plain_embedding(module):
                dim = int(rule.style in COLUMNS)
                if (size := unsplit_shape(_weight(module))[dim]) >= self._ranks:
                    segment = Segment.even(size, self._ranks, self._grain)
                    accept = partial(self._split_embedding, name, dim, segment)
                    yield _Alone(name, [(_weight(module), dim)], segment, accept)

    def _split_embedding(self, name: str, dim: int, segment: Segment) -> None:
        module: Any = self._modules[name]
        caller = caller_of(self._model, name.rpartition(".")[0])
        self._cut(_weight(module), dim, [segment])
        forward = forwards.FeaturesForward if dim else forwards.VocabularyForward
        self._splitting.forwards.append(partial(forward, module, segment=segment))
        self._splitting.callers[caller][name.removeprefix(caller).lstrip(".")] = name

    def _plan_alone(self, layers: list[_Alone]) -> None:
        """Split the layers, but for those with a tied tensor that its users would not cut alike."""
        while True:
            dims = defaultdict[torch.Tensor, list[int]](list)
            for layer in layers:
                for tensor, dim in layer.tensors:
                    dims[tensor].append(dim)
            agreed = [
                layer
                for layer in layers
                if all(
                    dims[tensor] == [dim] * len(self._owners_of(self._uses[tensor]))
                    for tensor, dim in layer.tensors
                )
            ]
            if len(agreed) == len(layers):
                break
            layers = agreed
        for layer in layers:
            layer.accept()

    # ---- Stacked experts -------------------------------------------------------------------------

    def _plan_experts(self, layers: Sequence[str]) -> None:
        """Plan each module whose own parameters the plan cuts."""
        for name, module in self._modules.items():
            prefix = f"{name}." if name else ""
            own = dict(module.named_parameters(recurse=False))
            rules = {key: self._rules.get(prefix + key) for key in own}
            cutting = {key: rule for key, rule in rules.items() if rule and rule.style in CUTTING}
            if not cutting or any(tensor in self._splitting.specs for tensor in own.values()):
                continue
            is_declared = (rule := self._rules.get(name)) and rule.style is Style.EXPERTS
            if is_declared or [len(unsplit_shape(own[key])) for key in cutting].count(3) > 1:
                self._split_experts(name, module, cutting)
            elif not any(_is_near(layer, name) for layer in layers):  # as in a gathered region
                raise ConfigError(_uncuttable(prefix + next(iter(cutting)), module))

    def _warn_of_whole_experts(self) -> None:
        """They are most of such a model, and most of transformers' plans do not name them."""
        for name, module in self._modules.items():
            own = dict(module.named_parameters(name, recurse=False))
            stacked = [key for key, tensor in own.items() if len(unsplit_shape(tensor)) == 3]
            is_skipped = (rule := self._rules.get(name)) and rule.style is Style.WHOLE
            is_named = is_skipped or any(key in self._rules for key in own)
            if name.endswith("experts") and stacked and not is_named:
                self._splitting.warnings["whole experts"] = (
                    f"The plan for tensor parallelism does not name {' or '.join(stacked)}, so "
                    "each rank keeps every expert whole. Set expert_parallel.autoep_size, or name "
                    "those weights in tensor_parallel.partition_config. With init_inference, set "
                    "moe.ep_size."
                )
                return

    def _split_experts(self, name: str, module: nn.Module, rules: dict[str, Rule]) -> None:
        layouts = layouts_of(module, rules, self._ranks, self._grain)
        if ".base_layer" in name or is_adapted(self._model.get_submodule(name)) or not layouts:
            raise ConfigError(_uncuttable(name, module))
        if (kind := (description_of(module), *rules.items())) not in self._expert_layouts:
            self._expert_layouts[kind] = self._choose(name, module, layouts)
        layout = self._expert_layouts[kind]
        for key, (dim, segments) in layout.cut.items():
            self._cut(module.get_parameter(key), dim, segments)
        self._splitting.forwards += [
            partial(forwards.PartialForward, module, biases=layout.biases),
            partial(forwards.ExpertsForward, module),
        ]

    def _choose(self, name: str, module: nn.Module, layouts: list[ExpertsLayout]) -> ExpertsLayout:
        described = f"{name} ({type(module).__name__})"
        if (right := right_layouts(module, layouts, self._ranks)) is None:
            self._splitting.warnings[type(module).__name__] = unchecked(described)
            return layouts[0]
        if (layout := next(right, None)) is None:
            raise ConfigError(
                f"{described} cannot be split over {self._ranks} ranks, because their results "
                'would not add up to its own. Leave it whole, with "partition_type": "skip" in '
                "tensor_parallel.partition_config, or divide its experts with expert_parallel."
            )
        return layout


def _parts_of(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, but one of peft's wrappers stands for all that is in it."""
    inside = None
    for path, part in module.named_modules(prefix=name):
        if inside is None or not path.startswith(inside):
            inside = f"{path}." if is_adapted(part) else None
            yield path, part


def _asking(model: nn.Module, getter: str) -> nn.Module | None:
    """What the outermost part that has this method of transformers' answers."""
    for module in model.modules():
        if inspect.getattr_static(module, getter, None):
            try:
                found = getattr(module, getter)()
            except NotImplementedError:
                return None
            return found if isinstance(found, nn.Module) else None
    return None


def _is_layer(module: nn.Module) -> bool:
    return is_linear(module) or isinstance(base_of(module), nn.Embedding)


def _weight(module: nn.Module) -> Any:
    return getattr(base_of(module), "weight", None)


def _is_plain_embedding(module: nn.Module) -> bool:
    """Whether it only looks tokens up, and perhaps scales the result."""
    if not isinstance(module, nn.Embedding) or len(list(module.parameters())) > 1:
        return False
    is_known = type(module).forward is nn.Embedding.forward or hasattr(module, "embed_scale")
    return is_known and not (module.max_norm or module.sparse or module.scale_grad_by_freq)


def _is_near(layer: str, module: str) -> bool:
    return layer.rpartition(".")[0] in (module, module.rpartition(".")[0])


def _uncuttable(name: str, module: nn.Module) -> str:
    return (
        f"The plan would split {name}, but there is no telling how a {type(module).__name__} would "
        "then compute. Linear layers, embeddings and stacked experts can be split. Leave it whole, "
        'with "partition_type": "skip" in tensor_parallel.partition_config.'
    )
