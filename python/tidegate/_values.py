"""Values of types that are not built in, as the compiled part takes them. It calls `plain` and `typed`."""

import dataclasses
import datetime
import decimal
import enum
import sys
import uuid
from collections.abc import Mapping

from tidegate._errors import InvalidError

MAX_DECIMAL_DIGITS = 38


def plain(value: object) -> object:
    """The same value for a row, in a simpler type."""
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal):
        return format(value, "f")
    if isinstance(value, uuid.UUID):
        return str(value)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple):
        return dict(zip(value._fields, value, strict=True)) if hasattr(value, "_fields") else list(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic | numpy.ndarray):
        # NumPy would give a time in nanoseconds as a number.
        value = value.astype("datetime64[us]") if value.dtype.kind == "M" else value
        if value.dtype.kind != "m" and not isinstance(simpler := value.tolist(), numpy.generic):
            return simpler
    raise TypeError(f"SQL has no type for a {type(value).__name__}; convert it first")


def typed(value: object) -> tuple[object, str | None]:
    """A parameter as text with its SQL type, or else in a simpler type."""
    if isinstance(value, int | decimal.Decimal):
        number = decimal.Decimal(value)
        _, digits, exponent = number.as_tuple()
        if (
            not isinstance(exponent, int)
            or (precision := max(len(digits) + max(exponent, 0), -exponent)) > MAX_DECIMAL_DIGITS
        ):
            raise ValueError(f"a DECIMAL is finite, and has at most {MAX_DECIMAL_DIGITS} digits; bind a float")
        return format(number, "f"), f"DECIMAL({precision}, {max(-exponent, 0)})"
    if isinstance(value, list | tuple | Mapping) or dataclasses.is_dataclass(value):
        raise TypeError(f"a {type(value).__name__} cannot be bound; bind each of its values")
    simpler = plain(value)
    if simpler is not None and isinstance(value, datetime.datetime):
        return simpler, "TIMESTAMP(6)" if value.utcoffset() is None else "TIMESTAMP_LTZ(6)"
    if simpler is not None and isinstance(value, datetime.date | datetime.time):
        return simpler, "DATE" if isinstance(value, datetime.date) else "TIME"
    return simpler, None


def duration(name: str, value: float | datetime.timedelta) -> datetime.timedelta:
    """An argument that is in seconds, unless it is a timedelta."""
    seconds = value.total_seconds() if isinstance(value, datetime.timedelta) else value
    if not isinstance(seconds, int | float):
        raise TypeError(f"{name} is {value!r}; give seconds or a timedelta")
    if not 0 <= seconds < datetime.timedelta.max.total_seconds():
        raise InvalidError(f"{name} is {value!r}; give seconds or a timedelta, from 0 up")
    return datetime.timedelta(seconds=seconds)


def count(name: str, value: int | None) -> int | None:
    """An argument that is a whole number, or absent."""
    if value is not None and not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; give a whole number")
    if value is not None and not 0 <= value < 2**64:
        raise InvalidError(f"{name} is {value!r}; give a whole number, from 0 up")
    return value
