"""Closes what is still open when the interpreter ends, while its threads can still call Python."""

import atexit
import logging
import weakref
from typing import Protocol

from tidegate._errors import Error


class Closable(Protocol):
    def close(self) -> None: ...


OPEN: weakref.WeakSet[Closable] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for each in list(OPEN):
        try:
            each.close()
        except Error as error:
            logging.getLogger("tidegate").error("%s", error)


def close_after(closable: Closable, error: BaseException | None) -> None:
    """Ends a `with` block. A flow's failure does not take the place of the error that left the block, which is often itself."""
    try:
        closable.close()
    except Error as failure:
        if error is None:
            raise
        if str(failure) != str(error):
            logging.getLogger("tidegate").error("%s", failure)
