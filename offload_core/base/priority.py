"""Which model keeps its memory when there is not enough for all."""

from enum import IntEnum


class Priority(IntEnum):
    low = 0
    normal = 1
    high = 2

    @classmethod
    def named(cls, name: str) -> "Priority":
        if name not in cls.__members__:
            raise ValueError(f"priority: {name!r} is not one of {', '.join(cls.__members__)}.")
        return cls[name]
