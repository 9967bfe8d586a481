"""Outlined objects as labelling tools export them: COCO instances, and labelme's own files."""

import base64
import functools
import io
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from configurator import UserError, read_text
from toolbox.cache import stored
from toolbox.files import BadFile, child, file_version, list_files, read_json, stem_of, walk, warn_of_skipped
from toolbox.images import open_header
from toolbox.labels import LABEL_WORD, class_name
from toolbox.messages import warn_of_kind, warn_on_rank_0

NOT_AREAS = ("point", "points", "line", "linestrip")  # labelme's shapes that enclose nothing
VOID_NAME = "__ignore__"  # labelme's class for what is neither learned nor scored
_ORIENTATION = 274  # EXIF's tag; its values from 5 up swap width and height
_BOX = 2  # in place of iscrowd: an object that has a box and no outline
_COCO_NAME = re.compile("instances|annotations|coco|result|dataset|^(train|val|test)", re.IGNORECASE)
_OUTLINE_KEY = re.compile(r'"segmentation"\s*:\s*(\{|\[\s*[\[\d])')  # an RLE or a polygon follows


class Outlined(NamedTuple):
    """An image of an export. Its objects stay on disk until `read_outlines` is asked for them."""

    image: Path
    file: Path  # the JSON
    row: int  # the image's place in a COCO file; -1: the file is labelme's, for this image alone
    split: str  # train, val or test

    @property
    def tool(self) -> str:
        return "labelme's format" if self.row < 0 else "COCO's format"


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
    objects: np.ndarray  # [objects, 3]: id, share of the image and iscrowd (or _BOX), image by image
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
    return [[kind["id"], class_name(str(kind["name"])), int(kind.get("isthing", 1))] for kind in kept]


def is_crowd(entry: dict) -> bool:
    """CVAT, which gives every object an `occluded` attribute, marks whatever was drawn with its brush as a crowd."""
    return bool(entry.get("iscrowd")) and "occluded" not in (entry.get("attributes") or ())


def _is_box(entry: dict) -> bool:
    return not any(entry.get("segmentation") or []) and bool(entry.get("bbox"))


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
                objects.append([number, share, _BOX if _is_box(entry) else is_crowd(entry)])
        file_names = np.array([image["file_name"].replace("\\", "/") for image in images.values()], str)
        classes, _ = pack([used_classes(labels)])
        object_ends = np.cumsum([len(image["annotations"]) for image in images.values()], dtype=np.int64)
        return classes, *pack(images.values()), file_names, np.array(objects, float).reshape(-1, 3), object_ends
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise UserError(f"{path}: not a COCO instances file ({error!r})") from error


@functools.lru_cache(maxsize=8)
def open_index(make: Callable[[Path], tuple], path: Path, version: tuple) -> tuple[np.ndarray, ...]:
    """Held open, so that a file is parsed at most once even when the store on disk is off or full."""
    return make(path)


def coco_index(path: Path) -> CocoIndex:
    return CocoIndex(*open_index(index_coco_file, path, file_version(path)))


def split_of(name: str) -> str:
    """By the words in a file's or folder's name, such as instances_Validation or valid."""
    words = re.findall("[a-z]+", name.lower())
    if "train" not in words and {"val", "valid", "validation"} & set(words):
        return "val"
    return "test" if "test" in words and "train" not in words else "train"


def _locate_images(path: Path, root: Path, names: list[str]) -> list[Path]:
    """Tools differ in the folder that a file_name starts from, which may even be on another machine.

    So names lose their leading folders one by one, until some folder holds any of the first few.
    """
    subset = path.stem.removeprefix("instances_")
    folders = [root / subset, root / "images" / subset, path.parent, root, root / "images", root / "JPEGImages"]
    folders += [path.parent / "images", path.parent / "data", *walk(root)]
    for lost in range(names[0].count("/") + 1):
        tails = [name.split("/", lost)[-1] for name in names]
        found = {folder: sum(os.path.isfile(folder / tail) for tail in tails[:20]) for folder in folders}
        holders = [folder for folder in found if found[folder]]
        if holders and len(set(tails)) == len(set(names)):
            best = max(holders, key=lambda folder: (not LABEL_WORD.search(folder.name.lower()), found[folder]))
            return [best / tail for tail in tails]
    raise UserError(f"{path}: its images, such as {names[0]}, are in no one folder of {root}; put them in images/")


def coco_images(path: Path, root: Path, split: str) -> list[Outlined]:
    index = coco_index(path)
    if boxes := int((index.objects[:, 2] == _BOX).sum()):
        advice = "such boxes are void, neither learned nor scored; export polygons or masks"
        warn_on_rank_0(f"{path}: {boxes} of {len(index.objects)} objects have a box but no outline; {advice}")
    images = _locate_images(path, root, index.file_names.tolist()) if len(index.file_names) else []
    return [Outlined(image, path, row, split) for row, image in enumerate(images)]


def _labelme_images(root: Path, files: list[Path]) -> list[Outlined]:
    """Each file's image has its stem. It lies beside it, or in images/ if labelme saved to another folder."""
    items = []
    for folder, group in itertools.groupby(files, lambda file: file.parent):
        beside = list_files(folder) or list_files(child(root, "images") or folder)
        images = {stem_of(image): image for image in beside}
        split = split_of(str(folder.relative_to(root)))
        for file in group:
            if stem_of(file) in images and is_labelme(file):
                items.append(Outlined(images[stem_of(file)], file, -1, split))
    return items


