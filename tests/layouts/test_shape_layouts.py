from pathlib import Path

import numpy as np
import pytest
from helpers import call, refusal, shared
from plain_robot import random_robot, render_robot
from tiny_data import save, scene

import data
import train_shape as shape
from toolbox.formats.files import BadFile
from toolbox.formats.images import read_image


def label(text, encoding="utf-8"):
    Path("a.csv").write_bytes(text.encode(encoding))
    return 1000 * data.read_robot_curve(data.RobotFrame("a", "a", Path("a.png"), Path("a.csv")), "mm")[0]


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
    return 1000 * data.read_robot_curve(data.RobotFrame("a", "a", Path("a.png"), Path("a.csv")), "auto")[0][-1]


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
        data.read_robot_curve(frame, "auto")
    for name, tip, unit in (("m", 0.25, "auto"), ("mm", 250, "auto"), ("cm", 25, "cm")):
        Path(name).write_text(f"0,0,0\n0,0,{tip}\n")
        assert data.read_robot_curve(frame._replace(label=Path(name).resolve()), unit)[0][-1, 2] == 0.25


@pytest.mark.parametrize(("tip", "unit", "metres"), [(25, "cm", 0.25), (4, "mm", 0.004), (0.25, "mm", 0.25)])
def test_the_unit_wins_over_a_folder_named_as_moss_but_not_over_moss_itself(tip, unit, metres):
    save("set/img/0.png", scene())
    Path("set/state").mkdir()
    Path("set/state/0.csv").write_text(f"0,0,0\n0,0,{tip}\n")
    (frame,), _ = data.find_robot_frames(Path("set"))
    assert data.read_robot_curve(frame, unit)[0][-1, 2] == pytest.approx(metres)


def test_both_moss_sets_come_into_one_frame():
    (sim,), (real,) = (data.find_robot_frames(shared(f"data/moss/MoSS-{name}"))[1] for name in ("Sim", "Real"))
    framing = data.Framing(512, None, (), [0.25, 0.25], is_moss=True, unfiltered=True)
    view, curve = data.read_robot_frame(sim, framing, "auto")
    assert curve[[0, -1]] == pytest.approx(np.array([[0, 0, 0], [0.0167158, -0.122299, 0.200497]]))
    assert np.array_equal(view, read_image(sim.image)[68:580, 397:909])
    assert data.read_robot_frame(real, framing, "auto")[1][-1] == pytest.approx([-0.0039, 0.0134, 0.2494])


FAULTS = {
    "lost as a huge number": lambda points: np.vstack([points[:20], [-9999] * 3, points[21:]]),
    "lost as zeros": lambda points: np.vstack([points[:30], [0, 0, 0], points[31:]]),
    "tip lost among six markers": lambda points: np.vstack([points[:50:10], [0, 0, 0]]),
    "totals": lambda points: np.vstack([points, points.sum(0)]),
    "means": lambda points: np.vstack([points, points.mean(0)]),
}


def write_frame(name, points_mm):
    save(f"{name}.png", render_robot(random_robot(0), 32))
    np.savetxt(f"{name}.csv", points_mm, delimiter=",")


@pytest.mark.parametrize("fault", [*FAULTS.values(), lambda points: points[:30]], ids=[*FAULTS, "cut short"])
def test_a_curve_that_is_not_the_rigs_length_names_its_file(fault):
    write_frame("set/a", fault(1000 * random_robot(0)))
    assert "a.csv" in refusal(call, shape, "--mode=eval", "--ckpt=pretrained", "--val_data=set")


def test_a_curve_in_other_axes_than_the_rigs_names_its_file():
    write_frame("set/a", 1000 * random_robot(0)[:, ::-1])
    assert "a.csv: with a rig" in refusal(call, shape, "--mode=eval", "--ckpt=pretrained", "--val_data=set")


def test_with_no_rig_such_curves_are_left_out_even_if_most_but_a_robot_may_extend(capsys):
    straight = np.linspace([0, 0, 0], [0, 0, 100], 51)
    for name, fault in FAULTS.items():
        write_frame(f"set/train/{name}", fault(2 * straight))
    write_frame("set/train/short", straight)
    write_frame("set/train/long", 2 * straight)
    write_frame("set/val/longer", 2.5 * straight)
    result = call(shape, "--data=set", "--size=16", "--width=2", "--max_steps=1", "--out_dir=run")
    assert result["baseline_mert_mm"] == pytest.approx(250 - 150)
    notices = capsys.readouterr().err
    assert "--passes and --zoom do not apply" in notices
    assert all(f"{name}.csv" in notices for name in FAULTS) and notices.count("left out") == len(FAULTS)


def test_markers_that_are_unevenly_spaced_in_every_file_are_no_fault():
    for name in ("train/a", "train/b", "val/c"):
        write_frame(f"set/{name}", [[0, 0, z] for z in (0, 10, 20, 30, 250)])
    result = call(shape, "--data=set", "--size=16", "--width=2", "--max_steps=1", "--out_dir=run")
    assert result["baseline_mers_mm"] == pytest.approx(0, abs=1e-9)
