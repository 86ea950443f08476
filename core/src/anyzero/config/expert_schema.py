"""The `expert_parallel` section."""

from anyzero.config.section import Count, Section


class ExpertParallel(Section):
    """The `expert_parallel` section."""

    enabled: bool = False
    """Divide each layer's experts among ranks, and send the tokens to them."""
    autoep_size: Count = 1
    """How many ranks share a layer's experts."""

    @property
    def size(self) -> int:
        return self.autoep_size if self.enabled else 1
