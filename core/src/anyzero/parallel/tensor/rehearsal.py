"""Run a region's own code on stand-ins, whole and as each rank would, and compare the results.

Splitting is right only if the code between the column layers and the row layer treats each rank's
features on their own. A mean over all features does not, and raises no error. So the module is
copied, with random parameters that take almost no memory, and with *stubs* for its split layers,
which note their input and return random values. On each rank, the row layer's stub must be given
that rank's part of what it was given when the region was whole, and nothing else may change.

Autograd then tells which parameters reach the row layer without passing through a column layer.
Each rank will have only a part of their gradients.

In training, each rank draws its own random numbers from the first column layer to the row layer.
So the copy is also run in that way, with two seeds, and only the row layer's input may differ.
"""

import inspect
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from anyzero._torch_private import map_tensors
from anyzero.parallel.splitting import unsplit_shape
from anyzero.parallel.tensor._torch_private import bare_copy, tree_leaves, without_dispatch_modes
from anyzero.parallel.tensor.layers import Layer, is_adapted, runs_of, take
from anyzero.parallel.tensor.regions import Layout, LocalConfig, Region

_SAMPLES, _LENGTH = 2, 3
_SHARED_SEED = 2
_ROTARY = "the rotary part of "
# Arguments that often have a default, although the module needs them.
_OPTIONAL = ("position_embeddings", "position_ids", "attention_mask")


class Call(NamedTuple):
    """The arguments of a region's owner."""

    args: Sequence[Any]
    kwargs: dict[str, Any]


class _Run(NamedTuple):
    """What one run of the copy showed."""

    given: dict[str, list[torch.Tensor]]
    """The inputs of each stub. The module's own results are under the empty name."""
    sources: dict[str, torch.Tensor]
    """The whole tensors that need gradients, by name."""
    is_random: bool


