"""The `tensor_parallel` section."""

from anyzero.config.section import Index, Section


class TensorParallel(Section):
    """The `tensor_parallel` section."""

    autotp_size: Index = 0
    """How many ranks share each layer's tensors."""

    @property
    def size(self) -> int:
        return max(self.autotp_size, 1)
