"""The `checkpoint` section."""

from anyzero.config.section import Section


class Checkpoint(Section):
    use_node_local_storage: bool = False
