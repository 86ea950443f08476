"""Train while measuring the most weights that are ever whole, and say how many may be."""

import weakref
from dataclasses import dataclass
from functools import partial

from anyzero.zero.params.mapped import MappedFlat
from tests.support.parity import assert_matches_reference, weights_of
from tests.support.ranks import wait_for_gloo


class Gauge:
    """It looks at every allocation, and counts a storage for as long as anything keeps it alive.

    Weights in shared memory take none of their own, and count for as long as they are fetched.
    """

    def __init__(self, engine):
        self.peak = 0
        self._model, self._units = engine.module, engine._sharded._units
        self._storages = weakref.WeakKeyDictionary()
        self._mapped = [flat.whole for flat in self._units if isinstance(flat, MappedFlat)]
        for whole in self._mapped:
            whole.allocate = partial(self._map_and_look, whole)
        allocate = engine._sharded.pool.allocate

        def allocate_and_look(storage, nbytes):
            allocate(storage, nbytes)
            if any(storage is flat.whole.storage for flat in self._units):
                self._storages[storage] = nbytes
                self.peak = max(self.peak, self._count())

        engine._sharded.pool.allocate = allocate_and_look

    def _map_and_look(self, whole):
        type(whole).allocate(whole)
        self.peak = max(self.peak, self._count())

    @property
    def now(self):
        wait_for_gloo()
        return self._count()

    def _count(self):
        copied = sum(nbytes for storage, nbytes in self._storages.items() if storage.nbytes())
        return copied + sum(whole.nbytes for whole in self._mapped)

    @property
    def total(self):
        return _bytes(set(self._units.values()))

    @property
    def bound(self):
        """The root unit, the three largest others, a recomputed region, and those read outside.

        A model names the last two in `regions`, lists of modules, and `outsiders`, parameters.
        """
        model = self._model
        root = self._units_of(model.parameters(recurse=False))
        others = sorted(_bytes([unit]) for unit in set(self._units.values()) - root)
        regions = [
            _bytes(self._units_of(p for module in region for p in module.parameters()))
            for region in getattr(model, "regions", [])
        ]
        outsiders = self._units_of(getattr(model, "outsiders", []))
        return _bytes(root | outsiders) + sum(others[-3:]) + max(regions, default=0)

    def _units_of(self, parameters):
        wanted = set(parameters)
        return {unit for flat, unit in self._units.items() if wanted & set(flat.parameters)}


def _bytes(units):
    return sum(flat.whole.tensor.nbytes for unit in units for flat in unit.flats)


def through_the_engine(engine, loss):
    engine.backward(loss)


def plainly(engine, loss):
    loss.backward()


@dataclass
class Run:
    weights: dict
    norms: list
    peak: int
    bound: int
    total: int


def train_gauged(engine, recipe, backward=through_the_engine, forward=None):
    gauge, norms = Gauge(engine), []
    for step in range(recipe.steps):
        for micro_step in range(recipe.accumulation):
            batch = recipe.batch(step, micro_step, engine.global_rank).to(engine.device)
            backward(engine, (forward or engine)(batch))
            engine.step()
        norms.append(engine.get_global_grad_norm())
    assert gauge.now == 0
    weights = {name.replace("_orig_mod.", ""): value for name, value in weights_of(engine).items()}
    run = Run(weights, norms, gauge.peak, gauge.bound, gauge.total)
    engine.destroy()
    return run


def assert_right(name, recipe, runs, bounded=True):
    """`runs` has a list of runs for each rank. The bound must leave out some of the model."""
    try:
        assert_matches_reference(recipe, [[(r.weights, r.norms) for r in own] for own in runs])
    except AssertionError as error:
        raise AssertionError(f"{name}: {error}") from error
    for run in (run for own in runs for run in own if bounded and run.total):
        sizes = f"{name}: {run.peak} bytes gathered, {run.bound} allowed, of {run.total}"
        assert 0 < run.peak <= run.bound < run.total, sizes
