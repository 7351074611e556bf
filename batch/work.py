"""What passes from stage to stage, and the two ways in which it goes wrong."""

from dataclasses import dataclass, field
from typing import Any

Value = str | int | float | bool


class BatchError(Exception):
    """No row can run, so the batch stops."""


class RowError(Exception):
    """This row cannot run, and the others go on."""


@dataclass
class Output:
    """`content` is an array of pixels until it is encoded, and then a file's bytes."""

    prefix: str
    suffix: str
    content: Any


@dataclass
class Row:
    number: int  # As a spreadsheet or an editor shows it.
    values: dict[str, Value]  # By column.
    error: str | None = None
    stops_batch: bool = False
    key: str = ""  # The same for the same work, in any later run.
    pictures: dict[str, Any] = field(default_factory=dict)  # What the row's Load Image nodes give, by node.
    sources: dict[str, str] = field(default_factory=dict)  # A fingerprint of each model and picture, by path.
    outputs: list[Output] = field(default_factory=list)
    metadata: str | None = None  # The workflow as it ran, for a picture to carry.
    seconds: float = 0.0
