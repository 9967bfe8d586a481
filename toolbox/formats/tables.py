"""Tables as people and spreadsheets write them: a list of classes, and a curve's points."""

import csv
import re
import unicodedata
from pathlib import Path

import numpy as np

from configurator import BOOLEANS, UserError, read_text
from toolbox.formats.files import BadFile
from toolbox.formats.labels import Category

UNITS_PER_METRE = {"m": 1, "cm": 100, "mm": 1000, "um": 1e6, "inch": 1 / 0.0254}
UNIT_WORDS = {  # as a table's header may spell them
    "m": r"(?:^|[xyz] |in |units? )m$|met(?:er|re)s?",  # a title may hold a stray M
    "cm": r"[xyz]?cm|centimet(?:er|re)s?",
    "mm": r"[xyz]?mm|millimet(?:er|re)s?",
    "um": r"[uµμ]m|microns?|micromet(?:er|re)s?",
    "inch": r"in$|inch|inches",
}


def read_rows(path: Path, text: str) -> dict[int, list[str]]:
    """The cells of each line that is not blank, by its number."""
    numbered = enumerate(text.split("\n"), 1)
    lines = {number: line.strip(" ") for number, line in numbered if line.strip(',;\t "')}
    rows = [line for line in lines.values() if not line.startswith("# ")]
    if not rows:
        raise BadFile(f"{path}, line 1: the file is empty")
    sniffer = csv.Sniffer()
    sniffer.preferred = [";", "\t", ",", " "]  # a comma may be a decimal point
    try:
        delimiter = sniffer.sniff(rows[-1].strip(), ";\t, ").delimiter  # the last row, as a title has other marks
        cells = [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in lines.values()]
    except csv.Error as error:
        raise BadFile(f"{path}, line {max(lines)}: expected a row of a table ({error})") from error
    return {number: [cell.strip(", \t\xa0") for cell in row] for number, row in zip(lines, cells)}


def is_comment(cells: list[str]) -> bool:
    return bool(re.match("#( |$)", cells[0]))  # and not a spreadsheet's #DIV/0!


def class_name(typed: str) -> str:
    """One spelling for names that look the same, whatever their spaces and the form of their accents."""
    return " ".join(unicodedata.normalize("NFC", typed).split())


def find_columns(header: list[str], *headings: str) -> list[int]:
    """Those whose letters match a heading, in the headings' order."""
    names = [re.sub("[^a-z]", "", cell.lower()) for cell in header]
    return [i for heading in headings for i, name in enumerate(names) if re.fullmatch(heading, name)]


def read_class_list(path: Path) -> list[Category]:
    """From lines such as `1, nucleus, thing`. A header may order the columns, and may have `isthing` for the last."""
    header: list[str] = []
    classes: dict[int, Category] = {}
    for number, cells in read_rows(path, read_text(path)).items():
        ids = find_columns(header or cells, "id", ".*id", "value", "index|number|no|")
        names = find_columns(header or cells, "name", ".*name", "class|label|category")
        kinds = [cell for cell in cells if cell.lower() in ("thing", "stuff")]
        has_begun = header or classes or cells[0][:1].isdecimal()
        if not has_begun and ids and names:
            header = cells
            continue
        if is_comment(cells) or not (has_begun or kinds):  # a comment, or a title
            continue
        if max(ids + names, default=0) < len(cells) <= len(header):
            flags = [cell.lower() for i, cell in enumerate(cells) if i in find_columns(header, "isthing")]
            kinds += ["thing" if BOOLEANS[flag] else "stuff" for flag in flags if flag in BOOLEANS]
            cells = [cells[ids[0]], cells[names[0]], *kinds[-1:]]
        line = class_name(" ".join(cells))  # as a name may hold spaces where they also part the cells
        row = re.match(r"(\d+)(?:\.0+)? (.+) (thing|stuff)\b", line, re.IGNORECASE)
        if not row or int(row[1]) in classes:
            raise UserError(f"{path}, line {number}: expected an id of its own, a name, and thing or stuff")
        key, name, kind = row.groups()
        classes[int(key)] = Category(int(key), name, int(kind.lower() == "thing"))
    if not classes:
        raise UserError(f"{path}: must give each class an id, in lines such as: 1, nucleus, thing")
    return list(classes.values())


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
    words = " ".join(re.findall(r"[^\W\d_]+", heading))
    return {unit for unit, spelling in UNIT_WORDS.items() if re.search(rf"\b(?:{spelling})\b", words)}


