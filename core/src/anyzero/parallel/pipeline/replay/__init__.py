"""Run one stage of an unmodified model.

Every stage calls the model's own forward. What that does with the batch alone, such as making masks
and positions, each stage does for itself. Anything else is a *step*: a call of a layer, or an
operation on a weight, on random numbers or on the result of an earlier step. Each step runs on one
stage only.

A stage records its steps on a *trail*, and stops when the model calls a later stage's layer. It
sends on the trail, with the results that the model's code still refers to. The next stage *replays*
the trail: each of those steps returns at once what it returned before, with stand-ins for the
tensors that were not sent. Where the trail ends, the stage starts to compute.

What a layer leaves elsewhere cannot be replayed, so a few *checked* forwards look for it.
"""
