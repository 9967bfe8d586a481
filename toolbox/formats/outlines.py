"""Outlined objects as labelling tools export them: COCO's JSON files, and labelme's."""

import base64
import contextlib
import functools
import io
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from configurator import UserError, read_text
from toolbox.formats.files import BadFile, child, file_version, list_files, read_json, stem_of, walk, warn_of_skipped
from toolbox.formats.labels import LABEL_WORD
from toolbox.formats.tables import class_name
from toolbox.messages import warn_of_kind, warn_on_rank_0

T = TypeVar("T")
Pixels = tuple[np.ndarray, np.ndarray]  # (ys, xs), to index an image with

NOT_AREAS = ("point", "points", "line", "linestrip")  # labelme's shapes that enclose nothing
VOID_NAME = "__ignore__"  # labelme's class for what is neither learned nor scored
_COCO_NAME = re.compile("instances|annotations|coco|result|dataset|^(train|val|test)", re.IGNORECASE)
_OUTLINE_KEY = re.compile(r'"segmentation"\s*:\s*(\{|\[\s*[\[\d])')  # an RLE or a polygon follows


class Outlined(NamedTuple):
    """An image of an export. It holds none of its objects, and so is cheap to send to a worker."""

    image: Path
    file: Path  # the JSON
    row: int  # the image's place in a COCO file; -1: the file is labelme's, for this image alone
    split: str = "train"  # or val, or test, which nothing uses

    @property
    def tool(self) -> str:
        return "labelme's format" if self.row < 0 else "COCO's format"


class Outline(NamedTuple):
    id: int
    name: str  # of the object's class
    parts: str  # a list of labelme's shapes or COCO's RLEs, as JSON: lists of floats take several times the memory
    crowd: bool = False  # several objects that are not told apart
    share: float = math.nan  # of the image's area, if the file says


class Record(NamedTuple):
    """What a file says of one image."""

    file_name: str
    size: tuple[int, int] | None  # (height, width) when it was labelled
    outlines: list[Outline]


# ---- Reading


@contextlib.contextmanager
def refusing(problem: str) -> Iterator[None]:
    """Whatever a JSON file holds in place of what it should gets one line."""
    try:
        yield
    except UserError as error:
        raise BadFile(str(error)) from error
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, OSError, RecursionError) as error:
        raise BadFile(f"{problem} ({error!r})") from error


def parsed_once(parse: Callable[[Path], T]) -> Callable[[Path], T]:
    """Once in each process, unless the file changes."""
    cached = functools.cache(lambda path, _version: parse(path))
    return lambda path: cached(path, file_version(path))


@parsed_once
def read_coco_panoptic(path: Path) -> tuple[list[dict], dict[str, dict]]:
    """The categories, and the annotations by stem, with `segments_info` as rows of id, category id and iscrowd."""
    with refusing(f"{path}: not a COCO panoptic file"):
        labels = read_json(path)
        for entry in labels["annotations"]:
            segments = [(part["id"], part["category_id"], part.get("iscrowd", 0)) for part in entry["segments_info"]]
            entry["segments_info"] = np.array(segments, np.int64).reshape(-1, 3)
        entries = {stem_of(Path(entry["file_name"])): entry for entry in labels["annotations"]}
        return labels.get("categories"), entries


def _coco_outline(entry: dict, place: int, name: str, image_area: int) -> Outline:
    shape = entry.get("segmentation") or []
    if isinstance(shape, dict):
        parts = [shape]
    elif not any(shape) and entry.get("bbox"):
        x, y, width, height = entry["bbox"]
        parts = [{"shape_type": "rectangle", "points": [x, y, x + width, y + height]}]
        name = VOID_NAME
    else:
        is_nested = all(isinstance(polygon, list) for polygon in shape)  # some tools do not nest a lone polygon
        parts = [{"points": polygon} for polygon in (shape if is_nested else [shape])]
    # CVAT, which gives every object an `occluded` attribute, marks whatever was drawn with its brush as a crowd.
    crowd = bool(entry.get("iscrowd")) and "occluded" not in (entry.get("attributes") or ())
    number = entry["id"] if isinstance(entry.get("id"), int) else place
    return Outline(number, name, json.dumps(parts), crowd, (entry.get("area") or math.nan) / image_area)


