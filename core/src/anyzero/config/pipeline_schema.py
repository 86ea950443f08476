"""The `pipeline` section."""

from typing import Any

from anyzero.config.section import Index, Section


class Pipeline(Section):
    """The `pipeline` section."""

    split: Any = None
    """Where an unmodified model is cut into stages."""
    stages: Index = 1
    """How many ranks the model is cut over."""

    @property
    def size(self) -> int:
        return max(self.stages, 1) if self.split else 1
