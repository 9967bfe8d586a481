"""Reading an image's segments from each kind of label file."""

import contextlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from configurator import UserError
from toolbox.cache import stored
from toolbox.files import BadFile, file_version, read_json
from toolbox.images import LABELS_BELOW, check_sizes, read_ids, read_mask
from toolbox.labels import BACKGROUND_NAMES, class_name
from toolbox.messages import say, some, warn_of_kind
from toolbox.outlines import VOID_NAME, Outlined, coco_index, open_index, outline_pixels, pack, read_outlines, span
from toolbox.segments import Category, Panoptic, components, from_maps, thing_flags

# ---- Label pictures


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


def _warn_if_classes(path: Path, instances: np.ndarray) -> None:
    """In a map of classes, unlike one of instances, a few values each cover several separate parts."""
    is_object = instances > 0
    values = len(np.unique(instances[is_object]))
    if 0 < values <= LABELS_BELOW:
        areas = np.bincount(components(instances)[is_object])
        if (areas > areas.max() / 10).sum() >= 2 * values:  # specks aside
            advice = "if they are classes, put the maps in classes/ and instance or binary masks in instances/"
            warn_of_kind(path, f"a few values each cover several separate parts, which count as one object; {advice}")


def read_mask_label(path: Path, is_thing: np.ndarray) -> Panoptic:
    """Objects are of the first thing class, and the rest is the first stuff class."""
    if is_thing.sum() != 1 or is_thing.all():
        raise BadFile(
            f"{path}: instance masks alone need one thing class and a stuff class; add class maps in classes/"
        )
    instances = read_instances(path)
    _warn_if_classes(path, instances)
    classes = np.where(instances > 0, is_thing.argmax(), is_thing.argmin())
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


# ---- Cityscapes and KITTI-360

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


def street_classes(table: str) -> list[tuple[str, list[int]]]:
    """Each class's name and label ids."""
    classes = []
    for entry in table.split(","):
        name, *ids = entry.split()
        classes.append((name, [int(number) for number in ids]))
    return classes


def read_street_label(path: Path, table: str, index: dict[int, int], is_thing: np.ndarray) -> Panoptic:
    """A value is a label id, or 1000 times that plus an instance's number."""
    values = read_ids(path)
    known = dict.fromkeys(range(-1, 45 if table == KITTI_360 else 34), -1)  # the data set's other labels are void
    for _, label_ids in street_classes(table):
        known |= dict.fromkeys(label_ids, index.get(label_ids[0], -1))
    classes = look_up(np.where(values < 1000, values, values // 1000), known, path)
    has_instance = values % 1000 > 0 if table == KITTI_360 else values >= 1000  # Cityscapes counts from 0
    return from_maps(classes, np.where(has_instance, values, 0), is_thing)


# ---- COCO's panoptic format


class Entry(NamedTuple):
    """Where an image's segments are listed."""

    file: Path  # a COCO panoptic JSON
    row: int  # in its annotations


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
    return open_index(index_panoptic_file, path, file_version(path))


def read_segment_list(entry: Entry) -> tuple[int | str | None, list]:
    """The image's id, and the (id, category id, iscrowd) of each of its segments."""
    _, records, ends, _ = panoptic_index(entry.file)
    return json.loads(records[span(ends, entry.row)].tobytes())


def read_coco_panoptic(path: Path, segments: Sequence, index: dict[int, int]) -> Panoptic:
    segment_ids, category_ids, crowd = np.array(segments, np.int64).reshape(-1, 3).T
    numbers = {0: 0} | {segment: i + 1 for i, segment in enumerate(segment_ids)}
    ids = look_up(read_ids(path), numbers, path)
    classes = look_up(category_ids, index, path)
    return Panoptic(ids, np.append(-1, classes), np.append(False, crowd > 0))


# ---- Outlines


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
    for number, name in enumerate(sorted(names - {VOID_NAME}), 1):
        categories[name] = Category(number, name, 1)
    if not categories:
        raise UserError(f"{items[0].file.parent}: its labels outline no object; draw polygons or masks")
    return list(categories.values())


def read_outlined_label(item: Outlined, size: tuple[int, int], categories: Sequence[Category]) -> Panoptic:
    """Things lie on stuff, and small ones on large ones. What no outline covers is background."""
    index = {class_name(category.name): i for i, category in enumerate(categories)} | {VOID_NAME: -1}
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


# ---- What a set of labels holds


class Census(NamedTuple):
    shares: np.ndarray  # [classes + 1] of the pixels; the last is void
    objects: np.ndarray  # [classes]
    diameter: float  # pixels across the median object, as a disc; 0 if there is none
    size: tuple[float, float]  # the median height and width of an image


def sum_up_labels(measured: Sequence[tuple], categories: Sequence[Category]) -> Census:
    """From each image's size, and the class, area and crowd flag of each of its segments."""
    sizes, classes, areas, crowd = (np.concatenate(column) for column in zip(*measured))
    pixels = np.bincount(classes % (len(categories) + 1), areas, len(categories) + 1)  # void, -1, comes last
    is_object = thing_flags(categories)[classes] & (classes >= 0) & ~crowd & (areas > 0)
    objects = np.bincount(classes[is_object], minlength=len(categories))
    diameter = 2 * math.sqrt(np.median(areas[is_object]) / math.pi) if is_object.any() else 0.0
    height, width = np.median(sizes.reshape(-1, 2), axis=0).tolist()
    return Census(pixels / pixels.sum(), objects, diameter, (height, width))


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
