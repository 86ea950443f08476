"""The `activation_checkpointing` section, which applies to calls of `anyzero.checkpointing`."""

from anyzero.config.section import AmountHint, Section, SwitchHint


class ActivationCheckpointing(Section):
    cpu_checkpointing: bool = False
    """Keep the activations that `anyzero.checkpointing` saves in host memory until backward."""
    contiguous_memory_optimization: SwitchHint = None
    number_checkpoints: AmountHint = None
    partition_activations: SwitchHint = None
    profile: SwitchHint = None
    synchronize_checkpoint_boundary: SwitchHint = None
