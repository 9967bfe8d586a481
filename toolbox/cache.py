"""Decoded samples, kept for the next draw.

The store on disk has a folder for each generation of a function's code. Samples are drawn uniformly, so a generation
that is in use is never thinned: that would gain nothing.
"""

import contextlib
import contextvars
import functools
import hashlib
import json
import math
import os
import shutil
import sys
import time
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from configurator import UserError
from toolbox.fingerprint import Fingerprint, file_version, text_version
from toolbox.messages import warn_once
from toolbox.provenance import is_library

T = TypeVar("T")


CACHE_BYTES = 1 << 30  # of memory in one process, for all cached functions together
MACHINE_CACHE_BYTES = 4 << 30  # the same for all of a run's ranks and workers on one machine
STORE_GB = 50  # of disk, unless NANOVISION_CACHE_GB says otherwise
SPARE_BYTES = 5 << 30  # of the disk that the store leaves free, for checkpoints
BLOCK_BYTES = 4096
cached_bytes = 0
_IDLE_SECONDS = 600  # a generation that nobody has used for this long makes room for another
_DEAD_SECONDS = 30 * 86400  # and after this long it goes in any case
_LONG = 32  # items: the files of a longer tuple, such as a clip's frames, are looked at once in a process
_long_keys: dict[int, tuple[tuple, str]] = {}  # by id; the tuple is held so that its id stays its own
_last_marked: dict[Path, float] = {}  # when this process last marked a generation as in use
_opened: contextvars.ContextVar[dict | None] = contextvars.ContextVar("opened", default=None)  # path: version


def share_cache(workers: int) -> None:
    """Divide this machine's cache among its ranks and their loader workers, who inherit the environment."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    os.environ["NANOVISION_PROCESSES"] = str(ranks * (1 + workers))


def _code_digest(function: Callable) -> Callable[[], str]:
    """Gives the hash of what the function reaches at the time of asking."""
    known: list[Fingerprint] = []

    def digest() -> str:
        if not (known and known[0].is_current()):
            known[:] = [Fingerprint(function)]
        return known[0].digest

    return digest


def cached(function: Callable[..., T]) -> Callable[..., T]:
    """Remember a function's arrays in this process's memory. For what is generated, or small."""
    memory: dict[tuple, tuple[T, dict]] = {}  # with the files that were read for each
    code = _code_digest(function)

    @functools.wraps(function)
    def remembered(*arguments: object) -> T:
        global cached_bytes
        key = (code(), arguments)
        value, files = memory.get(key) or _watch(function, arguments)
        _note_files(files)
        share = MACHINE_CACHE_BYTES // int(os.environ.get("NANOVISION_PROCESSES", 1))
        if key not in memory and cached_bytes < min(CACHE_BYTES, share):
            parts = value if isinstance(value, tuple) else [value]
            cached_bytes += sum(getattr(part, "nbytes", 0) for part in parts)
            memory[key] = value, files
        return value

    return remembered


def stored(function: Callable[..., T]) -> Callable[..., T]:
    """Remember a function's result on disk, for every rank, worker and run. For what is costly to decode.

    The arguments are plain values, paths and tuples of them. The result is an array, or a tuple of arrays and Nones.
    An entry is found again only while the code that it reaches, and the files that it names or opens, stay the same.
    """
    code = _code_digest(function)

    @functools.wraps(function)
    def remembered(*arguments: object) -> T:
        if not _store_limit():
            return function(*arguments)
        generation = store_folder() / f"code-{code()}"
        name = hashlib.sha256(os.fsencode(_key_of(arguments))).hexdigest()
        path = generation / name[:2] / name[2:32]
        _mark_in_use(generation)
        with contextlib.suppress(OSError, ValueError):  # not there yet, damaged, or made from other files
            return read_entry(path)
        value, files = _watch(function, arguments)
        _note_files(files)
        write_entry(path, value, files)
        return value

    return remembered


@functools.cache
def _class_digest(kind: Any) -> str:
    return Fingerprint(kind).digest


def _key_of(value: object) -> str:
    if isinstance(value, Path):
        return file_version(value)
    if isinstance(value, str):
        return text_version(value)
    if callable(value) or isinstance(value, np.ndarray):
        return Fingerprint(value).digest
    methods = _class_digest(cast(Any, type(value)))  # an item may read itself
    if not isinstance(value, (tuple, list)):
        return methods + repr(value)
    if id(value) in _long_keys:
        return _long_keys[id(value)][1]
    key = f"{methods}({', '.join(map(_key_of, value))})"
    if isinstance(value, tuple) and len(value) > _LONG and isinstance(value[0], Path):
        key = hashlib.sha256(os.fsencode(key)).hexdigest()
        _long_keys[id(value)] = value, key
    return key


# The files that a function opens. Those that a library opens by itself, as for a video, must be among the arguments.


def _watch(function: Callable[..., T], arguments: tuple) -> tuple[T, dict]:
    """The function's result, and the version of each file that Python opened for it."""
    _listen()
    files: dict[str, str] = {}
    before = _opened.set(files)
    try:
        return function(*arguments), files
    finally:
        _opened.reset(before)


