"""Outlined objects as labelling tools export them: COCO's JSON files, and labelme's."""

import base64
import contextlib
import io
import json
import math
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from configurator import UserError, read_text
from toolbox.formats.files import BadFile, child, list_files, stem_of, walk, warn_of_skipped
from toolbox.formats.labels import BACKGROUND_NAMES, LABEL_WORD, Category
from toolbox.formats.messages import warn_on_rank_0
from toolbox.formats.tables import class_name

VOID_NAME = "__ignore__"  # labelme's class for what is neither learned nor scored
LONGEST_POLYGON = 2_000_000  # its points plus its length in pixels, by which pycocotools takes memory


class Outline(NamedTuple):
    id: int
    name: str  # of the object's class
    parts: str  # a list of labelme's shapes or COCO's RLEs, as JSON: lists of floats take several times the memory
    crowd: bool = False  # several objects that are not told apart
    share: float = math.nan  # of the image's area, if the file says


class Outlined(NamedTuple):
    """An image of an export. It carries its own outlines, so that no loader worker opens the export."""

    image: Path
    file: Path  # the JSON
    size: tuple | None  # (height, width) when it was labelled
    outlines: tuple[Outline, ...]
    split: str = "train"  # or val, or test, which nothing uses


# ---- Reading a file


@contextlib.contextmanager
def refusing(problem: str) -> Iterator[None]:
    """Whatever a JSON file holds in place of what it should gets one line."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, OSError, RecursionError) as error:
        raise BadFile(f"{problem} ({type(error).__name__}: {error})") from error


def compact(entry: dict) -> dict:
    """Shrinks each of COCO's annotations as soon as it is parsed, so that the file's floats never exist all at once."""
    if "image_id" not in entry:
        return entry
    shape = entry.get("segmentation") or []
    is_box = not any(shape)
    if is_box:
        x, y, width, height = entry["bbox"]
        parts = [{"shape_type": "rectangle", "points": [x, y, x + width, y + height]}]
    elif isinstance(shape, dict):
        parts = [shape]
    else:
        polygons = shape if isinstance(shape[0], list) else [shape]  # some tools do not nest a lone polygon
        parts = [{"points": polygon} for polygon in polygons]
    # CVAT, which gives every object an `occluded` attribute, marks whatever was drawn with its brush as a crowd.
    is_cvat = "occluded" in (entry.get("attributes") or ())
    crowd = bool(entry.get("iscrowd")) and not is_cvat
    return entry | {"segmentation": json.dumps(parts), "bbox": None, "is_box": is_box, "iscrowd": crowd}


def locate_images(names: list[str], file: Path, root: Path) -> list[Path]:
    """Tools differ in the folder that a file_name starts from, which may even be on another machine.

    So names lose their leading folders one by one, until some folder holds any of the first few.
    """
    subset = file.stem.removeprefix("instances_")
    folders = [root / subset, root / "images" / subset, file.parent, root, root / "images"]
    folders += walk(file.parent) + walk(root)
    for lost in range(names[0].count("/") + 1):
        tails = [name.split("/", lost)[-1] for name in names]
        first = tails[:20]
        found = {folder: sum(os.path.isfile(folder / tail) for tail in first) for folder in folders}
        holders = [folder for folder in found if found[folder]]
        if holders and len(set(tails)) == len(set(names)):
            of_photos = [folder for folder in holders if not LABEL_WORD.search(folder.name.lower())]
            best = max(of_photos or holders, key=lambda folder: found[folder])
            return [best / tail for tail in tails]
    raise UserError(f"{file}: its images, such as {names[0]}, are in no one folder of {root}; put them in images/")


def read_coco(file: Path, root: Path) -> tuple[list[Outlined], list[Category]]:
    """A JSON file without a polygon or an RLE gives nothing."""
    text = read_text(file)
    if not re.search(r'"segmentation"\s*:\s*(\{|\[\s*[\[\d])', text):
        return [], []
    with refusing(f"{file}: not a COCO instances file"):
        labels = json.loads(text, object_hook=compact)
        names = {kind["id"]: class_name(str(kind["name"])) for kind in labels["categories"]}
        sizes = {image["id"]: (image["height"], image["width"]) for image in labels["images"]}
        outlines: dict = {key: [] for key in sizes}
        for place, entry in enumerate(labels["annotations"]):
            key = entry["image_id"]
            name = VOID_NAME if entry["is_box"] else names[entry["category_id"]]  # a box has no exact pixels
            share = (entry.get("area") or math.nan) / math.prod(sizes[key])
            outline = Outline(entry.get("id", place), name, entry["segmentation"], entry["iscrowd"], share)
            outlines[key].append(outline)
        file_names = [image["file_name"].replace("\\", "/") for image in labels["images"]]
        images = zip(locate_images(file_names, file, root), sizes, strict=True)
        items = [Outlined(path, file, sizes[key], tuple(outlines[key])) for path, key in images]

        # Roboflow adds an empty class as the parent of the others.
        used = {entry["category_id"] for entry in labels["annotations"]}
        parents = {kind.get("supercategory") for kind in labels["categories"] if kind["id"] in used}
        categories = []
        for kind in labels["categories"]:
            key = kind["id"]
            if key in used or kind["name"] not in parents:
                categories.append(Category(int(key), names[key], int(kind.get("isthing", 1))))
        return items, categories


def read_labelme(file: Path, image: Path) -> list[Outlined]:
    """The one image, or none if the file is another program's."""
    text = read_text(file)
    if '"shapes"' not in text:
        return []
    with refusing(f"{file}: not a labelme file"):
        labels = json.loads(text)
        groups: dict[tuple, list] = {}  # shapes with one label and one group_id are one object
        marked = set()  # the groups that have a point or a line
        for place, shape in enumerate(labels["shapes"]):
            group = f"shape {place}" if shape.get("group_id") is None else shape["group_id"]
            if shape.get("shape_type") in ("point", "points", "line", "linestrip"):
                marked.add(group)
            else:
                groups.setdefault((class_name(shape["label"]), group), []).append(shape)
        if marked - {group for _, group in groups}:  # no keypoint of an outlined object, so it would be background
            raise BadFile(f"{file}: a point or a line encloses nothing; outline its object, or group it with one")
        outlines = [Outline(i, key[0], json.dumps(groups[key])) for i, key in enumerate(groups)]
        size = (int(labels["imageHeight"]), int(labels["imageWidth"])) if labels.get("imageHeight") else None
        return [Outlined(image, file, size, tuple(outlines))]


