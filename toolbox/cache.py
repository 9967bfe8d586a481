"""Decoded samples, kept on disk for all ranks and workers of one job. No entry outlives the code that made it."""

import contextlib
import functools
import hashlib
import io
import os
import pickle
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

FOLDER_VARIABLE = "NANOVISION_SAMPLES"  # set by data.sample_cache; loader workers inherit the environment
MOST_BYTES = 50e9
SPARE_BYTES = 5e9  # of the disk, for checkpoints
BLOCK_BYTES = 4096


def stored(function: Callable[..., T]) -> Callable[..., T]:
    """Remember a function's results while a training job lasts."""

    @functools.wraps(function)
    def remembered(*arguments: object) -> T:
        folder = os.environ.get(FOLDER_VARIABLE, "")
        if not os.path.isdir(folder):
            return function(*arguments)
        key = io.BytesIO()
        pickler = pickle.Pickler(key)
        pickler.fast = True  # equal arguments give equal bytes, also where they are not the same objects
        pickler.dump((function.__module__, function.__qualname__, arguments))
        path = Path(folder, hashlib.sha256(key.getvalue()).hexdigest())
        with contextlib.suppress(FileNotFoundError):
            return pickle.loads(path.read_bytes())
        value = function(*arguments)
        with contextlib.suppress(OSError):  # training goes on without the entry
            _keep(path, pickle.dumps(value))
        return value

    return remembered


def _keep(path: Path, content: bytes) -> None:
    with path.with_name("ledger").open("ab") as ledger:  # it grows by a byte for each block, which needs no lock
        if ledger.tell() * BLOCK_BYTES > MOST_BYTES or shutil.disk_usage(path.parent).free < SPARE_BYTES:
            return
        ledger.write(bytes(len(content) // BLOCK_BYTES + 1))
    partial = path.with_suffix(f".{os.urandom(8).hex()}")  # another process may be writing the same entry
    partial.write_bytes(content)
    partial.replace(path)


def recent(function: Callable[..., T]) -> Callable[..., T]:
    """Keep this job's last few results in memory, where even to read them back from disk would be slow."""
    remembered = functools.lru_cache(16)(lambda _job, *arguments: function(*arguments))
    return lambda *arguments: remembered(os.environ.get(FOLDER_VARIABLE), *arguments)
