"""Makes values from the request types of the `openai` and `anthropic` SDKs."""

import collections.abc
import typing
from functools import cache

import typing_extensions

hints_of = cache(typing_extensions.get_type_hints)


def samples(kind, name=""):
    """Values of a type that between them take each branch of every union. All free text in them starts with `kept`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if typing_extensions.is_typeddict(kind):
        fields = {key: samples(own, key) for key, own in hints_of(kind).items()}
        fields = {key: own for key, own in fields.items() if own}
        return [
            {key: own[min(number, len(own) - 1)] for key, own in fields.items()}
            for number in range(max(map(len, fields.values()), default=1))
        ]
    if origin is typing.Union:
        return [value for each in arguments for value in samples(each, name)]
    if origin in (typing.Literal, typing_extensions.Literal):
        return [arguments[0]]
    if origin is dict or kind is object:
        return [{"key": f"kept_{name}"}]
    if origin and (issubclass(origin, collections.abc.Iterable) or origin.__name__ == "SequenceNotStr"):
        return [[each] for each in samples(arguments[0], name)]
    return {str: [f"kept_{name}"], int: [1], float: [1.0], bool: [False]}.get(kind, [])
