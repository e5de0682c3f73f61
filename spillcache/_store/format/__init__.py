"""The bytes on disk, as docs/format.md describes them. Knows nothing of budgets, and does no I/O."""


class FormatError(Exception):
    """Bytes that are not what they should be. Whoever read them adds the file's name."""