def axis_columns(header: list[str], place: str) -> list[int]:
    """Three columns whose names differ only in x, y and z, as do pos_x, pos_y and pos_z; none in a title."""
    names = [re.sub(r"[(\[].*|[\W_]", "", cell) for cell in header]  # without brackets and marks
    found = {}
    for name in names:
        for x in re.finditer("x", name):
            siblings = [name[: x.start()] + axis + name[x.end() :] for axis in "xyz"]
            if set(siblings) <= set(names):
                found[name] = [names.index(sibling) for sibling in siblings]
    choices = [name for name in found if re.fullmatch(r"(p|pos|position|point)?x([cm]?m)?", name)] or list(found)
    if len(choices) > 1:
        raise BadFile(f"{place}: both {choices[0]!r} and {choices[1]!r} could be x; name the right columns x, y, z")
    if not choices and sum(bool(re.search(r"(^|[^a-z]|pos)[xyz]($|[^a-z])", cell)) for cell in header) > 1:
        raise BadFile(f"{place}: the header does not name all of x, y and z alike")

    columns = found[choices[0]] if choices else []
    for heading in (header[column] for column in columns):
        if re.search(r"[(\[]|[\W_](ft|feet|px|pixels?|nm|dm)$", heading) and not stated_units(heading):
            raise BadFile(f"{place}: {heading!r} is in no known unit; use m, cm or mm")
    return columns


def check_unnamed_columns(path: Path, curve: np.ndarray, width: int) -> None:
    """With no names to go by, refuse a table whose first three columns look like something other than x, y and z."""
    advice = "write one point a row, under a header that names x, y, z"
    starts_down_a_column = curve[0].any() and not curve[:, 0].any()
    if len(curve) == 3 and (width > 3 or starts_down_a_column):
        raise BadFile(f"{path}, line 1: x, y and z seem to run along rows; {advice}")
    steps = np.diff(curve[:, 0])
    rises_evenly = steps[0] > 0 and np.allclose(steps, steps[0], rtol=0.01, atol=0)
    if width > 3 and rises_evenly:
        raise BadFile(f"{path}, line 1: the first column looks like a row number or a time; {advice}")


def read_table(path: Path, text: str) -> tuple[np.ndarray, str]:
    """A table's columns named x, y and z, or else its first three; and the unit that it states, or ""."""
    text = text.lower().replace("\N{MINUS SIGN}", "-")
    text = re.sub(r" (?=[(\[])", "", text)  # "x (cm)" is one cell, also between spaces
    columns: list[int] = []
    width = 0  # of the header that names them, or else of the first point's row
    units: set[str] = set()
    points: list[list[float]] = []
    for number, cells in read_rows(path, text).items():
        place = f"{path}, line {number}"
        has_numbers = sum(bool(re.match(r"-?[.\d]|\+", cell)) for cell in cells) > 1
        if not points and (is_comment(cells) or not has_numbers):
            cells = cells[1:] if cells[0] == "#" else cells  # NumPy's header is a comment
            if named := axis_columns(cells, place):
                columns = named
                width = len(cells)
            if columns and len(cells) > max(columns):  # the header, or a row of units below it
                cells = [cells[column] for column in columns]
            units.update(*map(stated_units, cells))
        elif not is_comment(cells):
            is_numbered = cells[0] == str(len(points) + 1)
            if columns and is_numbered and any(cells[width:]):
                cells = cells[1:]  # R writes row numbers, and no name above them
            width = width or len(cells)
            units.update(UNITS_PER_METRE.keys() & cells)  # a column of units
            try:
                point = [float(cells[column].replace(",", ".")) for column in columns or range(3)]
            except (ValueError, IndexError) as error:
                raise BadFile(f"{place}: expected a point x, y, z ({error})") from error
            if any(cells[width:]):
                raise BadFile(f"{place}: has more cells than the table has columns, as decimal commas cause")
            if not np.abs(point).max() < 1e9:  # trackers write values such as -3.7e28
                raise BadFile(f"{place}: {point} is no measurement; was a marker lost?")
            points.append(point)

    if len(units) > 1:
        raise BadFile(f"{path}, line 1: it names several units ({', '.join(sorted(units))}); use one")
    curve = np.array(points).reshape(-1, 3)
    is_long = len(curve) > 5  # of few points, the last may be the others' sum by chance
    tolerance = 1e-3 * np.abs(curve).max(initial=0)
    if is_long and np.allclose(curve[-1], curve[:-1].sum(0), atol=tolerance):
        raise BadFile(f"{place}: a row of totals is no point")
    if len(curve) > 2 and not columns:
        check_unnamed_columns(path, curve, width)
    return curve, units.pop() if units else ""