# ---- Finding an export


def split_of(file: Path, root: Path) -> str:
    """By the words in its path, as exports name the split in a folder (valid/) or in a file (instances_Validation)."""
    words = set(re.findall("[a-z]+", str(file.relative_to(root)).lower()))
    if "train" in words:
        return "train"
    if words & {"val", "valid", "validation", "eval"}:
        return "val"
    return "test" if "test" in words else "train"


def coco_export(files: list[Path], root: Path, for_eval: bool) -> tuple[list[Outlined], list[Category]]:
    """Classes are matched by name, and keep their ids where they can."""
    files = [file for file in files if root in (file.parent, file.parent.parent)]
    files = [file for file in files if file.stem.startswith("instances")] or files  # COCO's download has other outlines
    val_files = [file for file in files if split_of(file, root) == "val"]
    items = []
    categories: dict[str, Category] = {}
    for file in val_files if for_eval and val_files else files:
        found, listed = read_coco(file, root)
        split = split_of(file, root)
        items += [item._replace(split=split) for item in found]
        for number, name, isthing in listed:
            taken = [category.id for category in categories.values()]
            categories.setdefault(name, Category(max(taken) + 1 if number in taken else number, name, isthing))
    return items, list(categories.values())


def labelme_export(files: list[Path], root: Path, for_eval: bool) -> tuple[list[Outlined], list[Category]]:
    """Each file's image has its stem. It lies beside it, or in images/. Classes are numbered alphabetically."""
    images = {}
    for folder in {file.parent for file in files}:
        beside = list_files(folder) or list_files(child(root, "images") or folder)
        images.update({(folder, stem_of(image)): image for image in beside})
    items = []
    for file in files:
        split = split_of(file.parent, root)
        try:
            if image := images.get((file.parent, stem_of(file))):
                items += [item._replace(split=split) for item in read_labelme(file, image)]
        except UserError as error:
            if for_eval or split == "val":
                raise
            warn_on_rank_0(f"left out: {error}")
    names = {outline.name for item in items for outline in item.outlines} - {VOID_NAME}
    return items, [Category(number, name, 1) for number, name in enumerate(sorted(names), 1)]


def read_export(root: Path, for_eval: bool = False) -> tuple[list[Outlined], list[Category]]:
    """The images and classes of COCO files in `root` or one folder down, or else of labelme's files at any depth.

    `for_eval` opens only COCO's validation files, if any. A test split validates if there is no other.
    """
    files = list_files(root, {".json"}, deep=True)
    items, categories = coco_export(files, root, for_eval)
    if not items:
        items, categories = labelme_export(files, root, for_eval)
    if not any(item.split == "val" for item in items):
        items = [item._replace(split="val") if item.split == "test" else item for item in items]
    if items and not for_eval:
        used = {item.file for item in items if item.split != "test"}
        warn_of_skipped(root, [file for file in files if file not in used], "not among the labels that are used")
    return items, categories


