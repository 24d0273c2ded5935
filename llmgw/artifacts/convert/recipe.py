"""What a family of models tells the converter."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from llmgw.artifacts.tree import quoted
from llmgw.proto.weights import Shape
from llmgw.util.errors import BadInput, Refused


class WantedTensor(NamedTuple):
    """Says what name and shape a tensor must have in the GGUF file."""

    name: str
    """In the GGUF file."""
    shape: tuple[int, ...]
    rotary_size: int = 0
    """For queries and keys, the rows of one head, which llama.cpp wants in another order."""
    exact: bool = False
    """Kept as F32, because llama.cpp adds it to activations."""


@dataclass
class Recipe:
    """Tells the converter a model's shape, and which tensors to write."""

    shape: Shape
    tensors: dict[str, WantedTensor]
    unused: str
    """A pattern for the stored tensors that play no part in serving."""
    computed: dict[str, list[float]] = field(default_factory=dict)


class UnsupportedSetting(Refused):
    """Names a setting that the converter has not been checked against."""

    def __init__(self, what: str, value: object, checked: str) -> None:
        super().__init__(f"{what} {quoted(value)} is not one that llmgw converts (it converts {checked})")


def require(settings: dict[str, Any], key: str, *accepted: object) -> None:
    """Refuses any other value. A key that is missing or null has the usual one."""
    if (value := settings.get(key)) is not None and value not in accepted:
        raise UnsupportedSetting(f"the setting {key} =", value, " or ".join(map(quoted, accepted or [None])))


def count(settings: dict[str, Any], key: str, default: int | None = None, limit: int = 2**24) -> int:
    value = default if settings.get(key) is None else settings[key]
    if type(value) is not int or not 0 < value <= limit:
        raise BadInput(f"config.json needs {key} to be a whole number from 1 to {limit:,}")
    return value


def amount(settings: dict[str, Any], key: str, default: float | None = None) -> float:
    value = default if settings.get(key) is None else settings[key]
    if not isinstance(value, int | float) or not 0 < value < 1e30:
        raise BadInput(f"config.json needs {key} to be a positive number")
    return float(value)
