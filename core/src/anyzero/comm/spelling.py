"""DeepSpeed and torch give some arguments different names, and scripts use both."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def also_spelled(**ours: str) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        @wraps(function)
        def respelled(*args: Any, **keywords: Any) -> Any:
            return function(*args, **{ours.get(name, name): keywords[name] for name in keywords})

        return cast(Function, respelled)

    return decorate