@functools.cache
def _listen() -> None:
    def on_event(event: str, details: tuple) -> None:
        if event == "open" and _opened.get() is not None and isinstance(details[0], (str, Path)):
            path = Path(details[0]).absolute()
            is_system = is_library(path) or path.suffix in (".py", ".pyc") or path.parts[1:2] in [("proc",), ("sys",)]
            is_store = _store_limit() and path.is_relative_to(store_folder().absolute())
            if not (is_system or is_store or details[2] & (os.O_WRONLY | os.O_RDWR)):
                _note_files({str(path): file_version(path)})

    sys.addaudithook(on_event)


def _note_files(files: dict) -> None:
    """What an inner function read, the outer one did too."""
    outer = _opened.get()
    if outer is not None:
        outer.update(files)


# The store on disk


def store_folder() -> Path:
    return Path(os.environ.get("NANOVISION_CACHE") or os.path.expanduser("~/.cache/nanovision"))


def _store_limit() -> float:
    """Bytes."""
    text = os.environ.get("NANOVISION_CACHE_GB") or str(STORE_GB)
    try:
        return 1e9 * float(text)
    except ValueError as error:
        raise UserError(f"NANOVISION_CACHE_GB must be a number, not {text!r}") from error


def read_entry(path: Path) -> Any:
    """An entry is a checksum, a line of JSON, and the arrays' bytes."""
    content = path.read_bytes()
    if zlib.crc32(memoryview(content)[4:]).to_bytes(4) != content[:4]:
        raise ValueError("damaged")
    start = content.index(b"\n", 4) + 1
    is_tuple, layouts, files = json.loads(content[4:start])
    if any(file_version(Path(name)) != version for name, version in files.items()):
        raise ValueError("made from other files")
    _note_files(files)
    parts: list = []
    for dtype, shape in layouts:
        parts.append(np.ndarray(shape, dtype, content, start).copy() if dtype else None)
        start += parts[-1].nbytes if dtype else 0
    return tuple(parts) if is_tuple else parts[0]


def write_entry(path: Path, value: Any, files: dict | None = None) -> None:
    """Training goes on without the entry if it cannot be kept."""
    is_tuple = isinstance(value, tuple)
    parts = [None if part is None else np.asarray(part) for part in (value if is_tuple else [value])]
    if any(part is not None and part.dtype.hasobject for part in parts):
        raise TypeError("a stored function must return an array, or a tuple of arrays and Nones")
    layouts = [("", ()) if part is None else (part.dtype.str, part.shape) for part in parts]
    header = json.dumps([is_tuple, layouts, files or {}]) + "\n"
    content = b"".join([header.encode(), *(part.tobytes() for part in parts if part is not None)])

    partial = path.with_name(f".partial-{uuid.uuid4().hex}")  # another process may be writing the same entry
    try:
        if reserve(len(content), path.parents[1]):
            path.parent.mkdir(exist_ok=True)
            partial.write_bytes(zlib.crc32(content).to_bytes(4) + content)
            partial.replace(path)
    except OSError as error:
        warn_once(f"{store_folder()}: cannot keep decoded samples ({error.strerror}); set NANOVISION_CACHE")


def _mark_in_use(generation: Path) -> None:
    if time.time() - _last_marked.get(generation, 0) > _IDLE_SECONDS / 10:
        _last_marked[generation] = time.time()
        with contextlib.suppress(OSError):  # it has no entry yet
            os.utime(generation / "ledger")


def reserve(size: int, generation: Path | None = None) -> bool:
    """Book room in the store. A generation's ledger grows by a byte for each block, which needs no lock."""
    folder = store_folder()
    generation = generation or folder / "code-0"
    generation.mkdir(parents=True, exist_ok=True)
    ledgers = {path: path.stat() for path in folder.glob("code-*/ledger")}
    used = BLOCK_BYTES * sum(status.st_size for status in ledgers.values())

    def is_full() -> bool:
        return used + size > _store_limit() or shutil.disk_usage(folder).free < SPARE_BYTES

    for path, status in sorted(ledgers.items(), key=lambda entry: entry[1].st_mtime):
        idle = time.time() - status.st_mtime
        if path.parent != generation and (idle > _DEAD_SECONDS or (idle > _IDLE_SECONDS and is_full())):
            shutil.rmtree(path.parent, ignore_errors=True)
            used -= BLOCK_BYTES * status.st_size
    if is_full():
        warn_once(
            f"{folder}: no room for more decoded samples, so loading is slower; "
            "delete that folder, or set NANOVISION_CACHE or NANOVISION_CACHE_GB"
        )
        return False
    with (generation / "ledger").open("ab") as ledger:
        ledger.write(bytes(math.ceil(size / BLOCK_BYTES)))
    return True
