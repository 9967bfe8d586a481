from pathlib import Path

import numpy as np
import pytest
from helpers import shared
from tiny_data import save, scene

import data
from toolbox.formats.files import BadFile
from toolbox.formats.images import read_image


def label(text, encoding="utf-8"):
    Path("a.csv").write_bytes(text.encode(encoding))
    return data.read_curve_and_unit(data.RobotFrame("a", "a", Path("a.png"), Path("a.csv")))[0]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("0,0,0\n0.3,0,0.4\n1.5,0,2\n", "utf-8"),
        ("x,y,z\r\n0,0,0,\r\n\r\n1.5,0,2,\r\n,,\r\n", "utf-8-sig"),
        ("Robot 1;;\r\nX (mm);Y (mm);Z (mm)\r\n0,0;0;0\r\n1,5;0,0;2\r\n", "cp1252"),
        ("n\tz\ty\tx\n0\t0\t0\t0\n1\t2\t0\t1.5\n", "utf-16"),
        ('"0","0","0"\n"1,5","0","2"', "utf-8"),
        ("0 0 0\n1.5  0 2e0\n", "utf-8"),
    ],
)
def test_a_csv_as_people_save_it(text, encoding):
    assert label(text, encoding) == pytest.approx(np.linspace([0, 0, 0], [1.5, 0, 2], 51))


@pytest.mark.parametrize("line", ["1,2", "1,two,3", "1,nan,3", "1,,3", "1,5,0,0,2,5"])
def test_a_malformed_label_is_named_with_its_line(line):
    with pytest.raises(BadFile, match="a.csv, line 3"):
        label(f"x,y,z\n0,0,0\n{line}\n4,4,4\n5,5,5\n")


POINTS = [(0, 0, 0), (1.25, -0.5, 50.5), (5.5, -2.25, 100.75), (12.5, -5.5, 150.25), (22.75, -9.5, 199.5)]


def tip_mm(header, row, scale=1):
    lines = [row.format(*(scale * value for value in point), t=0.01 * i, n=i + 1) for i, point in enumerate(POINTS)]
    Path("a.csv").write_text("\n".join([header, *lines]), encoding="utf-8")
    return 1000 * data.read_label(data.RobotFrame("a", "a", Path("a.png"), Path("a.csv")), "auto")[-1]


@pytest.mark.parametrize(
    ("header", "row", "scale"),
    [
        ("time,pos_x,pos_y,pos_z", "{t},{0},{1},{2}", 1),
        ("Time (s);PosZ;PosY;PosX", "{t};{2};{1};{0}", 1),
        ("index,tip.x,tip.y,tip.z", "{t},{0},{1},{2}", 1),
        ("x_vel,y_vel,z_vel,px,py,pz", "9,9,9,{0},{1},{2}", 1),
        ("# t x y z", "{t} {0} {1} {2}", 1),
        ("x (cm),y (cm),z (cm)", "{0},{1},{2}", 0.1),
        ("x (cm) y (cm) z (cm)", "{0} {1} {2}", 0.1),
        ("s_mm,x_cm,y_cm,z_cm", "{t},{0},{1},{2}", 0.1),
        ("x,y,z\ncm,cm,cm", "{0},{1},{2}", 0.1),
        ("Shape in centimetres\nx,y,z", "{0},{1},{2}", 0.1),
        ("# units: cm", "{0},{1},{2}", 0.1),
        ("Robot M, run 2\nx,y,z", "{0},{1},{2}", 1),
        ("Robot of 25 cm\nx,y,z", "{0},{1},{2}", 1),
        ("xcm,ycm,zcm", "{0},{1},{2}", 0.1),
        ("x,y,z,unit", "{0},{1},{2},cm", 0.1),
        ('"x" "y" "z"', "{n} {0} {1} {2}", 1),
        ("X [µm],Y [µm],Z [µm]", "{0},{1},{2}", 1000),
        ("x (in),y (in),z (in)", "{0},{1},{2}", 1 / 25.4),
    ],
)
def test_a_header_names_the_columns_and_the_unit(header, row, scale):
    assert tip_mm(header, row, scale) == pytest.approx(POINTS[-1])


@pytest.mark.parametrize(
    ("header", "row", "cause"),
    [
        ("", "{t},{0},{1},{2}", "a row number or a time"),
        ("time,east,north,up", "{t},{0},{1},{2}", "a row number or a time"),
        ("time,pos_x,pos_y", "{t},{0},{1}", "does not name all"),
        ("ax,ay,az,bx,by,bz", "{0},{1},{2},{0},{1},{2}", "both 'ax' and 'bx'"),
        ("x (px),y (px),z (px)", "{0},{1},{2}", "no known unit"),
        ("x_ft,y_ft,z_ft", "{0},{1},{2}", "no known unit"),
        ("x (mm),y (mm),z (cm)", "{0},{1},{2}", "several units"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(header, row, cause):
    with pytest.raises(BadFile, match=f"a.csv, line 1: .*{cause}"):
        tip_mm(header, row)


@pytest.mark.parametrize("count", [3, 5])
def test_a_curve_laid_out_in_three_rows_is_refused(count):
    with pytest.raises(BadFile, match="along rows"):
        label("\n".join(",".join(map(str, axis)) for axis in zip(*POINTS[:count])))


def test_a_spreadsheet_error_is_no_comment():
    with pytest.raises(BadFile, match="a.csv, line 2"):
        label("# made by a script\n#DIV/0!,0,0\n4,4,4\n5,5,5\n")


def test_a_missing_label_is_named_and_units_are_recognised():
    frame = data.RobotFrame("a", "a", Path("a.png"), Path("a.csv").resolve())
    with pytest.raises(BadFile, match="a.csv: the label of a.png is missing"):
        data.read_curve_and_unit(frame)
    for name, tip, unit in (("m", 0.25, "auto"), ("mm", 250, "auto"), ("cm", 25, "cm")):
        Path(name).write_text(f"0,0,0\n0,0,{tip}\n")
        assert data.read_label(frame._replace(label=Path(name).resolve()), unit)[-1, 2] == 0.25


@pytest.mark.parametrize(("tip", "unit", "metres"), [(25, "cm", 0.25), (4, "mm", 0.004), (0.25, "mm", 0.25)])
def test_the_unit_wins_over_a_folder_named_as_moss_but_not_over_moss_itself(tip, unit, metres):
    save("set/img/0.png", scene())
    Path("set/state").mkdir()
    Path("set/state/0.csv").write_text(f"0,0,0\n0,0,{tip}\n")
    (frame,), _ = data.find_robot_frames(Path("set"))
    assert data.read_label(frame, unit)[-1, 2] == pytest.approx(metres)


def test_both_moss_sets_come_into_one_frame():
    (sim,), (real,) = (data.find_robot_frames(shared(f"data/moss/MoSS-{name}"))[1] for name in ("Sim", "Real"))
    assert data.read_curve_and_unit(sim)[0][[0, -1]] == pytest.approx(
        np.array([[0, 0, 0], [0.0167158, -0.122299, 0.200497]])
    )
    assert data.read_curve_and_unit(real)[0][-1] == pytest.approx([-0.0039, 0.0134, 0.2494])
    assert np.array_equal(data.read_view(sim, (), 512), read_image(sim.image)[68:580, 397:909])
