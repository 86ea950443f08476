"""What `checkpoint.auto_dir` switches on: a run that saves, stops and resumes by itself.

`run.py` is what an engine calls. `resuming.py` chooses where to go on from. `schedule.py` has the
ranks agree when to save or stop, from `intervals.py` and `signals.py`. `checks.py` notices scripts
that would not resume rightly, `finish_line.py` gathers the ranks for the last save, and
`snapshots/` keeps recent steps in host memory.
"""
