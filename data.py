"""Everything on disk: images, videos, data set layouts and a run's records; and the built-in data.

Images are uint8 RGB [H, W, 3]. Contents, each under a `# ----` banner:

    Files                    listing, safe writing, splits
    Images, Videos           reading, writing and resizing
    Caches                   decoded samples, kept for the next draw
    Runs                     a run's folder, records and messages
    Work on many files       predict's jobs, reading ahead, and what becomes of a bad file
    Built-in scenes          generated pictures with exact labels
    Outlined objects         COCO instances and labelme's files, for two of the tasks
    Harmonization            then one section for each task: its layouts, labels and outputs
    Homography
    Interpolation
    Panoptic segmentation
    Shape
"""

from __future__ import annotations

import base64
import collections
import contextlib
import csv
import ctypes
import functools
import hashlib
import heapq
import io
import itertools
import json
import logging
import math
import os
import platform
import re
import shutil
import signal
import statistics
import sys
import tempfile
import threading
import types
import unicodedata
import uuid
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from fractions import Fraction
from pathlib import Path
from time import monotonic
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TextIO, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from configurator import UserError, read_text

T = TypeVar("T")


if TYPE_CHECKING:  # at run time, these libraries are imported only when needed
    from av import Packet, VideoFrame, VideoStream
    from av.container import InputContainer, OutputContainer
    from av.stream import Stream
    from PIL import Image, ImageFile
    from tifffile import TiffFile

# ---- Files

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
MAX_PIXELS = 120_000_000
HOLD_OUT_ONE_IN = 10  # of the groups, where a data set has no validation split


class BadFile(UserError):
    """A file that cannot be read. Training leaves it out; everywhere else it is an error."""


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


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name to write to. `path` appears whole and synced, or stays as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{path.name}")  # the suffix stays, as it tells writers the format
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(f"{path}: cannot be written ({error.strerror or error})") from error
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def json_value(value: object) -> object:
    """NumPy's values as Python's, and None for NaN and the infinities, which JSON lacks."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: json_value(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return [json_value(part) for part in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def to_json(value: object, indent: int | None = None) -> str:
    return json.dumps(json_value(value), indent=indent)


def write_json(path: Path, value: object) -> None:
    write_text(path, to_json(value, indent=1) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except ValueError as error:
        raise UserError(f"{path}: not valid JSON ({error})") from error


def read_list(path: Path) -> list[str]:
    """One name a line. Blank lines and # comments are dropped."""
    names = []
    for line in read_text(path).split("\n"):
        name = line.strip().rstrip(",;\t ")  # a spreadsheet's empty cells
        name = name.strip('"').strip()  # and its quotes
        if name and not name.startswith("# "):
            names.append(name.replace("\\", "/"))  # Windows paths
    return names


def stem_of(path: Path) -> str:
    return unicodedata.normalize("NFC", path.stem)  # macOS and Windows spell accents differently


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


def subfolders(folder: Path) -> list[Path]:
    _, folders = visible_entries(folder)
    found = []
    for path in sorted(folders, key=natural_order):
        if is_link_loop(path):
            warn_on_rank_0(f"{path}: skipped, as it links back to a folder above it")
        elif not os.access(path, os.R_OK | os.X_OK):
            warn_on_rank_0(f"{path}: skipped, as there is no permission to read it")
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


def warn_of_skipped(folder: Path, skipped: Sequence[Path], reason: str) -> None:
    if skipped:
        names = [path.relative_to(folder) for path in sorted(skipped, key=natural_order)]
        warn_on_rank_0(f"{folder}: skipped {len(skipped)} ({some(names)}): {reason}")


def list_files(folder: Path, suffixes: set[str] = IMAGE_SUFFIXES, deep: bool = False) -> list[Path]:
    """The folder's files with one of these suffixes; if `deep`, then those of the folders below it too."""
    files = []
    for place in walk(folder) if deep else [folder]:
        files_here, _ = visible_entries(place)
        files += sorted(files_here, key=natural_order)
    if suffixes >= IMAGE_SUFFIXES:
        unread = [path for path in files if path.suffix.lower() in UNREAD_SUFFIXES]
        warn_of_skipped(folder, unread, UNREAD_ADVICE)
    return [path for path in files if path.suffix.lower() in suffixes]


def describe(folder: Path) -> str:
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


def list_inputs(name: str, flag: str, suffixes: set[str] = IMAGE_SUFFIXES) -> dict[str, Path]:
    """What a predict flag names, by stem: one file, or a folder's files."""
    if not name:
        raise UserError(f"predict needs --{flag}=FILE_OR_FOLDER")
    path = Path(name)
    if not path.exists():
        raise UserError(f"{name}: no such file or folder")
    if not path.is_dir():
        return by_stem([path])
    files = list_files(path, suffixes)
    if not files:
        raise UserError(f"{name}: no images in this folder; it holds {describe(path)}")
    if flag == "input":  # what a second input lacks is named by `match_inputs`
        all_files, folders = visible_entries(path)
        others = [file for file in all_files if file.suffix.lower() not in suffixes | UNREAD_SUFFIXES]
        warn_of_skipped(path, others, "this script reads no such files")
        warn_of_skipped(path, folders, "predict does not look into subfolders")
    videos = [file for file in files if is_video(file)]
    if suffixes >= VIDEO_SUFFIXES:
        pictures = {stem_of(file) for file in set(files) - set(videos)}
        unwanted = [video for video in videos if stem_of(video) in pictures]
        warn_of_skipped(path, unwanted, "a picture has the same stem, as in a phone's Live Photo")
    else:
        unwanted = videos
        warn_of_skipped(path, unwanted, "an animation is not one picture")
    return by_stem(file for file in files if file not in unwanted)


def without_stray_videos(inputs: dict[str, Path], name: str, flag: str) -> dict[str, Path]:
    """Among pictures that are matched with the folder `name`, a video that has no match there is passed over."""
    if not name or not Path(name).is_dir() or all(map(is_video, inputs.values())):
        return inputs
    matched = {stem_of(path) for path in list_files(Path(name), IMAGE_SUFFIXES | VIDEO_SUFFIXES)}
    strays = [path for stem, path in inputs.items() if is_video(path) and stem not in matched]
    if strays:
        warn_of_skipped(strays[0].parent, strays, f"no {flag} of the same stem in {name}")
    return {stem: path for stem, path in inputs.items() if path not in strays}


def match_inputs(inputs: dict[str, Path], name: str, flag: str, suffixes: set[str] = IMAGE_SUFFIXES) -> dict[str, Path]:
    """The second input of each input: one file serves them all, and a folder matches by stem."""
    if Path(name).is_file():
        return dict.fromkeys(inputs, Path(name))
    others = list_inputs(name, flag, suffixes)
    for stem, path in inputs.items():
        if stem not in others:
            raise UserError(f"{path}: no {flag} of the same stem in {name}")
    return others


def identity_of(path: Path) -> tuple[int, int]:
    """Device and inode: the same for every name of a file or folder, links included."""
    status = path.stat()
    return status.st_dev, status.st_ino


