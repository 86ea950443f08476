"""Snapshots: checkpoints in host memory, which outlive a worker and cost little enough to be many.

`keeper.py` takes them and finds them again. `folder.py` is where a host keeps them, `state_file.py`
copies a rank's state there, and `peers.py` moves files between hosts.
"""
