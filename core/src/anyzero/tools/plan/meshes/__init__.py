"""Choose the mesh for a model and a cluster.

| File | Job |
|---|---|
| `strategies` | The ways to spread a step over the ranks, and the config for each |
| `splits` | What the engine's own plans leave a rank of the model, or why they refuse |
| `memory` | A strategy's peak memory |
| `loads` | What each part of the model computes and sends for a micro-batch |
| `lengths` | How long a schedule takes |
| `timing` | A strategy's step time |
| `search` | The fastest strategy that fits |
| `report` | The table of the best, and the reasons for the choice |
| `drawing` | A schedule as text |
"""
