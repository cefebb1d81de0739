"""What an engine gives back."""

import html
import itertools
from collections.abc import Iterator
from typing import Any

from tidegate import _native
from tidegate._errors import InvalidError

SHOWN_ROWS = 40
# A lone column, such as a plan, may be wider.
MOST_CHARACTERS, MOST_CHARACTERS_ALONE = 80, 400
CELL_STYLE = 'style="text-align: left; white-space: pre"'


def _shortened(text: str, most: int) -> str:
    """On one line, and with no character that a terminal would act on."""
    shown = "".join(each if each.isprintable() else repr(each)[1:-1] for each in text[: most + 1])
    return shown if len(shown) <= most else shown[: most - 1] + "…"


class Rows:
    """Rows, in Arrow's columns. `pyarrow.table(rows)` and `polars.DataFrame(rows)` take them with no copy.

    Iterating gives tuples of Python's values.
    """

    def __init__(self, native: _native.Rows) -> None:
        self._native = native

    @property
    def columns(self) -> list[str]:
        """The columns' names."""
        return self._native.names()

    def to_dicts(self) -> list[dict[str, Any]]:
        """Each row by its columns' names."""
        names = self.columns
        if twice := [name for name in names if names.count(name) > 1]:
            raise InvalidError(f"two columns are named `{twice[0]}`; rename one with AS")
        return [dict(zip(names, row, strict=True)) for row in self]

    def __arrow_c_stream__(self, requested_schema: object | None = None) -> object:
        return self._native.__arrow_c_stream__(requested_schema)

    def __len__(self) -> int:
        return len(self._native)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        for place in itertools.count():
            if (columns := self._native.columns(place)) is None:
                return
            yield from zip(*columns, strict=True)

    def _shown(self) -> tuple[list[list[str]], str]:
        """The header and the first rows, and a line that counts them."""
        most = MOST_CHARACTERS if len(self.columns) > 1 else MOST_CHARACTERS_ALONE
        lines = [[_shortened(cell, most) for cell in line] for line in (self.columns, *self._native.cells(SHOWN_ROWS))]
        first = f"the first {SHOWN_ROWS} of " if len(self) > SHOWN_ROWS else ""
        return lines, f"{first}{len(self):,} row{'' if len(self) == 1 else 's'}"

    def __repr__(self) -> str:
        lines, count = self._shown()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        return "\n".join([*("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines), f"({count})"])

    def _repr_html_(self) -> str:
        (header, *body), count = self._shown()

        def row(tag: str, cells: list[str]) -> str:
            return "<tr>" + "".join(f"<{tag} {CELL_STYLE}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        table = f"<thead>{row('th', header)}</thead><tbody>{''.join(row('td', cells) for cells in body)}</tbody>"
        # Those classes keep a notebook from setting the text between dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore"><table>{table}</table><small>{count}</small></div>'


class Changes(Rows):
    """Some changes to a table or a view. One key's are in order, and a large epoch comes as several of these.

    The first column is `op`: `+I` for a new row, `-U` and then `+U` for an update, and `-D` for a row that is taken back.
    If the table has a column of that name, it is `_op`.
    """

    def __init__(self, native: _native.Changes) -> None:
        super().__init__(native.rows_with_kinds())
        self._changes = native

    def __bool__(self) -> bool:
        """Even with no rows, they may complete an epoch, and are not a subscription's end."""
        return True

    @property
    def epoch(self) -> int | None:
        """The epoch that committed them, unless they are uncommitted or a backfill goes on."""
        return self._changes.epoch()

    @property
    def completed_epoch(self) -> int | None:
        """That epoch, if these are its last changes. It is what to store, and to subscribe `after`."""
        return self._changes.completed_epoch()

    @property
    def starts_epoch(self) -> bool:
        """Whether these are the first changes of an epoch, or of a backfill."""
        return self._changes.starts_epoch()
