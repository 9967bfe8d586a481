"""Tables as people and spreadsheets write them: a list of classes, and a curve's points."""

import csv
import itertools
import re
import unicodedata
from pathlib import Path

import numpy as np

from configurator import BOOLEANS, UserError, read_text
from toolbox.formats.files import BadFile

Row = tuple[int, list[str]]  # a line's number, and its cells


def read_rows(text: str) -> tuple[list[Row], list[Row], str]:
    """The rows that are not blank, the `# comments`, and the delimiter."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip(',;\t "')]
    plain_lines = [line for _, line in lines if not line.startswith("# ")]
    # The last line decides, as a title may have other marks. csv.Sniffer fails on titles and on decimal commas.
    last = plain_lines[-1].strip() if plain_lines else ""
    delimiter = next((mark for mark in ";\t," if mark in last), " ")
    rows: list[Row] = []
    comments: list[Row] = []
    for number, line in lines:
        content = line.removeprefix("# ")
        if delimiter == " ":
            cells = re.split(r"\s+(?![(\[\s])", content.strip())  # "x (cm)" is one cell
        else:
            cells = next(csv.reader([content], delimiter=delimiter, skipinitialspace=True), [])
        kept = rows if content == line else comments
        kept.append((number, [cell.strip().rstrip(",").strip('"') for cell in cells]))
    return rows, comments, delimiter


# ---- Classes

IS_THING = BOOLEANS | {"thing": True, "stuff": False}
ID_HEADINGS = ("id", ".*id", "value", "index|number|no|")  # the likeliest first
NAME_HEADINGS = ("name", ".*name", "class|label|category")


def class_name(typed: str) -> str:
    """One spelling for names that look the same, whatever their spaces and the form of their accents."""
    return " ".join(unicodedata.normalize("NFC", typed).split())


def _columns(header: list[str], *headings: str) -> list[int]:
    """Those that match a heading, in the headings' order."""
    names = [re.sub("[^a-z]", "", cell.lower()) for cell in header]
    return [i for heading in headings for i, name in enumerate(names) if re.fullmatch(heading, name)]


def _kinds(cells: list[str]) -> list[int]:
    return [i for i, cell in enumerate(cells) if cell.lower() in ("thing", "stuff")]


def _read_class(cells: list[str], header: list[str], delimiter: str) -> tuple[int, str, int]:
    if header:
        id_column = _columns(header, *ID_HEADINGS)[0]
        name_column = _columns(header, *NAME_HEADINGS)[0]
    else:
        cells = list(filter(None, cells))  # a spreadsheet's empty columns
        id_column = 0
        name_column = 1
    kind_column = max(set(_kinds(cells)) - {name_column} or _columns(header, "isthing"))
    name = cells[name_column]
    if name_column == 1 and (not header or delimiter == " "):  # the name may hold the delimiter
        name = f"{delimiter} ".join(cells[1:kind_column])
    number = re.sub(r"\.0+$", "", cells[id_column])
    if not name or not number.isdecimal():
        raise ValueError
    return int(number), class_name(name), int(IS_THING[cells[kind_column].lower()])


def read_class_list(path: Path) -> list[tuple[int, str, int]]:
    """Each class's (id, name, isthing), from lines such as `1, nucleus, thing`. A header may order the columns."""
    rows, _, delimiter = read_rows(read_text(path) if path.is_file() else "")
    header: list[str] = []
    classes: list[tuple[int, str, int]] = []
    for number, cells in rows:
        has_begun = header or classes or cells[0][:1].isdecimal()
        if not has_begun and _columns(cells, *ID_HEADINGS) and _columns(cells, *NAME_HEADINGS):
            header = cells
        elif has_begun or _kinds(cells):  # or else it is a title
            try:
                classes.append(_read_class(cells, header, delimiter))
            except (ValueError, LookupError) as error:
                raise UserError(f"{path}, line {number}: expected an id, a name, and thing or stuff") from error
    if not classes or len({row[0] for row in classes}) < len(classes):
        raise UserError(f"{path}: must list each class under an id of its own, in lines such as: 1, nucleus, thing")
    return classes


# ---- Curves

UNITS_PER_METRE = {"m": 1, "cm": 100, "mm": 1000, "um": 1e6, "inch": 1 / 0.0254}
FARTHEST = 1e9  # in any unit; trackers write values such as -3.7e28 for a marker that they have lost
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


def read_header(path: Path, rows: list[Row]) -> tuple[list[int] | None, int, str]:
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


def _is_heading(row: Row) -> bool:
    _, cells = row
    return sum(bool(re.match(r"[-+.,\d]", cell)) for cell in cells) < 2


def read_table(path: Path, text: str) -> tuple[np.ndarray, str]:
    """A table's columns named x, y and z, or else its first three; and the unit that it states, or ""."""
    rows, comments, delimiter = read_rows(text.lower().replace("\N{MINUS SIGN}", "-"))
    above = list(itertools.takewhile(_is_heading, rows))
    rows = rows[len(above) :]
    if not rows:
        return np.zeros((0, 3)), ""
    first_line, first_cells = rows[0]
    above += [comment for comment in comments if comment[0] < first_line]  # where NumPy writes a header
    columns, width, unit = read_header(path, sorted(above))
    is_numbered = [cells[0] for _, cells in rows[:2]] == ["1", "2"]
    if columns and is_numbered and len(first_cells) == width + 1:
        rows = [(number, cells[1:]) for number, cells in rows]  # R writes row numbers, and no name above them
    width = width or len(first_cells)
    unit = unit or next((cell for cell in first_cells if cell in UNITS_PER_METRE), "")  # a column of units

    points = []
    for number, cells in rows:
        try:
            point = [float(cells[column].replace(",", ".")) for column in columns or range(3)]
            is_shifted = delimiter in (",", " ") and any(cells[width:])  # by decimal commas, or a column with no name
            if is_shifted or not np.abs(point).max() < FARTHEST:
                raise ValueError
        except (ValueError, IndexError) as error:
            line = delimiter.join(cells)
            raise BadFile(f"{path}, line {number}: expected a point x, y, z, not {line[:60]!r}") from error
        points.append(point)
    if not columns:
        check_unnamed_columns(path, np.array(points), sum(map(bool, first_cells)))
    return np.array(points), unit
