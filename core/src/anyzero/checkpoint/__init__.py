"""Checkpoints: one format, which loads at any stage and on any number of ranks.

`checkpointer.py` is what an engine calls. Each folder below may import those after it:

- `deepspeed/` converts DeepSpeed's checkpoints to this format.
- `save/` and `load/` move an engine's state to a folder, and back.
- `export/` makes whole state dicts, in memory and as the files that other tools read.
- `state/` is the state of a run, as its components give it.
- `format/` is the files on the disk. It needs no engine and no other rank.

`auto/` is what `checkpoint.auto_dir` switches on, and uses all of those.

`failures.py` makes one rank's error every rank's, `interruptions.py` recognises signals, and
`progress.py` reports on long operations.
"""
