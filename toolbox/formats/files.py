"""Listing folders, and reading and writing plain files safely."""

import collections
import contextlib
import hashlib
import json
import os
import re
import unicodedata
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from configurator import UserError, read_text
from toolbox.formats.messages import counted, some, warn_on_rank_0

T = TypeVar("T")

TIFF_SUFFIXES = {".tif", ".tiff"}
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".avif", ".gif", ".ppm", ".pgm"} | TIFF_SUFFIXES
WRITTEN_VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".avi", ".webm"}
VIDEO_SUFFIXES = WRITTEN_VIDEO_SUFFIXES | {".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".m2v", ".vob", ".mxf", ".dv"}
VIDEO_SUFFIXES |= {".flv", ".f4v", ".wmv", ".asf", ".3gp", ".3g2", ".ogv", ".rm", ".rmvb", ".qt", ".gif"}
VIDEO_SUFFIXES |= {".y4m", ".nut", ".ivf", ".h264", ".264", ".h265", ".hevc", ".mjpeg", ".mjpg"}
UNREAD_SUFFIXES = {".heic", ".heif", ".jxl", ".jp2", ".apng", ".tga", ".psd", ".exr", ".hdr"}  # pictures to convert
UNREAD_SUFFIXES |= {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"}  # from cameras
UNREAD_SUFFIXES |= {".czi", ".nd2", ".lif", ".lsm", ".dcm"}  # from instruments
UNREAD_ADVICE = "this picture format is not read; convert to PNG, JPEG or TIFF"


class BadFile(UserError):
    """A file that cannot be read. Training leaves it out; everywhere else it is an error."""


LEDGER = ".nanovision"  # in a folder of results: a hash of the name and content of each file that we wrote there
_ledgers: dict[Path, set[str]] | None = None  # as last read, by folder; None outside `sparing_users_files`


@contextlib.contextmanager
def sparing_users_files() -> Iterator[None]:
    """Within, `replacing` replaces only a file that it wrote, and that nobody has changed since."""
    global _ledgers
    _ledgers = {}
    try:
        yield
    finally:
        _ledgers = None


def _ledger_entry(name: str, content: Path) -> str:
    with content.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha256(os.fsencode(name))).hexdigest()


def check_replaceable(path: Path) -> None:
    if _ledgers is None or not os.path.isfile(path):  # Path.is_file raises for a name that is too long
        return
    entry = _ledger_entry(path.name, path)
    ledger = path.with_name(LEDGER)
    if entry not in _ledgers.get(path.parent, ()):  # another job may have added to the ledger since
        _ledgers[path.parent] = set(ledger.read_text("latin-1").split()) if ledger.exists() else set()
    if entry not in _ledgers[path.parent]:
        raise UserError(f"{path}: is your own file, or a result that was changed; move it, or choose another --output")


@contextlib.contextmanager
def replacing(path: Path, writer: str = "") -> Iterator[Path]:
    """A temporary name to write to, random without a `writer`. `path` appears whole and synced, or stays as it was."""
    check_replaceable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{writer or uuid.uuid4().hex}{path.suffix}")  # the suffix tells the format
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if _ledgers is not None:
            with path.with_name(LEDGER).open("a") as ledger:  # first, so that a kill leaves no result unlisted
                print(_ledger_entry(path.name, partial), file=ledger)
        partial.replace(path)
    except OSError as error:
        raise UserError(f"{path}: cannot be written ({error.strerror or error})") from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(text.encode(errors="backslashreplace"))  # a file's name in it may be no UTF-8


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise UserError(f"{path}: not valid JSON ({cause})") from error


def read_list(path: Path) -> list[str]:
    """One name a line. Blank lines and # comments are dropped."""
    names = []
    for line in read_text(path).split("\n"):
        name = line.strip().rstrip(",;\t ")  # a spreadsheet's empty cells
        name = name.strip('"').strip()  # and its quotes
        if name and not name.startswith("# "):
            names.append(name.replace("\\", "/"))  # Windows paths
    return names


def read_matrix(path: Path) -> np.ndarray:
    """Nine numbers, parted by spaces, commas or semicolons, as float64 [3, 3]."""
    try:
        words = re.split(r"[\s,;]+", " ".join(read_list(path)))
        matrix = np.array([float(word) for word in words]).reshape(3, 3)
        if np.isfinite(matrix).all():
            return matrix
    except ValueError:
        pass
    raise BadFile(f"{path}: expected a 3x3 matrix of numbers")


def stem_of(path: Path) -> str:
    return unicodedata.normalize("NFC", path.stem)  # macOS and Windows spell accents differently


def names_in_line(line: str) -> tuple[str, str]:
    """What a line of a shots file may mean: a dot in it is part of the name, or starts a suffix."""
    return stem_of(Path(line + ".suffix")), stem_of(Path(line))


def natural_order(path: Path) -> list:
    """A sort key that puts frame2 before frame10."""
    parts = re.split(r"([0-9]+)", str(path))  # text, digits, text, ...
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


def find_folder(name: str | Path) -> Path:
    path = Path(name)
    if not path.is_dir():
        raise UserError(f"{name}: is a file, and a folder is needed" if path.is_file() else f"{name}: no such folder")
    return path


def visible_entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """A folder's files and its subfolders, in no order, without hidden ones such as macOS's ._photo.jpg."""
    files = []
    folders = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith("."):
                    continue
                is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # a link may lead nowhere
                if is_folder:
                    folders.append(folder / entry.name)
                else:
                    files.append(folder / entry.name)
    except OSError as error:
        raise UserError(f"{folder}: cannot be listed ({error.strerror})") from error
    return files, folders


def is_link_loop(path: Path) -> bool:
    """Whether it is a link to a folder that it lies in, by the path as given or by the real one."""
    if not path.is_symlink():
        return False
    target = path.resolve()
    return any(parent.resolve().is_relative_to(target) for parent in path.parents)


def _is_run(folder: Path) -> bool:
    """Whether it is a run's folder, or out/ with runs in it."""
    if folder.name == "out" and any(folder.glob("*/*/.lock")):
        return True
    return all(os.path.exists(folder / name) for name in ("metrics.jsonl", "config.py"))


def subfolders(folder: Path) -> list[Path]:
    _, folders = visible_entries(folder)
    found = []
    for path in sorted(folders, key=natural_order):
        if is_link_loop(path):
            warn_on_rank_0(f"{path}: skipped, as it links back to a folder above it")
        elif not os.access(path, os.R_OK | os.X_OK):
            warn_on_rank_0(f"{path}: skipped, as there is no permission to read it")
        elif _is_run(path):
            warn_on_rank_0(f"{path}: skipped, as it holds a run's own files")
        else:
            found.append(path)
    return found


def walk(folder: Path) -> list[Path]:
    """The folder and all below it, depth first. Each comes once, however many links lead to it."""
    found: dict[Path, Path] = {}  # by real path
    repeats = []
    waiting = [folder]
    while waiting:
        path = waiting.pop()
        real = path.resolve()
        if real in found:
            repeats.append(path)
        else:
            found[real] = path
            waiting += reversed(subfolders(path))
    if repeats:
        warn_on_rank_0(f"{counted(len(repeats), 'folder')} skipped, as listed under another name: {some(repeats)}")
    return list(found.values())


def child(folder: Path, *names: str) -> Path | None:
    """The first of these subfolders that exists."""
    for name in names:
        if (folder / name).is_dir():
            return folder / name
    return None


def split_folders(root: Path) -> tuple[Path | None, Path | None]:
    """A data set's own folders for training and for validation, as far as it has them."""
    train = child(root, "train2014", "train2017", "train")
    val = child(root, "val2014", "val2017", "eval", "val", "valid", "validation", "test")
    return train, val


def warn_of_skipped(folder: Path, skipped: Sequence[Path], reason: str) -> None:
    if skipped:
        names = [path.relative_to(folder) for path in sorted(skipped, key=natural_order)]
        warn_on_rank_0(f"{folder}: skipped {len(skipped)} ({some(names)}): {reason}")


def list_files(folder: Path, suffixes: set[str] = IMAGE_SUFFIXES, deep: bool = False) -> list[Path]:
    """The folder's files with one of these suffixes; if `deep`, then those of the folders below it too."""
    known = suffixes | UNREAD_SUFFIXES
    files = []
    for place in walk(folder) if deep else [folder]:
        files_here, _ = visible_entries(place)
        wanted = [path for path in files_here if path.suffix.lower() in known]
        if _is_run(place):
            wanted = [path for path in wanted if path.name != "preview.png"]
        files += sorted(wanted, key=natural_order)
    if suffixes >= IMAGE_SUFFIXES:
        unread = [path for path in files if path.suffix.lower() in UNREAD_SUFFIXES]
        warn_of_skipped(folder, unread, UNREAD_ADVICE)
    return [path for path in files if path.suffix.lower() in suffixes]


def describe_folder(folder: Path) -> str:
    """What a folder holds, for a message: "3 .tif files, 1 .txt file, 2 folders (images/, masks/)"."""
    files, folders = visible_entries(folder)
    counts = collections.Counter(sorted(path.suffix.lower() or "other" for path in files))
    parts = [counted(count, f"{suffix} file") for suffix, count in counts.most_common()]
    if folders:
        names = [f"{path.name}/" for path in sorted(folders, key=natural_order)]
        parts.insert(0, f"{counted(len(folders), 'folder')} ({some(names, 6)})")
    return some(parts, 6) or "nothing"


def by_stem(paths: Iterable[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in paths:
        stem = stem_of(path)
        if stem in found and found[stem] != path:
            raise UserError(f"{found[stem]} and {path} have the same stem; rename one")
        found[stem] = path
    return found


def if_present(path: Path) -> Path | None:
    return path if path.exists() else None


def file_version(path: Path) -> tuple:
    """Changes when the file does. A missing one has none, and whoever reads it will say so."""
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return ()


def stable_order(items: Iterable[T], key: Callable[[T], str]) -> list[T]:
    """Shuffled by name, so the order is the same on every machine and barely changes as files are added."""
    return sorted(items, key=lambda item: hashlib.sha256(key(item).encode(errors="replace")).digest())
