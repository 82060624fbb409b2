"""Adding a hint to an exception without changing its type."""

import sys


def add_note(error: BaseException, note: str) -> None:
    if sys.version_info >= (3, 11):
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
    elif note not in str(error):
        error.args = (f"{error}\n{note}",)
