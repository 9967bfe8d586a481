"""What a result came from: the code that ran, and the files that it read."""

import ast
import functools
import hashlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from configurator import ROOT
from toolbox.files import visible_entries, walk

_PROJECT = ("configurator.py", "data.py", "models.py", "toolbox/*.py", "predict/*.py", "legacy/*.py")
_BY_PRODUCTS = {".py", ".pyc", ".log", ".out", ".err", ".jsonl"}  # of working in the data's folder
_READ_BYTES = 1 << 28  # of one setting's files, the smallest are read up to this: labels are among them
_LEAST_BYTES = 1 << 16  # what opening a file costs


def is_library(path: Path) -> bool:
    """Whether a file or folder belongs to Python or to an installed package."""
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return bool(installed) or path.is_relative_to(Path(os.__file__).parent)


@functools.cache
def _imported_names(name: str, code: bytes) -> list[str]:
    """As paths such as "nets/blocks", with their parents. `name` is the path of the importing file."""
    names = []
    for node in ast.walk(ast.parse(code, name)):
        found = []
        if isinstance(node, ast.Import):
            found = [alias.name.split(".") for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            package = name.split("/")[: -node.level] if node.level else []
            package += node.module.split(".") if node.module else []
            found = [[*package, alias.name] for alias in node.names]
        for parts in found:
            names += ["/".join(parts[:depth]) for depth in range(1, len(parts) + 1)]
    return list(dict.fromkeys(names))


def collect_sources(script: Path) -> dict[str, bytes]:
    """The script, the project's files, and every module of the user's own that the script leads to, by their paths."""
    sources = {script.name: script.read_bytes()}
    for pattern in _PROJECT:
        sources |= {path.relative_to(ROOT).as_posix(): path.read_bytes() for path in sorted(ROOT.glob(pattern))}

    for name in {"configurator", "data", "models"} & sys.modules.keys():  # a copy beside the script may stand in
        sources[f"{name}.py"] = Path(str(sys.modules[name].__file__)).read_bytes()

    folders = [Path(entry).resolve() for entry in (str(script.parent), *sys.path)]
    folders = [folder for folder in folders if not is_library(folder) and not any(folder.glob("*.dist-info"))]
    waiting = [script.name, "data.py", "models.py"]
    while waiting:
        importer = waiting.pop()
        for module in _imported_names(importer, sources[importer]):
            for name in (f"{module}.py", f"{module}/__init__.py"):
                path = next((folder / name for folder in folders if (folder / name).is_file()), None)
                if path and name not in sources:
                    sources[name] = path.read_bytes()
                    waiting.append(name)
    return sources


def data_files(root: Path) -> Iterator[Path]:
    """The files below `root`, but for those of runs that lie there."""
    if root.is_file():
        yield root
    runs: list[Path] = []
    for folder in walk(root) if root.is_dir() else ():
        if (folder / "last.pt").exists() or (folder / ".lock").exists():
            runs.append(folder)
        if not any(folder.is_relative_to(run) for run in runs):
            files, _ = visible_entries(folder)
            yield from filter(Path.is_file, sorted(files))  # a link may lead nowhere


def fingerprint_files(cfg: Any, keys: list[str]) -> tuple[dict, dict[str, str]]:
    """The count and a hash of the data's names and sizes; and a hash of the content behind each setting that is a path.

    No hash holds a time, since a cluster copies its data anew for each job.
    """
    listing = hashlib.sha256()
    count = 0
    contents = {}
    for key in keys:
        name = getattr(cfg, key)
        if not isinstance(name, str) or not os.path.exists(name):
            continue
        ignored = _BY_PRODUCTS if Path.cwd().is_relative_to(Path(name).resolve()) else set()
        sizes = {path: path.stat().st_size for path in data_files(Path(name)) if path.suffix not in ignored}
        lines = b"".join(os.fsencode(f"{path.relative_to(name)} {size}\n") for path, size in sizes.items())
        if key in ("data", "val_data"):
            listing.update(lines)
            count += len(sizes)

        content = hashlib.sha256(lines)
        left = _READ_BYTES
        for path in sorted(sizes, key=sizes.__getitem__):
            if left > 0 and os.access(path, os.R_OK):
                with path.open("rb") as file:
                    content.update(file.read(left))
                left -= max(sizes[path], _LEAST_BYTES)
        contents[key] = content.hexdigest()
    return {"count": count, "hash": listing.hexdigest()}, contents
