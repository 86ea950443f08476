"""The device module's streams and events, which are torch's own classes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Event, Stream
from torch.accelerator import current_stream, set_stream

__all__ = ["Event", "Stream", "current_stream", "default_stream", "set_stream", "stream"]


def default_stream(device: torch.device | str | int | None = None) -> Stream:
    current = current_stream(device)
    return Stream(stream_id=0, device_index=current.device_index, device_type=current.device_type)


@contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    """Make the stream and its device current. `None` changes nothing."""
    with stream or current_stream():
        yield
