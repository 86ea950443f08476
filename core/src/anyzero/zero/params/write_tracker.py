"""Tell whether a summoned parameter has been written to, even through `.data`."""

from collections import deque

import torch

from anyzero._torch_private import version

_MOST_KEPT = 16  # a long block may take an alias in every forward


class WriteTracker:
    """A record of one tensor's writes. Each `.data` alias counts its own, so it keeps those too."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._start = version(tensor), tensor.data_ptr()
        self._aliases = deque[torch.Tensor]()
        self._was_written = False

    def add(self, alias: torch.Tensor) -> None:
        self._aliases.append(alias)
        if len(self._aliases) > _MOST_KEPT:
            self._was_written |= version(self._aliases.popleft()) > 0

    @property
    def was_written(self) -> bool:
        is_moved = (version(self._tensor), self._tensor.data_ptr()) != self._start
        return self._was_written or is_moved or any(map(version, self._aliases))
