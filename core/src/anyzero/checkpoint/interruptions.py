"""Tell when Ctrl-C or a signal's handler has broken into anyzero's own work.

Both questions are answered from Python's frames. A flag would cost every step something, and an
interruption could leave it set.
"""

import inspect
import sys
from collections.abc import Iterator
from itertools import dropwhile, pairwise
from traceback import walk_stack, walk_tb
from types import FrameType

from anyzero._torch_private import in_backward

_ENGINE = "anyzero.engine.engine"
_MODULE_CALL = ("anyzero.zero.gather.call_wrapper", "call")
_WORKERS = ("anyzero.checkpoint.", "anyzero.optim.", "anyzero.zero.", "anyzero.mesh.")
# A forward passes through these when it follows a change to the parameters.
_REPLANNERS = ("anyzero.engine.initialization.replanning", "anyzero.mesh.coordinator")


def work_under_way() -> str | None:
    """What anyzero was doing when it ran the handler or the hook that has now called it again.

    That is "forward", "backward", "step" or "another call", or `None` for an ordinary call.
    """
    stack = (frame for frame, _ in walk_stack(sys._getframe()))
    outer = list(dropwhile(_is_part_of_this_call, stack))
    methods = {frame.f_code.co_name for frame in outer if _module_of(frame) == _ENGINE}
    if any(_module_of(frame) in _REPLANNERS for frame in outer):
        methods.discard("forward")
    if in_backward():
        methods.add("backward")
    if phase := next((name for name in ("step", "backward", "forward") if name in methods), None):
        return phase
    return "another call" if any(_module_of(f).startswith(_WORKERS) for f in outer) else None


def is_in_the_models_own_code() -> bool:
    """Whether the forward that was broken into was running the model, and not ZeRO's hooks."""
    stack = (frame for frame, _ in walk_stack(sys._getframe()))
    ours = (
        f for f in dropwhile(_is_part_of_this_call, stack) if _module_of(f).startswith(_WORKERS)
    )
    return all((_module_of(frame), frame.f_code.co_name) == _MODULE_CALL for frame in ours)


def is_interruption(error: BaseException) -> bool:
    """Whether it came from a signal, and so at any instant, and not from the code that it left."""
    if not isinstance(error, Exception):
        return True
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    # Python gives a signal's handler the frame that it interrupts.
    return any(value is caller for caller, frame in pairwise(frames) for value in _given_to(frame))


def _given_to(frame: FrameType) -> Iterator[object]:
    names, rest, _, values = inspect.getargvalues(frame)
    yield from map(values.get, names)
    if rest and isinstance(values.get(rest), tuple):
        yield from values[rest]


def _is_part_of_this_call(frame: FrameType) -> bool:
    return _module_of(frame).startswith(("anyzero.", "contextlib"))


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
