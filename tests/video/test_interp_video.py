import itertools
import weakref
from fractions import Fraction
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import refusal, shared
from PIL import ImageCms
from tiny_data import probe, save, scene, write_video

import predict.interp
import toolbox.formats.video
import train_interp as interp
from predict.interp import at_new_rate, find_pictures, measure_steps
from toolbox.formats.video import read_video


@pytest.fixture
def script(tiny):
    return tiny("train_interp")


def sliding(*shifts):
    """Views of one picture, moved right by whole pixels."""
    return [scene(0, 160)[40:104, 40 - shift : 136 - shift].copy() for shift in shifts]


def error(a, b):
    return np.abs(np.asarray(a, float) - b)[16:-16, 24:-24].mean()


@pytest.mark.parametrize(
    ("flags", "count", "rate"), [("--factor=2", 16, 48), ("--fps=60", 20, 60), ("--slow_motion", 16, 24)]
)
def test_a_video_keeps_its_duration_and_audio(script, flags, count, rate):
    source = write_video("in.mp4", sliding(*range(0, 16, 2)), 24, audio=True)
    script.predict(source, "--output=out.mp4", flags)
    frames, new_rate, seconds, sound = probe("out.mp4")
    assert (len(frames), frames[0].shape, new_rate, seconds) == (count, (64, 96, 3), rate, pytest.approx(count / rate))
    assert sound == (b"" if "slow" in flags else probe(source)[3])


def test_a_folder_becomes_a_video_at_its_stated_rate(script):
    for i, image in enumerate(sliding(0, 2, 4)):
        save(f"in/{i}.png", image)
    script.predict("in", "--output=out.mp4", "--input_fps=10")
    frames, rate, seconds, _ = probe("out.mp4")
    assert (len(frames), rate, seconds) == (6, 20, pytest.approx(0.3))


def test_a_repeated_frame_is_replaced_by_motion(script):
    script.predict(write_video("in.mp4", sliding(0, 4, 4, 12, 16)), "--output=out.mp4")
    frames = probe("out.mp4")[0]
    assert [np.argmin([error(frame, view) for view in sliding(*range(17))]) for frame in frames] == [
        *range(0, 17, 2),
        16,
    ]


def test_animation_on_threes_moves_evenly(script):
    script.predict(write_video("in.mp4", sliding(0, 0, 0, 6, 6, 6, 12, 12, 12, 18)), "--output=out.mp4")
    views = sliding(*range(19))
    places = [np.argmin([error(frame, view) for view in views]) for frame in probe("out.mp4")[0]]
    assert places == [*range(19), 18]


@pytest.mark.parametrize("before", [2, 3, 4, 20])
def test_a_still_frame_before_a_caption_is_no_repeat(before):
    (plain,) = sliding(0)
    captioned = plain.copy()
    captioned[48:56, 24:72] = 255
    steps = measure_steps([plain] * before + [captioned] * 5)
    assert find_pictures(steps, 24).tolist() == list(range(before + 5))


@pytest.mark.parametrize(("made", "stored"), [(24, 30), (25, 60), (15, 60)])
def test_pictures_stored_at_a_higher_rate_move_evenly(made, stored):
    """Each new frame is told by where on the pan the network is asked to make it."""
    views = sliding(*range(-24, 18, 3))
    write_video("in.mp4", [views[i * made // stored] for i in range(13 * stored // made + 1)], stored)
    places = []

    def inbetween(images, times):
        a, b = (np.argmin([error(image, view) for view in views]) for image in images[1:3])
        places.extend(a + t * (b - a) for t in times)
        return [images[1]] * len(times)

    predict.interp.retime_files(inbetween, interp.Config(input="in.mp4", output="out.mp4"))
    speeds = np.diff([place for place in places if 3 < place < 10]) * 2 * stored  # pictures a second
    assert speeds == pytest.approx(made, rel=0.08)


def test_a_thing_that_rests_for_a_moment_keeps_its_rest():
    steps = measure_steps(sliding(0, 4, 8, 8, 8, 8, 8, 12, 16))
    assert find_pictures(steps, 24).tolist() == list(range(9))


def test_a_video_of_one_frame(script):
    script.predict(write_video("in.mp4", sliding(0)), "--output=out.mp4")
    assert len(probe("out.mp4")[0]) == 2


def test_a_video_shows_the_colours_of_its_frames_profile(script):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")  # red is blue
    for i in range(2):
        save(f"in/{i}.png", np.full((32, 32, 3), (200, 90, 30), np.uint8), icc_profile=swapped)
    script.predict("in", "--output=out.mp4")
    assert probe("out.mp4")[0][0][16, 16] == pytest.approx([30, 90, 200], abs=4)


def test_a_folder_of_videos_and_a_video_of_any_suffix(script):
    Path("clips").mkdir()
    write_video("clips/a.mp4", sliding(0, 2, 4))
    write_video("clips/b.mkv", sliding(0, 2))
    script.predict("clips")
    assert {path.name: len(list(read_video(path))) for path in Path("result").glob("[ab].*")} == {
        "a.mp4": 6,
        "b.mkv": 4,
    }
    assert "folder" in refusal(script.predict, "clips", "--output=one.mp4")
    assert "overwritten" in refusal(script.predict, "clips", "--output=clips")
    script.predict(Path("clips/b.mkv").rename("b.unheard"), "--output=b.mp4")
    assert len(probe("b.mp4")[0]) == 4


def test_progress_knows_its_total(script):
    source = write_video("in.mp4", sliding(0, 2, 4), 24)
    script.checkpoint  # noqa: B018
    with mock.patch.object(predict.interp, "progress", wraps=predict.interp.progress) as progress:
        script.predict(source, "--output=out.mp4", "--fps=60")
    assert progress.call_args.kwargs["total"] == len(probe("out.mp4")[0]) == 8


def test_a_pause_in_a_recording_is_held(script):
    places = [*range(6), *range(46, 52)]
    frames = zip((Fraction(i, 25) for i in places), sliding(*range(0, 24, 2)))
    toolbox.formats.video.write_video(Path("in.mp4"), frames, Fraction(25), like=None)
    script.predict("in.mp4", "--output=out.mp4")
    views = sliding(*range(23))
    shifts = [np.argmin([error(frame, view) for view in views]) for frame in probe("out.mp4")[0]]
    assert shifts == [*range(10), *[10] * 82, *range(12, 23), 22]


def test_fine_tuning_on_one_video_holds_a_stretch_out(script):
    write_video("in.mp4", [scene(0, 32, time - 12) for time in range(25)])
    train, val, _ = interp.load_data(interp.Config(data="in.mp4"), {})
    assert len(train) == 1 and train[0].stamp != val[0].stamp
    scores = script.train("--data=in.mp4", f"--init_from={script.checkpoint}", "--out_dir=tuned")
    assert scores["psnr"] > scores["baseline_psnr"]


def test_retiming_holds_only_a_few_frames():
    made = []

    def images():
        for _ in range(50):
            image = np.zeros((1, 1, 3), np.uint8)
            made.append(weakref.ref(image))
            yield image

    for _ in at_new_rate(lambda _, times: times, images(), 2 * np.arange(50.0), np.zeros(49, bool), 100):
        assert sum(image() is not None for image in made) <= 5


def test_the_one_cut_of_a_real_video_is_found():
    frames = read_video(shared("data/clips/files/with_cut.mp4"))
    steps = measure_steps((image for _, image in itertools.islice(frames, 18, 30)))
    assert np.flatnonzero(predict.interp.find_cuts(steps, 1)).tolist() == [23 - 18]
