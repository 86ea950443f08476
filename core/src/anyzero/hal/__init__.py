"""The hardware abstraction layer: all that a backend implements.

Each of its four interfaces is the file `interface.py` of a package:

- `plugins`: the hook by which a backend announces itself;
- `accelerator`: its devices, streams and memory;
- `ops`: its kernels, and the builders that load them;
- `collectives`: how its tensors travel between ranks.

A backend imports those packages, `host` and `anyzero.errors`, and nothing else of anyzero's.
"""