class Rehearsal:
    """A region's stand-in. It keeps the unsplit shapes, so it can also run after the cutting."""

    def __init__(
        self, region: Region, layers: Sequence[Layer], latents: Mapping[str, tuple[int, int]]
    ) -> None:
        """`layers` are all that are split within its owner. `latents` have their parts' sizes."""
        self.region, self._latents = region, latents
        self._outputs = {region.relative(layer.name): layer.out_size for layer in layers}
        self._outputs |= {name: sum(sizes) for name, sizes in latents.items()}
        self._row = region.relative(region.row.name)
        self._parameters = {name for name, _ in region.owner.named_parameters()}
        self._template = bare_copy(region.owner, _without_values)

    def on_guessed_arguments(self) -> "Trial | None":
        """A trial with small arguments, if the module accepts any that can be guessed."""
        trials = (self.on(call, is_guessed=True) for call in _guesses(self.region))
        return next(filter(None, trials), None)

    def on(self, call: Call, *, is_guessed: bool = False) -> "Trial | None":
        """A trial with those arguments, unless the whole region cannot be run on them."""
        run = partial(self._run, call, is_guessed)
        try:
            with apart():
                whole = run(None, 0)
                inner = _reaching(whole.given[self._row], whole.sources)
                others = [x for name, xs in whole.given.items() if name != self._row for x in xs]
                outer = _reaching(others, {name: whole.sources[name] for name in inner})
        except Exception:  # the module's own code, on arguments that it may not expect
            return None
        flaw = None
        if uncalled := [name for name in self.region.layers if not whole.given[name]]:
            flaw = f"its forward does not call {uncalled[0]}"
        elif whole.is_random:
            flaw = "it draws random numbers even in evaluation, so no split of it can be checked"
        elif outer:
            flaw = f"{outer[0]} is used both on split activations and on whole ones"
        elif mixed := [n for n in inner if not (n in self._parameters or n.startswith(_ROTARY))]:
            flaw = f"{mixed[0]} is whole, but meets split activations outside a column layer"
        elif is_guessed and self._drops_whole_activations(call):
            flaw = "it draws random numbers for whole activations, between its split layers"
        return Trial(run, whole, self._row, [n for n in inner if n in self._parameters], flaw)

    def _drops_whole_activations(self, call: Call) -> bool:
        """Whether ranks would come to differ in tensors that they must all have alike."""
        outside = []
        for seed in (0, 1):
            try:
                with apart():
                    given = self._run(call, True, None, 0, seed).given
            except Exception:  # as with a batch norm, whose statistics are stand-ins
                return False
            outside.append([x for name, xs in given.items() if name != self._row for x in xs])
        return not all(map(are_close, *outside))

    def _run(
        self,
        call: Call,
        is_guessed: bool,
        layout: Layout | None,
        rank: int,
        seed: int | None = None,
    ) -> _Run:
        """As that rank, or with no layout, whole. Given a `seed` for the split part, it trains."""
        tensors = [leaf for leaf in tree_leaves(tuple(call)) if isinstance(leaf, torch.Tensor)]
        like = next((x for x in tensors if x.is_floating_point()), tensors[0].float())
        given, sources = defaultdict[str, list[torch.Tensor]](list), dict[str, torch.Tensor]()

        def source(name: str, values: torch.Tensor) -> torch.Tensor:
            sources[name] = values.detach().clone().requires_grad_()
            return sources[name].clone()

        def stand_in(name: str, meta: torch.Tensor) -> torch.Tensor:
            if not meta.is_floating_point():
                return torch.zeros((), dtype=meta.dtype, device=like.device).expand(meta.shape)
            learn = partial(source, name) if name in self._parameters else None
            values = stand_in_for(name, meta.shape, like, learn)
            if layout and name in layout.cut:
                dim, segment = layout.cut[name]
                return take(values, dim, runs_of([segment], rank))
            return values

        def stub(name: str, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            given[name].append(x.clone())
            if seed is not None:
                is_column = name in self.region.layers and name != self._row
                torch.default_generator.manual_seed(seed if is_column else _SHARED_SEED)
            call_name, size = (
                f"the output of {name}{' again' * (len(given[name]) - 1)}",
                outputs[name],
            )
            # The ramp gives each rank's features a mean and a spread of their own.
            ramp = torch.linspace(0.25, 1, size, device=like.device).to(like.dtype)
            values = (random_values(call_name, [*x.shape[:-1], size], like) + 1) * ramp
            if name in self._latents:
                latent, rotary = values.split(list(self._latents[name]), -1)
                return torch.cat([source(call_name, latent), source(_ROTARY + name, rotary)], -1)
            if name not in self.region.layers or name == self._row:
                return source(call_name, values)
            if layout:
                return take(values, -1, runs_of(layout.segments[name], rank, used=True)).clone()
            return values

        def argument(x: torch.Tensor) -> torch.Tensor:
            return source(f"its input {len(sources)}", x) if x.requires_grad else x.clone()

        args, kwargs = map_tensors(argument, tuple(call))
        copy, outputs = bare_copy(self._template, stand_in), self._outputs
        for name in outputs:
            vars(copy.get_submodule(name))["forward"] = partial(stub, name)
        if layout:
            kwargs = self.region.local_arguments(kwargs, rank)
            for (path, name), value in layout.attributes[rank].items():
                vars(copy.get_submodule(path))[name] = value
        for module in copy.modules() if is_guessed else ():  # other kernels may need a device
            if hasattr(config := vars(module).get("config"), "_attn_implementation"):
                vars(module)["config"] = LocalConfig(config, {"_attn_implementation": "eager"})
        if seed is not None:
            _start_training(copy)
        before = torch.get_rng_state()
        with _WithoutDropout() if seed is None else nullcontext():
            returned = copy(*args, **kwargs)
        results = [x for x in tree_leaves(returned) if isinstance(x, torch.Tensor)]
        # An attention's other results, such as its weights, are for the rank's own heads.
        given[""] = results[:1] if self.region.is_attention else results
        return _Run(given, sources, not torch.equal(before, torch.get_rng_state()))


class Trial:
    """A region that has been run whole, with which layouts can be compared."""

    def __init__(
        self, run: "partial[_Run]", whole: _Run, row: str, inner: list[str], flaw: str | None
    ) -> None:
        self._run, self._whole, self._row = run, whole, row
        self.inner = inner
        """The parameters that act on the split activations."""
        self.flaw = flaw
        """What would be wrong with any layout."""

    def flaw_of(self, layout: Layout) -> str | None:
        """What would go wrong with that layout, if anything."""
        if self.flaw:
            return self.flaw
        if missed := set(self.inner) - layout.summed - layout.cut.keys():
            return f"{min(missed)} acts on split activations, but its gradient would not be summed"
        for rank in range(len(layout.attributes)):
            try:
                with apart():
                    split = self._run(layout, rank)
            except Exception as error:
                return f"with a part of the features, its forward raises {error!r}"
            own = runs_of(layout.segments[self._row], rank)
            for name, inputs in self._whole.given.items():
                expected = [take(x, -1, own) for x in inputs] if name == self._row else inputs
                if not _are_alike(split.given[name], expected):
                    return (
                        "it combines features that different ranks would have, so "
                        f"{f'the input of {name}' if name else 'its result'} would be wrong"
                    )
        return None


class _WithoutDropout(TorchFunctionMode):
    """Some modules drop elements even in evaluation, and then no two runs could be compared."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if "dropout" in name and args:
            return args[0]
        if name == "scaled_dot_product_attention" and len(args) > 4:
            args = (*args[:4], 0.0, *args[5:])
        elif name == "scaled_dot_product_attention":
            kwargs = {**kwargs, "dropout_p": 0.0}
        return func(*args, **kwargs)


def _are_alike(found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> bool:
    return len(found) == len(expected) and all(map(are_close, found, expected))


def are_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether they differ only by rounding."""
    tolerance = 1e-3 if found.element_size() > 2 else 3e-2
    x, y = (each.detach().float().nan_to_num(0, 0, 0) for each in (found, expected))
    return x.shape == y.shape and bool((x - y).norm() <= tolerance * y.norm())


def stand_in_for(
    name: str,
    shape: Sequence[int],
    like: torch.Tensor,
    learn: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> torch.Tensor:
    """A random parameter whose elements overlap in memory. `learn` may replace that memory."""
    values = random_values(name, [sum(shape) + 1], like)
    values = values / shape[-1] ** 0.5 if len(shape) > 1 else 1 + values / 4
    return (learn(values) if learn else values).as_strided(shape, [1] * len(shape))


def _start_training(module: nn.Module) -> None:
    """But for adapters, which always draw from the stream that all ranks share."""
    if not is_adapted(module):
        module.training = True
        for child in module.children():
            _start_training(child)


@contextmanager
def apart() -> Iterator[None]:
    """The body records gradients, and whatever is running around it sees nothing of it."""
    state = torch.get_rng_state()
    try:
        with (
            without_dispatch_modes(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.device("cpu"),
            torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        torch.set_rng_state(state)


def _without_values(name: str, tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(unsplit_shape(tensor), dtype=tensor.dtype, device="meta")


def random_values(
    name: str, shape: Sequence[int], like: torch.Tensor | None = None
) -> torch.Tensor:
    """The same values for the same name."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    return values if like is None else values.to(like.device, like.dtype)


def _reaching(results: Sequence[torch.Tensor], sources: Mapping[str, torch.Tensor]) -> list[str]:
    """The sources on which any of the results depends."""
    results = [x for x in results if x.requires_grad]
    if not (results and sources):
        return []
    weights = [random_values("weights", x.shape, x) for x in results]
    gradients = torch.autograd.grad(
        results, list(sources.values()), weights, retain_graph=True, allow_unused=True
    )
    return [name for name, g in zip(sources, gradients, strict=True) if g is not None and g.any()]


def _guesses(region: Region) -> Iterator[Call]:
    """Arguments for the owner, by the names that models commonly give them."""
    batch = (_SAMPLES, _LENGTH)
    parameters = list(inspect.signature(type(region.owner).forward).parameters.values())[2:]
    linear = (m.in_features for m in region.owner.modules() if isinstance(m, nn.Linear))
    widths = dict.fromkeys([region.row.out_size, region.columns[0].in_size, *linear])
    inputs = [random_values("input", [*batch, width]).requires_grad_() for width in widths]
    positions = torch.arange(_LENGTH, device="cpu")
    counts = torch.arange(_LENGTH + 1, device="cpu").repeat(_SAMPLES, 1)  # for sparse attention
    masks = [None, torch.zeros(_SAMPLES, 1, _LENGTH, _LENGTH, device="cpu"), counts]
    for x in [*inputs, positions.repeat(_SAMPLES, 1)]:
        for rotary, mask in product(_rotary_guesses(region), masks):
            known = {
                "attention_mask": mask,
                "position_embeddings": rotary,
                "freqs_cis": rotary[0] if isinstance(rotary, torch.Tensor) else None,
                "position_ids": positions.repeat(_SAMPLES, 1),
                "cache_position": positions,
                "start_pos": 0,
                "residual": x,
                "input_tensor": x,
                "shared_kv_states": {},
            }
            if region.is_attention:
                known["alibi"] = random_values(
                    "alibi", [_SAMPLES * region.heads.queries, 1, _LENGTH]
                )
            needed = (
                each.name
                for each in parameters
                if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
                and (each.default is each.empty or each.name in _OPTIONAL)
            )
            yield Call([x], {name: known.get(name) for name in needed})


def _rotary_guesses(region: Region) -> Iterator[Any]:
    """Cosines and sines, or complex numbers, for all of a head or a part of it."""
    if region.is_attention:
        named = map(
            region.size_named, ("qk_rope_head_dim", "rotary_dim", "rotary_ndims", "head_dim")
        )
        for size in dict.fromkeys(filter(None, [*named, region.head_size])):
            half = random_values("angles", [_SAMPLES, _LENGTH, size // 2])
            for angles in (torch.cat([half, half], -1), half):
                yield angles.cos(), angles.sin()
            yield torch.polar(torch.ones_like(half), half)
    yield None
