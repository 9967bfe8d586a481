import itertools
from fractions import Fraction
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import CPU, refusal
from tiny_data import probe, save, scene, write_video

import predict.interp
import toolbox.formats.video
import train_interp as interp
from predict.interp import at_new_rate, drop_repeats
from toolbox.formats.video import video_length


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
    source = write_video("in.mp4", [image[:63, :95] for image in sliding(*range(0, 16, 2))], 24, audio=True)
    script.predict(source, "--output=out.mp4", flags)
    frames, new_rate, seconds, sound = probe("out.mp4")
    assert (len(frames), frames[0].shape, new_rate, seconds) == (count, (63, 95, 3), rate, pytest.approx(count / rate))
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
    frames = list(enumerate([plain] * before + [captioned] * 5))
    assert [time for time, _ in drop_repeats(iter(frames))] == list(range(before + 5))


def test_a_folder_of_videos_and_a_video_of_any_suffix(script):
    Path("clips").mkdir()
    write_video("clips/a.mp4", sliding(0, 2, 4))
    write_video("clips/b.mkv", sliding(0, 2))
    script.predict("clips")
    assert {path.name: video_length(path) for path in Path("result").iterdir()} == {"a.mp4": 6, "b.mkv": 4}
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


def test_progress_counts_whole_gaps():
    """Or the first frame would seem to cost as much as its whole gap."""
    events = []
    frames = ((Fraction(i), image) for i, image in enumerate(sliding(0, 2, 4)))
    for _ in at_new_rate(lambda images, times: times, CPU, frames, Fraction(4), Fraction(1), events.append):
        events.append("frame")
    assert events == (["frame"] * 4 + [4]) * 3


def test_a_pause_in_a_recording_is_held(script):
    places = [*range(6), *range(46, 52)]
    frames = zip((Fraction(i, 25) for i in places), sliding(*range(0, 24, 2)))
    toolbox.formats.video.write_video(Path("in.mp4"), frames, Fraction(25), like=None)
    script.predict("in.mp4", "--output=out.mp4")
    views = sliding(*range(23))
    shifts = [np.argmin([error(frame, view) for view in views]) for frame in probe("out.mp4")[0]]
    assert shifts == [*range(10), *[10] * 81, *range(11, 23), 22]


def test_fine_tuning_on_one_video_holds_a_stretch_out(script):
    write_video("in.mp4", [scene(0, 32, time - 12) for time in range(25)])
    train, val, _ = interp.load_data(interp.Config(data="in.mp4"), {})
    assert len(train) == 1 and train[0].stamp != val[0].stamp
    scores = script.train("--data=in.mp4", f"--init_from={script.checkpoint}", "--out_dir=tuned")
    assert scores["psnr"] > scores["baseline_psnr"]


def test_retiming_streams():
    model, read = interp.build_model(interp.Config(width=2), {"trained_inner_steps": 0}, False), []
    endless = ((Fraction(i), read.append(i) or scene(0, 32, i)) for i in itertools.count())
    assert len(list(itertools.islice(interp.retime(model, endless, Fraction(2), 1, interp.Config(), CPU), 10))) == 10
    assert len(read) == 7