@parsed_once
def read_coco(path: Path) -> tuple[list[tuple], list[Record]]:
    """Each category's (id, name, isthing), and the images. A JSON file of another kind has neither."""
    with refusing(f"{path}: not a COCO instances file"):
        labels = read_json(path)
        if not isinstance(labels, dict) or not {"images", "annotations"} <= labels.keys():
            return [], []
        names = {kind["id"]: class_name(str(kind["name"])) for kind in labels["categories"]}
        records = {}
        for image in labels["images"]:
            records[image["id"]] = Record(image["file_name"].replace("\\", "/"), (image["height"], image["width"]), [])
        for place, entry in enumerate(labels["annotations"]):
            _, size, outlines = records[entry["image_id"]]
            outlines.append(_coco_outline(entry, place, names[entry["category_id"]], math.prod(size or ())))

        # Roboflow adds an empty class as the parent of the others.
        used = {entry["category_id"] for entry in labels["annotations"]}
        parents = {kind.get("supercategory") for kind in labels["categories"] if kind["id"] in used}
        kept = [kind for kind in labels["categories"] if kind["id"] in used or kind["name"] not in parents]
        return [(kind["id"], names[kind["id"]], int(kind.get("isthing", 1))) for kind in kept], list(records.values())


def read_labelme(path: Path) -> Record:
    with refusing(f"{path}: not a labelme file"):
        labels = read_json(path)
        groups: dict[tuple, list] = {}  # shapes with one label and one group_id are one object
        for place, shape in enumerate(labels["shapes"]):
            if shape.get("shape_type") in NOT_AREAS:
                warn_of_kind(path, "points and lines enclose nothing, and are left out")
                continue
            name = class_name(shape["label"])  # typed anew for each shape
            group = f"shape {place}" if shape.get("group_id") is None else shape["group_id"]
            groups.setdefault((name, group), []).append(shape)
        outlines = [Outline(i, name, json.dumps(groups[name, group])) for i, (name, group) in enumerate(groups)]
        size = (int(labels["imageHeight"]), int(labels["imageWidth"])) if labels.get("imageHeight") else None
        return Record(path.stem, size, outlines)


def read_outlines(item: Outlined, size: tuple | None = None) -> list[Outline]:
    """The image's objects, in the file's order. `size` is its real (height, width), which is then checked."""
    record = read_labelme(item.file) if item.row < 0 else read_coco(item.file)[1][item.row]
    if size and record.size and tuple(size) != record.size:
        height, width = record.size
        problem = f"{item.image} is {size[1]}x{size[0]} but was labelled at {width}x{height} in {item.file}"
        if tuple(size) == (width, height):
            problem += "; if the tool ignored the photo's EXIF turn, remove that (exiftool -Orientation= PHOTO)"
        raise BadFile(problem)
    return record.outlines


def list_objects(item: Outlined) -> np.ndarray:
    """[objects, 3] in the order of `read_outlines`: id, share of the image or NaN, and 0 unless a crowd or void."""
    rows = [(outline.id, outline.share, outline.crowd or outline.name == VOID_NAME) for outline in read_outlines(item)]
    return np.array(rows, float).reshape(-1, 3)


# ---- Finding


def _split_of(path: Path, root: Path) -> str:
    """By the words in a file's or folder's path, such as instances_Validation or valid."""
    words = set(re.findall("[a-z]+", str(path.relative_to(root)).lower()))
    if "train" in words:
        return "train"
    if words & {"val", "valid", "validation", "eval"}:
        return "val"
    return "test" if "test" in words else "train"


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


def _coco_images(files: list[Path], root: Path, for_eval: bool) -> list[Outlined]:
    val_files = [file for file in files if _split_of(file, root) == "val"]
    items = []
    for file in val_files if for_eval and val_files else files:
        _, records = read_coco(file)
        is_box = [outline.name == VOID_NAME for record in records for outline in record.outlines]
        if any(is_box):
            advice = "such boxes are void, neither learned nor scored; export polygons or masks"
            warn_on_rank_0(f"{file}: {sum(is_box)} of {len(is_box)} objects have a box but no outline; {advice}")
        images = _locate_images(file, root, [record.file_name for record in records]) if records else []
        split = _split_of(file, root)
        items += [Outlined(image, file, row, split) for row, image in enumerate(images)]
    return items


