"""Read a large JSON text into a pydantic model, and stop at the first thing that is wrong.

pydantic alone parses all of a text and lists every error, which takes a thousand times the text's
size if all its entries are malformed. Here it gets a few entries at a time.
"""

import json
import math
import re
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, TypeAdapter, ValidationError

_Model = TypeVar("_Model", bound=BaseModel)
_Place = tuple[str | int, ...]

_WINDOW = 1 << 14
"""The most characters of lists and objects that are parsed before they are checked."""
_SPACE = re.compile(r"[ \t\n\r]*")
_IGNORED = object()
"""In place of a type, for the value of an unknown key. It is parsed, and not kept."""


def finite_number(text: str) -> float:
    """For `parse_float` and `parse_constant`. Python would read 1e400 as infinity."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:30]} is not a finite number")
    return number


_decoder = json.JSONDecoder(parse_float=finite_number, parse_constant=finite_number)
_adapters: dict[int, tuple[Any, TypeAdapter[Any]]] = {}


def parse(model: type[_Model], text: str) -> _Model:
    """It raises only `ValueError`, which says what is wrong and where."""
    parser = _Parser(text)
    try:
        value = parser.value(model, ())
    except RecursionError:
        raise ValueError("it is nested too deep") from None
    if parser.peek():
        raise ValueError("text follows its end")
    checked: _Model = _validate(model, value, ())
    return checked


class _Parser:
    """A position in a JSON text. Small values go to the json module, and large ones are entered."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._next_batch = 0

    def peek(self) -> str:
        if space := _SPACE.match(self._text, self._at):
            self._at = space.end()
        return self._text[self._at : self._at + 1]

    def value(self, kind: Any, place: _Place) -> Any:
        """The next value. If it is large, its entries have been checked against the type `kind`."""
        if (opener := self.peek()) not in ("[", "{"):
            value, self._at = _decoder.raw_decode(self._text, self._at)
            return value
        try:
            value, length = _decoder.raw_decode(self._text[self._at : self._at + _WINDOW])
        except ValueError:  # it is large, or else entering it will find the fault
            return self._large_value(_bare(kind), opener, place)
        self._at += length
        return value

    def _large_value(self, kind: Any, opener: str, place: _Place) -> Any:
        if kind in (Any, _IGNORED) or get_origin(kind) is {"[": list, "{": dict}[opener]:
            return self._container(kind, opener, place)
        if not (opener == "{" and hasattr(kind, "model_fields")):
            raise ValueError(f"{_name(place)} is of the wrong type")
        values = {}
        for _ in self._entries("}"):
            field = kind.model_fields.get(key := self._key())
            value = self.value(field.annotation if field else _IGNORED, (*place, key))
            if field:
                values[key] = value
        return values

    def _container(self, kind: Any, opener: str, place: _Place) -> Any:
        is_list, inner = opener == "[", (get_args(kind) or [kind])[-1]
        closer = "]" if is_list else "}"
        entries: Any = [] if is_list else {}
        for _ in self._entries(closer):
            if (batch := self._batch(opener, closer)) is None:
                key = len(entries) if is_list else self._key()
                value = self.value(inner, (*place, key))
                batch = [value] if is_list else {key: value}
            if kind is not _IGNORED:
                batch = _validate(kind, batch, place, len(entries))
                if is_list:
                    entries += batch
                else:
                    entries |= batch
        return entries

    def _batch(self, opener: str, closer: str) -> Any:
        """Many entries at once, for speed. If a guess at an entry's end parses, it was right."""
        if (start := self._at) < self._next_batch:
            return None
        for boundary in ("},{", "},", ","):
            end = self._text.rfind(boundary, start, start + _WINDOW) + boundary.index(",")
            if end > start:
                try:
                    batch = _decoder.decode(opener + self._text[start:end] + closer)
                except ValueError:
                    continue
                if batch:
                    self._at = end
                    return batch
        self._next_batch = start + _WINDOW
        return None

    def _entries(self, closer: str) -> Iterator[None]:
        """Stop before each entry of the list or the object that begins here."""
        self._at += 1
        if self.peek() != closer:
            yield
            while self.peek() == ",":
                self._at += 1
                yield
        self._take(closer)

    def _key(self) -> str:
        if self.peek() != '"':
            raise ValueError(f"a key is missing at character {self._at}")
        key: str = self.value(str, ())
        self._take(":")
        return key

    def _take(self, character: str) -> None:
        if self.peek() != character:
            raise ValueError(f"{character!r} is missing at character {self._at}")
        self._at += 1


def _bare(kind: Any) -> Any:
    """The type without its constraints, and without `| None`."""
    if get_origin(kind) is Annotated:
        return _bare(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        choices = [choice for choice in get_args(kind) if choice is not NoneType]
        return _bare(choices[0]) if len(choices) == 1 else Any
    return kind


def _validate(kind: Any, value: Any, place: _Place, first_index: int = 0) -> Any:
    if id(kind) not in _adapters:  # not every type can be hashed
        _adapters[id(kind)] = kind, TypeAdapter(kind)
    try:
        return _adapters[id(kind)][1].validate_python(value)
    except ValidationError as error:
        problem = error.errors(include_url=False)[0]
        within = list(problem["loc"])
        if within and isinstance(within[0], int):
            within[0] += first_index
        raise ValueError(f"{_name((*place, *within))}: {problem['msg']}") from None


def _name(place: _Place) -> str:
    return ".".join(str(part)[:100] for part in place) or "its content"