def protect(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    """Refuse to start if an output is one of the inputs, under any name."""
    taken = {identity_of(Path(path)) for path in inputs}
    for path in outputs:
        if path.exists() and identity_of(path) in taken:
            raise UserError(f"{path}: this input would be overwritten; choose another --output")


def stable_order(items: Iterable[T], key: Callable[[T], str]) -> list[T]:
    """Shuffled by name, so the order is the same on every machine and barely changes as files are added."""
    return sorted(items, key=lambda item: hashlib.sha256(key(item).encode(errors="replace")).digest())


class SplitSettings(Protocol):
    """What `load_splits` reads of a script's Config."""

    data: str
    val_data: str
    max_samples: int

    @property
    def mode(self) -> str: ...


Finder = Callable[[Path | None], tuple[list, list]]  # a folder's training and validation items; None: built-in data


def find_splits(find: Finder, name: str, may_be_video: bool) -> tuple[list, list]:
    if may_be_video and Path(name).is_file() and is_video(Path(name)):
        train, val = find(Path(name))
        if not train and not val:
            raise UserError(f"{name}: this video is too short to train or validate on")
        return train, val
    train, val = find(find_folder(name) if name else None)
    if not train and not val:
        found = describe(Path(name))
        raise UserError(f"{name}: no data in a layout that this script reads (see its page under docs/); found {found}")
    return train, val


def hold_out(items: list, may_hold_out: Callable[[Any], bool]) -> tuple[list, list]:
    """Training and validation items. Those with one `group`, such as a photo or a clip, stay on one side."""
    groups = stable_order({item.group for item in items if may_hold_out(item)}, key=str)
    held_out = set(groups[: math.ceil(len(groups) / HOLD_OUT_ONE_IN)])
    train = [item for item in items if item.group not in held_out]
    val = [item for item in items if item.group in held_out]
    return train, val


def load_splits(
    find: Finder, cfg: SplitSettings, may_hold_out: Callable[[Any], bool] = bool, may_be_video: bool = False
) -> tuple[list, list]:
    """The training and validation items that the settings ask for. `find` reads a folder, or one video file."""
    train: list = []
    val: list = []
    if cfg.mode == "train" or not cfg.val_data:
        train, val = find_splits(find, cfg.data, may_be_video)
    if cfg.val_data:
        other_train, other_val = find_splits(find, cfg.val_data, may_be_video)
        val = other_val or other_train
    if not val:
        train, val = hold_out(train, may_hold_out)
    if cfg.mode == "train" and not train:
        raise UserError(
            f"{cfg.data}: nothing is left to train on beside the validation set; add data or give --val_data"
        )
    if cfg.max_samples:
        train = stable_order(train, key=lambda item: item.name)[: cfg.max_samples]
    return train, val


# ---- Images

LABELS_BELOW = 16  # a mask whose values all lie below this holds labels, such as 0/1/2
OUTLIER_SHARE = 1e-4  # of a deep image's pixels, at most this many at each end may be taken for hot or dead ones
SATURATED = 65535  # this value, and any up to the next, may mark a pixel that holds no measurement
NO_DATA = -9999
LUMA_WEIGHTS = (0.3, 0.59, 0.11)  # how bright red, green and blue look
TIFF_INVERTED = 0  # values of a TIFF's PhotometricInterpretation
TIFF_GREY = 1
TIFF_RGB = 2
TIFF_DECODED = (1, 8, 32946)  # no compression and deflate; for LZW or JPEG, tifffile needs the imagecodecs package

Levels = tuple[tuple[float, float], ...]  # the values that become 0 and 255: one pair for all channels, or one each


class Planes(NamedTuple):
    """An image file's content, upright, with its values as stored."""

    pixels: np.ndarray  # [H, W, channels], of any type
    is_colour: bool  # the channels are red, green and blue; otherwise grey, or an instrument's
    alpha: np.ndarray | None = None  # [H, W], of any type
    indices: np.ndarray | None = None  # [H, W], where the pixels come from a palette
    profile: bytes | None = None  # ICC


@contextlib.contextmanager
def reading_image(path: Path) -> Iterator[None]:
    """Turns whatever a decoder raises, and they raise many kinds, into a BadFile."""
    warnings.filterwarnings("ignore", module="PIL")  # these two complain of odd metadata, which is harmless
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    try:
        yield
    except (BadFile, MemoryError):
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or error
        if Path(path).suffix.lower() in UNREAD_SUFFIXES:
            reason = UNREAD_ADVICE
        raise BadFile(f"{path}: cannot be read as an image ({reason})") from error


def check_pixel_limit(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width}x{height} is over the limit of {MAX_PIXELS // 10**6} megapixels")


@contextlib.contextmanager
def open_header(path: Path) -> Iterator[ImageFile.ImageFile]:
    """The image, with no pixel decoded yet."""
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = None  # we have our own limit
    with reading_image(path), Image.open(path) as image:
        check_pixel_limit(image.width, image.height)
        image.filename = ""  # or Pillow maps the file into memory, which scrambles a TIFF that is stored sideways
        yield image


def decode_upright(image: Image.Image) -> Image.Image:
    from PIL import ImageOps

    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return image


def open_image(path: Path) -> Image.Image:
    """Decoded by Pillow, upright, and otherwise as stored."""
    with open_header(path) as image:
        return decode_upright(image)


def raw_mode(image: ImageFile.ImageFile) -> str:
    """Pillow's name for how an undecoded image's pixels are stored, such as "RGB;16B"."""
    arguments = image.tile[0].args if image.tile else None
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def is_deep_colour(header: ImageFile.ImageFile) -> bool:
    return raw_mode(header).startswith(("RGB;16", "RGBA;16"))


def read_low_bytes(path: Path) -> np.ndarray:
    """Of 16-bit colour, Pillow keeps the high bytes. Told the opposite byte order, it gives the low ones."""
    with open_header(path) as image:
        mode = raw_mode(image)
        swapped = mode[:-1] + ("L" if mode.endswith("B") else "B")
        for i, tile in enumerate(image.tile):
            arguments = (swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped
            image.tile[i] = tile._replace(args=arguments)
        return np.asarray(decode_upright(image))[..., :3]


def read_with_pillow(path: Path) -> Planes:
    with open_header(path) as header:
        if header.format in ("GIF", "PNG", "WEBP", "AVIF") and getattr(header, "is_animated", False):
            raise BadFile(f"{path}: is an animation of {getattr(header, 'n_frames', 0)} frames, not one picture")
        has_low_bytes = header.format in ("PNG", "TIFF") and is_deep_colour(header)
        image = decode_upright(header)
        alpha = np.array(image.convert("RGBA").getchannel("A")) if image.has_transparency_data else None
        indices = np.array(image) if image.mode == "P" else None
        image.info.pop("transparency", None)  # or Pillow warns that RGB cannot hold it
        is_grey = image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I")
        if is_grey:
            pixels = np.atleast_3d(np.array(image))[..., :1]
        else:
            pixels = np.array(image if image.mode == "RGB" else image.convert("RGB"))
    if has_low_bytes:
        pixels = pixels.astype(np.uint16) * 256 + read_low_bytes(path)
    return Planes(pixels, not is_grey, alpha, indices, image.info.get("icc_profile"))


def check_one_picture(path: Path, tiff: TiffFile) -> None:
    """Refuse a stack in depth or time. Channels are part of one picture, and smaller pages are its previews."""
    first = tiff.series[0]
    check_pixel_limit(first.keyframe.imagewidth, first.keyframe.imagelength)
    per_series = math.prod(size for axis, size in zip(first.axes, first.shape) if axis not in "YXCS")
    pages = per_series * sum(series.shape == first.shape for series in tiff.series)
    if pages > 1:
        raise BadFile(
            f"{path}: is a stack of {pages} pages, not one picture; save them apart, or mark them as channels"
        )
    if len(tiff.series) > 1:
        warn_of_kind(path, "holds further pictures of other sizes; only the first is read")


def mirrored(image: np.ndarray, transpose: bool, flip_x: bool, flip_y: bool) -> np.ndarray:
    """Any of the eight ways to turn and flip an image. The transposition comes first."""
    if transpose:
        image = image.swapaxes(0, 1)
    if flip_x:
        image = image[:, ::-1]
    if flip_y:
        image = image[::-1]
    return np.ascontiguousarray(image)


def read_tiff(path: Path) -> Planes:
    """Instruments' pixel types and channels through tifffile; photos and LZW or JPEG compression through Pillow."""
    import tifffile

    with reading_image(path), tifffile.TiffFile(path) as tiff:
        check_one_picture(path, tiff)
        series = tiff.series[0]
        page = series.keyframe
        if page.photometric == TIFF_INVERTED and page.bitspersample > 8:
            warn_of_kind(path, "is marked to be shown as a negative, and is read with its values as stored")
        is_colour = page.photometric == TIFF_RGB
        is_scientific = page.photometric == TIFF_GREY or (is_colour and page.dtype != np.uint8)
        is_decoded = page.compression in TIFF_DECODED and page.predictor <= 2 and page.bitspersample % 8 == 0
        if "C" not in series.axes and not (is_scientific and is_decoded):
            return read_with_pillow(path)
        if series.size > 4 * MAX_PIXELS:
            raise ValueError(f"its channels together are over the limit of {4 * MAX_PIXELS // 10**6} million values")
        pixels = np.moveaxis(series.asarray(), [series.axes.index("Y"), series.axes.index("X")], [0, 1])
        pixels = pixels.reshape(*pixels.shape[:2], -1)  # [H, W, channels]
        turn = page.tags.valueof("Orientation", 1)
        pixels = mirrored(pixels, transpose=turn >= 5, flip_x=turn in (2, 3, 6, 7), flip_y=turn in (3, 4, 7, 8))
        profile = page.tags.valueof("InterColorProfile")
        if page.extrasamples in ((1,), (2,)):  # the last sample is marked as alpha
            return Planes(pixels[..., :-1], is_colour, alpha=pixels[..., -1], profile=profile)
        return Planes(pixels, is_colour, profile=profile)


def looks_like_alpha(plane: np.ndarray) -> bool:
    """Whether most of what it shows at all is fully shown."""
    return bool(2 * np.count_nonzero(plane == plane.max()) >= np.count_nonzero(plane))


def is_tiff(path: Path) -> bool:
    if Path(path).suffix.lower() not in TIFF_SUFFIXES:
        return False
    with reading_image(path), open(path, "rb") as file:
        return file.read(2) in (b"II", b"MM")  # and not another format under this suffix


def read_planes(path: Path) -> Planes:
    return read_tiff(path) if is_tiff(path) else read_with_pillow(path)


def read_channels(path: Path) -> Planes:
    """As `read_planes`, with what a TIFF calls alpha as one more channel, unless it looks like alpha.

    Writers mark the last of two or four channels as alpha, whatever it holds.
    """
    planes = read_planes(path)
    if planes.alpha is None or not is_tiff(path) or looks_like_alpha(planes.alpha):
        return planes
    if planes.is_colour:
        warn_of_kind(path, "the last of its 4 channels is taken for alpha, which no network sees")
        return planes
    return Planes(np.dstack([planes.pixels, planes.alpha]), is_colour=False)


def range_in_use(values: np.ndarray) -> tuple[float, float]:
    """The lowest and the highest value, but for a few that lie far from all others."""
    values = values[np.isfinite(values)]
    if not values.size:
        return 0.0, 0.0
    measured = values[(values != SATURATED) & (values > NO_DATA)]  # however many of these there are
    measured = measured if measured.size else values
    low, high = np.quantile(measured, [OUTLIER_SHARE, 1 - OUTLIER_SHARE], method="nearest").astype(float)
    span = high - low
    if span > 0:
        values = values[(values >= low - span) & (values <= high + span)]
    return float(values.min()), float(values.max())


def ranges_in_use(planes: Planes) -> np.ndarray:
    """[1 or channels, 2]. Colours share one range, which keeps their balance; an instrument's channels do not."""
    groups = [planes.pixels] if planes.is_colour else np.moveaxis(planes.pixels, 2, 0)
    return np.array([range_in_use(values) for values in groups])


def whites_of(dtype: np.dtype) -> tuple[int, ...]:
    """The values that customarily stand for white in a deep image."""
    return (1, 255, 65535) if dtype.kind == "f" else (65535,)


def choose_levels(ranges: np.ndarray, dtype: np.dtype) -> Levels:
    """The type's full range where the picture makes fair use of it, as a photo does; otherwise the range in use."""
    levels = []
    for low, high in ranges.tolist():
        white = next((white for white in whites_of(dtype) if high <= white), 65535)
        is_fair_use = low >= 0 and white / 4 < high <= white and high - low > white / 8
        levels.append((0, white) if is_fair_use or low == high else (low, high))
    return tuple(levels)


def is_deep(path: Path) -> bool:
    """From its header, whether a file has more than 8 bits a channel."""
    if is_tiff(path):
        import tifffile

        with reading_image(path), tifffile.TiffFile(path) as tiff:
            return tiff.series[0].dtype not in (np.uint8, bool)
    with open_header(path) as header:
        return header.mode.startswith(("I", "F")) or (header.format == "PNG" and is_deep_colour(header))


def levels_of(paths: Iterable[Path]) -> Levels | None:
    """One scale for deep images that belong together, such as a clip's frames. None if the first has 8 bits."""
    paths = list(paths)
    if not paths or not is_deep(paths[0]):
        return None
    ranges: list[np.ndarray] = []
    for path in paths:
        planes = read_channels(path)
        if planes.pixels.dtype in (np.uint8, bool):
            continue
        dtype = planes.pixels.dtype
        ranges.append(ranges_in_use(planes))
        if len(ranges[-1]) != len(ranges[0]):
            raise BadFile(f"{path} and {paths[0]} have different numbers of channels")
    if not ranges:
        return None
    lows = np.min(ranges, axis=0)[:, 0]
    highs = np.max(ranges, axis=0)[:, 1]
    return choose_levels(np.stack([lows, highs], axis=1), dtype)


def to_8_bits(path: Path, planes: Planes, levels: Levels | None) -> np.ndarray:
    pixels = planes.pixels
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype == bool:
        return hard_mask(pixels)
    levels = levels or choose_levels(ranges_in_use(planes), pixels.dtype)
    if all(low == 0 and high in whites_of(pixels.dtype) for low, high in levels):
        warn_of_kind(path, f"{pixels.dtype.name} values are rounded to 8 bits")
    else:
        warn_of_kind(path, f"{pixels.dtype.name} values are stretched to 8 bits from the range in use")
    low, high = np.array(levels, float).T  # [1 or channels] each
    scaled = np.nan_to_num((pixels - low) * (255 / (high - low)), copy=False)
    return scaled.clip(0, 255).round().astype(np.uint8)


def channels_as_rgb(path: Path, channels: np.ndarray) -> np.ndarray:
    """One channel as grey; two or three as red, green and blue. One that is flat shows nothing and does not count."""
    count = channels.shape[2]
    if count == 1:
        return channels.repeat(3, axis=2)
    used = np.flatnonzero(np.ptp(channels, axis=(0, 1)))
    if len(used) <= 1:
        only = used[0] if len(used) else 0
        warn_of_kind(path, f"of its {count} channels, number {only + 1} is read as grey; the rest are flat")
        return channels[..., [only] * 3].copy()
    if count > 3:
        raise BadFile(f"{path}: has {count} channels, and at most 3 can be used; save those that matter")
    warn_of_kind(path, f"its {count} channels are read as {'red and green' if count == 2 else 'red, green and blue'}")
    return np.pad(channels, ((0, 0), (0, 0), (0, 3 - count)))


def read_image(path: Path, levels: Levels | None = None) -> np.ndarray:
    """uint8 RGB [H, W, 3]. A deep image is scaled by `levels` (see `levels_of`), or else by its own values."""
    planes = read_channels(path)
    pixels = to_8_bits(path, planes, levels)
    if planes.is_colour and pixels.shape[2] == 3:
        return np.ascontiguousarray(pixels)
    return channels_as_rgb(path, pixels)


def white_of(values: np.ndarray) -> int:
    """The value that stands for fully on in a mask or an alpha plane."""
    top = values.max()
    if top <= 1 and values.dtype.kind == "f":
        return 1
    return 255 if top <= 255 else 65535


def soft_mask(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    return (values * np.float32(255 / white_of(values))).clip(0, 255).round().astype(np.uint8)


def hard_mask(inside: np.ndarray) -> np.ndarray:
    return inside.astype(np.uint8) * np.uint8(255)


def alpha_of(planes: Planes) -> np.ndarray | None:
    if planes.alpha is None:
        return None
    alpha = soft_mask(planes.alpha)
    return alpha if alpha.min() < 255 else None


def read_alpha(path: Path) -> np.ndarray | None:
    """uint8 [H, W], or None if the picture is opaque."""
    return alpha_of(read_channels(path))


def mask_values(planes: Planes) -> np.ndarray:
    """[H, W], higher on the foreground: alpha if it varies, else a palette's labels, else the brightest channel."""
    if planes.alpha is not None and planes.alpha.min() < planes.alpha.max():
        return planes.alpha
    channels = list(np.moveaxis(planes.pixels, 2, 0))
    brightest = functools.reduce(np.maximum, channels)  # many times faster than max(axis=2)
    is_coloured = any((channel != brightest).any() for channel in channels)
    if planes.indices is not None and (is_coloured or brightest.max() < 128):  # a palette of labels, not of greys
        background = planes.indices.min() if planes.indices.min() < planes.indices.max() else 0
        return hard_mask(planes.indices > background)
    if is_coloured and planes.is_colour and brightest.min() == brightest.max():  # such as green on red
        luma = planes.pixels[..., :3] @ LUMA_WEIGHTS
        return luma if luma.min() < luma.max() else brightest
    return np.nan_to_num(brightest) if brightest.dtype.kind == "f" else brightest


def as_mask(path: Path, values: np.ndarray) -> np.ndarray:
    """Two values, or a few labels, make a hard mask; anything else is soft. `path` is where they come from."""
    low = values.min()
    top = values.max()
    is_top = values == top
    if low < top and (is_top | (values == low)).all():
        return hard_mask(is_top)
    white = white_of(values)
    if white > 1 and top < white / 2 and (top < LABELS_BELOW or len(np.unique(values)) <= LABELS_BELOW):
        return hard_mask(values > 0)
    if 0 < top < 0.9 * white:
        warn_of_kind(path, "is read as a soft mask that is nowhere at full strength; a hard mask has two values")
    return soft_mask(values)


def read_mask(path: Path) -> np.ndarray:
    """uint8 [H, W], 255 on the foreground."""
    return as_mask(path, mask_values(read_planes(path)))


def read_ids(path: Path) -> np.ndarray:
    """int32 [H, W]: grey values or palette indices as stored, or R + 256 G + 65536 B."""
    planes = read_planes(path)
    if planes.indices is not None:
        return planes.indices.astype(np.int32)
    with np.errstate(invalid="ignore"):
        ids = planes.pixels.astype(np.int32)
    if planes.pixels.itemsize > 1 and (ids != planes.pixels).any():
        raise BadFile(f"{path}: labels must be whole numbers below 2**31, and its {planes.pixels.dtype} values are not")
    if planes.is_colour and planes.pixels.dtype == np.uint8:
        return ids[..., 0] + 256 * ids[..., 1] + 65536 * ids[..., 2]
    if ids.shape[2] > 1 and (ids != ids[..., :1]).any():
        raise BadFile(f"{path}: has {ids.shape[2]} channels of {planes.pixels.dtype}, and labels need one")
    return ids[..., 0]


def check_sizes(first: np.ndarray, first_name: object, second: np.ndarray, second_name: object) -> None:
    height, width = first.shape[:2]
    other_height, other_width = second.shape[:2]
    if (height, width) != (other_height, other_width):
        raise BadFile(f"{first_name} is {width}x{height} but {second_name} is {other_width}x{other_height}")


def write_image(path: Path, image: np.ndarray, like: Path | None = None, alpha: bool = True) -> None:
    """`like` is the picture that `image` was made from. It gives its colour profile and, to an RGB image, its alpha."""
    from PIL import Image

    profile = None
    if like:
        source = read_channels(like)
        profile = source.profile
        if profile and profile[16:20] != b"RGB ":  # the colour space in an ICC header
            warn_of_kind(like, "its grey or CMYK colour profile is dropped, as the output is RGB")
            profile = None
        opacity = alpha_of(source)
        if opacity is not None and image.shape[2:] != (4,):
            if alpha and opacity.shape == image.shape[:2] and path.suffix.lower() not in (".jpg", ".jpeg"):
                image = np.dstack([image, opacity])
            else:
                warn_of_kind(like, "its transparency is dropped")
    with replacing(path) as partial:
        # compress_level is for PNG, quality for JPEG
        Image.fromarray(image).save(partial, compress_level=1, quality=92, icc_profile=profile)


def resize(image: np.ndarray, height: int, width: int, box: tuple | None = None, nearest: bool = False) -> np.ndarray:
    """Antialiased bilinear, or nearest for labels. `box` is the (left, top, right, bottom) to take."""
    from PIL import Image

    if box is None and image.shape[:2] == (height, width):
        return image
    method = Image.Resampling.NEAREST if nearest else Image.Resampling.BILINEAR
    return np.array(Image.fromarray(image).resize((width, height), method, box))


def picture_row(pictures: Sequence[np.ndarray], height: int = 160) -> np.ndarray:
    """The pictures side by side at one height. A panorama is squeezed to four times that."""
    resized = []
    for picture in pictures:
        width = height * picture.shape[1] // picture.shape[0]
        resized.append(resize(picture, height, np.clip(width, 1, 4 * height)))
    return np.hstack(resized)


def stack_rows(rows: Sequence[np.ndarray]) -> np.ndarray:
    """The rows one below another, each with a black line under it and black to its right."""
    widest = max(row.shape[1] for row in rows)
    padded = [np.pad(row, ((0, 2), (0, widest - row.shape[1]), (0, 0))) for row in rows]
    return np.vstack(padded)


# ---- Videos

BT709 = 1  # FFmpeg's numbers for the matrix between RGB and YUV
UNSPECIFIED = 2
BT601_PAL = 5
BT601_NTSC = 6  # the same matrix as PAL's
BT2020 = 9
LIMITED_RANGE = 1  # black is 16 and white is 235
HDR_CURVES = (16, 18)  # FFmpeg's numbers for PQ and HLG
EXACT_COLOURS = 0x2 | 0x2000 | 0x40000  # BILINEAR, FULL_CHR_H_INT, ACCURATE_RND; the default darkens by a level
AV_THREADS = 1  # a loader worker forked while FFmpeg has threads would wait for them for ever
TICKS_PER_FRAME = 8  # the finest step between timestamps that we write
JITTER = 0.15  # in frames: a timestamp this close to an even beat is put on it
AUDIO_RATE = 48000  # samples a second, of audio that is encoded anew
RATE_SAMPLE = 300  # frames from which a rate is measured


def is_video(path: Path) -> bool:
    """By its suffix, except that a GIF of one frame is an image."""
    if path.suffix.lower() == ".gif" and path.is_file():
        with contextlib.suppress(BadFile), open_header(path) as header:  # a bad file is named when it is read
            return getattr(header, "is_animated", False)
    return path.suffix.lower() in VIDEO_SUFFIXES


def names_video(output: Path) -> bool:
    """Whether an output is a video to write, and not a folder. A name such as out.gif is neither, and is refused."""
    suffix = output.suffix.lower()
    if output.is_dir() or suffix not in IMAGE_SUFFIXES | VIDEO_SUFFIXES | UNREAD_SUFFIXES:
        return False
    if suffix not in WRITTEN_VIDEO_SUFFIXES:
        choices = ", ".join(sorted(WRITTEN_VIDEO_SUFFIXES))
        raise UserError(f"{output}: {suffix} cannot be written; name a folder, or a video ending in one of {choices}")
    return True


def video_suffix(source: Path) -> str:
    """For a result that is named after its input: the same suffix, or else .mp4."""
    return source.suffix if source.suffix.lower() in WRITTEN_VIDEO_SUFFIXES else ".mp4"


def import_av(path: Path) -> ModuleType:
    try:
        import av
    except ImportError as error:
        raise UserError(f"{path}: video files need PyAV; run: pip install av") from error
    return av


@contextlib.contextmanager
def open_video(path: Path) -> Iterator[InputContainer]:
    av = import_av(path)
    try:
        # Absolute, so that a colon is no protocol. Old files have titles in all kinds of encodings.
        with av.open(str(path.absolute()), metadata_errors="replace") as container:
            if not container.streams.video:
                raise BadFile(f"{path}: holds no video")
            decoder = container.streams.video[0].codec_context
            if decoder is None:
                raise BadFile(f"{path}: its video codec is one that PyAV cannot decode")
            decoder.thread_count = AV_THREADS
            yield container
    except av.FFmpegError as error:
        raise BadFile(f"{path}: cannot be read as a video ({error.strerror})") from error


def frame_packets(container: InputContainer) -> Iterator[Packet]:
    """The packets that hold a frame to show, undecoded."""
    return (packet for packet in container.demux(video=0) if packet.size and not packet.is_discard)


def video_length(path: Path) -> int:
    """The number of frames. They are counted, as many containers do not state it."""
    with open_video(path) as container:
        return sum(1 for _ in frame_packets(container))


def video_rate(path: Path) -> Fraction:
    """Frames a second: as stated, unless the timestamps say far fewer. A browser's WebM states its clock's 1000."""
    with open_video(path) as container:
        stream = container.streams.video[0]
        stated = Fraction(stream.average_rate or stream.guessed_rate or 25)
        is_gif = container.format.name == "gif"
        packets = itertools.islice(frame_packets(container), RATE_SAMPLE)
        times = sorted({seconds_of(packet.pts, stream.time_base) for packet in packets if packet.pts is not None})
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]  # seconds
    if gaps and is_gif:  # it states the mean, and often rests on a frame
        return 1 / statistics.median_low(gaps)
    if not gaps or statistics.median_low(gaps) * stated < 1.75:
        return stated
    return (1 / statistics.mean(gaps)).limit_denominator(1001)


def seconds_of(ticks: int | None, time_base: Fraction | None) -> Fraction:
    """A timestamp or a duration in seconds; 0 where the file gives none."""
    return Fraction((ticks or 0) * (time_base or 0))


def orientation_of(frame: VideoFrame) -> tuple[bool, bool, bool]:
    """How a player turns and flips the frame, as the arguments of `mirrored`."""
    from av.sidedata.sidedata import SideDataContainer

    try:
        # Not frame.side_data, which makes a reference cycle, so that frames pile up until they are collected.
        matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    except ValueError:  # PyAV lists nothing if one kind is new to it, such as EXIF; it still tells the turn
        turn = round(frame.rotation / 90) % 4
        return turn in (1, 3), turn in (2, 3), turn in (1, 2)
    if matrix is None:
        return False, False, False
    (a, b, _), (c, d, _), _ = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3).tolist()
    if abs(b) > abs(a):  # (x, y) is shown at (a x + c y, b x + d y)
        return True, c < 0, b < 0
    return False, a < 0, d < 0


def upright(frame: VideoFrame, size: tuple[int, int] | None = None) -> np.ndarray:
    """uint8 RGB [H, W, 3], as a player shows it. `size` is a (width, height) to scale it to before it is turned."""
    width, height = size or (frame.width, frame.height)
    image = frame.to_ndarray(
        width=width, height=height, format="rgb24", interpolation=EXACT_COLOURS, threads=AV_THREADS
    )
    return mirrored(image, *orientation_of(frame))


def warn_of_losses(path: Path, frame: VideoFrame, size: tuple[int, int]) -> None:
    """Say what `upright` does not keep of this frame."""
    bits = max(component.bits for component in frame.format.components)
    if frame.color_trc in HDR_CURVES:
        warn_once(f"{path}: HDR video is cut to 8 bits, so results may show banding; tone-map it to SDR first")
    elif bits > 8:
        warn_once(f"{path}: {bits}-bit video is cut to 8 bits")
    if frame.interlaced_frame:
        warn_once(f"{path}: is interlaced, so motion will look combed; deinterlace it first (ffmpeg -vf bwdif)")
    if (frame.width, frame.height) != size:
        warn_once(f"{path}: changes size in mid-stream; all frames are scaled to the first one's {size[0]}x{size[1]}")
    if any(component.is_alpha for component in frame.format.components):
        warn_once(f"{path}: any transparency is dropped")


def decode_whole(path: Path, rate: Fraction) -> Iterator[tuple[Fraction, VideoFrame]]:
    """Every frame with its timestamp in seconds. A damaged or torn file is an error, not a shorter video."""
    count = 0
    packets = 0
    end = Fraction(0)  # seconds, of whichever track ends last
    with open_video(path) as container:
        stream = container.streams.video[0]
        start = seconds_of(stream.start_time, stream.time_base)
        for packet in container.demux():
            if packet.pts is not None:
                end = max(end, seconds_of(packet.pts + (packet.duration or 0), packet.time_base))
            if packet.stream is not stream:
                continue
            if packet.size:
                packets += 1
            for frame in stream.decode(packet):
                if packet.is_corrupt or frame.is_corrupt:
                    raise BadFile(f"{path}: frame {count} of the video is damaged")
                stamp = count / rate if frame.pts is None else seconds_of(frame.pts, stream.time_base) - start
                yield stamp, frame
                count += 1
        missing = (container.duration or 0) / 1e6 - end  # seconds
        slack = 0 if packets < stream.frames else 0.25  # a header's duration is rough, but its frame count is not
        if count == 0 or missing > 2 / rate + slack:
            raise BadFile(f"{path}: the video is cut short after {count} frames")


def read_video(path: Path) -> Iterator[tuple[Fraction, np.ndarray]]:
    """Upright frames with their times in seconds. Jitter in the timestamps is removed; real gaps are kept."""
    rate = video_rate(path)
    time = -1 / rate  # of the frame before
    last_stamp = time
    size = None
    for stamp, frame in decode_whole(path, rate):
        size = size or (frame.width, frame.height)
        warn_of_losses(path, frame, size)
        gap = (stamp - last_stamp) * rate  # frames
        on_beat = time + round(gap) / rate
        drift = abs(on_beat - stamp) * rate  # frames
        is_jitter = abs(gap - round(gap)) < JITTER and drift < 1
        earliest = time + 1 / rate / TICKS_PER_FRAME  # an encoder needs times that rise
        time = max(on_beat if is_jitter else stamp, earliest)
        last_stamp = stamp
        yield time, upright(frame, size)


def add_video_track(container: OutputContainer, suffix: str, rate: Fraction, image: np.ndarray) -> VideoStream:
    """An encoder for frames the size of `image`: H.264, or VP9 in WebM, at a quality that hides its losses."""
    rate = rate.limit_denominator(65535)
    codec = "libvpx-vp9" if suffix == ".webm" else "libx264"
    try:
        video: Any = container.add_stream(codec, rate, {"crf": "16", "preset": "fast"})
    except ValueError as error:
        raise UserError(f"a video cannot be written as {suffix} ({error}); choose .mp4") from error
    video.height, video.width = image.shape[:2]
    video.pix_fmt = "yuv444p" if video.width % 2 or video.height % 2 else "yuv420p"  # 4:2:0 needs even sizes
    ticks_per_frame = 1 if suffix == ".avi" else TICKS_PER_FRAME  # AVI stores a frame for every tick
    video.codec_context.time_base = 1 / rate / ticks_per_frame
    video.codec_context.colorspace = BT601_NTSC
    video.codec_context.color_range = LIMITED_RANGE
    return video


def copy_colour_description(original: VideoStream, video: VideoStream) -> None:
    decoder = original.codec_context
    encoder = video.codec_context
    encoder.color_primaries = decoder.color_primaries
    encoder.color_trc = decoder.color_trc
    is_yuv = decoder.pix_fmt is not None and decoder.pix_fmt.startswith("yuv")  # a GIF has no matrix to keep
    if is_yuv and decoder.colorspace in (BT709, UNSPECIFIED, BT601_PAL, BT2020):
        encoder.colorspace = decoder.colorspace


def pixel_aspect(path: Path) -> Fraction:
    """The width of an upright frame's pixel over its height."""
    with open_video(path) as container:
        aspect = Fraction(container.streams.video[0].sample_aspect_ratio or 1)
        frame = next(container.decode(video=0), None) if aspect != 1 else None
        is_transposed = frame is not None and orientation_of(frame)[0]
        return 1 / aspect if is_transposed else aspect


def warn_of_dropped(path: Path, source: InputContainer, kept: Iterable[int], keeps_chapters: bool) -> None:
    """Name the tracks and chapters of the video at `path` that its result lacks. `kept` are tracks' indices."""
    chapters = source.chapters()
    kept = {source.streams.video[0].index, *kept}
    kinds = collections.Counter(track.type for track in source.streams if track.index not in kept)
    if chapters and "mp4" in source.format.name:
        kinds -= collections.Counter(["data"])  # MP4 holds its chapters in a track
    dropped = [counted(count, f"{kind} track") for kind, count in kinds.items()]
    if chapters and not keeps_chapters:
        dropped.append(counted(len(chapters), "chapter"))
    if dropped:
        warn_once(f"{path}: dropped from the result: {', '.join(dropped)}")


def warn_frames_only(path: Path) -> None:
    """Say what is lost when a video's frames are saved as images."""
    with open_video(path) as source:
        warn_of_dropped(path, source, kept=[], keeps_chapters=False)
    if (aspect := pixel_aspect(path)) != 1:
        warn_once(f"{path}: its pixel aspect ratio of {aspect} is dropped, so the frames will look squeezed")


def can_copy(like: Path, track: Stream, container: OutputContainer) -> bool:
    """Whether this kind of container takes the track as it is. Only a trial tells; some refuse at the very end."""
    av = import_av(like)
    with open_video(like) as source:
        try:
            with av.open(io.BytesIO(), "w", format=container.format.name) as trial:
                copy = trial.add_stream_from_template(source.streams[track.index])
                trial.start_encoding()
                for packet in itertools.islice(source.demux(track.index), 1):
                    if packet.size:
                        packet.stream = copy
                        trial.mux(packet)
        except (av.FFmpegError, ValueError):
            return False
    return True


class NewTrack(NamedTuple):
    stream: Any  # audio or subtitles
    is_copy: bool  # otherwise it is encoded anew


def add_other_tracks(like: Path, source: InputContainer, container: OutputContainer) -> dict[int, NewTrack]:
    """A new track for each of the source's audio and subtitle tracks that can be kept, by the old one's index."""
    new_tracks = {}
    for track in [*source.streams.audio, *source.streams.subtitles]:
        decoder: Any = track.codec_context
        if decoder is None:  # a codec that FFmpeg does not know, such as a phone's spatial audio
            continue
        if can_copy(like, track, container):
            new = NewTrack(container.add_stream_from_template(track), is_copy=True)
        elif track.type == "audio":
            codec = "libopus" if container.format.name == "webm" else "aac"
            layout = f"{decoder.channels}c"  # the usual one for that many channels
            new = NewTrack(container.add_stream(codec, rate=AUDIO_RATE, layout=layout), is_copy=False)
            warn_once(f"{like}: its {decoder.name} audio does not fit the output and is encoded as {codec}")
        else:
            continue
        for key in ("language", "title"):
            if key in track.metadata:
                new.stream.metadata[key] = track.metadata[key]
        new.stream.disposition = track.disposition.value  # such as default or forced
        new_tracks[track.index] = new
    return new_tracks


def other_packets(source: InputContainer, new_tracks: dict[int, NewTrack], skip: Fraction) -> Iterator[Packet]:
    """The content of the new tracks, `skip` seconds earlier than in the source."""
    if not new_tracks:
        return
    for packet in source.demux(*new_tracks):
        stream, is_copy = new_tracks[packet.stream.index]
        is_last = packet.size == 0  # each track ends with an empty packet
        ticks = round(skip / packet.time_base)
        if packet.pts is not None:
            packet.pts -= ticks
        if packet.dts is not None:
            packet.dts -= ticks
        if not is_copy:
            for frame in packet.decode():
                yield from stream.encode(frame)
            if is_last:
                yield from stream.encode()
        elif not is_last:
            packet.stream = stream
            yield packet


def carry_over(
    like: Path, source: InputContainer, container: OutputContainer, video: VideoStream, audio: bool
) -> tuple[Fraction, Iterator[Packet]]:
    """Make the new video like the source. Returns the second at which its picture starts, and the packets to copy."""
    original = source.streams.video[0]
    copy_colour_description(original, video)
    aspect = pixel_aspect(like)
    if aspect != 1:
        video.codec_context.sample_aspect_ratio = aspect
        if video.codec_context.name != "libx264":  # PyAV can put it only into the codec's header, and VP9 has no room
            warn_once(f"{like}: its pixel aspect ratio of {aspect} is dropped in WebM; .mp4 and .mkv keep it")
    new_tracks = add_other_tracks(like, source, container) if audio else {}
    keeps_chapters = audio and container.format.name != "avi"
    if keeps_chapters:
        container.set_chapters(source.chapters())
    warn_of_dropped(like, source, new_tracks, keeps_chapters)
    picture_start = seconds_of(original.start_time, original.time_base)
    file_start = Fraction(max(source.start_time or 0, 0), 10**6)  # a broadcast's clock may start at any hour
    skip = min(file_start, picture_start) if new_tracks else picture_start
    return picture_start - skip, other_packets(source, new_tracks, skip)


def encoded_packets(
    video: VideoStream, frames: Iterable[tuple[Fraction, np.ndarray]], start: Fraction
) -> Iterator[Packet]:
    import av

    encoder = video.codec_context
    matrix = encoder.colorspace if encoder.colorspace in (BT709, BT2020) else BT601_PAL
    for time, image in frames:
        frame = av.VideoFrame.from_ndarray(image, "rgb24").reformat(
            format=video.pix_fmt,
            dst_colorspace=matrix,
            dst_color_range=LIMITED_RANGE,
            interpolation=EXACT_COLOURS,
            threads=AV_THREADS,
        )
        frame.time_base = encoder.time_base
        frame.pts = round((start + time) / encoder.time_base)
        yield from video.encode(frame)
    yield from video.encode()  # the frames that the encoder still holds


def write_video(
    path: Path, frames: Iterator[tuple[Fraction, np.ndarray]], rate: Fraction, like: Path | None, audio: bool = True
) -> None:
    """Encode (seconds, image) pairs, with the colour description and pixel shape of the video `like`.

    Its audio, subtitles and chapters are copied too. Where they would no longer fit in time, set `audio` to False.
    """
    av = import_av(path)
    first = next(frames)
    with open_video(like) if like else contextlib.nullcontext() as source, replacing(path) as partial:
        try:
            with av.open(str(partial.absolute()), "w") as container:
                video = add_video_track(container, path.suffix.lower(), rate, first[1])
                start = Fraction(0)
                copied: Iterator[Packet] = iter([])
                if like and source:
                    start, copied = carry_over(like, source, container, video, audio)
                container.start_encoding()

                encoded = encoded_packets(video, itertools.chain([first], frames), start)
                # In the order of time, so that no track piles up in memory while it waits for another.
                for packet in heapq.merge(encoded, copied, key=lambda packet: seconds_of(packet.dts, packet.time_base)):
                    container.mux(packet)
        except av.FFmpegError as error:
            raise UserError(f"{path}: cannot be written ({error.strerror})") from error


# ---- Caches. Samples are drawn uniformly, so a full cache takes no more: evicting would gain nothing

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


# ---- Runs: their folders, records and messages. `cfg` is a script's Config. Nothing here trains or touches a device

# Settings of every script that do not change what a run computes.
OPERATIONAL = {"mode", "out_dir", "ckpt", "max_minutes", "device", "compile", "num_workers", "input", "output"}
OPERATIONAL |= {"log_every", "eval_every", "save_every", "keep_every"}
SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")  # Ctrl-C, kill, a closed terminal, a scheduler's warning
STOP_SIGNALS = tuple(getattr(signal, name) for name in SIGNAL_NAMES if hasattr(signal, name))  # Windows has two
WEIGHTS = Path(__file__).parent / "weights"  # the shipped checkpoints


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    """A message for the user, once however many ranks there are."""
    if is_first_rank():
        tqdm.write(text, file=sys.stderr)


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


def interleave(shares: list[list[T]]) -> list[T]:
    """Undo items[rank::world]."""
    items = list(itertools.chain(*shares))
    for rank, share in enumerate(shares):
        items[rank :: len(shares)] = share
    return items


def plain(value: Any) -> Any:
    """Python's own numbers and lists in place of NumPy's and torch's, which would make a checkpoint unloadable."""
    if isinstance(value, dict):
        return {plain(key): plain(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(part) for part in value]
    return value.tolist() if hasattr(value, "tolist") else value


def check_batch(batch_size: int, ranks: int, grad_accum: int) -> None:
    pieces = ranks * grad_accum
    if batch_size % pieces:
        raise UserError(
            f"batch_size={batch_size} does not split into {ranks} ranks x {grad_accum} grad_accum; "
            f"--batch_size={pieces * math.ceil(batch_size / pieces)} would"
        )


def read_sources(*names: str) -> dict[str, bytes]:
    return {Path(name).name: Path(name).read_bytes() for name in names}


def run_folder(runs: Path, cfg: Any, identity: list[str], sources: dict[str, bytes]) -> Path:
    """cfg.out_dir, or else <changed settings>-<hash of settings and source> under `runs`."""
    if cfg.out_dir:
        out = Path(cfg.out_dir, "debug" if cfg.debug else "")
    else:
        settings = {key: getattr(cfg, key) for key in identity}
        defaults = asdict(type(cfg)())
        changed = [f"{key}={Path(str(value)).name}" for key, value in settings.items() if value != defaults[key]]
        label = re.sub(r"[^\w=,.-]", "", ",".join(changed) or "defaults", flags=re.ASCII)
        digest = hashlib.sha256(repr((settings, list(sources.values()))).encode()).hexdigest()
        out = runs / f"{label[:80]}-{digest[:8]}"
    used = any((out / name).exists() for name in ("best.pt", "config.py", "metrics.jsonl", "source"))
    if used and not (out / "last.pt").exists():
        raise UserError(f"{out}: holds a run's files but no last.pt; choose another --out_dir")
    return out


class FolderLock:
    """One run at a time in a folder. The system lets go of the lock however its process ends."""

    def __init__(self, out: Path) -> None:
        from filelock import FileLock

        self.out = out
        self.lock = FileLock(out / ".lock")

    def take(self) -> None:
        if is_first_rank():
            try:
                self.lock.acquire(blocking=False)
            except TimeoutError as error:
                raise UserError(
                    f"{self.out}: another run is using it; stop that, or choose another --out_dir"
                ) from error

    def close(self) -> None:
        if self.lock.is_locked and os.listdir(self.out) == [".lock"]:  # the run never began
            shutil.rmtree(self.out, ignore_errors=True)
        self.lock.release()


def check_same_run(out: Path, cfg: Any, identity: list[str], state: dict) -> None:
    """Refuse to resume the checkpoint `state` with settings other than its own. Only max_steps may change."""
    if "optimizer" not in state or "scaler" not in state:
        raise UserError(f"{out / 'last.pt'}: lacks the optimiser's state, so it cannot resume; use it as --init_from")
    saved = asdict(type(cfg)()) | state["config"]
    differing = [key for key in identity if key != "max_steps" and saved[key] != getattr(cfg, key)]
    if differing:
        named = ", ".join(f"{key}={saved[key]!r}" for key in differing)
        raise UserError(f"{out}: holds a run with other settings ({named}); choose another --out_dir")
    if state["step"] > cfg.max_steps:
        raise UserError(f"{out}: is at step {state['step']}, past --max_steps={cfg.max_steps}")


def keep_facts(out: Path, state: dict, facts: dict, fixed: tuple[str, ...]) -> dict:
    """A resumed run keeps the facts that it began with. The data must still agree with the `fixed` ones."""
    facts = plain(facts)
    for key in fixed:
        if key in state.get("facts", {}) and plain(state["facts"][key]) != facts[key]:
            raise UserError(
                f"{out}: the data's {key} are not those that this run began with; "
                "choose another --out_dir, and use this run's last.pt as --init_from"
            )
    return state.get("facts", facts)


def take_stock(cfg: Any, state: dict) -> dict:
    """The number of the data's files, and a hash of their names and sizes. Says so if a checkpoint saw others."""
    if not is_first_rank():
        return {}
    digest = hashlib.sha256()
    count = 0
    for name in (cfg.data, cfg.val_data):
        for path in data_files(Path(name)) if name else ():
            digest.update(os.fsencode(f"{path.relative_to(name)} {path.stat().st_size}\n"))
            count += 1
    stock = {"count": count, "hash": digest.hexdigest()}
    earlier = state.get("files", stock)
    if earlier != stock:
        say(
            f"the data has changed since step {state['step']} ({earlier['count']} files then, {count} now), "
            "so samples and scores will differ; another --out_dir starts afresh"
        )
    return stock


def data_files(root: Path) -> Iterator[Path]:
    """The files below `root`, but for those of runs that lie there."""
    if root.is_file():
        yield root
    runs: list[Path] = []
    for folder in walk(root) if root.is_dir() else ():
        if (folder / "last.pt").exists():
            runs.append(folder)
        if not any(folder.is_relative_to(run) for run in runs):
            files, _ = visible_entries(folder)
            yield from filter(Path.is_file, sorted(files))  # a link may lead nowhere


def checkpoint_path(name: str | Path, task: str) -> Path:
    return WEIGHTS / f"{task}.pt" if name == "pretrained" else Path(name)


def choose_checkpoint(runs: Path, cfg: Any, task: str) -> Path:
    """cfg.ckpt, or else the newest best.pt, or else the shipped checkpoint."""
    if cfg.ckpt:
        return checkpoint_path(cfg.ckpt, task)
    found = list(Path(cfg.out_dir).glob("best.pt") if cfg.out_dir else runs.glob("*/best.pt"))
    if found:
        return max(found, key=os.path.getmtime)
    shipped = checkpoint_path("pretrained", task)
    if cfg.out_dir or not shipped.exists():
        raise UserError(f"no best.pt in {cfg.out_dir or runs}; train first, or give --ckpt")
    return shipped


def announce_checkpoint(path: Path, state: dict, given: dict) -> None:
    shipped = checkpoint_path("pretrained", state["task"])
    if path == shipped:
        say(f"using the pretrained {path}")
        return
    say(f"using {path}, step {state['step']}")
    saw_only_built_in = not (state["config"].get("data") or state["config"].get("init_from"))
    if saw_only_built_in and shipped.exists() and not given.get("ckpt"):
        say("that run saw only built-in data; for real pictures, try --ckpt=pretrained")


def announce_validation(items: list, cfg: Any) -> None:
    source = cfg.val_data or cfg.data or "the built-in data"
    say(
        f"scoring {len(items)} validation items of {source}"
        + ("" if cfg.val_data else "; --val_data scores a whole folder")
    )


def check_checkpoint(path: Path, state: dict, task: str) -> None:
    kinds = {"format": int, "task": str, "step": int, "config": dict, "facts": dict, "model": dict}
    if "task" in state and "format" in state and (state["task"], state["format"]) != (task, 1):
        found = f"a {state['task']} checkpoint of format {state['format']}"
        raise UserError(f"{path}: {found}; this script reads {task}, format 1")
    if missing := [key for key, kind in kinds.items() if not isinstance(state.get(key), kind)]:
        raise UserError(f"{path}: is no whole checkpoint; it lacks {', '.join(missing)}")


def inherit_settings(saved: dict, given: dict, identity: list[str]) -> dict:
    """For eval and predict: a checkpoint's settings, under those that the user gave."""
    inherited = set(identity) - {"debug"}
    if "data" in given:
        inherited.discard("val_data")  # new data does not keep the old validation set
    return {key: value for key, value in saved.items() if key in inherited} | given


def check_zip(path: Path) -> None:
    if zipfile.is_zipfile(path):  # torch wrote no archives before 1.6
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise ValueError("damaged")


def protect_folders(folders: list[str], output: str) -> None:
    for folder in folders:
        if folder and output and Path(output).resolve().is_relative_to(Path(folder).resolve()):
            raise UserError(f"{output}: lies inside the data; choose another --output")


def write_scores(folder: Path, items: list, rows: list[dict], facts: dict) -> None:
    lines = [to_json({"name": item.name} | plain(row)) + "\n" for item, row in zip(items, rows)]
    write_text(folder / "scores.jsonl", "".join(lines))
    if "segments_info" in rows[0]:  # a panoptic evaluation also leaves what predict does
        if (folder / "panoptic.json").exists():
            say(f"replacing the earlier {folder / 'panoptic.json'} and segments.csv")
        write_panoptic_summaries(folder, facts["categories"], rows)


def log_length(out: Path) -> int:
    path = out / "metrics.jsonl"
    return path.stat().st_size if path.exists() else 0


def start_records(out: Path, cfg: Any, sources: dict[str, bytes], step: int, log_bytes: int) -> Any:
    """Write down what runs, and drop what was logged after the checkpoint. Returns the TensorBoard writer."""
    from torch.utils.tensorboard import SummaryWriter

    settings = asdict(cfg)
    del settings["out_dir"], settings["max_minutes"]  # a repeat gets a folder of its own, and runs to its end
    write_text(out / "config.py", "".join(f"{key} = {value!r}\n" for key, value in settings.items()))

    folder = out / "source"
    if any((folder / name).exists() and (folder / name).read_bytes() != text for name, text in sources.items()):
        folder = out / f"source-from-step-{step}"
        say(f"the source has changed since this run began; the new one is kept in {folder}")
    for name, text in sources.items():
        write_bytes(folder / name, text)

    with (out / "metrics.jsonl").open("ab") as log:
        log.truncate(min(log_bytes, log.tell()))
    return SummaryWriter(str(out), purge_step=step + 1)


class RunLog:
    """Averages the steps' figures, and writes metrics.jsonl, events and preview.png. Silent without a writer."""

    def __init__(self, out: Path, writer: Any, batch_size: int) -> None:
        self.out = out
        self.writer = writer
        self.batch_size = batch_size
        self.restart()

    def restart(self) -> None:
        self.recent: list[dict[str, float]] = []  # the figures of each finite step
        self.busy = 0.0  # seconds spent in steps
        self.since = monotonic()

    def add(self, figures: dict[str, float], began: float) -> None:
        """A step that `began` at that time has just ended."""
        self.busy += monotonic() - began
        if math.isfinite(sum(figures.values())):
            self.recent.append(figures)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Time spent in here does not count against the speed of training."""
        began = monotonic()
        yield
        self.since += monotonic() - began

    def means(self) -> dict[str, float]:
        """Since the last call. Empty if no step was finite."""
        if not self.recent:
            return {}
        seconds = monotonic() - self.since
        means = {key: float(np.mean([row[key] for row in self.recent])) for key in self.recent[-1]}
        means["samples_per_s"] = len(self.recent) * self.batch_size / seconds
        means["idle_share"] = 1 - self.busy / seconds
        self.restart()
        return means

    def write(self, split: str, step: int, values: dict, preview: np.ndarray | None = None) -> None:
        if not self.writer:
            return
        with (self.out / "metrics.jsonl").open("a") as file:
            print(to_json({"step": step, "split": split} | values), file=file)
        for key, value in values.items():
            if isinstance(value, (int, float)):
                self.writer.add_scalar(f"{split}/{key}", value, step)
        if preview is not None:
            self.writer.add_image("preview", preview, step, dataformats="HWC")
            write_image(self.out / "preview.png", preview)
        self.writer.flush()

    def close(self) -> None:
        if self.writer:
            self.writer.close()


def on_stop_signals(handler: Callable) -> None:
    for number in STOP_SIGNALS:
        under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            signal.signal(number, handler)


def ignore_signals(worker: int) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def keep_freed_memory() -> None:
    """Tell the C library not to hand memory back after each step: the page faults cost a quarter of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 1 << 25)  # M_MMAP_THRESHOLD


class Unbreakable:
    """A stream for messages. If its reader goes away, as a closed terminal or pipe does, they go nowhere."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> None:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())


@contextlib.contextmanager
def plain_errors() -> Iterator[types.SimpleNamespace]:
    """Exit with one line for what the user can mend, unless `debug` is set on the value."""
    options = types.SimpleNamespace(debug=False)
    threading.excepthook = lambda _: None  # TensorBoard's thread hands its error to ours; once is enough
    on_stop_signals(signal.default_int_handler)  # as Ctrl-C, so that partial files are removed
    stderr: Any = Unbreakable(sys.stderr or io.StringIO())  # None if the process began without one
    try:
        with contextlib.redirect_stderr(stderr):
            yield options
    except KeyboardInterrupt:
        sys.exit("interrupted")
    except Exception as error:
        line = one_line(error)
        if options.debug or not line:
            raise
        sys.exit(f"error: {line}")


def one_line(error: Exception) -> str:
    """The cause of an error in the user's terms. Empty for a bug, which keeps its traceback."""
    text = str(error).strip().rpartition("UserError: ")[2]  # a loader worker's error comes wrapped in its traceback
    first_line = text.partition("\n")[0]
    if isinstance(error, (UserError, OSError)):
        return first_line
    is_runtime = isinstance(error, RuntimeError)
    if isinstance(error, MemoryError) or (
        is_runtime and re.search("out of memory|can't allocate memory|bad_alloc", text)
    ):
        return "out of memory; use smaller pictures, tiles or batches (--grad_accum splits a batch)"
    if is_runtime and "NCCL" in text:
        return " ".join(text.partition("Exception raised from")[0].split())  # its cause comes on a later line
    if is_runtime and "gloo" in text:
        return f"lost contact with another rank ({first_line})"
    return ""


# ---- Work on many files, some of which may be bad


class Job(NamedTuple):
    """One piece of predict's work. The keys say what each path is for, such as "image" or "mask"."""

    name: str
    inputs: dict[str, Path]
    outputs: dict[str, Path]


def prepare_outputs(jobs: list[Job], summaries: Sequence[Path]) -> None:
    """Before any work: refuse to overwrite an input, and say what will be replaced."""
    if not is_first_rank():
        return
    inputs = [path for job in jobs for path in job.inputs.values()]
    outputs = [path for job in jobs for path in job.outputs.values()] + list(summaries)
    protect(inputs, outputs)
    earlier = [path for path in outputs if path.is_file()]
    if earlier:
        say(f"replacing {len(earlier)} earlier file(s), such as {earlier[0]}")
    for path in summaries:
        path.unlink(missing_ok=True)  # if this run fails, it must not seem to describe the new pictures


def attempt(work: Callable[[Any], T], item: object) -> T | BadFile:
    """The result, or the bad file that was met."""
    try:
        return work(item)
    except BadFile as error:
        return BadFile(str(error))  # without its traceback, which holds pictures


def attempt_each(jobs: list, work: Callable[[Any], T]) -> list[T | BadFile]:
    return [attempt(work, job) for job in (progress(jobs, unit="file") if len(jobs) > 1 else jobs)]


def read_ahead(read: Callable[[Any], T], items: Iterable, workers: int) -> Iterator[T | BadFile]:
    """Attempt each item in order, with `workers` of them under way. Threads will do, as decoders free the GIL."""
    if not workers:
        yield from (attempt(read, item) for item in items)
        return
    with ThreadPoolExecutor(workers) as pool:
        under_way: collections.deque[Future] = collections.deque()
        for item in items:
            under_way.append(pool.submit(attempt, read, item))
            if len(under_way) > workers:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()


def bad_files_among(outcomes: Iterable) -> list[BadFile | None]:
    return [outcome if isinstance(outcome, BadFile) else None for outcome in outcomes]


def report_bad_files(outcomes: list) -> None:
    """Name every bad file among the outcomes, and then fail."""
    causes = [str(outcome) for outcome in outcomes if isinstance(outcome, BadFile)]
    if not causes:
        return
    first, *others = dict.fromkeys(causes)
    for cause in others:
        say(cause)
    count = f" ({len(causes)} of {len(outcomes)} failed)" if len(outcomes) > 1 else ""
    raise BadFile(first + count)


# ---- Built-in scenes: textured things in front of sky and ground, under one light, in accelerating motion

SCENE_CLASSES = ["sky", "ground", "ball", "box", "star"]
TRAIN_SEED = 0  # scene numbers start here
VAL_SEED = 1_000_000  # and here, so that the splits never meet
SKY_COLOUR = (0.5, 0.6, 0.72)  # RGB from 0 to 1, under white light
GROUND_COLOUR = (0.33, 0.35, 0.22)
THING_CORNERS = {"ball": 32, "box": 4, "star": 10}


class Layer(NamedTuple):
    picture: np.ndarray  # uint8 RGBA, square
    label: int  # index into SCENE_CLASSES
    path: np.ndarray  # [3, 3]: (x, y, angle) of the centre at time 0, its velocity and its acceleration


class SceneLight(NamedTuple):
    gain: np.ndarray  # [3]: of red, green and blue
    haze: float  # added to every channel
    slope: np.ndarray  # [2]: how much brighter a layer is at its right edge and at its bottom edge


def texture(rng: np.random.Generator, size: int, colour: ArrayLike, roughness: float) -> np.ndarray:
    """Noise at every scale around a colour, with some sharp-edged patches. float32 [size, size, 3]."""
    noise = np.zeros((2, 2), np.float32)
    for cells in (size // 16 + 2, size // 6 + 2, size // 2, size):  # coarse to fine
        strength = (6 / cells) ** 0.5  # finer is fainter, as in photos
        noise = resize(noise, cells, cells) + rng.standard_normal((cells, cells), np.float32) * strength
    threshold = np.float32(rng.uniform(-1, 1))
    patches = np.tanh(6 * (noise - threshold))  # nearly -1 or 1
    shade = np.exp(roughness * (noise + 0.7 * patches))
    tint = rng.normal(0, 0.03, 3).astype(np.float32)
    colours = np.asarray(colour, np.float32) + patches[..., None] * tint
    return shade[..., None] * colours


def outline(rng: np.random.Generator, kind: str) -> np.ndarray:
    """Corners [N, 2] of a thing that fits the unit circle."""
    corners = THING_CORNERS[kind]
    points = np.exp(2j * np.pi * (np.arange(corners) + 0.5) / corners)  # x + iy, evenly around the circle
    if kind == "star":
        points[1::2] *= 0.55
    squash = rng.uniform(0.7, 1)
    angle = rng.uniform(0, np.pi)
    points = (points.real + 1j * points.imag * squash) * np.exp(1j * angle)
    return np.stack([points.real, points.imag], axis=1)


def draw_light(rng: np.random.Generator) -> SceneLight:
    exposure = rng.normal(-0.1, 0.25)
    warmth = rng.normal(0, 0.12)  # more red and less blue
    gain = np.exp(exposure + warmth * np.array([1, 0, -1])).astype(np.float32)
    return SceneLight(gain, haze=rng.uniform(0, 0.12), slope=rng.normal(0, 0.25, 2))


def lit_cutout(surface: np.ndarray, corners: np.ndarray, light: SceneLight) -> np.ndarray:
    """A square texture under the light, cut to a polygon whose corners run from -1 to 1. uint8 RGBA."""
    from PIL import Image, ImageDraw

    side = len(surface)
    ramp = np.linspace(-1, 1, side, dtype=np.float32)
    shading = 1 + float(light.slope[0]) * ramp[None, :, None] + float(light.slope[1]) * ramp[:, None, None]
    rgb = (surface * shading * light.gain + light.haze).clip(0, 1) * 255
    canvas = Image.new("L", (2 * side, 2 * side))  # drawn at twice the size, for smooth edges
    ImageDraw.Draw(canvas).polygon(((corners + 1) * side).ravel().tolist(), fill=255)
    alpha = np.asarray(canvas.reduce(2))
    return np.dstack([rgb.astype(np.uint8), alpha])


def make_scene(seed: int, size: int) -> list[Layer]:
    """The layers of a scene `size` pixels across, back to front."""
    rng = np.random.default_rng(seed)
    light = draw_light(rng)
    typical_velocity = [size / 60, size / 60, 0.01]  # pixels, pixels and radians a frame
    typical_acceleration = [size / 500, size / 500, 0.001]
    typical_motion = np.array([typical_velocity, typical_acceleration])
    camera_motion = rng.normal(0, typical_motion) * [0.6, 0.6, 0.3]  # [2, 3]

    # Sky and ground move with the camera, and are wider than the picture so that their edges stay outside it.
    side = size * 3 // 2
    path = np.vstack([[size / 2, size / 2, 0], camera_motion])
    square = np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]])  # the bottom corners first
    horizon = rng.uniform(-0.4, 0.1) + rng.normal(0, 0.05, 9)
    hills = np.stack([np.linspace(-1, 1, 9), horizon], axis=1)
    sky = lit_cutout(texture(rng, side, SKY_COLOUR, roughness=0.08), square, light)
    ground = lit_cutout(texture(rng, side, GROUND_COLOUR, roughness=0.25), np.vstack([hills, square[:2]]), light)
    layers = [Layer(sky, SCENE_CLASSES.index("sky"), path), Layer(ground, SCENE_CLASSES.index("ground"), path)]

    count = rng.integers(2, 6)
    radii = rng.uniform(0.12, 0.3, count)  # as shares of the size
    for radius in sorted(radii, reverse=True):  # large first, so none is hidden
        label = int(rng.integers(2, len(SCENE_CLASSES)))
        x, y = rng.uniform(0.15, 0.85, 2) * size
        motion = camera_motion + rng.normal(0, typical_motion)
        path = np.vstack([[x, y, 0], motion])
        colour = 0.42 + rng.normal(0, 0.04) + rng.normal(0, 0.06, 3)  # near grey, so that the light shows on it
        corners = outline(rng, SCENE_CLASSES[label])
        surface = texture(rng, round(2 * radius * size), colour, roughness=0.25)
        layers.append(Layer(lit_cutout(surface, corners, light), label, path))
    return layers


