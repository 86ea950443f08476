"""What a 1-bit optimizer asks of the other ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch


class Ranks:
    """The ranks that step together, as such an optimizer sees them. This class is one process."""

    size = 1

    def average(self, tensors: Sequence[torch.Tensor]) -> None:
        """Replace each by its exact mean over the ranks."""

    def average_gradients(self, parameters: Iterable[torch.Tensor]) -> None:
        """The same for their gradients, unless backward has done it."""

    def average_signs(
        self, parameters: Iterable[torch.Tensor], values_of: Callable[[torch.Tensor], torch.Tensor]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each parameter, with about the mean of the ranks' values. The caller may write to it."""
        return ((parameter, values_of(parameter)) for parameter in parameters)
