"""Refuse a pickle that would take far more memory or time than its size warrants.

A pickle may refer to one object many times, so a few bytes can stand for a vast tree. An object's
*weight* is the number of its parts, each counted as often as it is referred to.
"""

import pickletools
from dataclasses import dataclass
from typing import Any

from anyzero.checkpoint.format.values import MAX_DEPTH

_FREE_WEIGHT, _WEIGHT_PER_BYTE, _CHARACTERS_PER_WEIGHT = 1_000_000, 4, 32
_STORES = ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE")
_FETCHES = ("GET", "BINGET", "LONG_BINGET", "DUP")
_FILLS = ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS")
_TOO_HEAVY = "it refers to the same objects too many times"


@dataclass(slots=True)
class _Extent:
    """How large and how deep an object on the unpickler's stack would be."""

    weight: int = 1
    depth: int = 0


def check_program(program: bytes) -> int:
    """Follow the pickle without making anything. Returns the weight that its result may have.

    The unpickler itself would allocate a table as long as any index that it is given, and would
    hash a tuple of any weight or depth.
    """
    allowance = left = _FREE_WEIGHT + _WEIGHT_PER_BYTE * len(program)
    stack: list[_Extent] = []
    marks: list[int] = []
    memo: dict[Any, _Extent] = {}
    for opcode, argument, _ in pickletools.genops(program):
        if opcode.name == "MARK":
            marks.append(len(stack))
        elif opcode.name in _STORES:
            index = len(memo) if argument is None else argument
            if index > len(memo) + 1:
                raise ValueError(f"it numbers an object {index}, after only {len(memo)} others")
            memo[index] = stack[-1]
        elif opcode.name in _FETCHES:
            stack.append(stack[-1] if argument is None else memo[argument])
            if (left := left - stack[-1].weight) < 0:
                raise ValueError(_TOO_HEAVY)
        else:
            _apply(opcode, argument, stack, marks)
    return allowance


def _apply(opcode: Any, argument: Any, stack: list[_Extent], marks: list[int]) -> None:
    taken = opcode.stack_before
    if pickletools.markobject in taken:
        start = marks.pop() - taken.index(pickletools.markobject)
    else:
        start = len(stack) - len(taken)
    parts, stack[start:] = stack[start:], []
    if opcode.name == "BUILD":  # nothing looks into an object's state
        stack.append(parts[0])
    elif opcode.stack_after:
        made = parts.pop(0) if opcode.name in _FILLS else _Extent(_own_weight(argument))
        for part in parts:
            made.weight += part.weight
            made.depth = max(made.depth, part.depth + 1)
        if made.depth > 2 * MAX_DEPTH:
            raise ValueError("it is nested too deep")
        stack.append(made)


def check_result(value: Any, allowance: int) -> None:
    """A pickle can also fill a container after referring to it, which only the result shows."""
    weights: dict[int, int] = {}

    def weigh(value: Any) -> int:
        if not isinstance(value, dict | list | tuple | set | frozenset):
            return _own_weight(value)
        if id(value) not in weights:
            weights[id(value)] = 1  # in case it contains itself
            parts = [*value, *value.values()] if isinstance(value, dict) else value
            weights[id(value)] += sum(map(weigh, parts))
        return weights[id(value)]

    if weigh(value) > allowance:
        raise ValueError(_TOO_HEAVY)


def _own_weight(value: Any) -> int:
    return 1 + len(value) // _CHARACTERS_PER_WEIGHT if isinstance(value, str | bytes) else 1
