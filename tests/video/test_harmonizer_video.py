import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from helpers import call, refusal
from tiny_data import probe, save, scene, write_video

SQUARE = np.pad(np.full((24, 24), 255, np.uint8), 12)


@pytest.fixture
def script(tiny):
    return tiny("train_harmonizer")


def test_a_video_has_smoothed_arguments_and_keeps_its_rate_and_audio(script):
    write_video("a.mp4", [scene(i % 2) for i in range(10)], 25, audio=True)
    write_video("mask.mp4", [np.pad(np.full((24, 24, 3), 255, np.uint8), ((12, 12), (12, 12), (0, 0)))] * 10, 25)
    runs = []
    for seconds in (0, 1):
        script.predict("a.mp4", "--mask=mask.mp4", f"--smoothing={seconds}")
        runs.append(
            np.array([list(json.loads(line).values()) for line in Path("result/a.jsonl").read_text().splitlines()])
        )
    raw, smooth = runs
    assert smooth[1:] == pytest.approx(0.9608 * smooth[:-1] + 0.0392 * raw[1:], abs=1e-6) and not np.array_equal(
        raw, smooth
    )
    assert len(probe("result/a.mp4")[0]) == 10 and probe("result/a.mp4")[1:] == probe("a.mp4")[1:]


def write_cutout_video(path, images):
    with av.open(path, "w") as container:
        video = container.add_stream("png", 25, width=48, height=48, pix_fmt="rgba")
        for image in images:
            container.mux(video.encode(av.VideoFrame.from_ndarray(image, "rgba")))
        container.mux(video.encode())


def flat(level):
    return np.full((48, 48, 3), level, np.uint8)


def levels(path):
    """Each frame's level inside the square, and outside it."""
    return np.array([(frame[24, 24, 1], frame[2, 2, 1]) for frame in probe(path)[0]], float)


def test_the_alpha_of_a_cut_out_video_is_its_mask(script):
    write_video("a.mp4", [flat(200)] * 3, 25)
    write_cutout_video("cutout.mov", [np.dstack([flat(90), alpha]) for alpha in (SQUARE, 0 * SQUARE, SQUARE)])
    Path("half.json").write_text('{"brightness": -0.5}')
    script.predict("a.mp4", "--mask=cutout.mov", "--arguments=half.json")
    assert levels("result/a.mp4") == pytest.approx(np.array([[100, 200], [200, 200], [100, 200]]), abs=4)


def test_a_mask_video_needs_one_frame_for_each_frame(script):
    write_video("a.mp4", [flat(200)] * 4, 25)
    for count, rate in ((8, 50), (2, Fraction(25, 2))):
        write_video("mask.mp4", [np.dstack([SQUARE] * 3)] * count, rate)
        assert f"has {count} frames and a.mp4 has 4" in refusal(script.predict, "a.mp4", "--mask=mask.mp4")


def test_a_video_has_no_cube(script):
    write_video("a.mp4", [flat(200)] * 2, 25)
    assert "--cube needs a picture" in refusal(script.predict, "a.mp4", f"--mask={save('mask.png', SQUARE)}", "--cube")


def test_a_mask_video_in_colour_is_hard_or_refused(script):
    write_video("a.mp4", [flat(200)] * 2, 25)
    Path("half.json").write_text('{"brightness": -0.5}')
    write_video("red.mp4", [np.uint8(np.where(SQUARE[..., None], [128, 0, 0], 0))] * 2, 25)
    script.predict("a.mp4", "--mask=red.mp4", "--arguments=half.json")
    assert levels("result/a.mp4") == pytest.approx(np.array([[100, 200]] * 2), abs=4)
    write_video("viridis.mp4", [np.uint8(np.where(SQUARE[..., None], [253, 231, 36], [68, 1, 84]))] * 2, 25)
    assert "viridis.mp4" in refusal(script.predict, "a.mp4", "--mask=viridis.mp4")


def test_what_was_erased_is_black_in_a_video(script):
    write_cutout_video("a.mov", [np.dstack([flat(200), SQUARE])] * 2)
    script.predict("a.mov", f"--mask={save('mask.png', SQUARE)}", "--strength=0")
    assert levels("result/a.mov") == pytest.approx(np.array([[200, 0]] * 2), abs=4)


@pytest.mark.parametrize(
    ("cutout", "background", "outside"),
    [
        ("a.mov", "b.mp4", [20, 20, 60, 60, 20, 20]),  # at half the rate, and looped
        ("a.mov", "b.png", [40] * 6),
        ("a.png", "b.mp4", [20, 60]),
    ],
)
def test_a_paste_follows_the_time_of_its_videos(script, cutout, background, outside):
    write_cutout_video("a.mov", [np.dstack([flat(200), SQUARE])] * 6)
    save("a.png", np.dstack([flat(200), SQUARE]))
    write_video("b.mp4", [flat(20), flat(60)], Fraction(25, 2))
    save("b.png", flat(40))
    Path("half.json").write_text('{"brightness": -0.5}')
    flags = [f"--input={cutout}", f"--background={background}", "--arguments=half.json", "--output=result"]
    call(script.module, "--mode=predict", f"--ckpt={script.checkpoint}", *flags)
    name = "a.mov" if cutout == "a.mov" else "a.mp4"
    for folder, inside in (("result/composite", 200), ("result", 100)):
        assert levels(f"{folder}/{name}") == pytest.approx(np.array([[inside, level] for level in outside]), abs=4)
    assert len(Path("result/a.jsonl").read_text().splitlines()) == len(outside)
