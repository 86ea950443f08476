"""The end of an encoded collective."""

from collections.abc import Callable, Sequence

import torch

from anyzero.hal.collectives import Handle


class Decoding:
    """The handle of records that are on their way. Waiting for it decodes them, once.

    On a device that happens on a side stream, and holds up neither the host nor compute.
    """

    def __init__(
        self, arrival: Handle, decode: Callable[[], None], buffers: Sequence[torch.Tensor]
    ) -> None:
        """The `buffers` last as long as it does, which is until compute has been made to wait."""
        self._arrival, self._decode, self._buffers = arrival, decode, buffers
        self._is_decoded = False

    def wait(self) -> None:
        if not self._is_decoded:
            self._arrival.wait()
            with torch.inference_mode(False), torch.no_grad():
                self._decode()
            self._is_decoded = True