def _coco_images_of(files: list[Path], root: Path, for_eval: bool) -> list[Outlined]:
    splits = {file: split_of(str(file.relative_to(root))) for file in files}
    if for_eval and "val" in splits.values():
        splits = {file: split for file, split in splits.items() if split == "val"}
    return [item for file, split in splits.items() for item in coco_images(file, root, split)]


def find_outlined(root: Path, for_eval: bool = False) -> list[Outlined]:
    """The images of COCO files in `root` or one folder down, or else of labelme's files at any depth.

    A usual name comes first, as COCO's own download holds several files of outlines; failing that, the content decides.
    `for_eval` opens only validation files, if any.
    """
    files = list_files(root, {".json"}, deep=True)
    labelme = _labelme_images(root, files)
    labelme_files = {item.file for item in labelme}
    near = [file for file in files if root in (file.parent, file.parent.parent)]
    named = [file for file in near if _COCO_NAME.search(file.stem) and file not in labelme_files]
    items = _coco_images_of(named, root, for_eval) or labelme
    if not items and not child(root, "masks", "instances"):
        named = [file for file in near if _OUTLINE_KEY.search(read_text(file))]
        items = _coco_images_of(named, root, for_eval)
    if items:
        used = {item.file for item in items} | set(named if for_eval else [])
        warn_of_skipped(root, [file for file in files if file not in used], "not among the labels that are read")
    return items


def is_labelme(path: Path) -> bool:
    """Without parsing it: labelme writes this key near the top, ahead of a copy of the whole image."""
    return re.search(r'"shapes"\s*:', read_text(path)) is not None


def _coco_outline(entry: dict, name: str) -> Outline:
    if _is_box(entry):
        x, y, width, height = entry["bbox"]
        return Outline(VOID_NAME, False, [{"shape_type": "rectangle", "points": [x, y, x + width, y + height]}])
    shape = entry.get("segmentation") or []
    if isinstance(shape, dict):
        return Outline(name, is_crowd(entry), [shape])
    polygons = [shape] if shape and not isinstance(shape[0], list) else shape  # some tools do not nest a lone one
    return Outline(name, is_crowd(entry), [{"points": polygon} for polygon in polygons])


def read_record(item: Outlined) -> tuple[tuple | None, list[Outline]]:
    """The (height, width) that the image had when it was labelled, and its objects."""
    if item.row >= 0:
        index = coco_index(item.file)
        record = json.loads(index.records[span(index.record_ends, item.row)].tobytes())
        names = {number: name for number, name, _ in json.loads(index.classes.tobytes())}
        outlines = [_coco_outline(entry, names[entry["category_id"]]) for entry in record["annotations"]]
        return (record["height"], record["width"]), outlines

    record = read_json(item.file)
    groups: dict[tuple, Outline] = {}  # shapes with one label and one group_id are one object
    for number, shape in enumerate(record["shapes"]):
        if shape.get("shape_type") in NOT_AREAS:
            warn_of_kind(item.file, "points and lines enclose nothing, and are left out")
            continue
        name = class_name(shape["label"])  # typed anew for each shape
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
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise BadFile(f"{item.file}: the labels of {item.image.name} cannot be read ({error!r})") from error
    if size and labelled_size and tuple(size) != labelled_size:
        height, width = labelled_size
        problem = f"{item.image} is {size[1]}x{size[0]} but was labelled at {width}x{height} in {item.file}"
        with open_header(item.image) as header:
            if (width, height) == tuple(size) and header.getexif().get(_ORIENTATION, 1) >= 5:
                problem += (
                    "; the photo has an EXIF turn. If the tool showed it on its side, remove the turn "
                    "(exiftool -Orientation= PHOTO); otherwise save it upright, and label it again"
                )
        raise BadFile(problem)
    return outlines


def list_objects(item: Outlined) -> np.ndarray:
    """[objects, 3] in the order of `read_outlines`: id, share of the image or NaN, and 0 unless a crowd or void."""
    if item.row < 0:
        rows = [[number, math.nan, outline.name == VOID_NAME] for number, outline in enumerate(read_outlines(item))]
        return np.array(rows).reshape(-1, 3)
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
    counts = decompress_runs(counts) if isinstance(counts, str) else counts
    if list(rle["size"]) != [height, width] or min(counts, default=0) < 0 or sum(counts) > height * width:
        raise ValueError(f"its RLE is not for an image of {width}x{height}")
    runs = np.array(counts, np.int64)
    lengths = runs[1::2]
    outside_before = runs[::2].cumsum()[: len(lengths)]
    places = np.arange(lengths.sum()) + np.repeat(outside_before, lengths)
    return places % height, places // height


def part_pixels(part: dict, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    if "counts" in part:
        return rle_pixels(part, height, width)
    points = np.array(part["points"], float).reshape(-1, 2)
    if not (np.abs(points) < 1e9).all():
        raise ValueError("a corner is no number, or absurdly far away")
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
    except (KeyError, TypeError, ValueError, IndexError, OverflowError, OSError) as error:
        raise BadFile(f"{item.file}: a {outline.name} in {item.image.name} cannot be drawn ({error})") from error
    return np.concatenate([ys for ys, _ in pixels]), np.concatenate([xs for _, xs in pixels])
