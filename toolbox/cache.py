"""Decoded samples, kept for the next draw."""

import functools
import hashlib
import io
import math
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from configurator import UserError
from toolbox.messages import warn_once

T = TypeVar("T")


CACHE_BYTES = 1 << 30  # of memory in one process, for all cached functions together
MACHINE_CACHE_BYTES = 4 << 30  # the same for all of a run's ranks and workers on one machine
STORE_GB = 50  # of disk, unless NANOVISION_CACHE_GB says otherwise
SPARE_BYTES = 5 << 30  # of the disk that the store leaves free, for checkpoints
BLOCK_BYTES = 4096
cached_bytes = 0


def share_cache(workers: int) -> None:
    """Divide this machine's cache among its ranks and their loader workers, who inherit the environment."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    os.environ["NANOVISION_PROCESSES"] = str(ranks * (1 + workers))


def cached(function: Callable[..., T]) -> Callable[..., T]:
    """Remember a function's arrays in this process's memory. For what is generated, or small."""
    memory: dict[tuple, T] = {}

    @functools.wraps(function)
    def remembered(*key: object) -> T:
        global cached_bytes
        if key in memory:
            return memory[key]
        value = function(*key)
        share = MACHINE_CACHE_BYTES // int(os.environ.get("NANOVISION_PROCESSES", 1))
        if cached_bytes < min(CACHE_BYTES, share):
            parts = value if isinstance(value, tuple) else [value]
            cached_bytes += sum(getattr(part, "nbytes", 0) for part in parts)
            memory[key] = value
        return value

    return remembered


def stored(function: Callable[..., T]) -> Callable[..., T]:
    """Remember a function's result on disk, for every rank, worker and run. For what is costly to decode.

    The arguments are plain values, paths and tuples of them. The result is an array, or a tuple of arrays and Nones.
    An entry is found again only while the files among the arguments, and the code, stay the same.
    """

    @functools.wraps(function)
    def remembered(*key: object) -> T:
        facts = [function.__qualname__, code_version(function.__code__.co_filename)]
        for leaf in leaves(key):
            facts.append(file_version(leaf) if isinstance(leaf, Path) else repr(leaf))
        name = hashlib.sha256(repr(facts).encode()).hexdigest()
        path = store_folder() / name[:2] / name[2:32]
        try:
            return read_entry(path)
        except (OSError, ValueError, EOFError):  # not there yet, or torn by a power cut
            value = function(*key)
        write_entry(path, value)
        return value

    return remembered


def leaves(value: object) -> Iterator[object]:
    """What nested tuples and lists hold. Their lengths come too, so that (1, (2, 3)) differs from ((1, 2), 3)."""
    if isinstance(value, (tuple, list)):
        yield len(value)
        for part in value:
            yield from leaves(part)
    else:
        yield value


def file_version(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return f"{path} is missing"  # whoever reads it will say so
    return f"{path.absolute()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@functools.cache
def code_version(source: str) -> str:
    """A hash of the code that a function in the file `source` can reach. This file reaches no other of ours."""
    import PIL

    files = [Path(__file__)]
    if source != __file__:
        files += [Path(source), Path(__file__).with_name("models.py")]
    code = [path.read_bytes() for path in files if path.is_file()]
    return hashlib.sha256(repr((code, PIL.__version__)).encode()).hexdigest()


def store_folder() -> Path:
    return Path(os.environ.get("NANOVISION_CACHE") or Path.home() / ".cache/nanovision")


def read_entry(path: Path) -> Any:
    with path.open("rb") as file:
        present = np.load(file)  # a flag for each part of a tuple, or one bare flag for a bare array
        parts = tuple(np.load(file) if flag else None for flag in present.ravel())
    return parts if present.ndim else parts[0]


def write_entry(path: Path, value: Any) -> None:
    """Training goes on without the entry if it cannot be kept."""
    parts = value if isinstance(value, tuple) else (value,)
    present = np.array([part is not None for part in parts])
    content = io.BytesIO()
    np.save(content, present if isinstance(value, tuple) else present[0])
    for part in parts:
        if part is not None:
            np.save(content, part, allow_pickle=False)

    partial = path.with_name(f".partial-{uuid.uuid4().hex}")  # another process may be writing the same entry
    try:
        if reserve(content.tell()):
            path.parent.mkdir(exist_ok=True)
            partial.write_bytes(content.getbuffer())
            partial.replace(path)
    except OSError as error:
        warn_once(f"{store_folder()}: cannot keep decoded samples ({error.strerror}); set NANOVISION_CACHE")


def reserve(size: int) -> bool:
    """Book room in the store. Its ledger grows by a byte for each block, which all processes can do without a lock."""
    text = os.environ.get("NANOVISION_CACHE_GB") or str(STORE_GB)
    try:
        limit = 1e9 * float(text)
    except ValueError as error:
        raise UserError(f"NANOVISION_CACHE_GB must be a number, not {text!r}") from error
    if limit == 0:
        return False
    folder = store_folder()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "ledger").open("ab") as ledger:
        if ledger.tell() * BLOCK_BYTES + size > limit or shutil.disk_usage(folder).free < SPARE_BYTES:
            warn_once(
                f"{folder}: no room for more decoded samples, so loading is slower; "
                "delete that folder, or set NANOVISION_CACHE or NANOVISION_CACHE_GB"
            )
            return False
        ledger.write(bytes(math.ceil(size / BLOCK_BYTES)))
    return True
