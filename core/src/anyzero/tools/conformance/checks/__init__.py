"""Every check by name. One that another needs comes before it."""

from anyzero.tools.conformance.checks import (
    bench,
    builders,
    codec,
    collectives,
    devices,
    dtypes,
    facts,
    files,
    graphs,
    memory,
    messages,
    narrow_steps,
    norm,
    pinning,
    rng,
    shared_memory,
    steps,
    streams,
    tooling,
    training,
)

_ACCELERATOR = (devices, dtypes, rng, memory, streams, pinning, graphs, tooling, facts)
_IN_ORDER = (
    *(module.checks for module in (*_ACCELERATOR, builders)),
    *steps.checks,
    narrow_steps.checks,
    *(
        module.checks
        for module in (norm, codec, files, collectives, messages, shared_memory, training, bench)
    ),
)

CHECKS = {check.entry.name: check for checks in _IN_ORDER for check in checks.declared}
