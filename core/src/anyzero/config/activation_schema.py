"""The `activation_checkpointing` section."""

from anyzero.config.section import Section


class ActivationCheckpointing(Section):
    cpu_checkpointing: bool = False
