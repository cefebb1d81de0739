"""Fits a function of pyarrow's arrays to the compiled part, which passes and takes Arrow streams."""

import traceback
from collections.abc import Callable, Mapping
from typing import Any

from tidegate import _native
from tidegate._errors import DataError, InvalidError

Functions = Mapping[str, Callable[..., Any]]


def adapted(functions: Functions | None) -> list[tuple[str, Callable[[_native.Rows], object]]]:
    return [(signature, _adapted(signature, function)) for signature, function in (functions or {}).items()]


def _adapted(signature: str, function: Callable[..., Any]) -> Callable[[_native.Rows], object]:
    if not callable(function):
        raise TypeError(f"the function for {signature!r} is a {type(function).__name__}, which cannot be called")
    try:
        import pyarrow
    except ImportError as cause:
        raise InvalidError("functions get pyarrow's arrays; run: pip install pyarrow") from cause

    def apply(arguments: _native.Rows) -> object:
        columns = pyarrow.RecordBatchReader.from_stream(arguments).read_next_batch().columns
        # Few of pyarrow's kernels take a string view.
        columns = [
            column.cast(pyarrow.string()) if column.type == pyarrow.string_view() else column for column in columns
        ]
        try:
            result = function(*columns)
        except BaseException as cause:
            place = traceback.extract_tb(cause.__traceback__)[1:2]
            where = "".join(f" ({frame.filename}, line {frame.lineno})" for frame in place)
            raise DataError(f"{type(cause).__name__}: {cause}{where}") from cause
        if hasattr(result, "__arrow_c_stream__"):
            result = pyarrow.chunked_array(result)
        elif isinstance(result, str | bytes | Mapping) or not hasattr(result, "__len__"):
            raise DataError(f"it gave a {type(result).__name__}; give an array or a list, with a value for each row")
        return pyarrow.table({"the result": result})

    return apply
