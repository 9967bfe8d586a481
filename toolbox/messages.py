"""Notices and progress bars on stderr, once however many ranks there are."""

import functools
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    """A message for the user, once however many ranks there are."""
    if is_first_rank():
        tqdm.write(text, file=sys.stderr)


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


class LogLines:
    """Where a bar goes when stderr is a file: each redraw becomes a line of its own."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)


def progress(items: Iterable | None = None, **options: Any) -> tqdm:
    """A bar with the time left, on the first rank. In a log file it stays out of short work and is seldom redrawn."""
    if not sys.stderr.isatty():
        options = {"file": LogLines(), "position": 0, "mininterval": 30, "maxinterval": 30, "delay": 5} | options
    return tqdm(items, disable=not is_first_rank(), **options)
