"""Label files: telling them from photos, and reading a list of classes."""

import collections
import csv
import re
import unicodedata
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from configurator import BOOLEANS, UserError, read_text
from toolbox.files import BadFile, by_stem, child, list_files, stem_of, warn_of_skipped
from toolbox.images import read_planes
from toolbox.messages import warn_on_rank_0
from toolbox.segments import Category

BACKGROUND_NAMES = ("background", "_background_", "__background__")
MASK_ENDING = re.compile(r"(_cp)?_masks?$")  # of a mask's stem, after its image's
_CELLPOSE_ENDING = re.compile(r"_(cp_output|cellprob|flows|dP)$")  # of what Cellpose makes beside its masks
LABEL_WORD = re.compile(  # in a path in lower case
    r"(?<![a-z])(label|annot|segmentation|instance|panoptic|ground.?truth"
    r"|(mask|matte|alpha|trimap|seg|class|classe|gt|gtfine|gtcoarse)s?(?![a-z]))"
)
_ID_HEADINGS = ("id", ".*id", "value", "index|number|no|")  # of a class list's columns, the likeliest first
_NAME_HEADINGS = ("name", ".*name", "class|label|category")
_CLASS_LINES = (  # id, name and kind: with any further columns, or else parted by no more than spaces
    r'(\d+)(?:\.0+)?[",;\s]+([^",;\s].*?)["\s]*[,;\t][",;\s]*(thing|stuff)(?:["\s]*[,;\t].*)?',
    r'(\d+)(?:\.0+)?[",;\s]+([^",;\s].*?)[",;\s]+(thing|stuff)',
)


# ---- Photos and labels


def is_mask(stem: str) -> bool:
    """Cellpose keeps masks, and pictures made from them, beside the images."""
    return bool(MASK_ENDING.search(stem) or _CELLPOSE_ENDING.search(stem))


def cellpose_pictures(paths: Collection[Path]) -> list[Path]:
    """Those that Cellpose made from another of them, such as a_flows.tif from a.tif. Its masks are not among them."""
    stems = {path.stem for path in paths}
    made = [path for path in paths if _CELLPOSE_ENDING.search(path.stem)]
    return [path for path in made if _CELLPOSE_ENDING.sub("", path.stem) in stems]


def pair_masks(folder: Path) -> dict[Path, Path | None]:
    """Each image's mask, in masks/ or instances/ or as <stem>_masks beside it. Empty if no image has one."""
    files = by_stem(list_files(child(folder, "images") or folder))
    images = {stem: path for stem, path in files.items() if not is_mask(stem)}
    masks = {stem: path for stem, path in files.items() if MASK_ENDING.search(stem)}
    if mask_folder := child(folder, "masks", "instances"):
        masks = by_stem(list_files(mask_folder))
    masks = {MASK_ENDING.sub("", stem): masks[stem] for stem in sorted(masks, key=len, reverse=True)}  # _cp_ loses
    pairs = {image: masks.get(stem) or masks.get(stem.removesuffix("_img")) for stem, image in images.items()}
    used = set(pairs.values()) - {None}
    if used and (strays := [mask.name for mask in masks.values() if mask not in used]):
        warn_on_rank_0(f"{folder}: {len(strays)} mask(s) have no image of the same stem, such as {strays[0]}")
    return pairs if used else {}


def _is_flat(path: Path) -> bool:
    """Whether a picture is made of even areas in few colours, as no photo is."""
    try:
        planes = read_planes(path)
    except BadFile:
        return False  # it is named when it is read
    rows = np.atleast_3d(planes.pixels if planes.alpha is None or not np.ptp(planes.alpha) else planes.alpha)[::8]
    is_even = (rows[:, 1:] == rows[:, :-1]).all(2)
    colours = np.unique(rows[:, ::8].reshape(-1, rows.shape[2]), axis=0)
    return is_even.sum() > 0.75 * is_even.size and (rows.shape[2] == 1 or len(colours) <= 256)


def without_labels(paths: list[Path], root: Path) -> list[Path]:
    """Leaves out pictures whose path below `root` has a word such as "mask", if they also look like labels."""
    start = len(root.parts)
    labels = {path for path in paths if "Visualization" in path.parent.name}  # labelme's, painted over the photos
    labels.update(cellpose_pictures(paths))
    suspects = collections.defaultdict(list)  # those of one folder, suffix and word are judged by the first
    for path in paths:
        if words := LABEL_WORD.findall("/".join(path.parts[start:]).lower()):
            suspects[path.parent, path.suffix, words[-1]].append(path)
    for alike in suspects.values():
        labels.update(alike if _is_flat(alike[0]) else [])
    warn_of_skipped(root, list(labels), "masks or label pictures, which this layout does not use")
    return [path for path in paths if path not in labels]


def list_photos(root: Path) -> list[Path]:
    """The pictures in `root` and below it, but for masks, label pictures and the previews of runs."""
    return without_labels(list_files(root, deep=True), root)


