"""A curve's points from a CSV or a sensor's record."""

import csv
import itertools
import re
from pathlib import Path

import numpy as np

from toolbox.files import BadFile
from toolbox.messages import warn_once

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
    is_numbered = [cells[0] for _, cells in rows[:2]] == ["1", "2"]
    if columns and is_numbered and len(rows[0][1]) == width + 1:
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
