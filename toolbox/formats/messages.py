"""Notices about files, on stderr, once however many ranks there are."""

import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


@functools.cache
def warn_once(text: str) -> None:
    tqdm.write(text, file=sys.stderr)  # above any progress bar


def warn_on_rank_0(text: str) -> None:
    """A notice about something that every rank finds, such as a folder's contents."""
    if is_first_rank():
        warn_once(text)


first_of_kind: dict[str, Path] = {}  # each notice of `warn_of_kind`, and the file that it was first given for


def warn_of_kind(path: Path, text: str) -> None:
    """A notice that may hold for thousands of files, and so names only the first."""
    if first_of_kind.setdefault(text, path) == path:
        warn_once(f"{path} (and any like it): {text}")


def some(names: Sequence[object], shown: int = 3) -> str:
    """Such as "a, b, c and 4 more"."""
    text = ", ".join(str(name) for name in names[:shown])
    return f"{text} and {len(names) - shown} more" if len(names) > shown else text


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
