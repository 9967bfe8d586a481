"""Outlined objects as labelling tools export them: COCO instances, and labelme's own files."""

import base64
import functools
import io
import json
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from configurator import UserError, read_text
from toolbox.cache import stored
from toolbox.files import BadFile, child, list_files, read_json, stem_of, subfolders
from toolbox.messages import warn_of_kind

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