def unread_labels(root: Path) -> str:
    """For a folder in no known layout: which labels it seems to hold, and what to do. Empty if there are none."""
    files = list_files(root, {".txt", ".xml", ".json", ".npy"}, deep=True)
    stems = {stem_of(path) for path in list_files(root, deep=True)} if files else set()
    suffixes = {path.suffix.lower() for path in files if stem_of(path).removesuffix("_seg") in stems}
    convert = "in your labelling tool, export as COCO, with polygons or masks"
    if ".xml" in suffixes or child(root, "SegmentationObject", "SegmentationClass"):
        return f"Pascal VOC's labels are not read; {convert}"
    if ".txt" in suffixes:
        return f"YOLO's labels (<stem>.txt) are not read; {convert}"
    if ".npy" in suffixes:
        return "Cellpose's _seg.npy files are not read; save the masks as <stem>_masks.png"
    if others := [path for path in files if path.suffix.lower() in (".json", ".xml")]:
        name = others[0].relative_to(root)
        return f"{name} is neither a COCO file of outlines nor labelme's <stem>.json beside its image, and is not read"
    return ""


def nearest_layout_lacks(root: Path) -> str:
    """What to add to a folder in which no labelled scene is found."""
    if child(root, "masks", "instances"):
        return "instance masks need images of the same stems in images/"
    if child(root, "classes"):
        return "class maps need their images in images/"
    if child(root, "gtFine"):
        return "Cityscapes needs leftImg8bit/ beside gtFine/"
    if not list_files(root, deep=True):
        return "there are no images"
    advice = "add masks/<stem>.png, <stem>_masks.png, or a COCO or labelme export"
    return unread_labels(root) or f"the images have no labels: {advice}"


# ---- Classes


def class_name(typed: str) -> str:
    """One spelling for names that look the same, whatever their spaces and the form of their accents."""
    return " ".join(unicodedata.normalize("NFC", typed).split())


def _column(header: list[str], headings: Iterable[str]) -> int | None:
    names = [re.sub("[^a-z]", "", cell.lower()) for cell in header]
    return next((i for heading in headings for i, name in enumerate(names) if re.fullmatch(heading, name)), None)


def _in_usual_order(lines: list[str]) -> list[str]:
    """A class list's lines as id, name and kind, if its first line says which columns those are."""
    delimiter = next((mark for mark in "\t;," if mark in lines[0]), " ")
    header, *rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    number = _column(header, _ID_HEADINGS)
    name = _column(header, _NAME_HEADINGS)
    flag = _column(header, ["isthing"])
    if number is None or name is None or (number, name, flag, delimiter) == (0, 1, None, " "):
        return lines
    ordered = []
    for row in rows:
        cells = {i: cell.strip() for i, cell in enumerate(row)}
        kinds = [cell for i, cell in cells.items() if i != name and cell.lower() in ("thing", "stuff")]
        if not kinds and (value := cells.get(-1 if flag is None else flag, "").lower()) in BOOLEANS:
            kinds = ["thing" if BOOLEANS[value] else "stuff"]
        fits = kinds and re.match(r"\d", cells.get(number, ""))
        ordered.append(f"{cells[number]}, {cells.get(name, '')}, {kinds[0]}" if fits else delimiter.join(row))
    return ordered


def read_class_list(path: Path) -> list[Category]:
    """classes.txt: lines such as `1, nucleus, thing`. It may have more columns, and a header that orders them."""
    if not path.is_file():
        raise UserError(f"{path}: is missing; write one line for each class, such as: 1, nucleus, thing")
    lines = [line for line in read_text(path).split("\n") if line.strip(',;"\t ') and not line.strip().startswith("# ")]
    while lines and not re.search(r"(?i)^\W*\d|\b(thing|stuff)\W*$", lines[0]) and _in_usual_order(lines) is lines:
        del lines[0]  # a title, or a header that changes nothing
    categories: list[Category] = []
    for line in _in_usual_order(lines) if lines else []:
        matches = (re.fullmatch(pattern, line.strip(',;"\t '), re.IGNORECASE) for pattern in _CLASS_LINES)
        found = next(filter(None, matches), None)
        if not found or any(int(found[1]) == category.id for category in categories):
            raise UserError(f"{path}: expected a new id, a name, and thing or stuff, not {line!r}")
        categories.append(Category(int(found[1]), class_name(found[2]), int(found[3].lower() == "thing")))
    if not categories:
        raise UserError(f"{path}: names no class; write lines such as: 1, nucleus, thing")
    return categories


def with_background(categories: list[Category]) -> list[Category]:
    """With a class for what no object covers, unless one is named so."""
    if any(category.name.lower() in BACKGROUND_NAMES for category in categories):
        return [c._replace(isthing=0) if c.name.lower() in BACKGROUND_NAMES else c for c in categories]
    ids = [category.id for category in categories]
    return [*categories, Category(max(ids) + 1 if 0 in ids else 0, "background", 0)]
