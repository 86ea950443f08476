"""Tensor parallelism: each rank of a group computes a part of every large layer.

| File | Job |
|---|---|
| `styles` | Reads the config and the model's `tp_plan`: how each layer is to be split |
| `layers` | A linear layer with its adapters, and the division of its features |
| `regions` | Pairs column layers with row layers, and proposes ways to divide what lies between |
| `rehearsal` | Tries a proposal on stand-ins, to see whether it gives the unsplit result |
| `verdicts` | Chooses each region's proposal, and checks its first call if need be |
| `experts` | Proposes and tries ways to divide a module of stacked experts |
| `planning` | Puts those together into specs and changes of the modules |
| `forwards` | What the split modules run |
| `gathered` | Logits and weights that look whole, and the loss on split logits |
| `batches` | Checks that a group's ranks have the same batch, and are in the same call |
"""

from anyzero.parallel.tensor.planning import plan_tensor

__all__ = ["plan_tensor"]
