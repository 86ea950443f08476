"""Every check by name. One that another needs comes before it."""

from anyzero.conformance.checks import (
    adam,
    bench,
    builders,
    collectives,
    devices,
    dtypes,
    facts,
    graphs,
    memory,
    norm,
    pinning,
    rng,
    streams,
    tooling,
    training,
)

_ACCELERATOR = (devices, dtypes, rng, memory, streams, pinning, graphs, tooling, facts)

CHECKS = {
    check.entry.name: check
    for module in (*_ACCELERATOR, builders, adam, norm, collectives, training, bench)
    for check in module.checks.declared
}