def single_objects(item: Outlined) -> list[Outlined]:
    """The image once for each object, which comes first and is followed by the holes. Crowds and void are none."""
    holes = [outline for outline in item.outlines if outline.name.lower() in BACKGROUND_NAMES]
    objects = [outline for outline in item.outlines if outline not in holes and outline.name != VOID_NAME]
    return [item._replace(outlines=(outline, *holes)) for outline in objects if not outline.crowd]


# ---- Drawing


def part_pixels(part: dict, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The (ys, xs) of an RLE or a shape; some may lie outside the image. pycocotools checks none of its input."""
    from PIL import Image
    from pycocotools import mask as coco

    if "counts" in part:
        is_text = isinstance(part["counts"], str)
        is_torn = is_text and not re.fullmatch("[0-o]*[0-O]", part["counts"])  # it would be read past its end
        if is_torn or part["size"] != [height, width]:
            raise ValueError(f"its RLE is not for an image of {width}x{height}")
        rle = part if is_text else coco.frPyObjects(part, height, width)
        xs, ys = np.nonzero(coco.decode(rle).T)  # runs go down the columns
        area = coco.area(rle)  # if they stop early, the rest of the mask is uninitialised
        return ys[:area], xs[:area]

    points = np.array(part["points"], float).reshape(-1, 2)  # (x, y)
    kind = part.get("shape_type")
    if kind == "mask":  # a PNG whose top left corner is the first point
        patch = Image.open(io.BytesIO(base64.b64decode(part["mask"])))
        ys, xs = np.nonzero(np.asarray(patch.convert("L")))
        return ys + int(points[0, 1]), xs + int(points[0, 0])
    if kind == "circle":  # its centre, and a point on it
        angles = np.linspace(0, 2 * np.pi, 128, endpoint=False)
        unit_circle = np.stack([np.cos(angles), np.sin(angles)], 1)
        points = points[0] + math.dist(points[0], points[1]) * unit_circle
    elif kind == "rectangle" and len(points) == 2:
        (x0, y0), (x1, y1) = points
        points = np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]])
    if len(points) < 3:  # pycocotools would take two for a box
        return np.zeros(0, int), np.zeros(0, int)

    edges = np.diff(points, axis=0, prepend=0, append=0)  # from the origin and back, which bounds the corners too
    if not len(points) + np.abs(edges).max(1).sum() < LONGEST_POLYGON:  # NaN fails too
        raise ValueError(f"a polygon's points and its length in pixels must add up to less than {LONGEST_POLYGON:,}")

    # Only its bounding box is drawn, as a large image may hold thousands.
    inside = points.astype(int).clip(0, [width - 1, height - 1])
    left, top = inside.min(0)
    box_width, box_height = np.ptp(inside, axis=0) + 1
    (rle,) = coco.frPyObjects([(points - [left, top]).ravel()], box_height, box_width)
    ys, xs = np.nonzero(coco.decode(rle))
    return ys + top, xs + left


def covered_pixels(outline: Outline, height: int, width: int) -> np.ndarray:
    """Indices into the flattened image. A part that lies wholly within larger ones is a hole."""
    parts = []
    for part in json.loads(outline.parts):
        ys, xs = part_pixels(part, height, width)
        is_inside = (ys >= 0) & (ys < height) & (xs >= 0) & (xs < width)
        parts.append((ys * width + xs)[is_inside])
    pixels, *smaller = sorted(parts, key=len, reverse=True)
    for part in smaller:
        is_covered = np.isin(part, pixels)
        is_hole = is_covered.all() and len(part) < len(pixels)
        pixels = pixels[~np.isin(pixels, part)] if is_hole else np.append(pixels, part[~is_covered])
    return pixels


def draw_outlines(item: Outlined, size: tuple, stuff: Collection[str] = ()) -> np.ndarray:
    """int32 [H, W]: the outline on top, counted from 1. Small lies on large, but `stuff` classes cover only stuff.

    So an outline of the background makes a hole. `size` is the image's real (height, width).
    """
    if item.size not in (None, size):
        advice = "; if the tool ignored its EXIF turn, remove that" if item.size == size[::-1] else ""
        raise BadFile(f"{item.image}: its height and width are {size}, but {item.size} in {item.file}{advice}")
    with refusing(f"{item.file}: an outline in {item.image.name} cannot be drawn"):
        drawn = [covered_pixels(outline, *size) for outline in item.outlines]
    is_solid = np.array([False] + [outline.name not in stuff for outline in item.outlines])
    is_hole = np.array([False] + [outline.name.lower() in BACKGROUND_NAMES for outline in item.outlines])
    top = np.zeros(math.prod(size), np.int32)
    largest_first = sorted(enumerate(drawn, 1), key=lambda entry: -len(entry[1]))
    for number, pixels in largest_first:
        if not is_solid[number]:
            pixels = pixels[(is_hole | ~is_solid)[top[pixels]]]
        top[pixels] = number
    return top.reshape(size)
