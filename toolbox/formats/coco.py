"""Writing segments: COCO's panoptic format, instance images, overlays and a table."""

import collections
import csv
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from toolbox.formats.files import write_json, write_text
from toolbox.formats.images import write_image
from toolbox.formats.labels import Category, Panoptic, thing_flags
from toolbox.messages import say, warn_once

SEGMENT_COLUMNS = "image,segment,instance,class,area,centre_x,centre_y,left,top,width,height,confidence"


def panoptic_outputs(folder: Path, stem: str) -> dict[str, Path]:
    return {
        "panoptic": folder / "panoptic" / f"{stem}.png",
        "instances": folder / "instances" / f"{stem}.png",
        "overlay": folder / "overlay" / f"{stem}.jpg",
    }


def panoptic_summaries(folder: Path) -> list[Path]:
    return [folder / "panoptic.json", folder / "segments.csv"]


def paint_segments(image: np.ndarray, label: Panoptic) -> np.ndarray:
    """A colour for each class over the image, and white lines between segments."""
    colours = (label.classes[:, None] + 1) * [97, 173, 53] % 256  # odd steps, so that no two classes share one
    picture = image // 2 + (colours // 2).astype(np.uint8)[label.ids]
    differs_from_above = label.ids[1:, 1:] != label.ids[:-1, 1:]
    differs_from_left = label.ids[1:, 1:] != label.ids[1:, :-1]
    picture[1:, 1:][differs_from_above | differs_from_left] = 255
    return picture


def describe_segments(label: Panoptic, categories: Sequence[Category], confidences: np.ndarray) -> list[dict]:
    """COCO's segments_info, with each one's centre (x, y), score, and number among the things (0 for stuff)."""
    from scipy.ndimage import find_objects

    segments = []
    things = 0
    for number, box in enumerate(find_objects(label.ids), 1):
        if box is None:  # it has become void
            continue
        rows, columns = box
        inside = label.ids[box] == number
        area = int(inside.sum())
        x = inside.sum(0) @ np.r_[columns] / area  # regionprops would list each pixel of a large background
        y = inside.sum(1) @ np.r_[rows] / area
        category = categories[label.classes[number]]
        things += category.isthing
        segment = {"id": number, "category_id": category.id, "iscrowd": 0, "area": area}
        segment["bbox"] = [columns.start, rows.start, inside.shape[1], inside.shape[0]]
        segment["centre"] = [round(float(x), 2), round(float(y), 2)]
        segment["instance"] = things if category.isthing else 0
        segment["score"] = round(float(confidences[number]), 4)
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


def write_panoptic(folder: Path, stem: str, image: np.ndarray, label: Panoptic, instances: np.ndarray) -> dict:
    """Write the id PNG, the instance PNG and the overlay. Returns their names in the COCO panoptic JSON."""
    paths = panoptic_outputs(folder, stem)
    write_image(paths["panoptic"], as_colours(label.ids))
    write_image(paths["overlay"], paint_segments(image, label))
    if instances.max() < 2**16:
        write_image(paths["instances"], instances.astype(np.uint16))
    else:
        warn_once(f"{paths['instances']}: too many objects for 16 bits, so each number is R + 256 G + 65536 B")
        write_image(paths["instances"], as_colours(instances))
    image_id = int(stem) if stem.isdecimal() else stem.removesuffix("_leftImg8bit")  # as COCO and Cityscapes have it
    return {"image_id": image_id, "file_name": f"{stem}.png"}


def as_cell(text: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def write_panoptic_summaries(folder: Path, categories: Sequence[Category], results: list[dict]) -> None:
    """Write panoptic.json and segments.csv, and print the counts. A result has "image" and "segments_info" too."""
    ids = [result["image_id"] for result in results]
    if len(set(ids)) < len(ids):
        say("some names give the same id, as 01 and 1 do; panoptic.json has the stems as ids")
        ids = [result["file_name"].removesuffix(".png") for result in results]
    names = {category.id: category.name for category in categories}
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
    listed = [category._asdict() for category in categories]
    write_json(json_path, {"images": images, "annotations": annotations, "categories": listed})
    write_text(csv_path, table.getvalue())
    if thing_flags(categories).any():
        say_counts(counts)


def say_counts(counts: dict[str, collections.Counter]) -> None:
    """The objects of each class: in each image if there are few, and in all."""
    total = sum(counts.values(), collections.Counter[str]())
    lines = counts if len(counts) <= 20 else {}
    for name, counter in (lines | {f"in all {len(counts)} image(s)": total}).items():
        found = ", ".join(f"{count} {kind}" for kind, count in counter.most_common())
        say(f"{name}: {found or 'no objects'}")