def draw_scene(layers: list[Layer], size: int, time: float = 0) -> tuple[np.ndarray, np.ndarray]:
    """The image at `time` (in frames), and the index of the layer that each pixel shows."""
    from PIL import Image

    image = Image.new("RGB", (size, size))
    owner = np.zeros((size, size), np.int32)
    for index, layer in enumerate(layers):
        x, y, angle = np.array([1, time, time**2 / 2]) @ layer.path
        cos = math.cos(angle)
        sin = math.sin(angle)
        half = len(layer.picture) / 2
        to_layer_x = (cos, sin, half - cos * x - sin * y)  # from the image's (x, y, 1)
        to_layer_y = (-sin, cos, half + sin * x - cos * y)
        picture = Image.fromarray(layer.picture)
        moved = picture.transform(
            image.size, Image.Transform.AFFINE, to_layer_x + to_layer_y, Image.Resampling.BILINEAR
        )
        image.paste(moved, mask=moved)
        owner[np.asarray(moved.getchannel("A")) > 127] = index
    return np.array(image), owner


# ---- Outlined objects, as labelling tools export them: COCO instances, and labelme's own files

NOT_AREAS = ("point", "points", "line", "linestrip")  # labelme's shapes that enclose nothing


class Outlined(NamedTuple):
    """An image of an export. Its objects stay on disk until `read_outlines` is asked for them."""

    image: Path
    file: Path  # the JSON
    row: int  # the image's place in a COCO file; -1: the file is labelme's, for this image alone
    split: str  # train, val or test


class Outline(NamedTuple):
    name: str  # of the object's class
    crowd: bool  # several objects that are not told apart
    parts: list[dict]  # as in the file: labelme's shapes, COCO's RLE, or {"points": polygon}


class CocoIndex(NamedTuple):
    """A COCO instances file as arrays, which processes share: full COCO would take gigabytes as Python objects."""

    classes: np.ndarray  # one packed record: [[id, name, isthing], ...]
    records: np.ndarray  # packed, one for each image: its entry, with its "annotations"
    record_ends: np.ndarray
    file_names: np.ndarray  # [images]
    objects: np.ndarray  # [objects, 3]: id, share of the image and iscrowd, image by image
    object_ends: np.ndarray  # [images]


def pack(values: Iterable) -> tuple[np.ndarray, np.ndarray]:
    """Plain values as one array of JSON bytes, and where each of them ends."""
    texts = [json.dumps(value, separators=(",", ":")).encode() for value in values]
    return np.frombuffer(b"".join(texts), np.uint8), np.cumsum([len(text) for text in texts], dtype=np.int64)


def span(ends: np.ndarray, row: int) -> slice:
    return slice(ends[row - 1] if row else 0, ends[row])


def used_classes(labels: dict) -> list[list]:
    """The categories, less the empty parent class that Roboflow adds."""
    used = {entry["category_id"] for entry in labels["annotations"]}
    parents = {category.get("supercategory") for category in labels["categories"] if category["id"] in used}
    kept = [category for category in labels["categories"] if category["id"] in used or category["name"] not in parents]
    return [[category["id"], str(category["name"]), int(category.get("isthing", 1))] for category in kept]


def is_crowd(entry: dict) -> bool:
    """CVAT, which gives every object an `occluded` attribute, marks whatever was drawn with its brush as a crowd."""
    return bool(entry.get("iscrowd")) and "occluded" not in (entry.get("attributes") or ())


@stored
def index_coco_file(path: Path) -> tuple[np.ndarray, ...]:
    """The fields of a CocoIndex. A JSON file of another kind has no images."""
    labels = read_json(path)
    if not isinstance(labels, dict) or not {"images", "annotations"} <= labels.keys():
        labels = {"images": [], "annotations": [], "categories": []}
    try:
        images = {image["id"]: image | {"annotations": []} for image in labels["images"]}
        for entry in labels["annotations"]:
            images[entry["image_id"]]["annotations"].append(entry)
        objects: list[list] = []
        for image in images.values():
            for entry in image["annotations"]:
                share = (entry.get("area") or math.nan) / (image["width"] * image["height"])
                number = entry["id"] if isinstance(entry.get("id"), int) else len(objects)
                objects.append([number, share, is_crowd(entry)])
        file_names = np.array([image["file_name"].replace("\\", "/") for image in images.values()], str)
        classes, _ = pack([used_classes(labels)])
    except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"{path}: not a COCO instances file ({error!r})") from error
    object_ends = np.cumsum([len(image["annotations"]) for image in images.values()], dtype=np.int64)
    return classes, *pack(images.values()), file_names, np.array(objects, float).reshape(-1, 3), object_ends


def version_of(path: Path) -> tuple[int, int, int]:
    """Changes when the file does."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


@functools.lru_cache(maxsize=8)
def open_index(make: Callable[[Path], tuple], path: Path, version: tuple) -> tuple[np.ndarray, ...]:
    """Held open, so that a file is parsed at most once even when the store on disk is off or full."""
    return make(path)


def coco_index(path: Path) -> CocoIndex:
    return CocoIndex(*open_index(index_coco_file, path, version_of(path)))


def split_of(name: str) -> str:
    """By the words in a file's or folder's name, such as instances_Validation or valid."""
    words = re.findall("[a-z]+", name.lower())
    if "train" not in words and {"val", "valid", "validation"} & set(words):
        return "val"
    return "test" if "test" in words and "train" not in words else "train"


def coco_images(path: Path, root: Path, split: str) -> list[Outlined]:
    """Tools differ in the folder that a file_name starts from. It is the one that holds most of the first few."""
    names = coco_index(path).file_names.tolist()
    subset = path.stem.removeprefix("instances_")
    folders = [root / subset, root / "images" / subset, path.parent, root, root / "images", root / "JPEGImages"]
    folders += [path.parent / "images", path.parent / "data"]
    found = [sum((folder / name).is_file() for name in names[:20]) for folder in folders]
    if names and not any(found):
        raise UserError(f"{path}: its images, such as {names[0]}, are neither beside it nor in images/ or {subset}/")
    folder = folders[found.index(max(found))]
    return [Outlined(folder / name, path, row, split) for row, name in enumerate(names)]


def find_outlined(root: Path, for_eval: bool = False) -> list[Outlined]:
    """The images of the exports in `root` or one folder down. `for_eval` opens only validation files, if any."""
    coco_files = []
    labelme_files = []
    for folder in [root, *subfolders(root)]:
        files = list_files(folder, {".json"})
        beside = list_files(folder) if files else []
        if folder != root and files and not beside and child(root, "images"):  # labelme, saving to another folder
            beside = list_files(root / "images")
        images = {stem_of(image): image for image in beside}
        for file in files:
            split = split_of(f"{folder.name if folder != root else ''} {file.stem}")
            if stem_of(file) in images:
                if is_labelme(file):
                    folder_split = split_of(folder.name) if folder != root else "train"
                    labelme_files.append(Outlined(images[stem_of(file)], file, -1, folder_split))
            elif re.search("instances|annotations|coco|result|dataset|^(train|val|test)", file.stem, re.IGNORECASE):
                coco_files.append((file, split))
    if for_eval and any(split == "val" for _, split in coco_files):
        coco_files = [(file, split) for file, split in coco_files if split == "val"]
    return [item for file, split in coco_files for item in coco_images(file, root, split)] or labelme_files


def is_labelme(path: Path) -> bool:
    """Without parsing it: labelme writes this key near the top, ahead of a copy of the whole image."""
    return re.search(r'"shapes"\s*:', read_text(path)) is not None


def read_record(item: Outlined) -> tuple[tuple | None, list[Outline]]:
    """The (height, width) that the image had when it was labelled, and its objects."""
    if item.row >= 0:
        index = coco_index(item.file)
        record = json.loads(index.records[span(index.record_ends, item.row)].tobytes())
        names = {number: name for number, name, _ in json.loads(index.classes.tobytes())}
        outlines = []
        for entry in record["annotations"]:
            shape = entry.get("segmentation") or []
            parts = [shape] if isinstance(shape, dict) else [{"points": polygon} for polygon in shape]
            outlines.append(Outline(names[entry["category_id"]], is_crowd(entry), parts))
        return (record["height"], record["width"]), outlines

    record = read_json(item.file)
    groups: dict[tuple, Outline] = {}  # shapes with one label and one group_id are one object
    for number, shape in enumerate(record["shapes"]):
        if shape.get("shape_type") in NOT_AREAS:
            warn_of_kind(item.file, "points and lines enclose nothing, and are left out")
            continue
        name = shape["label"].strip()  # typed anew for each shape
        key = (number,) if shape.get("group_id") is None else (name, shape["group_id"])
        groups.setdefault(key, Outline(name, False, [])).parts.append(shape)
    size = (int(record["imageHeight"]), int(record["imageWidth"])) if record.get("imageHeight") else None
    return size, list(groups.values())


def read_outlines(item: Outlined, size: tuple | None = None) -> list[Outline]:
    """The image's objects, in the file's order. `size` is its real (height, width), which is then checked."""
    try:
        labelled_size, outlines = read_record(item)
    except UserError as error:
        raise BadFile(str(error)) from error
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise BadFile(f"{item.file}: the labels of {item.image.name} cannot be read ({error!r})") from error
    if size and labelled_size and tuple(size) != labelled_size:
        height, width = labelled_size
        raise BadFile(f"{item.image} is {size[1]}x{size[0]} but was labelled at {width}x{height} in {item.file}")
    return outlines


def list_objects(item: Outlined) -> np.ndarray:
    """[objects, 3] in the order of `read_outlines`: id, share of the image (NaN if not stated) and iscrowd."""
    if item.row < 0:
        return np.array([[number, math.nan, 0] for number in range(len(read_outlines(item)))]).reshape(-1, 3)
    index = coco_index(item.file)
    return index.objects[span(index.object_ends, item.row)]


def polygon_pixels(corners: np.ndarray, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The pixels whose centres lie inside corners [N, 2] of (x, y). Pillow would add half a pixel all round."""
    left, top = np.floor(corners.min(0)).clip(0, [width, height]).astype(int)
    right, bottom = np.ceil(corners.max(0)).clip(0, [width, height]).astype(int)
    x0, y0 = corners.T
    x1, y1 = np.roll(corners, 1, axis=0).T
    centres = np.arange(top, bottom) + 0.5
    rows, edges = np.nonzero((y0 <= centres[:, None]) != (y1 <= centres[:, None]))  # where an edge crosses a row
    along = (centres[rows] - y0[edges]) / (y1[edges] - y0[edges])
    crossings = x0[edges] + along * (x1[edges] - x0[edges])
    columns = np.ceil(crossings - 0.5).clip(left, right).astype(int) - left  # the first centre past each crossing
    flips = np.zeros((bottom - top, right - left + 1), np.uint8)
    np.add.at(flips, (rows, columns), 1)
    ys, xs = np.nonzero(flips.cumsum(1)[:, :-1] % 2)  # inside: an odd number of crossings to the left
    return ys + top, xs + left


def decompress_runs(text: str) -> list[int]:
    """COCO's compressed counts: 5 bits a character, low bits first; from the fourth on, less the one two back."""
    runs: list[int] = []
    value = 0
    shift = 0
    for character in text:
        bits = ord(character) - 48
        value |= (bits & 31) << shift
        shift += 5
        if not bits & 32:  # the number's last character
            if bits & 16:  # its sign
                value -= 1 << shift
            runs.append(value + runs[-2] if len(runs) > 2 else value)
            value = 0
            shift = 0
    return runs