def _labelme_images(files: list[Path], root: Path) -> list[Outlined]:
    """Each file's image has its stem. It lies beside it, or in images/ if labelme saved to another folder."""
    items = []
    for folder, group in itertools.groupby(files, lambda file: file.parent):
        beside = list_files(folder) or list_files(child(root, "images") or folder)
        images = {stem_of(image): image for image in beside}
        for file in group:
            if stem_of(file) in images and '"shapes"' in read_text(file):  # unparsed: a damaged one is named when read
                items.append(Outlined(images[stem_of(file)], file, -1, _split_of(folder, root)))
    return items


def find_outlined(root: Path, for_eval: bool = False) -> list[Outlined]:
    """The images of COCO files in `root` or one folder down, or else of labelme's files at any depth.

    A usual name comes first, as COCO's own download holds several files of outlines; failing that, the content decides.
    `for_eval` opens only validation files, if any. A test split validates if there is no other.
    """
    files = list_files(root, {".json"}, deep=True)
    labelme = _labelme_images(files, root)
    others = set(files) - {item.file for item in labelme}
    near = [file for file in files if file in others and root in (file.parent, file.parent.parent)]
    named = [file for file in near if _COCO_NAME.search(file.stem)]
    items = _coco_images(named, root, for_eval) or labelme
    if not items and not child(root, "masks", "instances"):
        named = [file for file in near if _OUTLINE_KEY.search(read_text(file))]
        items = _coco_images(named, root, for_eval)
    if not any(item.split == "val" for item in items):
        items = [item._replace(split="val") if item.split == "test" else item for item in items]
    if items:
        used = {item.file for item in items if item.split != "test"} | set(named if for_eval else [])
        warn_of_skipped(root, [file for file in files if file not in used], "not among the labels that are used")
    return items


# ---- Drawing


def _rle_pixels(rle: dict, height: int, width: int) -> Pixels:
    from pycocotools import mask as coco

    # pycocotools trusts its input: it would read past the end of a string that stops inside a number.
    counts = rle["counts"]
    is_whole = re.fullmatch("[0-o]*[0-O]", counts) if isinstance(counts, str) else sum(counts) <= height * width
    if list(rle["size"]) != [height, width] or not is_whole:
        raise ValueError(f"its RLE is not for an image of {width}x{height}")
    if not isinstance(counts, str):
        rle = coco.frPyObjects(rle, height, width)
    places = np.flatnonzero(coco.decode(rle).T.view(bool))  # runs go down the columns
    places = places[: coco.area(rle)]  # if they stop early, the rest of the mask is uninitialised
    return places % height, places // height


def _polygon_pixels(corners: np.ndarray, height: int, width: int) -> Pixels:
    """Corners are [N, 2] of (x, y). Only their bounding box is drawn, as a large image may hold thousands."""
    from pycocotools import mask as coco

    if len(corners) < 3:  # pycocotools would take two for a box
        return np.zeros(0, int), np.zeros(0, int)
    inside = corners.astype(int).clip(0, [width - 1, height - 1])
    left, top = inside.min(0)
    box_width, box_height = np.ptp(inside, axis=0) + 1
    polygon = (corners - [left, top]).ravel().tolist()
    (rle,) = coco.frPyObjects([polygon], box_height, box_width)
    ys, xs = np.nonzero(coco.decode(rle))
    return ys + top, xs + left


def _part_pixels(part: dict, height: int, width: int) -> Pixels:
    from PIL import Image

    if "counts" in part:
        return _rle_pixels(part, height, width)
    points = np.array(part["points"], float).reshape(-1, 2)
    if not (np.abs(points) < 1e6).all():  # an edge takes memory by its length
        raise ValueError("a corner is no number, or absurdly far away")
    kind = part.get("shape_type")
    if kind == "mask":  # labelme: a PNG whose top left corner is the first point
        patch = Image.open(io.BytesIO(base64.b64decode(part["mask"]))).convert("L")
        ys, xs = np.nonzero(np.asarray(patch))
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
    return _polygon_pixels(points, height, width)


def outline_pixels(item: Outlined, outline: Outline, height: int, width: int) -> Pixels:
    with refusing(f"{item.file}: a {outline.name} in {item.image.name} cannot be drawn"):
        parts = json.loads(outline.parts)
        if not parts:
            raise ValueError("it has no outline")
        ys, xs = zip(*(_part_pixels(part, height, width) for part in parts))
    return np.concatenate(ys), np.concatenate(xs)
