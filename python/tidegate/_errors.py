"""The exceptions, each named for what to do next."""


class Error(Exception):
    """Any failure of Tidegate's. Its text names the thing, the place and the way out, and may change between releases."""


class InvalidError(Error):
    """A statement or an argument is wrong, or asks for what is not supported. Change it."""


class DataError(Error):
    """A row is bad, or an expression or a function fails on it. Mend the data, and try again."""


class UnavailableError(Error):
    """A file, a server, the state folder or the engine is unavailable. Trying again may help."""


class GoneError(Error):
    """A subscription cannot go on from where it is. Discard what came from it, and subscribe with a backfill."""


class UnreadableError(Error):
    """The state is damaged, or was written by a newer release."""


class InternalError(Error):
    """A bug in Tidegate."""
