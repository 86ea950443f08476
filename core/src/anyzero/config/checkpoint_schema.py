"""The `checkpoint` section."""

from anyzero.config.section import AnyHint, Count, Section, SectionHint, SwitchHint


class Checkpoint(Section):
    use_node_local_storage: bool = False
    """Each host saves to a disk of its own. Loading then needs the same layout."""
    keep_last: Count | None = None
    """After a save, remove this model's checkpoints in that folder but for the newest so many."""
    background: bool = False
    """Copy the state to host memory, and write it while training goes on."""

    checkpoint_serialization: SwitchHint = None
    load_universal: SwitchHint = None
    parallel_write: SectionHint = None
    tag_validation: AnyHint = None
    writer: SectionHint = None