def rle_pixels(rle: dict, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Runs go down the columns, and alternate between outside and inside."""
    counts = rle["counts"]
    runs = np.array(decompress_runs(counts) if isinstance(counts, str) else counts, np.int64)
    if list(rle["size"]) != [height, width] or runs.sum() > height * width:
        raise ValueError(f"its RLE is not for an image of {width}x{height}")
    lengths = runs[1::2]
    outside_before = runs[::2].cumsum()[: len(lengths)]
    places = np.arange(lengths.sum()) + np.repeat(outside_before, lengths)
    return places % height, places // height


def part_pixels(part: dict, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    if "counts" in part:
        return rle_pixels(part, height, width)
    points = np.array(part["points"], float).reshape(-1, 2)
    if not np.isfinite(points).all():
        raise ValueError("a corner is no number")
    kind = part.get("shape_type")
    if kind == "mask":  # labelme: a PNG whose top left corner is the first point
        from PIL import Image

        ys, xs = np.nonzero(np.asarray(Image.open(io.BytesIO(base64.b64decode(part["mask"]))).convert("L")))
        ys += int(points[0, 1])
        xs += int(points[0, 0])
        inside = (ys >= 0) & (ys < height) & (xs >= 0) & (xs < width)
        return ys[inside], xs[inside]
    if kind == "circle":  # its centre, and a point on it
        angles = np.linspace(0, 2 * np.pi, 128, endpoint=False)
        points = points[0] + math.dist(points[0], points[1]) * np.stack([np.cos(angles), np.sin(angles)], 1)
    elif kind == "rectangle" and len(points) == 2:
        (x0, y0), (x1, y1) = points
        points = np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]])
    return polygon_pixels(points if len(points) else np.zeros((1, 2)), height, width)


def outline_pixels(item: Outlined, outline: Outline, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The object's (ys, xs), to index an image with."""
    if not outline.parts:
        raise BadFile(f"{item.file}: a {outline.name} in {item.image.name} has a box but no outline")
    try:
        pixels = [part_pixels(part, height, width) for part in outline.parts]
    except (KeyError, TypeError, ValueError, IndexError, OSError) as error:
        raise BadFile(f"{item.file}: a {outline.name} in {item.image.name} cannot be drawn ({error})") from error
    return np.concatenate([ys for ys, _ in pixels]), np.concatenate([xs for _, xs in pixels])


# ---- Harmonization

OBJECT_SHARES = (0.02, 0.6)  # of its photo: the smallest and the largest labelled object that is used


class OutlinedObject(NamedTuple):
    """One object of a labelling tool's export. Its outline stays on disk."""

    item: Outlined
    place: int  # among the image's objects


class Photo(NamedTuple):
    name: str
    group: str  # items of one photo stay on one side of a split
    real: Path | int  # a number is a built-in scene
    mask: Path | tuple | None = None  # a file, an OutlinedObject or polygons; None: a mask is invented
    composite: Path | None = None


def listed_stems(subset: Path, split: str) -> list[str]:
    """The composites that iHarmony4's `*_train.txt` or `*_test.txt` names."""
    lists = [path for path in list_files(subset, {".txt"}) if path.stem.endswith(f"_{split}")]
    return [stem_of(Path(line)) for path in lists for line in read_list(path)]


def iharmony_photos(subset: Path) -> tuple[list[Photo], list[Photo]]:
    """The training and test triplets of one subset. A composite's stem is <photo>_<mask>_<variant>."""
    reals = by_stem(list_files(find_folder(subset / "real_images")))
    masks = by_stem(list_files(find_folder(subset / "masks")))
    composites = by_stem(list_files(find_folder(subset / "composite_images")))

    def triplet(stem: str) -> Photo:
        real_stem = stem.rsplit("_", 2)[0]
        mask_stem = stem.rsplit("_", 1)[0]
        # A missing file is named when it is read.
        real = reals.get(real_stem, subset / f"real_images/{real_stem}.jpg")
        mask = masks.get(mask_stem, subset / f"masks/{mask_stem}.png")
        composite = composites.get(stem, subset / f"composite_images/{stem}.jpg")
        return Photo(stem, real_stem, real, mask, composite)

    train = [triplet(stem) for stem in listed_stems(subset, "train")]
    test = [triplet(stem) for stem in listed_stems(subset, "test")]
    if not train:
        tested = {photo.group for photo in test}
        train = [photo for photo in map(triplet, composites) if photo.group not in tested]
    return train, test


def outlined_photos(items: list[Outlined]) -> list[Photo]:
    """One item for each object that covers 2 to 60 % of its photo, or whose share is not stated."""
    smallest, largest = OBJECT_SHARES
    photos = []
    left_out = 0
    for item in items:
        stem = item.image.stem
        for place, (number, share, crowd) in enumerate(list_objects(item).tolist()):
            if crowd or share < smallest or share > largest:
                left_out += 1
            else:
                photos.append(Photo(f"{stem}_{int(number)}", stem, item.image, OutlinedObject(item, place)))
    if left_out:
        warn_on_rank_0(
            f"{items[0].file}: {left_out} of {left_out + len(photos)} objects are left out, "
            f"as they are crowds, or cover under {smallest:.0%} or over {largest:.0%} of their photo"
        )
    return photos


def coco_photos(annotations: Path) -> list[Photo]:
    return outlined_photos(coco_images(annotations, annotations.parents[1], "train"))


def built_in_photos(first_seed: int, count: int) -> list[Photo]:
    return [Photo(str(seed), str(seed), seed) for seed in range(first_seed, first_seed + count)]


def masked_photos(root: Path, mask_folder: Path) -> list[Photo]:
    """Photos and their masks, matched by stem."""
    masks = by_stem(list_files(mask_folder))
    images = by_stem(list_files(child(root, "images", "photos") or root))
    if not masks.keys() & images.keys():
        raise UserError(f"{mask_folder}: no mask has the same stem as a photo")
    if bare := [path.name for stem, path in images.items() if stem not in masks]:
        warn_on_rank_0(f"{mask_folder}: has no mask for {len(bare)} photo(s), so masks are invented: {some(bare)}")
    return [Photo(stem, stem, path, masks.get(stem)) for stem, path in images.items()]


def bare_photos(root: Path) -> list[Photo]:
    photos = []
    for path in list_files(root, deep=True):
        name = path.relative_to(root).as_posix()
        photos.append(Photo(name.replace("/", "_"), name, path))
    return photos


def is_labelled_set(folder: Path) -> bool:
    if child(folder, "real_images", "annotations"):
        return True
    return bool(child(folder, "masks") and (child(folder, "images", "photos") or list_files(folder)))


def find_photos(root: Path | None, for_eval: bool = False) -> tuple[list[Photo], list[Photo]]:
    """Training and validation items, in whichever layout `root` has. None: the built-in scenes.

    `for_eval` leaves the training labels unopened, where the layout has a validation split.
    """
    if root is None:
        return built_in_photos(TRAIN_SEED, 150), built_in_photos(VAL_SEED, 64)
    if child(root, "real_images"):
        return iharmony_photos(root)
    if items := find_outlined(root, for_eval):
        train = outlined_photos([item for item in items if item.split == "train"])
        val_items = [item for item in items if item.split == "val"] or [item for item in items if item.split == "test"]
        return train, outlined_photos(val_items)

    train_folder = child(root, "train")
    val_folder = child(root, "val", "test")
    if train_folder and val_folder:
        others, listed = find_photos(val_folder)
        return find_photos(train_folder)[0], listed or others
    if mask_folder := child(root, "masks"):
        return masked_photos(root, mask_folder), []

    # Several data sets side by side, such as the subsets of iHarmony4.
    sets = [folder for folder in subfolders(root) if is_labelled_set(folder)]
    if not sets:
        return bare_photos(root), []
    if unused := [folder.name for folder in subfolders(root) if folder not in sets]:
        warn_on_rank_0(f"{root}: folders without real photos and their masks are left out: {some(unused)}")
    splits = [find_photos(folder, for_eval) for folder in sets]
    return [photo for train, _ in splits for photo in train], [photo for _, val in splits for photo in val]


def whole_mask(image: np.ndarray) -> np.ndarray:
    return np.full(image.shape[:2], 255, np.uint8)


def invent_mask(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A blob that tends to follow colour edges, as the outline of an object does."""
    colours = resize(image, 64, 64).astype(np.float32) / 255
    y, x = rng.integers(12, 52, 2)  # the blob grows from here
    down = np.arange(64)[:, None] - y
    across = (np.arange(64) - x) * rng.uniform(0.6, 1.6)
    distance = np.hypot(down, across) / 32
    own_colour = colours[y - 2 : y + 3, x - 2 : x + 3].mean((0, 1))
    unlike = np.linalg.norm(colours - own_colour, axis=2)

    # The blob is the cheapest share of the pixels. A coarse and noisy cost gives it a smooth, wandering outline.
    cost = (distance + rng.uniform(1, 5) * unlike).astype(np.float32)
    cost = resize(cost, 24, 24) + rng.normal(0, 0.05, (24, 24)).astype(np.float32)
    cost = resize(cost, *image.shape[:2])
    threshold = np.quantile(cost[::4, ::4], rng.uniform(0.05, 0.4))
    return (cost <= threshold).astype(np.uint8) * 255


def built_in_photo(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A scene, and the mask of its largest thing."""
    image, owner = draw_scene(make_scene(seed, 128), 128)
    backdrop_layers = 2  # sky and ground
    largest = backdrop_layers + np.bincount(owner.ravel())[backdrop_layers:].argmax()
    return image, (owner == largest).astype(np.uint8) * 255


def read_photo(photo: Photo) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    """The real image, and its mask and composite where it has them."""
    from PIL import Image, ImageDraw

    if isinstance(photo.real, int):
        return *built_in_photo(photo.real), None
    levels = levels_of([photo.real, photo.composite]) if photo.composite else None  # one scale for a deep pair
    real = read_image(photo.real, levels)

    height, width = real.shape[:2]
    mask = None
    if isinstance(photo.mask, Path):
        mask = read_mask(photo.mask)
        check_sizes(real, photo.real, mask, photo.mask)
    elif isinstance(photo.mask, OutlinedObject):
        outline = read_outlines(photo.mask.item, (height, width))[photo.mask.place]
        mask = np.zeros((height, width), np.uint8)
        mask[outline_pixels(photo.mask.item, outline, height, width)] = 255
    elif photo.mask:
        canvas = Image.new("L", (width, height))
        for polygon in photo.mask:
            ImageDraw.Draw(canvas).polygon(polygon, fill=255)
        mask = np.array(canvas)

    composite = None
    if photo.composite:
        composite = read_image(photo.composite, levels)
        check_sizes(real, photo.real, composite, photo.composite)
    return real, mask, composite


def mask_frames(path: Path, image_path: Path) -> Iterator[np.ndarray]:
    """The mask of each frame: one image for all, or the frames of a mask video."""
    if not is_video(path):
        yield from itertools.repeat(read_mask(path))
    for _, frame in read_video(path):
        mask = frame.max(2)
        mask[mask <= 8] = 0  # codecs leave noise
        yield as_mask(path, mask)
    raise BadFile(f"{path}: has fewer frames than {image_path}")


def read_masked(path: Path, mask_path: Path | None) -> Iterator[tuple[Fraction, np.ndarray, np.ndarray]]:
    """(time, image, mask) for an image, or for each frame of a video. Without a mask, all is foreground."""
    masks = mask_frames(mask_path, path) if mask_path else None
    frames = read_video(path) if is_video(path) else [(Fraction(0), read_image(path))]
    for seconds, image in frames:
        mask = next(masks) if masks else whole_mask(image)
        check_sizes(image, path, mask, mask_path)
        yield seconds, image, mask


def harmonizer_jobs(source: str, mask: str | None, arguments: str, output: Path, cube: bool) -> list[Job]:
    """One job for each image or video. `mask` is None where none is needed, and `arguments` may be empty."""
    media = IMAGE_SUFFIXES | VIDEO_SUFFIXES
    images = without_stray_videos(list_inputs(source, "input", media), mask or "", "mask")
    found = {"image": images}  # by role, then by stem
    if mask is not None:
        found["mask"] = match_inputs(images, mask, "mask", media)
    if arguments:
        found["arguments"] = match_inputs(images, arguments, "arguments", {".json"})

    jobs = []
    for stem, path in images.items():
        inputs = {role: paths[stem] for role, paths in found.items()}
        if is_video(path):
            outputs = {"result": output / f"{stem}{video_suffix(path)}", "arguments": output / f"{stem}.jsonl"}
        else:
            outputs = {"result": output / f"{stem}.png", "arguments": output / f"{stem}.json"}
            if cube:
                outputs["cube"] = output / f"{stem}.cube"
        if arguments and outputs["arguments"].exists() and outputs["arguments"].samefile(inputs["arguments"]):
            del outputs["arguments"]  # the user edited it in place, so it is an input now
        jobs.append(Job(stem, inputs, outputs))
    return jobs


def read_arguments(path: Path, names: Sequence[str]) -> list[float]:
    """The filters' arguments from a JSON object. One that is left out is 0."""
    try:
        given = read_json(path)
    except UserError as error:
        raise BadFile(str(error)) from error
    return check_arguments(given, names, path)


def check_arguments(given: object, names: Sequence[str], source: object) -> list[float]:
    if not isinstance(given, dict) or set(given) - set(names):
        raise BadFile(f"{source}: expected one object whose keys are among {', '.join(names)}")
    for name, value in given.items():
        if type(value) not in (int, float) or not -1 <= value <= 1:
            raise BadFile(f"{source}: {name} must be a number from -1 to 1, not {value!r}")
    return [float(given.get(name, 0)) for name in names]


def write_arguments(path: Path, frames: list[dict[str, float]]) -> None:
    """One JSON object a line: an image has one, and a video one for each frame."""
    write_text(path, "".join(to_json(arguments) + "\n" for arguments in frames))


def write_cube(path: Path, colours: np.ndarray) -> None:
    """A 3D look-up table from colours [N, N, N, 3], indexed blue, green, red."""
    rows = "".join(f"{r:.6f} {g:.6f} {b:.6f}\n" for r, g, b in colours.reshape(-1, 3))
    write_text(path, f"LUT_3D_SIZE {len(colours)}\n{rows}")


# ---- Homography


class Pair(NamedTuple):
    name: str
    group: str  # pairs of one group stay on one side of a split
    first: Path | Clip | int  # a number is a built-in scene
    second: Path | None = None  # the same view in another folder, or another view with its `matrix`
    matrix: Path | None = None
    seed: int = 0  # of the warp by which it is scored, if it has no matrix


def built_in_pairs(first_seed: int, count: int) -> list[Pair]:
    return [Pair(str(seed), str(seed), seed) for seed in range(first_seed, first_seed + count)]


def hpatches_pair(matrix: Path) -> Pair:
    """The pair of a file <scene>/H_1_<k>."""
    scene = matrix.parent
    other = matrix.stem.removeprefix("H_1_")
    images = by_stem(list_files(scene))
    first = images.get("1", scene / "1.ppm")  # a missing file is named when it is read
    second = images.get(other, scene / f"{other}.ppm")
    return Pair(f"{scene.name}_{other}", scene.name, first, second, matrix)


def twin_pairs(root: Path) -> list[Pair]:
    """Images with one stem in exactly two subfolders, if most of them have such a twin."""
    folders = subfolders(root)
    if len(folders) != 2:
        return []
    firsts = by_stem(list_files(folders[0]))
    seconds = by_stem(list_files(folders[1]))
    twins = [Pair(stem, stem, path, seconds[stem]) for stem, path in firsts.items() if stem in seconds]
    return twins if 2 * len(twins) > max(len(firsts), len(seconds)) else []


def find_pairs(root: Path | None) -> tuple[list[Pair], list[Pair]]:
    """Training and validation items: built in, HPatches, split folders, twin folders, or any photos."""
    if root is None:
        return built_in_pairs(TRAIN_SEED, 150), built_in_pairs(VAL_SEED, 32)
    if matrices := sorted(root.glob("*/H_1_*")):
        return [], [hpatches_pair(matrix) for matrix in matrices]
    train_folder = child(root, "train2014", "train2017", "train")
    val_folder = child(root, "val2014", "val2017", "val", "test")
    if train_folder and val_folder:
        return find_pairs(train_folder)[0], find_pairs(val_folder)[0]
    if twins := twin_pairs(root):
        return twins, []
    photos = []
    for path in list_files(root, deep=True):
        name = path.relative_to(root).as_posix()
        photos.append(Pair(name.replace("/", "_"), name, path))
    return photos, []


def find_clip_pairs(root: Path | None) -> tuple[list[Pair], list[Pair]]:
    train_clips, val_clips = find_clips(root)
    train = [Pair(clip.name, clip.group, clip) for clip in train_clips]
    val = [Pair(clip.name, clip.group, clip) for clip in val_clips]
    return train, val


def cover(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resized to just cover height x width, and cropped to it about the centre."""
    own_height, own_width = image.shape[:2]
    scale = min(own_height / height, own_width / width)
    top = max(own_height - scale * height, 0) / 2
    left = max(own_width - scale * width, 0) / 2
    return resize(image, height, width, (left, top, own_width - left, own_height - top))


@stored
def read_covering_photo(path: Path, height: int, width: int) -> np.ndarray:
    return cover(read_image(path), height, width)


@cached
def read_covering(source: Path | Clip | int, frame: int, height: int, width: int) -> np.ndarray:
    """A photo, a built-in scene or a frame of a clip, as uint8 [height, width, 3]."""
    if isinstance(source, Path):
        return read_covering_photo(source, height, width)
    if isinstance(source, int):
        return cover(draw_scene(make_scene(source, 256), 256)[0], height, width)
    return cover(read_frames(source, [frame])[0], height, width)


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


def homography_jobs(source: str, target: str, output: str, canvas: bool = False) -> list[Job]:
    """One job for each input image or video, with the target of the same stem or the one target."""
    inputs = list_inputs(source, "input", IMAGE_SUFFIXES | VIDEO_SUFFIXES)
    inputs = without_stray_videos(inputs, target, "target")
    targets = match_inputs(inputs, target, "target")
    jobs = []
    for stem, path in inputs.items():
        if is_video(targets[stem]):
            raise UserError(f"{targets[stem]}: the target must be an image; only the input may be a video")
        if is_video(path):
            role = "video"
            endings = {"answer": ".jsonl", "warped": f"_warped{video_suffix(path)}"}
            if canvas:
                warn_on_rank_0("--canvas is for images; a video gets none")
        else:
            role = "image"
            endings = {"answer": ".json", "warped": "_warped.png", "overlay": "_overlay.png"}
            if canvas:
                endings["canvas"] = "_canvas.png"
        outputs = {kind: Path(output, stem + ending) for kind, ending in endings.items()}
        jobs.append(Job(stem, {role: path, "target": targets[stem]}, outputs))
    return jobs


def with_alpha(image: np.ndarray, path: Path) -> np.ndarray:
    """The image that was read from `path`, as RGBA if that file has transparency."""
    alpha = read_alpha(path)
    return image if alpha is None else np.dstack([image, alpha])


def write_aligned_video(
    job: Job, align: Callable[[np.ndarray, np.ndarray], tuple[dict, np.ndarray]]
) -> dict[str, bool]:
    """align(frame, target) gives a frame's answer and its warped picture. Returns whether each frame is ok."""
    source = job.inputs["video"]
    target = read_image(job.inputs["target"])
    verdicts = {}

    def warped_frames(answers: TextIO) -> Iterator[tuple[Fraction, np.ndarray]]:
        frames = progress(read_video(source), total=video_length(source), unit="frame")
        for number, (seconds, frame) in enumerate(frames):
            answer, warped = align(frame, target)
            print(to_json({"frame": number, "time": float(seconds)} | answer), file=answers)
            verdicts[f"{job.name} frame {number}"] = answer["ok"]
            yield seconds, warped

    with replacing(job.outputs["answer"]) as partial, partial.open("w") as answers:
        write_video(job.outputs["warped"], warped_frames(answers), video_rate(source), like=source)
    return verdicts


def report_alignments(results: list[dict[str, bool]]) -> None:
    """Say how many pairs failed, and which."""
    verdicts = [verdict for result in results for verdict in result.items()]
    failed = [name for name, ok in verdicts if not ok]
    if failed:
        say(f'{len(failed)} of {len(verdicts)} pairs could not be aligned ("ok": false): {some(failed, 20)}')
    else:
        say(f"aligned {counted(len(verdicts), 'pair')}")


# ---- Interpolation

PIECE = 16  # frames: a video is cut into pieces this long, which are quick to decode
LONGEST_HOLD = 3  # frames: animation is drawn on twos or threes; a picture that stays for longer has stopped
SNU_FILM_LEVELS = ("easy", "medium", "hard", "extreme")
Timed = tuple[Fraction, np.ndarray]  # a frame, after its time in seconds


class Clip(NamedTuple):
    name: str
    group: str  # clips of one group stay on one side of a split
    source: Collage | tuple[Path, ...] | Path | int  # a collage, frames, a video file, or a built-in scene
    frames: range  # which of the source's frames
    target: int = 0  # in a validation item, the place of the frame to predict
    stamp: int = 0  # of a video's piece, the timestamp at which it starts
    shrink: int = 1  # its frames are read this many times smaller
    level: str = ""  # of SNU-FILM, whose levels are also scored apart


def folder_clip(folder: Path, root: Path) -> Clip:
    name = folder.relative_to(root).as_posix().replace("/", "_").lstrip(".") or "clip"
    frames = [path for path in list_files(folder) if not is_video(path)]  # an animated GIF is a video
    return Clip(name, name, tuple(frames), range(len(frames)))


def video_clips(path: Path, root: Path) -> list[Clip]:
    """A video's pieces, found without decoding it."""
    try:
        with open_video(path) as container:
            packets = frame_packets(container)
            stamps = sorted((packet.dts or 0) if packet.pts is None else packet.pts for packet in packets)
    except BadFile:
        stamps = [0] * PIECE  # named when it is read, like any other bad file
    name = path.relative_to(root).as_posix().replace("/", "_")
    clips = []
    for start in range(0, len(stamps), PIECE):
        length = min(PIECE, len(stamps) - start)
        clips.append(Clip(f"{name}_{start}", name, path, range(length), stamp=stamps[start]))
    return clips


def clips_below(folder: Path, root: Path) -> list[Clip]:
    """Every folder of frames and every video."""
    clips = []
    for below in walk(folder):
        clips.append(folder_clip(below, root))
        for path in filter(is_video, list_files(below, VIDEO_SUFFIXES)):
            clips += video_clips(path, root)
    return [clip for clip in clips if len(clip.frames) > 1]


def widen_triplet(paths: list[Path]) -> list[Path]:
    """Three evenly numbered frames with one more gap on each side, to adapt on, if those frames exist."""
    if len(paths) != 3 or not all(path.stem.isdecimal() for path in paths):
        return paths
    middle = int(paths[1].stem)
    half_gap = middle - int(paths[0].stem)
    digits = len(paths[1].stem)
    wider = [paths[1].with_stem(f"{middle + k * half_gap:0{digits}}") for k in range(-3, 4)]
    if wider[2:5] == paths and wider[0].exists() and wider[6].exists():
        return wider
    return paths


def listed_clip(root: Path, listing: Path, line: str) -> Clip:
    """A line of a Vimeo list, or the three paths of a SNU-FILM line."""
    if listing.name.startswith("test-"):
        if len(line.split()) != 3:
            raise UserError(f"{listing}: expected three paths a line, not {line!r}")
        paths = [root / "test" / f"/{part}".split("/test/", 1)[-1] for part in line.split()]  # whatever their prefix
        name = f"{listing.stem}_{paths[0].parent.name}_{paths[0].stem}"
        paths = widen_triplet(paths)
        return Clip(name, name, tuple(paths), range(len(paths)), level=listing.stem.removeprefix("test-"))
    count = 7 if listing.name.startswith("sep") else 3
    frames = tuple(root / "sequences" / line / f"im{i + 1}.png" for i in range(count))
    video = line.split("/")[0]
    return Clip(line.replace("/", "_"), video, frames, range(count))


def listed_clips(root: Path, *names: str) -> list[Clip]:
    """The clips of the first of these lists that exists."""
    for name in names:
        if (root / name).exists():
            return [listed_clip(root, root / name, line) for line in read_list(root / name)]
    return []


def middlebury_clip(root: Path, truth: Path) -> Clip:
    """Frames 10 and 11 around their true middle; with 09 and 12 too where the eight-frame set has them."""
    scene = find_folder(child(root, f"other-data-all/{truth.name}") or root / "other-data" / truth.name)
    frames = [scene / "frame10.png", truth / "frame10i11.png", scene / "frame11.png"]
    before = scene / "frame09.png"
    after = scene / "frame12.png"
    if before.exists() and after.exists():
        frames = [before, before, *frames, after, after]  # the odd places are never read
    return Clip(truth.name, truth.name, tuple(frames), range(len(frames)))


def stretches(clips: list[Clip]) -> list[Clip]:
    """The clips in pieces, each a group of its own."""
    pieces = []
    for clip in clips:
        for start in range(0, len(clip.frames) - 1, PIECE):
            name = f"{clip.name}_{start}"
            pieces.append(clip._replace(name=name, group=name, frames=clip.frames[start : start + PIECE]))
    return pieces


def find_clips(root: Path | None) -> tuple[list[Clip], list[Clip]]:
    """The training and the validation clips of a folder or a video, or the built-in ones."""
    if root is None:
        train = [Clip(str(seed), str(seed), seed, range(9)) for seed in range(TRAIN_SEED, TRAIN_SEED + 100)]
        val = [Clip(str(seed), str(seed), seed, range(7)) for seed in range(VAL_SEED, VAL_SEED + 16)]
        return train, val
    if root.is_file():
        return stretches(video_clips(root, root.parent)), []
    if child(root, "sequences"):  # Vimeo-90K
        train = listed_clips(root, "sep_trainlist.txt", "tri_trainlist.txt")
        val = listed_clips(root, "sep_testlist.txt", "tri_testlist.txt")
        return train, val
    snu_film = []
    for level in SNU_FILM_LEVELS:
        snu_film += listed_clips(root, f"test-{level}.txt", f"eval_modes/test-{level}.txt")
    if snu_film:
        return [], snu_film
    truths = child(root, "other-gt-interp")  # Middlebury
    if truths:
        return [], [middlebury_clip(root, truth) for truth in subfolders(truths)]
    train_folder = child(root, "train")
    val_folder = child(root, "val", "test")
    if train_folder and val_folder:
        return clips_below(train_folder, train_folder), clips_below(val_folder, val_folder)
    top = child(root, "JPEGImages/480p", "JPEGImages") or root  # DAVIS, or any folder
    clips = clips_below(top, top)
    if len({clip.group for clip in clips}) == 1:  # one clip: only a stretch of it can be held out
        return stretches(clips), []
    return clips, []


def video_piece(path: Path, stamp: int, count: int) -> np.ndarray:
    with open_video(path) as container:
        container.seek(stamp, stream=container.streams.video[0])
        wanted = (frame for frame in container.decode(video=0) if frame.pts is None or frame.pts >= stamp)
        header = container.streams.video[0]
        size = (header.width, header.height)  # which a stream may leave on the way
        images = []
        for frame in itertools.islice(wanted, count):
            warn_of_losses(path, frame, size)
            images.append(upright(frame, size))
    if len(images) < count:
        raise BadFile(f"{path}: some of its frames cannot be decoded")
    return np.stack(images)


@cached
def scene_clip(seed: int, frames: range) -> np.ndarray:
    layers = make_scene(seed, 128)
    return np.stack([draw_scene(layers, 128, time - len(frames) / 2)[0] for time in frames])


@functools.lru_cache(maxsize=1)
def latest_piece(version: str, path: Path, stamp: int, count: int) -> np.ndarray:
    """A sample's frames lie in one piece, which is decoded once for all of them."""
    return video_piece(path, stamp, count)


def shrunk(image: np.ndarray, times: int) -> np.ndarray:
    from PIL import Image

    return np.array(Image.fromarray(image).reduce(times)) if times > 1 else image


@stored
def video_frame(path: Path, stamp: int, count: int, index: int, shrink: int) -> np.ndarray:
    return shrunk(latest_piece(file_version(path), path, stamp, count)[index], shrink)


@stored
def cached_image(path: Path, shrink: int = 1, levels: Levels | None = None) -> np.ndarray:
    return shrunk(read_image(path, levels), shrink)


@functools.lru_cache(maxsize=1024)
def clip_levels(version: str, paths: tuple[Path, ...]) -> Levels | None:
    """One scale for all frames of a clip that has more than 8 bits, so that it does not flicker."""
    return levels_of(paths)


def read_frames(clip: Clip, indices: Iterable[int]) -> list[np.ndarray]:
    """The clip's frames at these places, counted from its own start."""
    if isinstance(clip.source, Collage):
        return list(make_collage(*clip.source)[list(indices)])
    if isinstance(clip.source, tuple):
        paths = [clip.source[clip.frames[i]] for i in indices]
        levels = clip_levels(file_version(cast(Path, clip.source[0])), clip.source)
        images = [cached_image(path, clip.shrink, levels) for path in paths]
        for image, path in zip(images, paths):
            check_sizes(images[0], paths[0], image, path)
        return images
    if isinstance(clip.source, int):
        return [shrunk(scene_clip(clip.source, clip.frames)[i], clip.shrink) for i in indices]
    return [video_frame(clip.source, clip.stamp, len(clip.frames), int(i), clip.shrink) for i in indices]


COLLAGE_SIDE = 192  # pixels
COLLAGE_TIMES = (-1, 0, 1, 2)  # of the four inputs, in gaps


class Cutout(NamedTuple):
    image: Path
    mask: Path


class Collage(NamedTuple):
    clip: Clip  # lends its frames
    cutouts: tuple[Cutout, ...]
    seed: int
    t: float  # of its target


class Mover(NamedTuple):
    picture: np.ndarray  # uint8 RGBA
    path: np.ndarray  # [3, 2, 3]: the affine map from the collage into the picture; its velocity; its acceleration


@functools.cache
def list_cutouts(folder: str) -> list[Cutout]:
    """images/<stem> with masks/<stem>."""
    if not folder:
        return []
    images = list_inputs(str(Path(folder, "images")), "cutouts")
    masks = match_inputs(images, str(Path(folder, "masks")), "mask")
    return [Cutout(path, masks[stem]) for stem, path in images.items()]


def make_mover(picture: np.ndarray, zoom: float, speed: float, is_backdrop: bool, rng: np.random.Generator) -> Mover:
    """A picture that drifts by about `speed` pixels a gap, and turns and stretches as it goes."""
    height, width = picture.shape[:2]
    picture = resize(picture, math.ceil(height * zoom), math.ceil(width * zoom))
    spare = np.array(picture.shape[1::-1]) - COLLAGE_SIDE  # (x, y); `corner` is the collage's top left in the picture
    corner = spare * rng.uniform(0.2, 0.8, 2) if is_backdrop else spare / 2 + rng.uniform(-70, 70, 2)
    start = np.column_stack([np.eye(2), corner])
    turn = rng.normal(0, speed / (1000 if is_backdrop else 120))  # radians a gap
    linear = np.array([[0, -turn], [turn, 0]]) + rng.normal(0, speed / (1500 if is_backdrop else 300), (2, 2))
    pivot = spare / 2 - corner + COLLAGE_SIDE / 2  # the picture's centre, in the collage
    velocity = np.column_stack([linear, rng.normal(0, speed, 2) - linear @ pivot])
    acceleration = velocity * rng.normal(0, 0.15)
    acceleration[:, 2] += rng.normal(0, speed / 15, 2)
    return Mover(picture, np.stack([start, velocity, acceleration]))


def limbs_mask(height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """A few thick and thin strokes from the middle outwards."""
    from PIL import Image, ImageDraw

    mask = Image.new("L", (width, height))
    for _ in range(rng.integers(1, 4)):
        points = np.cumsum([[0.5, 0.5], *rng.normal(0, 0.17, (2, 2))], 0).clip(0.05, 0.95) * (width, height)
        thickness = math.ceil(min(height, width) * rng.uniform(0.03, 0.2))
        ImageDraw.Draw(mask).line(points.ravel().tolist(), 255, thickness, joint="curve")
    return np.array(mask)


def draw_overlay(rng: np.random.Generator) -> np.ndarray:
    """uint8 RGBA: lines of text and frames, as captions and games have them."""
    from PIL import Image, ImageDraw

    overlay = Image.new("RGBA", (COLLAGE_SIDE, COLLAGE_SIDE))
    pen = ImageDraw.Draw(overlay)
    for _ in range(rng.integers(2, 6)):
        left, top = rng.integers(0, COLLAGE_SIDE - 30, 2).tolist()
        colour = (255, 255, 255) if rng.random() < 0.5 else tuple(rng.integers(0, 256, 3).tolist())
        if rng.random() < 0.3:
            right, bottom = (rng.integers(1, 60, 2) + [left, top]).tolist()
            pen.rectangle((left, top, right, bottom), outline=colour, width=int(rng.choice([1, 2, 30])))
        else:
            text = "".join(map(chr, rng.integers(48, 123, 14)))
            edge = int(rng.integers(2))  # pixels
            size = rng.uniform(9, 26)
            pen.text((left - 20, top), text, colour, font_size=size, stroke_width=edge, stroke_fill="black")
    return np.array(overlay)


def flatten_colours(picture: np.ndarray) -> np.ndarray:
    """A photo as a cartoon: a few flat colours."""
    from PIL import Image, ImageFilter

    smooth = Image.fromarray(picture).filter(ImageFilter.GaussianBlur(2))
    return np.array(smooth.quantize(6, Image.Quantize.FASTOCTREE).convert("RGB"))


def film(movers: list[Mover], time: float, shutter: float) -> np.ndarray:
    """float32 [side, side, 3]: the movers at a time, back to front, blurred over `shutter` gaps."""
    from PIL import Image

    image: np.ndarray = np.zeros((COLLAGE_SIDE, COLLAGE_SIDE, 3), np.float32)
    for mover in movers:
        picture = Image.fromarray(mover.picture).convert("RGBa")  # times its alpha, so that exposures add up
        blurred = shutter > 0 and mover.path[1].any()
        exposures = []
        for moment in time + shutter * np.array([-1 / 3, 0, 1 / 3] if blurred else [0]):
            back = np.tensordot([1, moment, moment**2 / 2], mover.path, 1).ravel().tolist()
            method = Image.Resampling.BILINEAR if blurred else Image.Resampling.BICUBIC
            exposures.append(np.asarray(picture.transform(image.shape[:2], Image.Transform.AFFINE, back, method)))
        layer = np.stack(exposures).mean(0, np.float32)
        image = image * (1 - layer[..., 3:] / 255) + layer[..., :3]
    return image


def compressed(image: np.ndarray, quality: int) -> np.ndarray:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=quality)
    return np.array(Image.open(file))


@stored
def make_collage(clip: Clip, cutouts: tuple[Cutout, ...], seed: int, t: float) -> np.ndarray:
    """uint8 [5, side, side, 3]: four inputs and the frame at t, of things that move in front of a photo.

    Real clips seldom have a fixed camera, large movers, text or flat colours. The things are `cutouts`, and
    strokes cut from the clip's own frames.
    """
    rng = np.random.default_rng(seed)
    photos = read_frames(clip, rng.integers(len(clip.frames), size=2))
    masks = [limbs_mask(photo.shape[0], photo.shape[1], rng) for photo in photos]
    for cutout in cutouts:
        photos.append(read_image(cutout.image))
        masks.append(read_mask(cutout.mask))
        check_sizes(photos[-1], cutout.image, masks[-1], cutout.mask)
    is_cartoon = rng.random() < 0.1
    if is_cartoon:
        photos = [flatten_colours(photo) for photo in photos]
    has_overlay = rng.random() < 0.25
    is_fixed = rng.random() < (0.2 if has_overlay else 0.7)
    pace = math.exp(rng.uniform(1, 2.9))  # pixels a gap

    back, *things = rng.permutation(len(photos))
    opaque = np.dstack([photos[back], np.full_like(masks[back], 255)])
    zoom = COLLAGE_SIDE * rng.uniform(1.5, 2) / min(opaque.shape[:2])
    movers = [make_mover(opaque, zoom, 0 if is_fixed else pace * rng.uniform(0.1, 0.6), True, rng)]
    for thing in things:
        picture = np.dstack([photos[thing], masks[thing]])
        zoom = COLLAGE_SIDE * rng.uniform(0.4, 1.2) / min(picture.shape[:2])
        movers.append(make_mover(picture, zoom, pace * rng.uniform(0.3, 1.2), False, rng))
    if has_overlay:
        at_rest = np.stack([np.eye(2, 3), np.zeros((2, 3)), np.zeros((2, 3))])
        movers.append(Mover(draw_overlay(rng), at_rest))

    shutter = 0 if is_cartoon else rng.choice([0, 0.25, 0.5])  # gaps
    grain = rng.choice([0, 0.5, 1.5])  # grey levels
    quality = int(rng.integers(80, 100))
    frames = []
    for time in (*COLLAGE_TIMES, t):
        image = film(movers, time, shutter) + grain * rng.standard_normal((COLLAGE_SIDE, COLLAGE_SIDE, 1), np.float32)
        image = image.clip(0, 255).round().astype(np.uint8)
        frames.append(compressed(image, quality) if grain else image)
    return np.stack(frames)


def window_around(first: int, gap: int, length: int) -> list[int]:
    """Four evenly spaced frames, `first` the second of them. Past an end of the clip, the neighbour repeats."""
    second = first + gap
    before = first - gap if first >= gap else first
    after = second + gap if second + gap < length else second
    return [before, first, second, after]


def clip_job(name: str, inputs: dict[str, Path], out: Path) -> Job:
    if names_video(out):
        return Job(name, inputs, {"video": out})
    earlier = {path.name: path for path in sorted(out.glob("*.png")) if re.fullmatch(r"[0-9]{6,}", path.stem)}
    return Job(name, inputs, {"frames": out} | earlier)


def interp_jobs(source: str, output: str) -> list[Job]:
    """A video or a folder's frames, to a video or a folder of frames; or a folder's videos, to a folder of videos."""
    out = Path(output)
    if not source or not Path(source).is_dir():
        (path,) = list_inputs(source, "input").values()
        if path.suffix.lower() in IMAGE_SUFFIXES and not is_video(path):
            raise UserError(f"{source}: interpolation needs a video, or a folder of at least two frames")
        return [clip_job(source, {"video": path}, out)]  # whatever its suffix, PyAV may read it

    protect([Path(source)], [out])
    if sum(not is_video(path) for path in list_files(Path(source))) > 1:
        frames = list_inputs(source, "input").values()
        return [clip_job(source, {f"frame {i}": path for i, path in enumerate(frames)}, out)]
    if not any(map(is_video, list_files(Path(source), VIDEO_SUFFIXES))):
        raise UserError(f"{source}: interpolation needs videos, or at least two frames; found {describe(Path(source))}")
    videos = list_inputs(source, "input", VIDEO_SUFFIXES)
    if names_video(out):
        raise UserError(f"{source}: a folder of videos needs a folder as --output, not {output}")
    return [Job(stem, {"video": path}, {"video": out / (stem + video_suffix(path))}) for stem, path in videos.items()]


def read_folder(paths: list[Path], rate: Fraction) -> Iterator[Timed]:
    levels = levels_of(paths)
    first = read_image(paths[0], levels)
    for i, path in enumerate(paths):
        image = read_image(path, levels) if i else first
        check_sizes(first, paths[0], image, path)
        yield i / rate, image


def largest_change(a: np.ndarray, b: np.ndarray) -> int:
    """In grey levels, between small copies of two frames, in which the noise of compression averages out."""
    small_a = resize(a, 36, 48).astype(int)
    small_b = resize(b, 36, 48).astype(int)
    return np.abs(small_a - small_b).max()


def is_repeat(changes: dict[int, int], index: int) -> bool:
    """Whether a frame belongs to a short hold in a moving shot. changes[i] is from frame i - 1 to frame i."""
    if index == 0 or changes[index] >= 8:
        return False
    jumps = [i for i, change in changes.items() if change > 8 * changes[index] + 4]
    start = max((i for i in jumps if i < index), default=0)
    ends = [i for i in jumps if i > index]
    if not ends or ends[0] - start > LONGEST_HOLD:
        return False
    # One jump alone is no motion: it may be a caption that appears.
    return start > 0 or (len(ends) > 1 and ends[1] - ends[0] <= LONGEST_HOLD)


def drop_repeats(frames: Iterator[Timed]) -> Iterator[Timed]:
    """Leave out frames that repeat the one before while the picture moves, so that their time is interpolated."""
    waiting: collections.deque[tuple[int, Timed]] = collections.deque()  # until enough later frames have been seen
    changes = {}
    dropped = 0
    for count, frame in enumerate(itertools.chain(frames, [None])):
        if frame:
            changes[count] = largest_change(waiting[-1][1][1], frame[1]) if waiting else 0
            changes.pop(count - 4 * LONGEST_HOLD, None)
            waiting.append((count, frame))
        while len(waiting) > (2 * LONGEST_HOLD if frame else 0):
            index, oldest = waiting.popleft()
            if is_repeat(changes, index):
                dropped += 1
            else:
                yield oldest
    if dropped:
        warn_once(f"replaced by motion: {counted(dropped, 'repeated frame')}; a folder as --output keeps repeats")


class Gap(NamedTuple):
    start: Fraction  # seconds
    end: Fraction
    a: np.ndarray  # the frame at its start
    b: np.ndarray  # the frame at its end, or `a` itself if that is to be held


def frame_pairs(frames: Iterator[Timed], hold: Fraction, is_cut: Callable[..., bool]) -> Iterator[Gap]:
    start, a = next(frames)
    for end, b in frames:
        yield Gap(start, end, a, a if is_cut(a, b) else b)
        start = end
        a = b
    yield Gap(start, start + hold, a, a)


def same_length(gap: Gap, other: Gap) -> bool:
    return abs((other.end - other.start) / (gap.end - gap.start) - 1) < 0.1


def gaps(
    frames: Iterator[Timed], hold: Fraction, is_cut: Callable[..., bool]
) -> Iterator[tuple[Fraction, Fraction, list[np.ndarray]]]:
    """The start and end of each gap between frames, and the four images around it.

    An outer image that is missing, unevenly spaced or beyond a cut is replaced by its neighbour. Before a cut, and for
    `hold` seconds at the end, all four are the frame to hold.
    """
    pairs = frame_pairs(frames, hold, is_cut)
    before = None
    gap = next(pairs, None)
    while gap:
        after = next(pairs, None)
        images = [gap.a, gap.a, gap.b, gap.b]
        if gap.b is not gap.a:
            if before and before.b is gap.a and same_length(gap, before):
                images[0] = before.a
            if after and same_length(gap, after):
                images[3] = after.b
        yield gap.start, gap.end, images
        before = gap
        gap = after


def check_no_leftover(folder: Path, count: int) -> None:
    """Frames past the first `count` would seem to belong to the new result."""
    leftover = folder / f"{count:06}.png"
    if leftover.exists():
        raise UserError(f"{leftover}: frames of a longer result lie here; choose another --output")


def write_frames(folder: Path, images: Iterable[np.ndarray], like: Path | None = None) -> None:
    """000000.png and so on, with the colour profile of the image `like`. They appear together, at the end."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as partial:
        count = 0
        for image in images:
            write_image(Path(partial, f"{count:06}.png"), image, like, alpha=False)
            count += 1
        check_no_leftover(folder, count)
        for path in list(Path(partial).iterdir()):
            path.replace(folder / path.name)


def retime_clip(
    retime: Callable[..., Iterator[Timed]], factor: int, fps: float, input_fps: float, slow_motion: bool, job: Job
) -> None:
    """Read a video or a folder of frames, and write what retime(frames, new rate, last frame's seconds) makes of it."""
    video = job.inputs.get("video")
    paths = list(job.inputs.values())
    if video:
        rate = video_rate(video)
        length = video_length(video)
        frames = read_video(video)
    else:
        rate = Fraction(input_fps or 24).limit_denominator(1001)
        length = len(paths)
        frames = read_folder(paths, rate)
    new_rate = Fraction(fps).limit_denominator(1001) or rate * factor

    if "video" in job.outputs:
        if not video and read_channels(paths[0]).profile:
            warn_once(f"{job.name}: the frames' colour profile is dropped in a video; a folder keeps it")
        stretch = new_rate / rate if slow_motion else 1
        results = retime(drop_repeats(frames), new_rate, 1 / rate)
        shown = progress(results, total=math.ceil(length * new_rate / rate), unit="frame")
        timed = ((seconds * stretch, image) for seconds, image in shown)
        write_video(job.outputs["video"], timed, new_rate / stretch, like=video, audio=not slow_motion)
    else:
        total = math.floor((length - 1) * new_rate / rate) + 1
        check_no_leftover(job.outputs["frames"], total)
        if video:
            warn_frames_only(video)
        numbered = ((i / rate, image) for i, (_, image) in enumerate(frames))
        instant = Fraction(1, 10**9)  # so that the result ends at the last frame
        shown = progress(retime(numbered, new_rate, instant), total=total, unit="frame")
        write_frames(job.outputs["frames"], (image for _, image in shown), like=None if video else paths[0])


# ---- Panoptic segmentation

# In these tables a class is its name and the label ids that it covers; the first of them is its category id.
CITYSCAPES = (
    "road 7, sidewalk 8, building 11, wall 12, fence 13, pole 17, traffic-light 19, traffic-sign 20, vegetation 21, "
    "terrain 22, sky 23, person 24, rider 25, car 26, truck 27, bus 28, train 31, motorcycle 32, bicycle 33"
)
KITTI_360 = (
    "road 7, sidewalk 8, building 11 12 34, fence 13 35, pole 17 37, traffic-sign 20, vegetation 21, terrain 22, "
    "sky 23, person 24, rider 25, car 26, truck 27, two-wheeler 32 33"
)
STREET_THINGS = ("person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle", "two-wheeler")
SCENE_SIZE = 224  # pixels across a built-in scene
BACKGROUND_NAMES = ("background", "_background_", "__background__")
MASK_ENDING = re.compile(r"(_cp)?_masks?$")  # of a mask's stem, after its image's


class Category(NamedTuple):
    id: int  # as the label files have it
    name: str
    isthing: int  # 1: countable objects; 0: stuff


class Entry(NamedTuple):
    """Where an image's segments are listed."""

    file: Path  # a COCO panoptic JSON
    row: int  # in its annotations


class Scene(NamedTuple):
    name: str
    group: str  # the scenes of a group stay on one side of a split
    image: Path | int  # a number is a built-in scene
    label: Path | int | None = None
    layout: str = "coco"  # or "plain", "masks", "outlines", or a table of street classes
    segments: Entry | Outlined | Path | tuple | None = None  # the rest of the label; plain: the instance PNG


class Panoptic(NamedTuple):
    ids: np.ndarray  # [H, W]: each pixel's segment; 0 is void
    classes: np.ndarray  # [segments + 1]: indices into the categories; -1 for void
    crowd: np.ndarray  # [segments + 1]: things whose instances are not told apart


def thing_flags(categories: Sequence[Category]) -> np.ndarray:
    return np.array([category.isthing for category in categories], bool)


def components(values: np.ndarray) -> np.ndarray:
    """Number the 4-connected regions of equal value from 0, by joining horizontal runs."""
    width = values.shape[1]
    starts_run = np.ones(values.shape, bool)
    starts_run[:, 1:] = values[:, 1:] != values[:, :-1]
    run_starts = np.flatnonzero(starts_run)

    # Two equal runs, one above the other, touch first in a column where one of them starts.
    contacts = np.flatnonzero((values[1:] == values[:-1]) & (starts_run[1:] | starts_run[:-1]))
    above = np.searchsorted(run_starts, contacts, "right") - 1
    below = np.searchsorted(run_starts, contacts + width, "right") - 1

    # Union-find on all contacts at once: the larger root points at the smaller, then the paths are shortened.
    root = np.arange(len(run_starts))
    while (root[above] != root[below]).any():
        larger = np.maximum(root[above], root[below])
        smaller = np.minimum(root[above], root[below])
        np.minimum.at(root, larger, smaller)
        while (root[root] != root).any():
            root = root[root]

    numbers = np.unique(root, return_inverse=True)[1].astype(np.int32)
    run_lengths = np.diff(run_starts, append=values.size)
    return np.repeat(numbers, run_lengths).reshape(values.shape)


def from_maps(classes: np.ndarray, instances: np.ndarray, is_thing: np.ndarray) -> Panoptic:
    """One segment for each class of stuff and each instance. Thing pixels without an instance are a crowd."""
    is_thing = np.append(is_thing, False)  # void is -1, which picks the appended False
    instances = np.where(is_thing[classes], instances, 0)  # stuff has no instances
    keys = (classes.astype(np.int64) + 1) * 2**32 + instances  # one number for each (class, instance); void is 0

    flat = keys.ravel()
    starts_run = np.append(True, flat[1:] != flat[:-1])  # far fewer to sort than there are pixels
    segment_keys = np.union1d(flat[starts_run], [0])
    segment_classes = segment_keys // 2**32 - 1
    has_no_instance = segment_keys % 2**32 == 0
    ids = np.searchsorted(segment_keys, keys).astype(np.int32)
    return Panoptic(ids, segment_classes, crowd=is_thing[segment_classes] & has_no_instance)


# Layouts


def street_classes(table: str) -> list[tuple[str, list[int]]]:
    """Each class's name and label ids."""
    classes = []
    for entry in table.split(","):
        name, *ids = entry.split()
        classes.append((name, [int(number) for number in ids]))
    return classes


@stored
def index_panoptic_file(path: Path) -> tuple[np.ndarray, ...]:
    """A COCO panoptic file as arrays: its annotations' file names, their packed segments and ends, its categories."""
    labels = read_json(path)
    try:
        names = np.array([entry["file_name"] for entry in labels["annotations"]], str)
        records, ends = pack(
            (entry.get("image_id"), [(s["id"], s["category_id"], s.get("iscrowd", 0)) for s in entry["segments_info"]])
            for entry in labels["annotations"]
        )
        categories, _ = pack([labels.get("categories")])
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: not a COCO panoptic file ({error!r})") from error
    return names, records, ends, categories


def panoptic_index(path: Path) -> tuple[np.ndarray, ...]:
    return open_index(index_panoptic_file, path, version_of(path))


def read_segment_list(entry: Entry) -> tuple[int | str | None, list]:
    """The image's id, and the (id, category id, iscrowd) of each of its segments."""
    _, records, ends, _ = panoptic_index(entry.file)
    return json.loads(records[span(ends, entry.row)].tobytes())


def coco_labels(labels: Path, pngs: Path) -> dict[str, dict]:
    """The label fields of a Scene, by stem."""
    fields = {}
    for row, name in enumerate(panoptic_index(labels)[0].tolist()):
        fields[stem_of(Path(name))] = {"label": pngs / name, "layout": "coco", "segments": Entry(labels, row)}
    return fields


def if_present(path: Path) -> Path | None:
    return path if path.exists() else None


def coco_panoptic_scenes(root: Path, for_eval: bool) -> Iterator[tuple[Scene, bool]]:
    """Like the layouts below: each scene, and whether it is for validation."""
    files = sorted(root.glob("annotations/panoptic_[tv]*.json"))
    val_files = [file for file in files if "val" in file.stem]
    for labels in val_files if for_eval and val_files else files:
        folder = find_folder(root / labels.stem.removeprefix("panoptic_"))
        fields = coco_labels(labels, labels.with_suffix(""))
        images = by_stem(list_files(folder))
        for stem in fields:
            images.setdefault(stem, folder / f"{stem}.jpg")  # a missing image is named when it is read
        for stem, image in images.items():
            yield Scene(stem, stem, image, **fields.get(stem, {})), "val" in folder.name


def cityscapes_scenes(root: Path) -> Iterator[tuple[Scene, bool]]:
    for image in sorted(root.glob("leftImg8bit/*/*/[!.]*_leftImg8bit.png")):
        split, city = image.parts[-3:-1]
        frame = image.stem.removesuffix("_leftImg8bit")
        label = root / "gtFine" / split / city / f"{frame}_gtFine_instanceIds.png"
        if split != "test":
            yield Scene(image.stem, image.stem, image, if_present(label), CITYSCAPES), split == "val"


def kitti_360_scenes(root: Path) -> Iterator[tuple[Scene, bool]]:
    for image in sorted(root.glob("data_2d_raw/*/image_00/data_rect/[!.]*.png")):
        drive = image.parts[-4]
        name = f"{drive}_{image.stem}"
        label = root / "data_2d_semantics/train" / drive / "image_00/instance" / image.name
        yield Scene(name, name, image, if_present(label), KITTI_360), "_0010_" in drive


def plain_scenes(root: Path) -> Iterator[tuple[Scene, bool]]:
    if not (child(root, "images") and child(root, "classes")):
        return
    class_maps = by_stem(list_files(root / "classes"))
    instance_maps = by_stem(list_files(root / "instances")) if child(root, "instances") else {}
    for stem, image in by_stem(list_files(root / "images")).items():
        yield Scene(stem, stem, image, class_maps.get(stem), "plain", instance_maps.get(stem)), False


def is_mask(stem: str) -> bool:
    """Cellpose keeps masks, and flows made from them, beside the images."""
    return bool(MASK_ENDING.search(stem)) or stem.endswith("_flows")


def masks_in(folder: Path) -> list[Scene]:
    """Instance masks alone: images/ with masks/ or instances/, or <stem>_masks beside each image."""
    files = by_stem(list_files(child(folder, "images") or folder))
    images = {stem: path for stem, path in files.items() if not is_mask(stem)}
    masks = {stem: path for stem, path in files.items() if MASK_ENDING.search(stem)}
    if mask_folder := child(folder, "masks", "instances"):
        masks = by_stem(list_files(mask_folder))
    masks = {MASK_ENDING.sub("", stem): masks[stem] for stem in sorted(masks, key=len, reverse=True)}  # _cp_ loses
    scenes = []
    for stem, image in images.items():
        mask = masks.get(stem) or masks.get(stem.removesuffix("_img"))
        scenes.append(Scene(stem, stem, image, mask, "masks"))
    labels = {scene.label for scene in scenes} - {None}
    if labels and (strays := [mask.name for mask in masks.values() if mask not in labels]):
        warn_on_rank_0(f"{folder}: {len(strays)} mask(s) have no image of the same stem, such as {strays[0]}")
    return scenes if labels else []


def mask_scenes(root: Path) -> Iterator[tuple[Scene, bool]]:
    train_folder = child(root, "train") or root
    val_folder = child(root, "val", "valid", "validation", "test")
    yield from ((scene, False) for scene in masks_in(train_folder))
    yield from ((scene, True) for scene in (masks_in(val_folder) if val_folder else []))


def outlined_scenes(root: Path, for_eval: bool) -> Iterator[tuple[Scene, bool]]:
    """A labelling tool's export. It also lists the images that nobody has got to, so those count as unlabelled."""
    items = find_outlined(root, for_eval)
    splits = {item.split for item in items}
    val_split = "val" if "val" in splits else "test"
    files: dict[Path, Path] = {}  # by image
    for item in items:
        if files.setdefault(item.image, item.file) != item.file:
            raise UserError(f"{files[item.image]} and {item.file} both label {item.image}; keep only one of them")
    stems = collections.Counter((stem_of(item.image), item.split) for item in items)
    empty = 0
    for item in items:
        name = stem_of(item.image)
        if stems[name, item.split] > 1:
            name = os.path.relpath(item.image, root).replace(os.sep, "_").lstrip("._")
        is_labelled = item.row < 0 or len(list_objects(item)) > 0
        empty += not is_labelled
        if item.split in ("train", val_split):
            label = item.file if is_labelled else None
            yield Scene(name, name, item.image, label, "outlines", item), item.split == val_split
    if empty:
        warn_on_rank_0(f"{root}: {empty} image(s) have no object in the export, and count as unlabelled")
    if {"val", "test"} <= splits:
        warn_on_rank_0(f"{root}: its test split is not used")

    # The images beside them are unlabelled too.
    for folder in sorted({item.image.parent for item in items if item.split == "train"}):
        for stem, image in by_stem(list_files(folder)).items():
            if image not in files and not stems[stem, "train"]:
                stems[stem, "train"] += 1
                yield Scene(stem, stem, image), False


def built_in_scenes(first: int, count: int) -> list[Scene]:
    return [Scene(str(number), str(number), number, number) for number in range(first, first + count)]


def find_scenes(root: Path | None, for_eval: bool = False) -> tuple[list[Scene], list[Scene]]:
    """The training scenes, labelled or not, and the labelled validation scenes, in the first layout that fits.

    `for_eval` leaves the training labels unopened, where the layout has a validation split.
    """
    if root is None:
        return built_in_scenes(TRAIN_SEED, 100), built_in_scenes(VAL_SEED, 32)
    layouts = (
        coco_panoptic_scenes(root, for_eval),
        cityscapes_scenes(root),
        kitti_360_scenes(root),
        plain_scenes(root),
        outlined_scenes(root, for_eval),
        mask_scenes(root),
    )
    for layout in layouts:
        if found := list(layout):
            train = [scene for scene, is_val in found if not is_val]
            return train, [scene for scene, is_val in found if is_val and scene.label]
    return [], []


def nearest_layout_lacks(root: Path) -> str:
    """What to add to a folder in which `find_scenes` finds nothing."""
    files = [path for folder in [root, *subfolders(root)] for path in folder.iterdir() if path.is_file()]
    suffixes = {path.suffix.lower() for path in files}
    if child(root, "masks", "instances"):
        return "instance masks need images of the same stems in images/"
    if child(root, "classes"):
        return "class maps need their images in images/"
    if child(root, "gtFine"):
        return "Cityscapes needs leftImg8bit/ beside gtFine/"
    if ".json" in suffixes:
        return "no JSON is a COCO file such as annotations.json, or labelme's <stem>.json beside its image"
    if ".npy" in suffixes:
        return "Cellpose's _seg.npy files are not read; save the masks as <stem>_masks.png"
    if suffixes & {".xml", ".txt"}:
        return "XML and YOLO labels are not read; export as COCO, with polygons or masks"
    if suffixes & IMAGE_SUFFIXES:
        return "the images have no labels: add masks/<stem>.png, <stem>_masks.png, or a COCO or labelme export"
    return "there are no images"


def require_scenes(name: str, for_eval: bool) -> tuple[list[Scene], list[Scene]]:
    root = find_folder(name) if name else None
    train, val = find_scenes(root, for_eval)
    if root and not train and not val:
        raise UserError(
            f"{name}: no data in a layout that this script reads: it holds {describe(root)}; "
            f"{nearest_layout_lacks(root)} (see docs/panoptic.md)"
        )
    return train, val


def read_class_list(path: Path) -> list[Category]:
    """classes.txt: lines such as `1, nucleus, thing`, after an optional header."""
    if not path.is_file():
        raise UserError(f"{path}: is missing; write one line for each class, such as: 1, nucleus, thing")
    categories: list[Category] = []
    for line in read_list(path):
        found = re.fullmatch(r'(\d+)[",;\s]+([^",;\s].*?)[",;\s]+(thing|stuff)', line, re.IGNORECASE)
        is_header = not categories and not re.search(r"^\d|(thing|stuff)$", line.lower())
        if found and all(int(found[1]) != category.id for category in categories):
            categories.append(Category(int(found[1]), found[2], int(found[3].lower() == "thing")))
        elif not is_header:
            raise UserError(f"{path}: expected a new id, a name, and thing or stuff, not {line!r}")
    if not categories:
        raise UserError(f"{path}: names no class; write lines such as: 1, nucleus, thing")
    return categories


def with_background(categories: list[Category]) -> list[Category]:
    """With a class for what no object covers, unless one is named so."""
    if any(category.name.lower() in BACKGROUND_NAMES for category in categories):
        return [c._replace(isthing=0) if c.name.lower() in BACKGROUND_NAMES else c for c in categories]
    ids = [category.id for category in categories]
    return [*categories, Category(max(ids) + 1 if 0 in ids else 0, "background", 0)]


def outlined_categories(items: list[Outlined]) -> list[Category]:
    """Classes are matched by name. COCO's keep their ids; labelme's are numbered in alphabetical order."""
    categories: dict[str, Category] = {}
    for file in dict.fromkeys(item.file for item in items if item.row >= 0):
        for number, name, isthing in json.loads(coco_index(file).classes.tobytes()):
            taken = [category.id for category in categories.values()]
            categories.setdefault(name, Category(max(taken) + 1 if number in taken else number, name, isthing))
    names = set()
    for item in items:
        with contextlib.suppress(BadFile):  # it is named when its label is read
            names |= {outline.name for outline in read_outlines(item)} if item.row < 0 else set()
    for number, name in enumerate(sorted(names - {"__ignore__"}), 1):
        categories[name] = Category(number, name, 1)
    if not categories:
        raise UserError(f"{items[0].file.parent}: its labels outline no object; draw polygons or masks")
    return list(categories.values())


def read_categories(root: Path | None) -> list[Category]:
    if root is None:
        return [Category(i + 1, name, int(name not in ("sky", "ground"))) for i, name in enumerate(SCENE_CLASSES)]
    if labels := min(root.glob("annotations/panoptic_[tv]*.json"), key=os.path.getsize, default=None):
        try:
            listed = json.loads(panoptic_index(labels)[-1].tobytes())
            return [Category(c["id"], c["name"], int(c["isthing"])) for c in listed]
        except (KeyError, TypeError) as error:
            raise UserError(f"{labels}: its categories lack an id, a name or isthing ({error!r})") from error
    if street := child(root, "leftImg8bit", "data_2d_raw"):
        table = CITYSCAPES if street.name == "leftImg8bit" else KITTI_360
        return [Category(ids[0], name, int(name in STREET_THINGS)) for name, ids in street_classes(table)]

    class_list = root / "classes.txt"
    has_class_maps = child(root, "images") and child(root, "classes")
    items = [] if has_class_maps else find_outlined(root)
    if items:
        return with_background(read_class_list(class_list) if class_list.exists() else outlined_categories(items))
    categories = read_class_list(class_list) if has_class_maps or class_list.exists() else [Category(1, "object", 1)]
    return with_background(categories) if thing_flags(categories).all() else categories


def names_in_line(line: str) -> tuple[str, str]:
    """What a line of a shots file may mean: a dot in it is part of the name, or starts a suffix."""
    return stem_of(Path(line + ".suffix")), stem_of(Path(line))


def choose_shots(scenes: list[Scene], shots: str) -> list[Scene]:
    """`shots` is all, a number, a file that lists names, or places in the images sorted by path, such as @0,12."""
    labelled = [scene for scene in scenes if scene.label is not None]
    if re.fullmatch(r"@\d+(,\d+)*", shots):
        places = [int(place) for place in shots[1:].split(",")]
        by_path = sorted(scenes, key=lambda scene: str(scene.image))
        if max(places) >= len(by_path) or any(by_path[place].label is None for place in places):
            raise UserError(f"--shots={shots}: not all of these are labelled, among {len(scenes)} training images")
        return [by_path[place] for place in places]
    if shots == "all" or shots.isdecimal():
        shuffled = stable_order(labelled, lambda scene: scene.name)
        return shuffled if shots == "all" else shuffled[: int(shots)]
    by_name = {scene.name: scene for scene in labelled}
    chosen = {}
    for line in read_list(Path(shots)):
        known = [name for name in names_in_line(line) if name in by_name]
        if not known:
            raise UserError(f"{shots}: {line!r} is not a labelled training image")
        chosen[known[0]] = by_name[known[0]]
    return list(chosen.values())


def split_scenes(cfg: Any) -> tuple[list[Scene], list[Scene]]:
    """All training scenes, and the labelled validation scenes. Says which those are."""
    for_eval = cfg.mode != "train"
    train, val = ([], []) if for_eval and cfg.val_data else require_scenes(cfg.data, for_eval)
    source = "of the validation split"
    if cfg.val_data:
        other_train, other_val = require_scenes(cfg.val_data, for_eval=True)
        val = other_val or [scene for scene in other_train if scene.label is not None]
        source = f"of {cfg.val_data}"
    elif not val:
        spare = {scene.name for scene in train if scene.label is not None}
        if cfg.shots != "all" and not cfg.shots.isdecimal():
            spare -= {shot.name for shot in choose_shots(train, cfg.shots)}
        elif len(spare) == 1:
            spare = set()
        train, val = hold_out(train, lambda scene: scene.name in spare)
        source = f"held out from training ({some([scene.name for scene in val])})"
        if not val:
            val = choose_shots(train, cfg.shots)
            source = "that are also trained on, so the scores flatter; label one more, or give --val_data"
    if not val:
        raise UserError(f"{cfg.val_data or cfg.data}: none of its images has a label")
    say(f"validating on {len(val)} image(s) {source}")
    return train, val


def pseudo_labelled(scenes: list[Scene], folder: Path) -> list[Scene]:
    """The scenes that predict labelled in `folder`, with those labels in place of any of their own."""
    labels = coco_labels(folder / "panoptic.json", folder / "panoptic")
    pool = [scene._replace(**labels[scene.name]) for scene in scenes if scene.name in labels]
    if not pool:
        raise UserError(f"{folder}: labels none of the unlabelled training images")
    return pool


# Labels


def look_up(values: np.ndarray, table: dict[int, int], path: Path) -> np.ndarray:
    """table[value] for each of the values that `path` holds."""
    keys = np.array(sorted(table))
    places = np.searchsorted(keys, values).clip(max=len(keys) - 1)
    unknown = values[keys[places] != values]
    if unknown.size and unknown[0] > 65535:
        colour = tuple(int(unknown[0]).to_bytes(4, "little")[:3])
        raise BadFile(f"{path}: unknown label id {unknown[0]}, the colour {colour}; labels must hold ids, not colours")
    if unknown.size:
        raise BadFile(f"{path}: unknown label id {unknown[0]}")
    return np.array([table[key] for key in keys], np.int32)[places]


def read_coco_panoptic(path: Path, segments: Sequence, index: dict[int, int]) -> Panoptic:
    segment_ids, category_ids, crowd = np.array(segments, np.int64).reshape(-1, 3).T
    numbers = {0: 0} | {segment: i + 1 for i, segment in enumerate(segment_ids)}
    ids = look_up(read_ids(path), numbers, path)
    classes = look_up(category_ids, index, path)
    return Panoptic(ids, np.append(-1, classes), np.append(False, crowd > 0))


def has_soft_edges(numbers: np.ndarray) -> bool:
    """Whether it is white on black, with greys that come in specks and not as objects."""
    if numbers.max() not in (0xFF, 0xFFFF, 0xFFFFFF):
        return False
    is_grey = (numbers > 0) & (numbers < numbers.max())
    return bool(is_grey.any()) and is_grey.sum() < 4 * len(np.unique(components(numbers)[is_grey]))


def read_instances(path: Path) -> np.ndarray:
    """Instance numbers, 0 on the background. A binary mask is split into its connected parts."""
    is_lossy = path.suffix.lower() in (".jpg", ".jpeg")  # it can hold no more than a binary mask
    numbers = (read_mask(path) > 127).astype(np.int32) if is_lossy else read_ids(path)
    if has_soft_edges(numbers):
        numbers = (numbers > numbers.max() / 2).astype(np.int32)
    if ((numbers > 0) & (numbers < numbers.max())).any():
        return numbers.clip(min=0)
    parts = np.where(numbers > 0, components(numbers) + 1, 0)
    if ((parts > 0) & (parts < parts.max())).any():
        warn_of_kind(path, "a binary mask is split into its connected parts, so objects that touch count as one")
    return parts


def read_mask_label(path: Path, is_thing: np.ndarray) -> Panoptic:
    """Objects are of the first thing class, and the rest is the first stuff class."""
    if is_thing.sum() != 1 or is_thing.all():
        raise BadFile(
            f"{path}: instance masks alone need one thing class and a stuff class; add class maps in classes/"
        )
    instances = read_instances(path)
    classes = np.where(instances > 0, is_thing.argmax(), is_thing.argmin())
    return from_maps(classes, instances, is_thing)


def read_outlined_label(item: Outlined, size: tuple[int, int], categories: Sequence[Category]) -> Panoptic:
    """Things lie on stuff, and small ones on large ones. What no outline covers is background."""
    index = {category.name: i for i, category in enumerate(categories)} | {"__ignore__": -1}
    is_thing = thing_flags(categories)
    background = next((i for name, i in index.items() if name.lower() in BACKGROUND_NAMES), -1)
    drawn = []
    for outline in read_outlines(item, size):
        if outline.name not in index:
            raise BadFile(f"{item.file}: {outline.name!r} in {item.image.name} is none of the model's classes")
        drawn.append((index[outline.name], outline.crowd, outline_pixels(item, outline, *size)))
    drawn.sort(key=lambda entry: (entry[0] < 0 or is_thing[entry[0]], -len(entry[2][0])))

    classes = np.full(size, background, np.int32)
    instances = np.zeros(size, np.int32)
    for number, (kind, crowd, pixels) in enumerate(drawn, 1):
        classes[pixels] = kind
        instances[pixels] = 0 if crowd else number
    return from_maps(classes, instances, is_thing)


def read_plain_label(path: Path, instance_path: Path | None, index: dict[int, int], is_thing: np.ndarray) -> Panoptic:
    values = read_ids(path)
    grey_as_rgb = 0x010101
    if values.max() > 65535 and not (values % grey_as_rgb).any():
        values //= grey_as_rgb
    classes = look_up(values, {0: -1, 255: -1} | index, path)
    if instance_path:
        instances = read_instances(instance_path)
        check_sizes(values, path, instances, instance_path)
    elif is_thing[classes[classes >= 0]].any():
        raise BadFile(f"{path}: holds things, but instances/ has no image of the same stem")
    else:
        instances = np.zeros_like(values)
    return from_maps(classes, instances, is_thing)


def read_street_label(path: Path, table: str, index: dict[int, int], is_thing: np.ndarray) -> Panoptic:
    """A value is a label id, or 1000 times that plus an instance's number."""
    values = read_ids(path)
    known = dict.fromkeys(range(-1, 45 if table == KITTI_360 else 34), -1)  # the data set's other labels are void
    for _, label_ids in street_classes(table):
        known |= dict.fromkeys(label_ids, index.get(label_ids[0], -1))
    classes = look_up(np.where(values < 1000, values, values // 1000), known, path)
    has_instance = values % 1000 > 0 if table == KITTI_360 else values >= 1000  # Cityscapes counts from 0
    return from_maps(classes, np.where(has_instance, values, 0), is_thing)


def read_panoptic(scene: Scene, categories: Sequence[Category], size: tuple[int, int] | None = None) -> Panoptic:
    """`size` is the image's (height, width), if the caller has it: outlines are drawn at that size."""
    index = {category.id: i for i, category in enumerate(categories)}
    is_thing = thing_flags(categories)
    if not isinstance(scene.label, Path):
        layers = make_scene(int(scene.name), SCENE_SIZE)
        _, owner = draw_scene(layers, SCENE_SIZE)
        layer_classes = np.array([layer.label for layer in layers])
        return from_maps(layer_classes[owner], owner, is_thing)
    if isinstance(scene.segments, Outlined):
        height, width = size or read_image(scene.segments.image).shape[:2]
        return read_outlined_label(scene.segments, (height, width), categories)
    if isinstance(scene.segments, Entry):
        _, segments = read_segment_list(scene.segments)
        return read_coco_panoptic(scene.label, segments, index)
    if isinstance(scene.segments, tuple):  # the segments themselves
        return read_coco_panoptic(scene.label, scene.segments, index)
    if scene.layout == "masks":
        return read_mask_label(scene.label, is_thing)
    if scene.layout == "plain":
        return read_plain_label(scene.label, scene.segments, index, is_thing)
    return read_street_label(scene.label, scene.layout, index, is_thing)


def read_scene(scene: Scene, categories: Sequence[Category]) -> tuple[np.ndarray, Panoptic]:
    if isinstance(scene.image, int):
        image, _ = draw_scene(make_scene(scene.image, SCENE_SIZE), SCENE_SIZE)
    else:
        image = read_image(scene.image)
    label = read_panoptic(scene, categories, (image.shape[0], image.shape[1]))
    check_sizes(image, scene.image, label.ids, scene.label)
    return image, label


# What the shots hold

CENSUS_LIMIT = 256  # shots that are read before training


class Census(NamedTuple):
    shares: np.ndarray  # [classes + 1] of the pixels; the last is void
    objects: np.ndarray  # [classes]
    diameter: float  # pixels across the median object, as a disc; 0 if there is none
    size: tuple[float, float]  # the median height and width of an image


@stored
def measure_scene(scene: Scene, categories: tuple) -> tuple[np.ndarray, ...]:
    """The image's size, and the class, area and crowd flag of each segment."""
    _, label = read_scene(scene, categories)
    areas = np.bincount(label.ids.ravel(), minlength=len(label.classes))
    return np.array(label.ids.shape), label.classes, areas, label.crowd


def take_census(shots: list[Scene], categories: tuple) -> Census:
    """Count what the shots hold, print it, and refuse labels from which nothing can be learned."""
    measured = []
    problems = []
    for shot in shots[:CENSUS_LIMIT]:
        try:
            measured.append(measure_scene(shot, categories))
        except BadFile as error:
            problems.append(error)
    if not measured:
        raise UserError(f"no labelled training image can be read: {problems[0]}")
    for problem in problems:
        warn_on_rank_0(f"left out: {problem}")

    sizes, classes, areas, crowd = (np.concatenate(column) for column in zip(*measured))
    pixels = np.bincount(classes % (len(categories) + 1), areas, len(categories) + 1)  # void, -1, comes last
    is_object = thing_flags(categories)[classes] & (classes >= 0) & ~crowd & (areas > 0)
    objects = np.bincount(classes[is_object], minlength=len(categories))
    diameter = 2 * math.sqrt(np.median(areas[is_object]) / math.pi) if is_object.any() else 0.0
    height, width = np.median(sizes.reshape(-1, 2), axis=0).tolist()
    census = Census(pixels / pixels.sum(), objects, diameter, (height, width))
    counted = "the shots" if len(measured) == len(shots) else f"{len(measured)} of the {len(shots)} shots"
    report_census(census, categories, counted)
    return census


def report_census(census: Census, categories: Sequence[Category], counted: str) -> None:
    *shares, void = census.shares
    width = max(len("class"), *(len(category.name) for category in categories))
    lines = [f"{'class':{width}}   pixels  objects  (in {counted})"]
    for category, share, objects in zip(categories, shares, census.objects):
        if share:
            lines.append(f"{category.name:{width}}  {share:7.2%}  {objects if category.isthing else 'stuff':>7}")
    say("\n".join([*lines, f"{'void':{width}}  {void:7.2%}"]))

    absent = [category.name for category, share in zip(categories, shares) if not share]
    advice = (
        "an instance mask needs 0 on the background; in a class map, 0 and 255 are void unless classes.txt lists them"
    )
    if len(categories) - len(absent) < min(len(categories), 2):
        raise UserError(f"nothing to tell apart: no label holds {some(absent)}, and {void:.0%} is void; {advice}")
    if len(categories) == 1 and not categories[0].isthing:
        say(f"{categories[0].name} is the only class, so any answer scores 100")
    if any(category.isthing and share for category, share in zip(categories, shares)) and not census.objects.any():
        say("every thing is labelled as a crowd, so no single object is learned or scored")
    if absent:
        say(f"{len(absent)} class(es) occur in no label of {counted}, and will not be learned: {', '.join(absent)}")
    if void > 0.5:
        say(f"{void:.0%} of the shots' pixels are void, which is neither learned nor scored; {advice}")


# Training views


def shrink_scene(image: np.ndarray, label: Panoptic, scale: float) -> tuple[np.ndarray, ...]:
    """An image, its ids, classes and crowd flags. A scale above 1 would add nothing."""
    height = math.ceil(image.shape[0] * min(scale, 1))
    width = math.ceil(image.shape[1] * min(scale, 1))
    ids = resize(label.ids, height, width, nearest=True)
    ids = ids.astype(np.uint8) if len(label.classes) <= 256 else ids  # a quarter of the bytes to turn and cut
    return resize(image, height, width), ids, label.classes, label.crowd


@stored
def read_scaled(scene: Scene, categories: tuple, view: tuple, min_zoom: float) -> tuple[np.ndarray, ...]:
    """A scene, no larger than `draw_view` can use."""
    image, label = read_scene(scene, categories)
    to_cover_view = max(view[0] / image.shape[0], view[1] / image.shape[1])
    return shrink_scene(image, label, to_cover_view / max(min_zoom, 0.1))


@cached  # a small window should not cost the reading of a large field
@stored
def read_at_scale(scene: Scene, categories: tuple, scale: float) -> tuple[np.ndarray, ...]:
    return shrink_scene(*read_scene(scene, categories), scale)


def to_maps(ids: np.ndarray, classes: np.ndarray, crowd: np.ndarray, categories: tuple) -> tuple[np.ndarray, ...]:
    """Each pixel's class (-1 on void) and instance (0 on stuff, -1 if unknown)."""
    instances = np.where(thing_flags(categories)[classes], np.arange(len(classes)), 0)  # [segments + 1]
    instances[crowd | (classes < 0)] = -1
    return classes.astype(np.int16).take(ids), instances.astype(np.int32).take(ids)


def turn_at_random(image: np.ndarray, ids: np.ndarray, rng: np.random.Generator, turns: bool) -> tuple:
    """Mirrored or not; with `turns`, in any of the eight ways to lay a picture down."""
    mirror, upside_down, transpose = rng.random(3) < 0.5
    if mirror:
        image = image[:, ::-1]
        ids = ids[:, ::-1]
    if turns and upside_down:
        image = image[::-1]
        ids = ids[::-1]
    if turns and transpose:
        image = image.swapaxes(0, 1)
        ids = ids.T
    return image, ids


def draw_view(
    scene: Scene, categories: tuple, rng: np.random.Generator, view: tuple, min_zoom: float, turns: bool
) -> tuple[np.ndarray, ...]:
    """For scene models: most of the picture, flipped and zoomed. Returns its pixels, classes and instances."""
    image, ids, classes, crowd = read_scaled(scene, categories, view, min_zoom)
    image, ids = turn_at_random(image, ids, rng, turns)
    height, width = view
    widest = min(ids.shape[0] / height, ids.shape[1] / width)  # image pixels for a pixel of the view
    step = widest * rng.uniform(max(min_zoom, 0.01), 1) * 0.9999  # rounding must not push the box over the edge
    top = rng.uniform(0, ids.shape[0] - step * height)
    left = rng.uniform(0, ids.shape[1] - step * width)
    box = (left, top, left + step * width, top + step * height)
    ids = resize(ids, height, width, box, nearest=True)
    return resize(image, height, width, box), *to_maps(ids, classes, crowd, categories)


def draw_window(
    scene: Scene, categories: tuple, rng: np.random.Generator, size: tuple, min_zoom: float, turns: bool, scale: float
) -> tuple[np.ndarray, ...]:
    """For small objects: a part of the picture, at about `scale` times its own pixels. Returns as `draw_view` does."""
    min_zoom = max(min_zoom, 0.1)
    stored_scale = min(scale / min_zoom, 1)
    image, ids, classes, crowd = read_at_scale(scene, categories, stored_scale)
    zoom = min_zoom ** rng.uniform(-1, 1) if rng.random() < 0.5 else 1  # half keep the labels' exact outlines
    shown = np.ceil(np.array(size) * stored_scale / (scale * zoom)).astype(int)  # (height, width) in the image

    # Objects may be rare, so the window lies around the first of some random pixels that is on one, if any is.
    pixels = rng.integers(ids.shape, size=(16, 2))
    on_thing = thing_flags(categories)[classes[ids[*pixels.T]]]
    corner = pixels[on_thing.argmax()] - rng.integers(shown)
    top, left = corner.clip(0, np.maximum(ids.shape - shown, 0))
    window = np.s_[top : top + shown[0], left : left + shown[1]]
    image, ids = turn_at_random(image[window], ids[window], rng, turns and size[0] == size[1])

    if ids.shape != tuple(shown):  # a small image: beyond its edge is void
        padding = [(0, missing) for missing in shown - ids.shape]
        image = np.pad(image, [*padding, (0, 0)], "symmetric")
        ids = np.pad(ids, padding)
    ids = resize(ids, size[0], size[1], nearest=True)
    return resize(image, size[0], size[1]), *to_maps(ids, classes, crowd, categories)


@cached
@stored  # a run draws each view many times; 9 bytes a pixel
def cached_view(
    scene: Scene, categories: tuple, seed: tuple, view: tuple, min_zoom: float, turns: bool, scale: float = 0
) -> tuple[np.ndarray, ...]:
    """The view that a seed gives; with a `scale`, the window."""
    rng = np.random.default_rng(seed)
    if scale:
        return draw_window(scene, categories, rng, view, min_zoom, turns, scale)
    return draw_view(scene, categories, rng, view, min_zoom, turns)


def vary_exposure(image: np.ndarray, rng: np.random.Generator, amount: float) -> np.ndarray:
    """As another instrument would record it: another gamma, gain, black level and noise."""
    levels = (image / np.float32(255)) ** math.exp(0.15 * amount * rng.uniform(-1, 1))
    gain = math.exp(amount * rng.uniform(-0.8, 1.6))
    levels *= min(gain, max(1.2 / max(float(levels.max()), 0.01), 1))  # little of it burns out
    black = 0.2 * amount * rng.random() ** 3  # this and the noise are mostly slight
    noise = 0.1 * amount * rng.random() ** 3 * float(levels.max())
    levels = black + (1 - black) * levels + noise * rng.standard_normal((*image.shape[:2], 1), np.float32)
    return (255 * levels).round().clip(0, 255).astype(np.uint8)


# Results

SEGMENT_COLUMNS = "image,segment,instance,class,area,centre_x,centre_y,left,top,width,height,confidence"


def list_scene_inputs(name: str) -> dict[str, Path]:
    """Images to predict. Of a whole data set, the training images, under the names that stage 2 looks for."""
    root = Path(name)
    if not name or not root.is_dir():
        return list_inputs(name, "input")
    if list_files(root) and not child(root, "annotations", "images", "leftImg8bit", "data_2d_raw"):
        inputs = list_inputs(name, "input")  # its own pictures, whatever lies beside or below them
        masks = [path for stem, path in inputs.items() if is_mask(stem)] if masks_in(root) else []
        warn_of_skipped(root, masks, "they are labels of the other pictures")
        return {stem: path for stem, path in inputs.items() if path not in masks}
    scenes, _ = find_scenes(root)
    if scenes:
        say(f"{name} is a data set: segmenting its {len(scenes)} training images")
    return {scene.name: Path(str(scene.image)) for scene in scenes} or list_inputs(name, "input")


def panoptic_outputs(folder: Path, stem: str) -> dict[str, Path]:
    return {
        "panoptic": folder / "panoptic" / f"{stem}.png",
        "instances": folder / "instances" / f"{stem}.png",
        "overlay": folder / "overlay" / f"{stem}.jpg",
    }


def panoptic_summaries(folder: Path) -> list[Path]:
    return [folder / "panoptic.json", folder / "segments.csv"]


def panoptic_jobs(name: str, folder: Path) -> list[Job]:
    is_data_set = child(folder, "images", "classes") and not (folder / "segments.csv").exists()
    if is_data_set and child(folder, "instances"):
        raise UserError(
            f"{folder / 'instances'}: seems to hold your labels, and would be overwritten; choose another --output"
        )
    inputs = list_scene_inputs(name)
    return [Job(stem, {"image": path}, panoptic_outputs(folder, stem)) for stem, path in inputs.items()]


def paint_segments(image: np.ndarray, label: Panoptic) -> np.ndarray:
    """A colour for each class over the image, and white lines between segments."""
    colours = (label.classes[:, None] + 1) * [97, 173, 53] % 256  # odd steps, so that no two classes share one
    picture = image // 2 + (colours // 2).astype(np.uint8)[label.ids]
    differs_from_above = label.ids[1:, 1:] != label.ids[:-1, 1:]
    differs_from_left = label.ids[1:, 1:] != label.ids[1:, :-1]
    picture[1:, 1:][differs_from_above | differs_from_left] = 255
    return picture


def describe_segments(label: Panoptic, categories: Sequence[Category], confidences: np.ndarray | None) -> list[dict]:
    """COCO's segments_info, with each one's centre (x, y), score, and number among the things (0 for stuff)."""
    # Everything is summed over horizontal runs, of which there are far fewer than pixels.
    starts_run = np.ones(label.ids.shape, bool)
    starts_run[:, 1:] = label.ids[:, 1:] != label.ids[:, :-1]
    ys, xs = np.nonzero(starts_run)
    lengths = np.diff(ys * label.ids.shape[1] + xs, append=label.ids.size)
    owners = label.ids[ys, xs]
    areas = np.bincount(owners, lengths)
    x_sums = np.bincount(owners, lengths * (xs + (lengths - 1) / 2))
    y_sums = np.bincount(owners, lengths * ys)
    first = np.full((len(areas), 2), label.ids.size)  # (left, top)
    np.minimum.at(first, owners, np.stack([xs, ys], 1))
    beyond = np.zeros((len(areas), 2), int)  # one past (right, bottom)
    np.maximum.at(beyond, owners, np.stack([xs + lengths, ys + 1], 1))

    segments = []
    things = 0
    for number in (np.flatnonzero(areas[1:]) + 1).tolist():
        category = categories[label.classes[number]]
        things += category.isthing
        segment = {"id": number, "category_id": category.id, "iscrowd": 0, "area": int(areas[number])}
        segment["bbox"] = [*first[number].tolist(), *(beyond[number] - first[number]).tolist()]
        segment["centre"] = [round(float(sums[number] / areas[number]), 2) for sums in (x_sums, y_sums)]
        segment["instance"] = things if category.isthing else 0
        segment["score"] = 1.0 if confidences is None else round(float(confidences[number]), 4)
        segments.append(segment)
    return segments


def number_instances(label: Panoptic, segments: list[dict]) -> np.ndarray:
    """int32 [H, W]: the things numbered from 1, and 0 elsewhere."""
    numbers = np.zeros(len(label.classes), np.int32)
    for segment in segments:
        numbers[segment["id"]] = segment["instance"]
    return numbers[label.ids]


def as_colours(ids: np.ndarray) -> np.ndarray:
    """id = R + 256 G + 65536 B."""
    return np.dstack([(ids >> shift).astype(np.uint8) for shift in (0, 8, 16)])


def write_panoptic(
    folder: Path,
    stem: str,
    image: np.ndarray,
    label: Panoptic,
    categories: Sequence[Category],
    confidences: np.ndarray | None = None,
) -> dict:
    """Write the id PNG, the instance PNG and the overlay. Returns the image's entry for the COCO panoptic JSON."""
    paths = panoptic_outputs(folder, stem)
    segments = describe_segments(label, categories, confidences)
    write_image(paths["panoptic"], as_colours(label.ids))
    write_image(paths["overlay"], paint_segments(image, label))
    instances = number_instances(label, segments)
    if instances.max() < 2**16:
        write_image(paths["instances"], instances.astype(np.uint16))
    else:
        warn_once(f"{paths['instances']}: too many objects for 16 bits, so each number is R + 256 G + 65536 B")
        write_image(paths["instances"], as_colours(instances))
    image_id = int(stem) if stem.isdecimal() else stem.removesuffix("_leftImg8bit")  # as COCO and Cityscapes have it
    return {"image_id": image_id, "file_name": f"{stem}.png", "segments_info": segments}


def describe_image(scene: Scene, image: np.ndarray) -> dict:
    """What panoptic.json needs beside `write_panoptic`'s entry. The id of a COCO label is kept, for its evaluator."""
    name = scene.image.name if isinstance(scene.image, Path) else f"{scene.name}.png"
    fields: dict = {"image": {"file_name": name, "height": image.shape[0], "width": image.shape[1]}}
    if isinstance(scene.segments, Entry) and (image_id := read_segment_list(scene.segments)[0]) is not None:
        fields["image_id"] = image_id
    return fields


def as_cell(text: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def write_panoptic_summaries(folder: Path, categories: Sequence[Sequence], results: list[dict]) -> None:
    """Write panoptic.json and segments.csv, and print the counts. A result joins the two functions' entries above."""
    ids = [result["image_id"] for result in results]
    if len(set(ids)) < len(ids):
        say("some names give the same id, as 01 and 1 do; panoptic.json has the stems as ids")
        ids = [result["file_name"].removesuffix(".png") for result in results]
    names = {number: name for number, name, _ in categories}
    images = []
    annotations = []
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    table.write(SEGMENT_COLUMNS + "\n")
    counts: dict[str, collections.Counter] = {}
    for image_id, result in zip(ids, results):
        segments = result["segments_info"]
        image_name = result["image"]["file_name"]
        images.append({"id": image_id} | result["image"])
        annotations.append({"image_id": image_id, "file_name": result["file_name"], "segments_info": segments})
        counts[image_name] = collections.Counter(names[s["category_id"]] for s in segments if s["instance"])
        for s in segments:
            which = [as_cell(image_name), s["id"], s["instance"], as_cell(names[s["category_id"]])]
            writer.writerow([*which, s["area"], *s["centre"], *s["bbox"], s["score"]])

    json_path, csv_path = panoptic_summaries(folder)
    listed = [Category(*category)._asdict() for category in categories]
    write_json(json_path, {"images": images, "annotations": annotations, "categories": listed})
    write_text(csv_path, table.getvalue())
    if any(isthing for _, _, isthing in categories):
        say_counts(counts)


def say_counts(counts: dict[str, collections.Counter]) -> None:
    """The objects of each class: in each image if there are few, and in all."""
    total = sum(counts.values(), collections.Counter[str]())
    lines = counts if len(counts) <= 20 else {}
    for name, counter in (lines | {f"in all {len(counts)} image(s)": total}).items():
        found = ", ".join(f"{count} {kind}" for kind, count in counter.most_common())
        say(f"{name}: {found or 'no objects'}")


# ---- Shape. A curve is [points, 3] from base to tip, in metres in the frame of the robot's base

CURVE_POINTS = 51
UNITS_PER_METRE = {"m": 1, "cm": 100, "mm": 1000, "um": 1e6, "inch": 1 / 0.0254}
AXIS_OR_TIME = r"(^|[^a-z]|pos)([xyz]|t|time)($|[^a-z])"  # in a column's name
OTHER_UNIT = r"[(\[]|[xyz][\W_]+(ft|feet|px|pixels?|nm|dm)$"  # in a column's name that has none of the next
UNIT_WORDS = {  # as a table's header may spell them
    "m": r"(?:^|[xyz] |in |units? )m$|met(?:er|re)s?",  # a title may hold a stray M
    "cm": r"cm|centimet(?:er|re)s?",
    "mm": r"mm|millimet(?:er|re)s?",
    "um": r"[uµμ]m|microns?|micromet(?:er|re)s?",
    "inch": r"in$|inch|inches",
}

# The camera of the MoSS data sets. It sees a point p of the base's frame at MOSS_ROTATION @ p + MOSS_SHIFT.
MOSS_FRAME = (720, 1280)  # height, width
MOSS_CROP = (397, 68, 909, 580)  # the published crop: left, top, right, bottom
MOSS_ROTATION = np.array(
    [
        [-0.050404, 0.223569, -0.973384],
        [0.949343, 0.313411, 0.022826],
        [0.310173, -0.922925, -0.228041],
    ]
)
MOSS_SHIFT = np.array([0.156329, -0.042987, 0.598890])  # metres
MOSS_FOCAL = 885.82  # pixels
MOSS_CENTRE = np.array([635.25, 356.62])  # the principal point: x, y
MOSS_LENGTH = 0.25  # of the robot, in metres
MOSS_RADIUS = 0.01


class RobotFrame(NamedTuple):
    name: str
    group: str
    image: Path | int  # a number is a simulated shape
    label: Path | None = None
    is_moss: bool = False  # in metres, and with the published crop


def curve_length(curve: np.ndarray | list) -> float:
    steps = np.diff(curve, axis=0)
    return float(np.linalg.norm(steps, axis=1).sum())


# The plain simulator: one look, and constant curvature


def robot_curve(bends: Sequence[float], directions: Sequence[float], points: int = CURVE_POINTS) -> np.ndarray:
    """[points, 3] in metres: two segments of 125 mm and constant curvature. Straight, the robot lies along +z."""
    along = np.linspace(0, 1, points // 2 + 1)[1:]  # share of a segment
    curve = np.zeros((1, 3))
    frame = np.eye(3)  # the axes at the end of the curve so far
    for bend, direction in zip(bends, directions):
        cos = math.cos(direction)
        sin = math.sin(direction)
        angle = bend * along
        sideways = along * angle / 2 * np.sinc(angle / 2 / np.pi) ** 2  # (1 - cos(angle)) / bend, safe at 0
        forwards = along * np.sinc(angle / np.pi)  # sin(angle) / bend
        arc = MOSS_LENGTH / 2 * np.stack([sideways * cos, sideways * sin, forwards], 1)
        curve = np.vstack([curve, curve[-1] + arc @ frame.T])
        cross = np.array([[0, 0, cos], [0, 0, sin], [-cos, -sin, 0]])  # the cross product with the bend's axis
        turn = np.eye(3) + math.sin(bend) * cross + (1 - math.cos(bend)) * cross @ cross  # Rodrigues' formula
        frame = frame @ turn
    return curve


def random_robot(seed: int, points: int = CURVE_POINTS) -> np.ndarray:
    """Each segment bends by up to 60 degrees, in any direction."""
    angles = np.random.default_rng(seed).random(4) * np.radians([60, 60, 360, 360])
    return robot_curve(list(angles[:2]), list(angles[2:]), points)


@functools.cache
def robot_backdrop(size: int) -> np.ndarray:
    """[size, size, 3]: MoSS-Sim's ramp, from pale at the top to blue-grey."""
    column = np.linspace((234, 239, 247), (178, 191, 206), size).astype(np.uint8)
    return column[:, None].repeat(size, 1)


def pixels_near(spots: np.ndarray, reach: np.ndarray, size: int) -> np.ndarray:
    """Flat indices of a square image's pixels within reach [N, 1] of any of the spots [N, 2]."""
    from PIL import Image, ImageDraw

    near = Image.new("L", (size, size))
    pen = ImageDraw.Draw(near)
    for box in np.hstack([spots - reach, spots + reach]).tolist():
        pen.ellipse(box, fill=1)
    return np.flatnonzero(np.asarray(near).view(bool))


def render_robot(curve: np.ndarray, size: int) -> np.ndarray:
    """The MoSS camera's crop of a ringed tube of radius 10 mm, traced as spheres along the curve."""
    radius = MOSS_RADIUS
    crop_side = MOSS_CROP[2] - MOSS_CROP[0]
    focal = MOSS_FOCAL * size / crop_side
    origin = (MOSS_CENTRE - MOSS_CROP[:2] + 0.5) * size / crop_side - 0.5  # the principal point in this image
    centres = curve @ MOSS_ROTATION.T + MOSS_SHIFT  # [spheres, 3], as the camera sees them

    # Trace only the pixels near the tube.
    spots = centres[:, :2] / centres[:, 2:] * focal + origin + 0.5
    reach = 1.1 * radius * focal / centres[:, 2:] + 1.5  # a sphere's radius in pixels, with a margin
    pixels = pixels_near(spots, reach, size)
    x = pixels % size - origin[0]
    y = pixels // size - origin[1]
    rays = np.stack([x, y, np.full(len(pixels), focal)])  # [3, pixels]
    rays /= np.linalg.norm(rays, axis=0)

    # Find the sphere that each ray enters first, or else the one that it misses by least.
    ahead = centres.astype(np.float32) @ rays.astype(np.float32)  # [spheres, pixels]: how far along the ray
    outside = ((centres**2).sum(1, keepdims=True) - radius**2).astype(np.float32)
    inside = ahead * ahead - outside  # half the ray's chord through the sphere, squared; negative for a miss
    miss_penalty = np.where(inside > 0, np.float32(1), np.float32(-1e4))  # puts every miss behind every hit
    entries = ahead - np.sqrt(np.abs(inside)) * miss_penalty
    nearest = entries.argmin(0)  # [pixels]
    columns = np.arange(len(pixels))
    depth = ahead[nearest, columns]
    half_chord = np.sqrt(np.maximum(inside[nearest, columns], 0))

    # The arc length of each hit: its sphere's, plus how far the hit lies along the tube from that sphere's centre.
    last = len(curve) - 1
    tangents = np.gradient(centres, axis=0) * last / MOSS_LENGTH  # unit vectors
    hits = rays * (depth - half_chord)
    beyond = ((hits - centres.T.take(nearest, 1)) * tangents.T.take(nearest, 1)).sum(0)
    s = (nearest / last + beyond / MOSS_LENGTH).astype(np.float32)

    # Lit from the camera, with ten rings and an edge that fades over one pixel.
    lit = 57 + 116 * half_chord / radius  # grey level: 57 at the rim, 173 facing the camera
    rings = 0.8 + 0.2 * np.cos(20 * np.pi * s)
    grey = lit * rings
    off_axis = np.sqrt(np.maximum(radius**2 - inside.max(0), 0))  # metres between the ray and the curve
    coverage = (0.5 + (radius - off_axis) * focal / depth).clip(0, 1)
    image = robot_backdrop(size).reshape(-1, 3).copy()
    behind = image.take(pixels, 0).T  # [3, pixels]
    image[pixels] = (behind * (1 - coverage) + grey * coverage).T.round()
    return image.reshape(size, size, 3)


# A rig: a calibrated camera and the robot in front of it


class Rig(NamedTuple):
    """OpenCV's camera model. The camera sees a point p of the base's frame at rotation @ p + shift."""

    focal: tuple[float, ...]  # fx, fy in pixels
    centre: tuple[float, ...]  # the principal point: cx, cy
    distortion: tuple[float, ...]  # k1, k2, p1, p2, k3, k4, k5, k6
    rotation: tuple[float, ...]  # 3x3, row by row
    shift: tuple[float, ...]  # metres
    image_size: tuple[int, ...]  # width, height
    crop: tuple[int, ...]  # the box that the model sees: left, top, right, bottom
    length: float  # metres. Straight, the robot lies along +z
    radius: float  # metres
    segments: int  # of equal length
    max_bend: float  # of one segment, in radians


MOSS_RIG = Rig(
    focal=(MOSS_FOCAL, MOSS_FOCAL),
    centre=tuple(MOSS_CENTRE.tolist()),
    distortion=(0.0,) * 8,
    rotation=tuple(MOSS_ROTATION.ravel().tolist()),
    shift=tuple(MOSS_SHIFT.tolist()),
    image_size=MOSS_FRAME[::-1],
    crop=MOSS_CROP,
    length=MOSS_LENGTH,
    radius=MOSS_RADIUS,
    segments=2,
    max_bend=math.radians(60),
)
RIG_KEYS = {  # of a rig's JSON: how many numbers each may hold, and what they are
    "K": ((9,), "OpenCV's 3x3 camera matrix"),
    "distortion": ((0, 4, 5, 8), "OpenCV's 4, 5 or 8 coefficients"),
    "rotation": ((3, 9), "OpenCV's rvec, or a 3x3 matrix"),
    "translation_mm": ((3,), "OpenCV's tvec"),
    "image_size": ((2,), "[width, height]"),
    "crop": ((0, 4), "[left, top, right, bottom]"),
    "length_mm": ((1,), "a number"),
    "radius_mm": ((1,), "a number"),
    "segments": ((1,), "a number"),
    "max_bend_degrees": ((1,), "a number"),
}
Points = TypeVar("Points", bound=Any)  # an array or a tensor; this file does not import torch


def rig_from_facts(facts: dict) -> Rig | None:
    """The rig that a checkpoint was trained for. None if it knew no calibration."""
    if not facts.get("rig"):
        return None
    fields = {key: tuple(value) if isinstance(value, list) else value for key, value in facts["rig"].items()}
    return Rig._make(fields[key] for key in Rig._fields)


def rotation_matrices(vectors: np.ndarray) -> np.ndarray:
    """Rodrigues' formula: axis times angle [..., 3] to [..., 3, 3]."""
    angle = np.linalg.norm(vectors, axis=-1)[..., None, None]
    cross = np.cross(np.eye(3), vectors[..., None, :])  # cross @ p is the cross product of the vector and p
    return np.eye(3) + np.sinc(angle / np.pi) * cross + np.sinc(angle / 2 / np.pi) ** 2 / 2 * cross @ cross


def camera_position(rig: Rig) -> np.ndarray:
    """[3], in the base's frame."""
    return -np.array(rig.shift) @ np.reshape(rig.rotation, (3, 3))


def project(rig: Rig, points: Points) -> tuple[Points, Points]:
    """Points [..., 3] of the base's frame to pixel columns and rows, as cv2.projectPoints. Takes tensors too."""
    seen = []
    for axis in range(3):
        a, b, c = rig.rotation[3 * axis : 3 * axis + 3]
        seen.append(a * points[..., 0] + b * points[..., 1] + c * points[..., 2] + rig.shift[axis])
    x = seen[0] / seen[2]
    y = seen[1] / seen[2]
    k1, k2, p1, p2, k3, k4, k5, k6 = rig.distortion
    r2 = x * x + y * y
    radial = (1 + r2 * (k1 + r2 * (k2 + r2 * k3))) / (1 + r2 * (k4 + r2 * (k5 + r2 * k6)))
    bent_x = x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x)
    bent_y = y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y)
    return rig.focal[0] * bent_x + rig.centre[0], rig.focal[1] * bent_y + rig.centre[1]


def project_to_view(rig: Rig, points: Points, width: float, height: float) -> tuple[Points, Points]:
    """The same, in a copy of the rig's crop with this many pixels."""
    left, top, right, bottom = rig.crop
    columns, rows = project(rig, points)
    return (columns - left + 0.5) * width / (right - left) - 0.5, (rows - top + 0.5) * height / (bottom - top) - 0.5


def straight_robot(rig: Rig) -> np.ndarray:
    return np.linspace([0, 0, 0], [0, 0, rig.length], CURVE_POINTS)


def reach_box(rig: Rig) -> tuple[int, ...]:
    """The box of the frame that holds nearly every shape the robot can take."""
    rng = np.random.default_rng(0)
    curves = np.stack([bend_robot(rig, rng)[0] for _ in range(200)])
    spots = np.stack(project(rig, curves), -1)  # [shapes, points, 2]
    margin = 2 * rig.radius * max(rig.focal) / np.linalg.norm(rig.shift)  # the tube's width in pixels
    first = np.quantile(spots.min(1), 0.01, axis=0) - margin
    last = np.quantile(spots.max(1), 0.99, axis=0) + margin
    return tuple(np.clip([first, last], 0, rig.image_size).round().astype(int).ravel().tolist())


def read_rig_numbers(path: Path) -> dict[str, list[float]]:
    """Every key of RIG_KEYS, with its numbers flattened, so that OpenCV's arrays can be written as they come."""
    given = read_json(path)
    if not isinstance(given, dict):
        raise UserError(f"{path}: a rig is a JSON object with the keys {', '.join(RIG_KEYS)}")
    if unknown := sorted(given.keys() - RIG_KEYS.keys()):
        raise UserError(f"{path}: unknown key {unknown[0]!r}; a rig has {', '.join(RIG_KEYS)}")
    numbers = {}
    for key, (counts, meaning) in RIG_KEYS.items():
        try:
            values = np.array(given.get(key, []), float).ravel()
            if len(values) not in counts or not np.isfinite(values).all():
                raise ValueError
        except (ValueError, TypeError) as error:
            raise UserError(f"{path}: needs {key!r}: {meaning}") from error
        numbers[key] = values.tolist()
    for key in ("image_size", "length_mm", "radius_mm", "segments", "max_bend_degrees"):
        if min(numbers[key]) <= 0:
            raise UserError(f"{path}: {key!r} must be above zero")
    return numbers


def read_rig(path: Path) -> Rig:
    """A rig's JSON, refused unless it shows a robot that the camera can see."""
    numbers = read_rig_numbers(path)
    fx, skew, cx, _, fy, cy, *last_row = numbers["K"]
    if min(fx, fy) <= 0 or skew or last_row != [0, 0, 1]:
        raise UserError(f"{path}: 'K' must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]")
    rotation = np.array(numbers["rotation"])
    rotation = rotation_matrices(rotation) if len(rotation) == 3 else rotation.reshape(3, 3)
    if not np.allclose(rotation @ rotation.T, np.eye(3), atol=0.01) or np.linalg.det(rotation) < 0:
        raise UserError(f"{path}: 'rotation' is no rotation matrix")
    if numbers["segments"][0] not in range(1, 21):
        raise UserError(f"{path}: 'segments' must be a whole number from 1 to 20")
    rig = Rig(
        focal=(fx, fy),
        centre=(cx, cy),
        distortion=tuple(numbers["distortion"] + [0.0] * 8)[:8],
        rotation=tuple(rotation.ravel().tolist()),
        shift=tuple(value / 1000 for value in numbers["translation_mm"]),
        image_size=tuple(map(round, numbers["image_size"])),
        crop=tuple(map(round, numbers["crop"])),
        length=numbers["length_mm"][0] / 1000,
        radius=numbers["radius_mm"][0] / 1000,
        segments=round(numbers["segments"][0]),
        max_bend=math.radians(numbers["max_bend_degrees"][0]),
    )

    straight = straight_robot(rig)
    depths = straight @ rotation[2] + rig.shift[2]
    if depths.min() < 4 * rig.radius:
        raise UserError(f"{path}: the robot is behind the camera or touches it; is 'translation_mm' in millimetres?")
    spots = np.stack(project(rig, straight), 1)
    in_frame = ((spots >= 0) & (spots < rig.image_size)).all(1)
    if in_frame.mean() < 0.5:
        raise UserError(f"{path}: most of the straight robot lies outside the picture; check the pose and the units")
    if 2 * rig.radius * fx / depths.max() < 1:
        raise UserError(f"{path}: the robot is under one pixel wide; are its sizes in millimetres?")
    if rig.length <= 2 * rig.radius:
        raise UserError(f"{path}: the robot is no longer than it is wide; is 'length_mm' in millimetres?")
    rig = with_crop(rig, rig.crop or reach_box(rig), path)
    in_crop = ((spots >= rig.crop[:2]) & (spots < rig.crop[2:])).all(1)
    if in_crop.mean() < 0.25:
        raise UserError(f"{path}: the straight robot lies outside its 'crop'; that is left, top, right, bottom")
    return rig


def find_rig(name: str) -> Rig:
    return MOSS_RIG if name == "moss" else read_rig(Path(name))


def check_same_rig(name: str, trained_for: Rig | None) -> None:
    """A checkpoint brings its rig. `name` may be left from training, so the file need not be there any more."""
    if not name:
        return
    if name != "moss" and not Path(name).is_file():
        warn_on_rank_0(f"{name} is not here, so the checkpoint's own rig is used")
    elif not trained_for or find_rig(name)._replace(crop=()) != trained_for._replace(crop=()):
        raise UserError(f"{name}: the checkpoint was trained for another rig; train one with --rig={name}")


def describe_rig(rig: Rig) -> str:
    return (
        f"the rig: a robot of {1000 * rig.length:.0f} mm, {1000 * np.linalg.norm(rig.shift):.0f} mm from the camera, "
        f"in the box {rig.crop} of {rig.image_size[0]}x{rig.image_size[1]} frames"
    )


def check_labels_fit(rig: Rig, curves: list[np.ndarray], name: str) -> None:
    """Labels of another robot, unit or frame would pull against the simulator."""
    if not curves:
        return
    length = np.median([curve_length(curve) for curve in curves])
    first_steps = np.median([curve[5] for curve in curves], axis=0)  # a tenth along, the robot has hardly bent
    if abs(length / rig.length - 1) > 0.1 or np.linalg.norm(first_steps / rig.length - [0, 0, 0.1]) > 0.1:
        raise UserError(
            f"{name}: the labels are not of the rig's robot, which is {1000 * rig.length:.0f} mm long and leaves "
            "0, 0, 0 along +z; give their own --rig, or leave out --rig and --init_from to learn from the labels alone"
        )


def check_box(box: tuple, width: int, height: int, name: Path | str) -> None:
    if not (len(box) == 4 and 0 <= box[0] < box[2] <= width and 0 <= box[1] < box[3] <= height):
        raise BadFile(f"{name}: crop={box} is no left, top, right, bottom within its {width}x{height} pixels")


def with_crop(rig: Rig, crop: tuple, name: Path | str) -> Rig:
    check_box(crop, rig.image_size[0], rig.image_size[1], name)
    return rig._replace(crop=crop)


def rig_box(rig: Rig, width: int, height: int) -> tuple | None:
    """Where the rig's crop lies in a picture: a whole frame, or the crop alone, at any scale. None for any other."""
    left, top, right, bottom = rig.crop
    frame_width, frame_height = rig.image_size
    if (width, height) == (right - left, bottom - top):
        return (0, 0, width, height)
    if math.isclose(width / height, frame_width / frame_height, rel_tol=0.01):
        return tuple((np.array(rig.crop) * ([width, height] * 2) / (rig.image_size * 2)).tolist())
    if math.isclose(width / height, (right - left) / (bottom - top), rel_tol=0.01):
        return (0, 0, width, height)
    return None


def misfit(rig: Rig, image: np.ndarray) -> str:
    height, width = image.shape[:2]
    left, top, right, bottom = rig.crop
    return (
        f"{width}x{height} has the proportions of neither the rig's frame ({rig.image_size[0]}x{rig.image_size[1]}) "
        f"nor its crop ({right - left}x{bottom - top})"
    )


# The varied simulator. A shape's geometry is rendered once; the training script paints it anew each time

CURVE_STEPS = 2 * (CURVE_POINTS - 1)
S_RANGE = (-0.25, 1.25)  # the arc lengths that a byte holds: mount and cap reach beyond 0..1
GRAIN_DEVIATION = 32
SPLAT_SPACING = 0.6  # pixels between samples of the surface, where it is nearest


def bend_robot(rig: Rig, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A random centreline [CURVE_STEPS + 1, 3], and the axes [CURVE_STEPS + 1, 3, 3] that it carries along."""
    bend = rng.uniform(0, rig.max_bend, (rig.segments, 1))
    direction = rng.uniform(0, 2 * np.pi, rig.segments)
    mean = bend * np.stack([np.cos(direction), np.sin(direction)], 1)  # [segments, 2]: radians about x and y
    drift = rng.normal(0, rng.uniform(0, 0.35) * rig.max_bend, (rig.segments, 2))  # from a segment's start to its end
    segment, along = np.divmod((np.arange(CURVE_STEPS) + 0.5) * rig.segments / CURVE_STEPS, 1)
    segment = segment.astype(int)
    curvature = mean[segment] + drift[segment] * (along[:, None] - 0.5)
    turns = np.pad(curvature * rig.segments / CURVE_STEPS, ((0, 0), (0, 1)))  # [CURVE_STEPS, 3]
    axes = np.stack(list(itertools.accumulate(rotation_matrices(turns), np.matmul, initial=np.eye(3))))
    tangents = axes[:, :, 2]
    steps = (tangents[:-1] + tangents[1:]) / 2 * rig.length / CURVE_STEPS
    return np.vstack([np.zeros(3), steps.cumsum(0)]), axes


def simulated_curve(rig: Rig, seed: int) -> np.ndarray:
    """[CURVE_POINTS, 3]: the label of what `render_shape` draws from this seed."""
    return bend_robot(rig, np.random.default_rng(seed))[0][::2]


def miscalibrate(rig: Rig, rng: np.random.Generator) -> Rig:
    """The camera as it may really be, given what the calibration says."""
    sloppiness = rng.lognormal(0, 0.5)
    tilt = rotation_matrices(rng.normal(0, sloppiness * math.radians(0.4), 3))  # about the base
    rotation = np.reshape(rig.rotation, (3, 3)) @ tilt
    shift = rig.shift + rng.normal(0, sloppiness * 0.003 * rig.length, 3)
    focal = np.array(rig.focal) * rng.normal(1, 0.02)
    return rig._replace(
        focal=tuple(focal.tolist()),
        rotation=tuple(rotation.ravel().tolist()),
        shift=tuple(shift.tolist()),
    )


def random_outline(rig: Rig, rng: np.random.Generator) -> np.ndarray:
    """[N, 2] in metres: places along the centreline and the radius there, from the mount's end to the tip's cap."""
    s = np.linspace(0, 1, CURVE_POINTS)
    radii = np.full(CURVE_POINTS, rig.radius * rng.uniform(0.9, 1.2))  # a sleeve adds more than a ruler is out
    if rng.random() < 0.3:  # a loose sleeve
        bumps = rng.normal(1, rng.uniform(0, 0.05), rng.integers(2, 24))
        radii *= np.interp(s, np.linspace(0, 1, len(bumps)), bumps)
    body = np.stack([rig.length * s, radii], 1)
    if rng.random() < 0.4:  # a mount behind the base
        mount_radius = radii[0] * max(rng.uniform(0.6, 1.7), 1)
        mount_length = rig.length * rng.uniform(0, 0.2)
        body = np.vstack([[-mount_length, mount_radius], [0, mount_radius], body])
    roundness = np.clip(rng.uniform(-1.5, 1.2), 0, 1)  # 0: flat ends; 1: half a sphere
    angles = np.linspace(0, np.pi / 2, 8)[1:]
    cap = np.stack([roundness * np.sin(angles), np.cos(angles) - 1], 1)  # from the rim to the axis, in radii
    base_cap = body[0] + body[0, 1] * cap[::-1] * [-1, 1]
    tip_cap = body[-1] + body[-1, 1] * cap
    return np.vstack([base_cap, body, tip_cap])


def sweep_tube(
    centres: np.ndarray, axes: np.ndarray, outline: np.ndarray, length: float, spacing: float
) -> tuple[np.ndarray, np.ndarray]:
    """The outline turned about the centreline: points [3, rings, spokes] `spacing` apart, and each ring's s."""
    walked = np.concatenate([[0], np.linalg.norm(np.diff(outline, axis=0), axis=1).cumsum()])
    even = np.linspace(0, walked[-1], math.ceil(walked[-1] / spacing) + 2)
    s = np.interp(even, walked, outline[:, 0]) / length
    radii = np.interp(even, walked, outline[:, 1])
    nearest = np.clip(s * CURVE_STEPS, 0, CURVE_STEPS).round().astype(int)
    beyond = (s - nearest / CURVE_STEPS) * length  # the tube runs straight on from the nearest point
    middles = centres[nearest] + beyond[:, None] * axes[nearest, :, 2]  # [rings, 3]
    angles = np.linspace(0, 2 * np.pi, math.ceil(2 * np.pi * radii.max() / spacing) + 8)
    spokes = (radii[:, None, None] * axes[nearest, :, :2]).swapaxes(0, 1)  # [3, rings, 2]
    surface = middles.T[..., None] + spokes @ np.stack([np.cos(angles), np.sin(angles)])
    return surface.astype(np.float32), s


def splat(spots: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """Share values [C, N] among the four pixels around spots [2, N]: [C, size, size]. `resize` filters alike."""
    side = size + 4  # what is out of view lands on a margin of two pixels
    columns, rows = spots.clip(-2, size) + 2
    left = np.floor(columns)
    top = np.floor(rows)
    corners = (top * side + left).astype(int) + np.array([0, 1, side, side + 1])[:, None]  # [4, N]
    across = np.stack([left + 1 - columns, columns - left])
    down = np.stack([top + 1 - rows, rows - top])
    shares = (down[:, None] * across).reshape(4, -1)
    sums = [np.bincount(corners.ravel(), (shares * channel).ravel(), side * side) for channel in values]
    return np.reshape(sums, (-1, side, side))[:, 2:-2, 2:-2]


class Facets(NamedTuple):
    """The pieces of a surface that face the camera."""

    spots: np.ndarray  # [2, N]: column and row in the view
    places: np.ndarray  # [3, N] in the camera's frame
    normals: np.ndarray  # [3, N]
    areas: np.ndarray  # [N] in pixels
    s: np.ndarray  # [N]


def visible_facets(camera: Rig, surface: np.ndarray, s: np.ndarray, size: int, min_depth: float) -> Facets:
    """A facet of `sweep_tube`'s surface lies between two rings and two spokes; its diagonals give area and normal."""
    rotation = np.reshape(camera.rotation, (3, 3)).astype(np.float32)
    shift = np.array(camera.shift, np.float32)
    places = np.tensordot(rotation, surface, 1) + shift[:, None, None]
    spots = np.stack(project_to_view(camera, np.moveaxis(surface, 0, -1), size, size))
    corners = np.concatenate([spots, places])  # [5, rings, spokes]: column, row, x, y, depth
    first = corners[:, 1:, 1:] - corners[:, :-1, :-1]
    second = corners[:, 1:, :-1] - corners[:, :-1, 1:]
    middles = corners[:, :-1, :-1] + first / 2
    areas = (first[1] * second[0] - first[0] * second[1]) / 2  # negative where the facet faces away
    shown = (areas > 0) & (middles[4] > min_depth)

    middles = middles[:, shown]
    normals = np.cross(first[2:, shown], second[2:, shown], axis=0)
    normals /= np.linalg.norm(normals, axis=0) + 1e-20
    between_rings = (s[1:, None] + s[:-1, None]) / 2
    return Facets(middles[:2], middles[2:], normals, areas[shown], np.broadcast_to(between_rings, shown.shape)[shown])


@cached
@stored
def render_shape(rig: Rig, seed: int, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A random robot in a view of size x size: its curve, the pixels it touches [N], and their bytes [5, N].

    The bytes hold coverage in 0..1, the normal's parts to the right, down and towards the camera in -1..1, and the arc
    length in S_RANGE. The surface is cut into facets smaller than a pixel, and each adds its area where it lands.
    """
    rng = np.random.default_rng(seed)
    centres, axes = bend_robot(rig, rng)
    camera = miscalibrate(rig, rng)
    outline = random_outline(rig, rng)
    left, top, right, bottom = rig.crop
    focal = max(rig.focal) * size / min(right - left, bottom - top)  # in the view's pixels
    depths = centres @ camera.rotation[6:] + camera.shift[2]
    nearest = max(depths.min(), rig.length / 4)  # a robot that reaches the lens would need endless facets
    surface, s = sweep_tube(centres, axes, outline, rig.length, SPLAT_SPACING * nearest / focal)
    facets = visible_facets(camera, surface, s, size, nearest / 2)

    spread = rng.random()  # a light at the camera is a lamp (1), or far behind it (0)
    from_camera = facets.places * np.array([[spread], [spread], [1]], np.float32)
    facing = -(facets.normals * from_camera).sum(0) / np.linalg.norm(from_camera, axis=0)
    normals = np.stack([facets.normals[0], facets.normals[1], facing])
    looks = np.vstack([(normals + 1) / 2, np.interp(facets.s, S_RANGE, (0, 1))])  # [4, facets] in 0..1

    # Where the tube passes in front of itself, the nearer part outweighs the farther.
    behind = (facets.places[2].astype(float) - nearest) / (2 * rig.radius)  # in widths of the tube
    weights = facets.areas * np.exp(-np.minimum(behind, 600))  # any more would round to zero
    sums = splat(facets.spots, np.vstack([facets.areas, weights, weights * looks]), size).reshape(-1, size * size)
    pixels = np.flatnonzero(sums[0] > 1 / 255)
    coverage, total_weight, *weighted = sums[:, pixels]
    planes = np.vstack([1.03 * coverage, weighted / total_weight])  # the facets' sum ripples by 3 %
    return centres[::2], pixels.astype(np.int32), (255 * planes.clip(0, 1)).round().astype(np.uint8)


def draw_clutter(seed: int, side: int) -> np.ndarray:
    """[side, side, 3]: patches, boxes and cables of every size, mottled. Its statistics are near a photograph's."""
    from PIL import Image, ImageDraw

    rng = np.random.default_rng(seed)
    large = 2 * side  # for smooth edges
    palette = rng.uniform(0, 255, (12, 1)) + rng.normal(0, rng.uniform(5, 60), (12, 3))
    picture = Image.new("RGB", (large, large), tuple(palette[0].astype(int).clip(0, 255)))
    pen = ImageDraw.Draw(picture)
    extents = large * 0.015 / rng.uniform(0.0005, 1, rng.integers(30, 500)) ** 0.65  # many small, a few large
    for extent in sorted(extents, key=lambda extent: -extent * rng.lognormal()):
        colour = tuple((palette[rng.integers(12)] + rng.normal(0, 12)).astype(int).clip(0, 255))
        corners = rng.uniform(0, large, 2) + rng.normal(0, extent, (4, 2))
        box = [*corners.min(0), *corners.max(0)]
        thickness = math.ceil(rng.uniform(0, 0.25) * min(extent, 0.3 * large))
        kind = rng.integers(5)
        if kind == 0:
            pen.ellipse(box, colour)
        elif kind == 1:
            pen.rectangle(box, colour)
        elif kind == 2:
            pen.polygon(corners.ravel().tolist(), colour)
        elif kind == 3:
            pen.line(corners[:2].ravel().tolist(), colour, thickness)
        else:
            start = rng.uniform(0, 360)
            pen.arc(box, start, start + rng.uniform(40, 200), colour, thickness)
    image = resize(np.array(picture), side, side).astype(np.float32)
    for cells in (4, 12, 40, 120):
        mottle = resize(rng.standard_normal((cells, cells), np.float32), side, side)
        image += rng.uniform(0, 20) * mottle[..., None]
    return image.clip(0, 255).astype(np.uint8)


@cached
@stored
def read_backdrop(source: Path | int, rig: Rig, size: int) -> np.ndarray:
    """uint8 [3, side, side] to cut backgrounds of this size from: a photo, or the clutter of a seed."""
    side = 3 * size // 2
    if isinstance(source, int):
        image = draw_clutter(source, side)
    else:
        image = read_image(source)
        if image.shape[1::-1] == rig.image_size:  # the empty rig, as the model will see it
            image = resize(image, size, size, rig.crop)
        else:
            image = cover(image, side, side)
    return np.ascontiguousarray(np.moveaxis(image, 2, 0))


@functools.cache
def grain(size: int) -> np.ndarray:
    """int8 [2 * size, 2 * size] of Gaussian noise. Cutting from it is much faster than drawing it anew."""
    return np.random.default_rng(0).normal(0, GRAIN_DEVIATION, (2 * size, 2 * size)).clip(-127, 127).astype(np.int8)


def random_window(planes: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    top, left = rng.integers(planes.shape[-1] - size + 1, size=2)
    return planes[..., top : top + size, left : left + size]


def simulated_scene(
    rig: Rig, shape: int | None, backdrop: np.ndarray, size: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """What painting needs. With no shape, the rig is empty."""
    curve = straight_robot(rig)
    geometry = np.zeros((5, size * size), np.uint8)
    if shape is not None:
        curve, pixels, values = render_shape(rig, shape, size)
        geometry[:, pixels] = values
    return {
        "curve": curve,
        "geometry": geometry.reshape(5, size, size),
        "background": random_window(backdrop, size, rng).copy(),
        "grain": random_window(grain(size), size, rng).copy(),
        "dice": rng.random(64, np.float32),  # they choose the look
    }


class Simulation(NamedTuple):
    """A training set with a rig: its simulator, and any labelled frames."""

    rig: Rig
    shapes: int  # how many different ones
    photos: list[Path]  # backgrounds
    frames: list[RobotFrame]


class SimulatedFrame(NamedTuple):
    """A validation item of the varied simulator."""

    name: str
    seed: int
    backdrop: Path | int


def find_backgrounds(name: str) -> tuple[list[Path], list[Path]]:
    """A folder's photos for training, and a stable tenth for validation. Fewer than ten serve both."""
    if not name:
        return [], []
    photos = stable_order(list_files(find_folder(name), deep=True), lambda path: path.name)
    if not photos:
        raise UserError(f"{name}: no images in this folder of backgrounds")
    held_out = len(photos) // 10
    return photos[held_out:], photos[:held_out] or photos


def simulated_validation(photos: list[Path], count: int) -> list[SimulatedFrame]:
    """Shapes that training never sees, before the photos in turn or else before new clutter."""
    seeds = range(VAL_SEED, VAL_SEED + count)
    return [SimulatedFrame(str(seed), seed, photos[seed % len(photos)] if photos else seed) for seed in seeds]


# Labelled frames


def robot_frames_in(folder: Path) -> list[RobotFrame]:
    images = child(folder, "img", "images") or folder
    labels = child(folder, "state", "labels") or folder
    is_moss = labels.name == "state"
    label_of = by_stem(list_files(labels, {".csv", ".txt"}))
    frames = []
    for stem, path in by_stem(list_files(images)).items():
        number, _, camera = stem.partition("_")
        if is_moss and camera and stem not in label_of:  # MoSS-Sim: img/<id>_<camera>.png, and only camera 0 counts
            if camera != "0":
                continue
            stem = number
        label = label_of.get(stem, labels / f"{stem}.csv")  # a missing one is named when it is read
        frames.append(RobotFrame(stem, stem, path, label, is_moss))
    return frames


def simulated_frames(first_seed: int, count: int) -> list[RobotFrame]:
    return [RobotFrame(str(seed), str(seed), seed) for seed in range(first_seed, first_seed + count)]


def find_robot_frames(root: Path | None) -> tuple[list[RobotFrame], list[RobotFrame]]:
    """Training and validation frames; with no folder, the simulator's."""
    if root is None:
        return simulated_frames(TRAIN_SEED, 8000), simulated_frames(VAL_SEED, 500)
    train_folder = child(root, "train")
    val_folder = child(root, "eval", "val", "test")
    if not train_folder and not val_folder:
        return robot_frames_in(root), []
    train = robot_frames_in(train_folder) if train_folder else []
    val = robot_frames_in(val_folder) if val_folder else []
    return train, val


def read_fibre_record(path: Path, text: str) -> np.ndarray:
    """MoSS-Real's sensor line, in metres in MoSS-Sim's frame."""
    fields = [field.strip() for field in text.split("\t")]
    axes = []
    try:
        for axis in "yzx":  # MoSS-Sim's x, y and z
            heading = fields.index(f"Shape {axis} [cm]")  # a count follows, and then that many values
            count = int(fields[heading + 1])
            axes.append([float(fields[heading + 2 + k]) for k in range(count)])
        return np.array(axes).T / UNITS_PER_METRE["cm"]
    except (ValueError, IndexError) as error:
        raise BadFile(f"{path}, line 1: a damaged fibre sensor record ({error})") from error


def split_cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        cells = re.split(r"\s+(?![(\[\s])", line.strip())  # "x (cm)" is one cell
    else:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip().lower().replace("\N{MINUS SIGN}", "-").replace(",", ".") for cell in cells]


def table_rows(text: str) -> tuple[list[tuple[int, list[str]]], str]:
    """Each line's number and its cells, in lower case and with decimal points; and the delimiter."""
    lines = {}
    for number, line in enumerate(text.split("\n"), 1):
        is_blank = not line.strip(',;\t "')
        if not is_blank and not line.startswith("# "):
            lines[number] = line
    typical = list(lines.values())[len(lines) // 2].strip() if lines else ""  # a title may have other marks
    delimiter = next((mark for mark in ";\t," if mark in typical), " ")
    return [(number, split_cells(line, delimiter)) for number, line in lines.items()], delimiter


def stated_units(heading: str) -> set[str]:
    """The units that a heading names as a word of its own, as in "x (cm)" or "pos_x_mm"."""
    heading = re.sub(r"\d\s*[^\W\d_]+", " ", heading)  # "robot of 250 mm" gives a length, not the table's unit
    heading = re.sub(r"([xyz])([cmu]?m)\b", r"\1 \2", heading)  # "xcm"
    words = " ".join(re.findall(r"[^\W\d_]+", heading))
    return {unit for unit, spelling in UNIT_WORDS.items() if re.search(rf"\b(?:{spelling})\b", words)}


def axis_columns(header: list[str], place: str) -> list[int] | None:
    """Three columns whose names differ only in x, y and z, as do pos_x, pos_y and pos_z. None if there are none."""
    names = [re.sub(r"[(\[].*|[\W_]", "", cell) for cell in header]  # without brackets and marks
    found = {}
    for name in names:
        for i in (i for i, letter in enumerate(name) if letter == "x"):
            siblings = [name[:i] + axis + name[i + 1 :] for axis in "xyz"]
            if set(siblings) <= set(names):
                found[name] = [names.index(sibling) for sibling in siblings]
    positions = [name for name in found if re.fullmatch(r"(p|pos|position|point)?x([cm]?m)?", name)]
    choices = positions or list(found)
    if len(choices) > 1:
        raise BadFile(f"{place}: both {choices[0]!r} and {choices[1]!r} could be x; name the right columns x, y, z")
    if choices:
        return found[choices[0]]
    first_words = [re.split(r"[^a-z]", cell)[0] for cell in header]  # "x right, y down, z forward"
    return [first_words.index(axis) for axis in "xyz"] if set("xyz") <= set(first_words) else None


def read_header(path: Path, rows: list[tuple[int, list[str]]]) -> tuple[list[int] | None, int, str]:
    """From the rows above a table's numbers: the columns of x, y and z, the header's width, and the unit or ""."""
    columns = None
    width = 0
    units = set()
    for number, cells in rows:
        if named := axis_columns(cells, f"{path}, line {number}"):
            columns = named
            width = len(cells)
        elif not columns and sum(bool(re.search(AXIS_OR_TIME, cell)) for cell in cells) > 1:
            raise BadFile(f"{path}, line {number}: the header does not name all of x, y and z")
        headings = cells  # a title
        if columns and len(cells) > max(columns):
            headings = [cells[column] for column in columns]  # the header, or a row of units below it
        for heading in headings:
            units |= stated_units(heading)
            if named and re.search(OTHER_UNIT, heading) and not stated_units(heading):
                raise BadFile(f"{path}, line {number}: {heading!r} is in no known unit; use m, cm or mm")
    if len(units) > 1:
        raise BadFile(f"{path}, line 1: the header names several units ({', '.join(sorted(units))}); use one")
    return columns, width, units.pop() if units else ""


def check_unnamed_columns(path: Path, points: np.ndarray, width: int) -> None:
    """With no names to go by, refuse a table whose first three columns look like something other than x, y and z."""
    advice = "write one point a row, under a header that names x, y, z"
    starts_down_a_column = len(points) == 3 and not points[:, 0].any() and points[0].any()
    if starts_down_a_column or 3 <= len(points) < width:
        raise BadFile(f"{path}, line 1: x, y and z seem to run along rows; {advice}")
    steps = np.diff(points[:, 0])
    counts_up = len(steps) > 1 and steps[0] > 0 and np.allclose(steps, steps[0], rtol=0.01, atol=0)
    if width > 3 and (counts_up or points[:2, 0].tolist() in ([0, 1], [1, 2])):
        raise BadFile(f"{path}, line 1: the first column looks like a row number or a time; {advice}")
    if width > 3 and path.parent.name != "state":  # MoSS-Sim's columns are known
        warn_once(f"{path.parent}: no header names x, y, z among {width} columns, so the first three are read")


def read_table(path: Path, text: str) -> tuple[np.ndarray, str]:
    """A table's columns named x, y and z, or else its first three; and the unit that it states, or ""."""
    rows, delimiter = table_rows(text)
    above = list(itertools.takewhile(lambda row: sum(bool(re.match(r"[-+.\d]", cell)) for cell in row[1]) < 2, rows))
    rows = rows[len(above) :]
    if not rows:
        return np.zeros((0, 3)), ""
    lines = text.split("\n")
    for number, line in enumerate(lines[: rows[0][0]], 1):
        if line.startswith("# "):  # where NumPy writes a header
            above.append((number, split_cells(line[2:], delimiter)))
    columns, width, unit = read_header(path, sorted(above))
    if columns and len(rows[0][1]) == width + 1 and [cells[0] for _, cells in rows[:2]] == ["1", "2"]:
        columns = [column + 1 for column in columns]  # R writes row numbers, and no name above them
        width += 1
    width = width or len(rows[0][1])
    unit = unit or next((cell for cell in rows[0][1] if cell in UNITS_PER_METRE), "")  # a column of units

    points = []
    for number, cells in rows:
        try:
            points.append([float(cells[column]) for column in columns or range(3)])
            split_at_decimal_commas = delimiter == "," and any(cells[width:])
            if split_at_decimal_commas or not np.isfinite(points[-1]).all():
                raise ValueError
        except (ValueError, IndexError) as error:
            line = lines[number - 1].strip()
            raise BadFile(f"{path}, line {number}: expected numbers x, y, z, not {line[:60]!r}") from error
    if not columns:
        check_unnamed_columns(path, np.array(points), sum(map(bool, rows[0][1])))
    return np.array(points), unit


def read_points(path: Path, text: str) -> np.ndarray:
    """[N, 3] in the table's own unit."""
    return read_table(path, text)[0]


def read_curve_and_unit(frame: RobotFrame) -> tuple[np.ndarray, str]:
    """[CURVE_POINTS, 3], evenly spaced from base to tip, and its unit: "" if the file does not say."""
    if isinstance(frame.image, int):
        return random_robot(frame.image), "m"
    if frame.label is None or not frame.label.is_file():
        raise BadFile(f"{frame.label}: the label of {frame.image} is missing")
    try:
        text = read_text(frame.label)
    except (UserError, OSError) as error:
        raise BadFile(str(error)) from error
    if "Shape x [cm]" in text:
        points = read_fibre_record(frame.label, text)
        unit = "m"
    else:
        points, unit = read_table(frame.label, text)
    if len(points) < 2 or not np.ptp(points, axis=0).max() > 0:
        raise BadFile(f"{frame.label}, line 1: a curve needs at least two different points")
    steps = np.linalg.norm(np.diff(points, axis=0), axis=1)
    if frame.is_moss:
        steps = np.ones_like(steps)  # evenly spaced already; measuring would add the sensor's rounding
    lengths = np.concatenate([[0], np.cumsum(steps)])
    even = np.linspace(0, lengths[-1], CURVE_POINTS)
    return np.stack([np.interp(even, lengths, axis) for axis in points.T], 1), unit


def read_curve(frame: RobotFrame) -> np.ndarray:
    """[CURVE_POINTS, 3], evenly spaced from base to tip. In metres, or in a CSV's own unit."""
    return read_curve_and_unit(frame)[0]


@stored
def read_label(frame: RobotFrame, unit: str) -> np.ndarray:
    """The frame's curve [CURVE_POINTS, 3] in metres. A unit that the file states comes before `unit`."""
    curve, stated = read_curve_and_unit(frame)
    if stated:
        unit = stated
    elif unit == "auto" or frame.is_moss:
        unit = "m" if curve_length(curve) < 5 else "mm"
    return curve / UNITS_PER_METRE[unit]


def view_box(image: np.ndarray, name: Path | str, crop: tuple, is_moss: bool, rig: Rig | None = None) -> tuple | None:
    """The box of a frame that the model sees. None if the frame cannot come from the rig's camera."""
    height, width = image.shape[:2]
    if rig and crop in ((), rig.crop):
        return rig_box(rig, width, height)
    if crop:
        check_box(crop, width, height, name)
        return crop
    if is_moss and (height, width) == MOSS_FRAME:
        return MOSS_CROP
    return (0, 0, width, height)


def robot_view(image: np.ndarray, name: Path | str, crop: tuple, is_moss: bool, size: int) -> np.ndarray:
    """What a model without a rig sees of a frame: [size, size, 3]."""
    return resize(image, size, size, view_box(image, name, crop, is_moss))


@stored
def read_view(frame: RobotFrame, crop: tuple, size: int) -> np.ndarray:
    if isinstance(frame.image, int):
        rendering = render_robot(read_label(frame, "auto"), 2 * size)  # twice as large, for smooth edges
        return resize(rendering, size, size)
    return robot_view(read_image(frame.image), frame.image, crop, frame.is_moss, size)


@stored
def read_rig_view(frame: RobotFrame, crop: tuple, rig: Rig, size: int) -> np.ndarray:
    """The rig's crop of a labelled frame: [size, size, 3]."""
    assert isinstance(frame.image, Path)
    image = read_image(frame.image)
    box = view_box(image, frame.image, crop, frame.is_moss, rig)
    if box is None:
        raise BadFile(f"{frame.image}: {misfit(rig, image)}")
    return resize(image, size, size, box)


# What predict writes


def spots_in_box(rig: Rig, box: tuple, points: np.ndarray) -> np.ndarray:
    """Points [N, 3] to whole pixels [N, 2] of a picture in which `box` is the rig's crop."""
    left, top, right, bottom = box
    columns, rows = project_to_view(rig, points, right - left, bottom - top)
    spots = np.stack([columns + left, rows + top], 1)
    return np.nan_to_num(spots).clip(-1e5, 1e5).round()  # a failed curve may be anywhere


def draw_on_photo(image: np.ndarray, box: tuple, rig: Rig, curve: np.ndarray, colour: str) -> np.ndarray:
    """The curve and the outline that its robot would have, on a picture in which `box` is the rig's crop."""
    from PIL import Image, ImageDraw

    left, top, right, bottom = box
    across = np.cross(np.gradient(curve, axis=0), curve - camera_position(rig))
    across *= rig.radius / (np.linalg.norm(across, axis=1, keepdims=True) + 1e-12)
    outline = np.vstack([curve + across, (curve - across)[::-1], curve[0] + across[0]])
    picture = Image.fromarray(image)
    pen = ImageDraw.Draw(picture)
    thickness = math.ceil(len(image) / 720)
    for points, width in ((outline, thickness), (curve, 2 * thickness)):
        pen.line(spots_in_box(rig, box, points).ravel().tolist(), colour, width)
    pen.rectangle([left, top, right - 1, bottom - 1], outline="yellow", width=thickness)
    return np.array(picture)


def plot_curves(curves: Sequence[np.ndarray], size: int = 256) -> np.ndarray:
    """Two views side by side, x and then y against z. The first curve is red, the second green."""
    from PIL import Image, ImageDraw

    picture = Image.new("RGB", (2 * size, size), "white")
    pen = ImageDraw.Draw(picture)
    points = np.vstack(curves)
    middle = (points.max(0) + points.min(0)) / 2
    scale = 0.85 * size / max(np.ptp(points, axis=0).max(), 1e-9)  # pixels a metre
    strokes = list(zip(curves, ("red", "green"), (2, 6)))
    for axis, name in enumerate("xy"):
        pen.text((axis * size + 6, 4), f"{name} right, z up; {1000 * size / scale:.0f} mm across", "grey")
        panel_centre = [(axis + 0.5) * size, size / 2]
        for curve, colour, width in reversed(strokes):  # the thin line on top
            line = (curve - middle)[:, [axis, 2]] * [scale, -scale] + panel_centre
            pen.line(line.ravel().tolist(), colour, width)
            pen.ellipse([*(line[0] - 4), *(line[0] + 4)], "black")  # the base
    return np.array(picture)


def write_shape_picture(
    path: Path, image: np.ndarray, box: tuple | None, rig: Rig | None, curve: np.ndarray, ok: bool
) -> None:
    """The photo and two views of the curve. With a rig, the curve is drawn on the photo: green if ok, else red."""
    if rig and box:
        image = draw_on_photo(image, box, rig, curve, "lime" if ok else "red")
    elif box:
        left, top, right, bottom = box
        image = image[top:bottom, left:right]
    write_image(path, picture_row([image, plot_curves([curve], 512)], 512))


def write_straight_robot(rig: Rig, job: Job) -> None:
    """The straight robot and the base's x and y axes over a photo, at its own size, to check the calibration by eye."""
    from PIL import Image, ImageDraw

    path = job.inputs["image"]
    image = read_image(path)
    box = view_box(image, path, (), False, rig)
    if box is None:
        raise BadFile(f"{path}: {misfit(rig, image)}")
    picture = Image.fromarray(draw_on_photo(image, box, rig, straight_robot(rig), "lime"))
    pen = ImageDraw.Draw(picture)
    base, *ends = spots_in_box(rig, box, np.vstack([np.zeros(3), np.eye(3)[:2] * rig.length / 4])).tolist()
    for end, name, colour in zip(ends, "xy", ("red", "deepskyblue")):
        pen.line([*base, *end], colour, math.ceil(len(image) / 360))
        pen.text(end, name, colour, font_size=max(len(image) / 30, 10))
    write_image(job.outputs["picture"], np.array(picture))


def shape_jobs(name: str, output: str) -> list[Job]:
    """An image gives its points and a picture; a video gives one line of points for each frame."""
    jobs = []
    for stem, path in list_inputs(name, "input", IMAGE_SUFFIXES | VIDEO_SUFFIXES).items():
        if is_video(path):
            jobs.append(Job(stem, {"video": path}, {"lines": Path(output, f"{stem}.jsonl")}))
        else:
            outputs = {"points": Path(output, f"{stem}.json"), "picture": Path(output, f"{stem}.png")}
            jobs.append(Job(stem, {"image": path}, outputs))
    return jobs


def straight_robot_jobs(name: str, output: str) -> list[Job]:
    photos = list_inputs(name, "input")
    return [
        Job(stem, {"image": path}, {"picture": Path(output, f"{stem}_straight.png")}) for stem, path in photos.items()
    ]
