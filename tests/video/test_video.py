"""Reading and writing video files."""

import contextlib
import gc
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from helpers import finish, start
from PIL import Image
from tiny_data import forget_notices, probe, save, scene, set_display_matrix, write_video

import toolbox.formats.video
from configurator import UserError
from toolbox.formats.images import read_image, resize
from toolbox.formats.video import (
    frame_stamps,
    is_video,
    names_video,
    read_video,
    video_length,
    video_piece,
    video_rate,
    video_suffix,
)

PHOTO = scene()[:37, :45]


@pytest.mark.parametrize("colorspace", [None, 1])
def test_a_video_keeps_its_colours_audio_and_rate(colorspace):
    colour = np.full((36, 48, 3), (200, 40, 90), np.uint8)
    source = write_video("in.mp4", [colour] * 12, 25, audio=True, colorspace=colorspace)
    toolbox.formats.video.write_video(Path("out.mp4"), read_video(source), video_rate(source), like=source)
    frames, rate, seconds, sound = probe("out.mp4")
    assert (len(frames), rate, seconds) == (12, 25, pytest.approx(0.48)) and sound == probe(source)[3] != b""
    assert np.abs(frames[5].astype(int) - colour).max() <= 3


def test_a_rotated_video_is_read_as_players_show_it():
    import cv2

    source = write_video("in.mp4", [PHOTO] * 3, rotation=90)
    shown = cv2.VideoCapture(str(source)).read()[1][..., ::-1]
    assert shown.shape == (45, 37, 3) and np.abs(next(read_video(source))[1].astype(int) - shown).mean() < 3


@pytest.mark.parametrize("name", ["in.mp4", "in.mkv"])
def test_a_torn_video_is_an_error_and_leaves_no_output(name):
    source = write_video(name, [scene(i, 64) for i in range(30)])
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 2 // 3])
    with pytest.raises(UserError, match=name):
        toolbox.formats.video.write_video(Path("out/a.mp4"), read_video(source), video_rate(source), like=source)
    assert not list(Path("out").glob("*"))


@pytest.fixture(autouse=True)
def fresh_notices():
    forget_notices()


CLIP = [scene(2, 64, time)[:48] for time in range(8)]


def encode(path, codec, images=CLIP, pixels="yuv420p", stamps=None, rate=25, options=None, **settings):
    """A video made without the project's code. `stamps` are in milliseconds; `settings` are the encoder's."""
    with av.open(path, "w") as container:
        video = container.add_stream(codec, rate, options, **settings)
        video.height, video.width = images[0].shape[:2]
        video.pix_fmt = pixels
        for i, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image, "rgba" if image.shape[2] == 4 else "rgb24")
            frame.pts, frame.time_base = (stamps[i], Fraction(1, 1000)) if stamps else (i, Fraction(1, rate))
            container.mux(video.encode(frame))
        container.mux(video.encode())
    return Path(path)


def copy(source, name, **options):
    toolbox.formats.video.write_video(Path(name), read_video(source), video_rate(source), like=source, **options)
    return Path(name)


def mean_planes(path):
    with av.open(str(path)) as container:
        y, u, v = np.split(next(container.decode(video=0)).to_ndarray().ravel(), [64 * 48, 64 * 60])
    return np.array([y.mean(), u.mean(), v.mean()])


@pytest.mark.parametrize("colorspace", [1, 2, 6])
def test_passes_do_not_darken_a_video(colorspace):
    source = result = encode("in.mp4", "libx264", colorspace=colorspace)
    for i in range(3):
        result = copy(result, f"{i}.mp4")
    assert mean_planes(result) == pytest.approx(mean_planes(source), abs=0.3)


def test_bt_709_is_decoded_by_its_own_matrix():
    y, u, v = 100, 90, 180
    with av.open("in.mp4", "w") as container:
        video = container.add_stream("libx264", 25, {"qp": "0"}, width=16, height=16, pix_fmt="yuv444p", colorspace=1)
        frame = av.VideoFrame.from_ndarray(np.tile(np.uint8([y, u, v])[:, None, None], (1, 16, 16)), "yuv444p")
        container.mux([*video.encode(frame), *video.encode()])
    luma, blue, red = (y - 16) / 219, (u - 128) / 224, (v - 128) / 224
    expected = 255 * np.array([luma + 1.5748 * red, luma - 0.1873 * blue - 0.4681 * red, luma + 1.8556 * blue])
    assert next(read_video(Path("in.mp4")))[1][8, 8] == pytest.approx(expected, abs=1)


@pytest.mark.parametrize("sign_x", [1, -1])
@pytest.mark.parametrize("sign_y", [1, -1])
@pytest.mark.parametrize("swap", [False, True])
def test_all_eight_turns_and_flips_are_read_as_ffmpeg_s_matrix_says(sign_x, sign_y, swap):
    source = write_video("in.mp4", [PHOTO])
    stored = next(read_video(source))[1]
    a, b, c, d = (0, sign_y, sign_x, 0) if swap else (sign_x, 0, 0, sign_y)
    set_display_matrix(source, a, b, c, d)
    y, x = np.indices(stored.shape[:2])
    shown_x, shown_y = a * x + c * y, b * x + d * y
    assert np.array_equal(next(read_video(source))[1][shown_y - shown_y.min(), shown_x - shown_x.min()], stored)


@pytest.mark.parametrize(("aspect", "size"), [("3/2", (48, 96)), ("8/9", (54, 64)), ("1280/1281", (48, 64))])
def test_pixels_are_square_in_frames_pieces_and_videos(aspect, size):
    source = encode("in.mp4", "libx264", CLIP[:2], options={"crf": "5"}, sample_aspect_ratio=Fraction(aspect))
    piece = video_piece(source, frame_stamps(source)[0], 1)
    for image in (next(read_video(source))[1], piece[0], probe(copy(source, "out.mp4"))[0][0]):
        assert np.abs(image.astype(int) - resize(CLIP[0], *size)).mean() < 5
    with av.open("out.mp4") as result:
        assert result.streams.video[0].sample_aspect_ratio in (None, 1)
    set_display_matrix(source, 0, 1, -1, 0)
    assert next(read_video(source))[1].shape[:2] == size[::-1]


@pytest.mark.parametrize("name", ["out.mp4", "out.webm"])
def test_an_odd_size_is_padded_to_a_form_that_players_show(name):
    source = write_video("in.mp4", [PHOTO] * 2)
    with av.open(str(copy(source, name))) as result:
        frame = next(result.decode(video=0))
    assert (frame.format.name, frame.height, frame.width) == ("yuv420p", 38, 46)
    assert np.abs(frame.to_ndarray(format="rgb24", threads=1)[:37, :45].astype(int) - PHOTO).mean() < 6


def test_the_rate_of_a_browser_s_recording_is_measured():
    source = encode("in.webm", "libvpx", stamps=[0, 45, 71, 98, 140, 165, 201, 231], rate=1000)
    assert video_rate(source) == pytest.approx(7 / 0.231, abs=0.01)
    dropped_frames = encode("in.mkv", "libx264", stamps=[0, 40, 80, 200, 240, 280, 320, 480])
    assert video_rate(dropped_frames) == 25


CONTAINERS = {"ts": "libx264", "MTS": "libx264", "flv": "flv", "mpg": "mpeg2video", "wmv": "wmv2", "gif": "gif"}
CONTAINERS |= {"3gp": "mpeg4", "mxf": "mpeg2video", "y4m": "rawvideo", "h264": "libx264", "avi": "mpeg4"}


@pytest.mark.parametrize("suffix", CONTAINERS)
def test_other_containers_are_read_counted_and_rewritten(suffix):
    source = encode(f"in.{suffix}", CONTAINERS[suffix], pixels="rgb8" if suffix == "gif" else "yuv420p")
    assert is_video(source) and video_length(source) == 8
    assert [time for time, _ in read_video(source)] == [Fraction(i, 25) for i in range(8)]
    with av.open(str(copy(source, "out" + video_suffix(source)))) as result:
        assert len(list(result.decode(video=0))) == 8


def test_an_output_name_is_a_video_a_folder_or_an_error():
    assert names_video(Path("out.MP4")) and not names_video(Path("out")) | names_video(Path("v1.5"))
    for name in ("out.gif", "out.png", "out.wmv"):
        with pytest.raises(UserError, match=f"{name}.*cannot be written.*mp4"):
            names_video(Path(name))


def film(name, delay=0, line="Hello"):
    """Two audio languages and, where the container takes them, subtitles and chapters. `delay` is in seconds."""
    Path("lines.srt").write_text(f"1\n00:00:00,100 --> 00:00:00,200\n{line}\n")
    plain = write_video("plain.mp4", CLIP, 25, audio=True)
    with av.open(name, "w") as container, contextlib.ExitStack() as stack:
        wanted = [(plain, "video", "und"), (plain, "audio", "jpn"), (plain, "audio", "eng")]
        if name.endswith(".mkv"):
            wanted.append(("lines.srt", "subtitles", "fra"))
            times = [{"start": 160 * i, "end": 160 * i + 160, "time_base": Fraction(1, 1000)} for i in range(2)]
            container.set_chapters([{"id": i + 1, "metadata": {"title": f"part {i}"}} | times[i] for i in range(2)])
        packets = []
        for path, kind, language in wanted:
            source = stack.enter_context(av.open(str(path)))
            track = container.add_stream_from_template(getattr(source.streams, kind)[0])
            track.metadata.update(language=language, location="+12.5000+034.2500/")
            for packet in list(source.demux(**{kind: 0}))[:-1]:
                packet.pts += int(delay / packet.time_base)
                packet.dts += int(delay / packet.time_base)
                packet.stream = track
                packets.append(packet)
        container.mux(packets)
    return Path(name)


def contents(path):
    with av.open(str(path)) as container:
        tracks = [(track.type, track.language) for track in container.streams if track.type in ("audio", "subtitle")]
        titles = [chapter["metadata"]["title"] for chapter in container.chapters()]
        lines = [bytes(packet) for packet in container.demux() if packet.stream.type == "subtitle" and packet.size]
    return tracks, titles, lines


def test_languages_subtitles_and_chapters_are_copied_or_named(capsys):
    source = film("in.mkv")
    sound, chapters = [("audio", "jpn"), ("audio", "eng")], ["part 0", "part 1"]
    assert contents(copy(source, "out.mkv")) == ([*sound, ("subtitle", "fra")], chapters, [b"Hello"])
    assert not capsys.readouterr().err
    assert contents(copy(source, "out.mp4")) == (sound, chapters, [])
    assert contents(copy(Path("out.mp4"), "again.mp4")) == (sound, chapters, [])
    assert capsys.readouterr().err == "in.mkv: dropped from the result: 1 subtitle track\n"
    assert contents(copy(source, "slow.mkv", audio=False)) == ([], [], [])
    assert "2 audio tracks, 1 subtitle track" in capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    [
        "ISO 100, GPS (34.2500, 12.5000, 19)",
        "[latitude: -12.5000] [longitude: 34.2500]",
        "HOME(W: 34.2500, N: 12.5000)",
        "54 km/h N12.5000 E34.2500",
        "$GPRMC,123519,A,4812.5000,N,01131.0,E",
        "48°12.5000'N 2°17.4'E",
    ],
)
def test_no_track_tells_the_place(line):
    source = film("in.mkv", line=line)
    assert b"12.5000" in source.read_bytes()
    assert b"12.5000" not in copy(source, "out.mkv").read_bytes()


@pytest.mark.parametrize("name", ["out.mp4", "out.mkv"])
def test_a_broadcast_that_starts_late_starts_at_once_and_in_sync(name):
    def starts(path):
        with av.open(str(path)) as container:
            return [float(track.start_time * track.time_base) for track in container.streams]

    source = film("in.ts", delay=5000)
    assert starts(copy(source, name)) == pytest.approx(np.array(starts(source)) - min(starts(source)), abs=0.003)


def with_tone(name, codec):
    """A second of 500 Hz."""
    tone = np.sin(2 * np.pi * 500 * np.arange(16000, dtype=np.float32) / 16000) / 2
    with av.open(name, "w") as container:
        video = container.add_stream("mpeg4", 2, width=64, height=48)
        sound = container.add_stream(codec, 16000, layout="stereo", bit_rate=64000)
        for image in CLIP[:2]:
            container.mux(video.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        frame = av.AudioFrame.from_ndarray(np.stack([tone, tone]), "fltp", "stereo")
        frame.sample_rate, frame.pts = 16000, 0
        container.mux([*video.encode(), *sound.encode(frame), *sound.encode()])
    return Path(name)


@pytest.mark.parametrize("name", ["in.avi", "in.mov"])
def test_uncompressed_audio_is_copied_into_mp4(name):
    source = with_tone(name, "pcm_s16le")
    assert probe(copy(source, "out.mp4"))[3] == probe(source)[3] != b""


@pytest.mark.parametrize(
    ("name", "codec", "result"),
    [
        ("in.wmv", "wmav2", "out.mp4"),
        ("in.avi", "adpcm_ms", "out.avi"),
        ("in.mkv", "aac", "out.webm"),
        ("in.mkv", "flac", "out.mov"),
        ("in.ts", "aac", "out.avi"),
    ],
)
def test_audio_that_the_output_cannot_hold_is_encoded_anew(name, codec, result, capsys):
    with av.open(str(copy(with_tone(name, codec), result))) as container:
        heard = np.hstack([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    seconds = len(heard) / 48000
    assert seconds == pytest.approx(1, abs=0.15)  # each encoder adds a frame of silence
    assert np.abs(np.fft.rfft(heard)).argmax() / seconds == pytest.approx(500, abs=2)
    assert f"{codec} audio does not fit" in capsys.readouterr().err


def test_audio_of_an_unknown_kind_is_dropped_with_a_notice(capsys):
    source = write_video("in.mp4", CLIP, audio=True)
    source.write_bytes(source.read_bytes().replace(b"mp4a", b"zzzz").replace(b"esds", b"free"))
    assert len(probe(copy(source, "out.mp4"))[0]) == 8
    assert "dropped from the result: 1 audio track" in capsys.readouterr().err


@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_frames_with_exif_are_read_as_their_jpegs_are(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    photo = save("a.jpg", CLIP[0], exif=exif)
    Path("in.mjpeg").write_bytes(photo.read_bytes() * 2)
    assert np.abs(next(read_video(Path("in.mjpeg")))[1].astype(int) - read_image(photo)).mean() < 3


@pytest.mark.parametrize(
    ("settings", "notice"),
    [
        ({}, None),
        ({"pixels": "yuv420p10le"}, "all but 8 bits"),
        ({"color_primaries": 12}, "BT.709"),
        ({"options": {"x264-params": "frame-packing=6"}}, None),  # marked as 2D
    ],
)
def test_what_the_frames_lose_is_named_in_one_line(settings, notice, capsys):
    copy(encode("in.mkv", "libx264", **settings), "out.mkv")
    lines = capsys.readouterr().err.splitlines()
    assert [notice in line and "in.mkv" in line for line in lines] == ([True] if notice else [])


def test_a_3d_video_is_not_written_flat():
    source = encode("in.mkv", "libx264", options={"x264-params": "frame-packing=3"})
    with pytest.raises(UserError, match="in.mkv: is a 360-degree or 3D video"):
        copy(source, "out.mkv")


def test_a_change_of_size_is_undone():
    large = encode("a.h264", "libx264", CLIP[:4], options={"crf": "5"})
    small = encode("b.h264", "libx264", [resize(image, 24, 32) for image in CLIP[4:]], options={"crf": "5"})
    Path("in.h264").write_bytes(large.read_bytes() + small.read_bytes())
    images = np.stack([image for _, image in read_video(Path("in.h264"))])
    assert np.abs(images.astype(int) - CLIP).mean() < 6


def test_a_forked_loader_worker_can_read_video_after_its_parent_has():
    write_video("in.mp4", CLIP)
    code = """
import gc, os, pathlib, signal, toolbox.formats.video
gc.disable()
list(toolbox.formats.video.read_video(pathlib.Path("in.mp4")))
if os.fork() == 0:
    signal.alarm(60)  # only turns a hang into a failure
    gc.collect()
    os._exit(len(list(toolbox.formats.video.read_video(pathlib.Path("in.mp4")))))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert finish(start([sys.executable, "-c", code]))[0] == "8\n"


def test_decoded_frames_are_freed_without_the_garbage_collector():
    source = write_video("in.mp4", CLIP, rotation=90)
    gc.collect()
    gc.disable()
    try:
        assert len(list(read_video(source))) == 8
        assert sum(type(thing) is av.VideoFrame for thing in gc.get_objects()) <= 1  # the decoder keeps a spare
    finally:
        gc.enable()


def test_a_gif_that_rests_on_its_last_frame_keeps_its_rate():
    first, *others = (Image.fromarray(scene(0, 48, time)) for time in range(5))
    first.save("in.gif", save_all=True, append_images=others, duration=[100, 100, 100, 100, 2000])
    assert video_rate(Path("in.gif")) == 10


@pytest.mark.parametrize(
    ("name", "codec", "pixels"),
    [
        ("in.mov", "prores_ks", "yuva444p10le"),
        ("in.mov", "png", "rgba"),
        ("in.webm", "libvpx-vp9", "yuva420p"),
        ("in.webm", "libvpx", "yuva420p"),
    ],
)
def test_transparency_is_given_on_request_and_otherwise_black(name, codec, pixels):
    alpha = np.zeros((48, 64), np.uint8)
    alpha[16:32, 16:48] = 255
    alpha[32:] = 32
    source = encode(
        name, codec, [np.dstack([image, alpha]) for image in CLIP[:3]], pixels, options={"auto-alt-ref": "0"}
    )
    images = np.stack([image for _, image in read_video(source, alpha=True)]).astype(int)
    assert np.abs(images[..., 3] - alpha).max() <= 4 and np.abs(images[..., :3] - CLIP[:3]).mean() < 6
    _, image = next(read_video(source))
    assert image[alpha == 0].max() == 0 and np.abs(image - images[0, ..., :3] * (alpha[..., None] / 255)).max() <= 4


def test_an_opaque_video_has_full_alpha():
    assert next(read_video(encode("in.mp4", "libx264"), alpha=True))[1][..., 3].min() == 255


def test_a_pause_does_not_lower_the_rate():
    stamps = [0, 40, 80, 120, 5000, 5040, 5080, 5120]
    source = encode("in.mp4", "libx264", stamps=stamps, options={"bf": "0"})
    assert probe(source)[1] < 2 and video_rate(source) == 25
    assert [1000 * time for time, _ in read_video(source)] == stamps


def write_segment(first, sound=True):
    """Eight frames of a broadcast, from frame number `first` on."""
    with av.open("segment.ts", "w") as container:
        video = container.add_stream("libx264", 25, {"crf": "5"}, width=64, height=48)
        audio = container.add_stream("aac", 16000, layout="mono")
        for i, image in enumerate(CLIP, first):
            frame = av.VideoFrame.from_ndarray(image, "rgb24")
            frame.pts, frame.time_base = i, Fraction(1, 25)
            container.mux(video.encode(frame))
        container.mux(video.encode())
        if sound:
            frame = av.AudioFrame.from_ndarray(np.sin(np.arange(4096, dtype=np.float32))[None], "fltp", "mono")
            frame.sample_rate, frame.pts, frame.time_base = 16000, first * 640, Fraction(1, 16000)
            container.mux([*audio.encode(frame), *audio.encode()])
    return Path("segment.ts").read_bytes()


def test_an_empty_audio_track_is_dropped_with_a_notice(capsys):
    Path("in.ts").write_bytes(write_segment(25, sound=False))
    assert len(probe(copy(Path("in.ts"), "out.mp4"))[0]) == 8
    assert "dropped from the result: 1 audio track" in capsys.readouterr().err


def test_joined_segments_play_one_after_the_other():
    Path("in.ts").write_bytes(write_segment(25) + write_segment(33))
    assert [time for time, _ in read_video(Path("in.ts"))] == [Fraction(i, 25) for i in range(16)]
    with av.open(str(copy(Path("in.ts"), "out.mp4"))) as result:
        assert [float(s.duration * s.time_base) for s in result.streams] == pytest.approx([0.64, 0.64], abs=0.01)


def test_a_clock_that_starts_again_is_refused():
    Path("in.ts").write_bytes(write_segment(25) * 2)
    with pytest.raises(UserError, match="in.ts: its clock starts again"):
        copy(Path("in.ts"), "out.mp4")


def test_a_broadcast_with_lost_packets_is_still_refused():
    whole = write_segment(25, sound=False)
    Path("in.ts").write_bytes(whole[: 188 * 9] + whole[188 * 11 :])
    with pytest.raises(UserError, match="damaged"):
        list(read_video(Path("in.ts")))


@pytest.mark.parametrize(("width", "red_gain", "blue_gain"), [(1280, 1.5748, 1.8556), (720, 1.402, 1.772)])
def test_an_untagged_video_has_the_matrix_that_players_assume(width, red_gain, blue_gain):
    y, u, v = 100, 90, 180
    with av.open("in.mp4", "w") as container:
        video = container.add_stream("libx264", 25, {"qp": "0"}, width=width, height=16, pix_fmt="yuv444p")
        frame = av.VideoFrame.from_ndarray(np.tile(np.uint8([y, u, v])[:, None, None], (1, 16, width)), "yuv444p")
        container.mux([*video.encode(frame), *video.encode()])
    expected = 255 * ((y - 16) / 219 + np.array([red_gain * (v - 128), blue_gain * (u - 128)]) / 224)
    assert next(read_video(Path("in.mp4")))[1][8, 8, ::2] == pytest.approx(expected, abs=1)
    with av.open(str(copy(Path("in.mp4"), "out.mp4"))) as result:
        planes = next(result.decode(video=0)).to_ndarray(format="yuv444p")
    assert planes[:, 8, 8].tolist() == pytest.approx([y, u, v], abs=1)


@pytest.mark.parametrize(("name", "result"), [("in.mkv", "out.mp4"), ("in.mov", "out.mkv")])
def test_the_title_and_date_are_kept_and_the_place_is_not(name, result):
    tags = {"title": "A walk", "creation_time": "2021-03-04T05:06:07.000000Z"}
    places = dict.fromkeys(["location", "com.apple.quicktime.location.ISO6709", "comment"], "+12.5000+034.2500/")
    with av.open(name, "w", options={"movflags": "use_metadata_tags"}) as container:
        container.metadata.update(tags | places)
        video = container.add_stream("libx264", 25, width=64, height=48)
        container.mux([*video.encode(av.VideoFrame.from_ndarray(CLIP[0], "rgb24")), *video.encode()])
    with av.open(name) as source, av.open(str(copy(Path(name), result))) as written:
        assert "12.5000" in str(source.metadata) and "12.5000" not in str(written.metadata)
        assert written.metadata.items() >= tags.items()


def test_a_cover_picture_is_not_taken_for_the_film():
    with av.open("in.mp4", "w") as container:
        cover = container.add_stream("mjpeg", 25, width=120, height=120, pix_fmt="yuvj420p")
        cover.disposition = av.stream.Disposition.attached_pic.value
        video = container.add_stream("libx264", 25, width=64, height=48)
        for track, images in ((cover, [scene(0, 120)]), (video, CLIP)):
            for image in images:
                container.mux(track.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
            container.mux(track.encode())
    # FFmpeg writes the tags, which hold the cover, after the track; some taggers put them before it.
    content = Path("in.mp4").read_bytes()
    track, tags = (content.rindex(box) - 4 for box in (b"trak", b"udta"))
    Path("in.mp4").write_bytes(content[:track] + content[tags:] + content[track:tags])
    with av.open("in.mp4") as container:
        assert container.streams.video[0].width == 120

    source = Path("in.mp4")
    assert (video_length(source), video_rate(source)) == (8, 25)
    assert video_piece(source, frame_stamps(source)[2], 3).shape == (3, 48, 64, 3)
    assert np.shape(probe(copy(source, "out.mp4"))[0]) == (8, 48, 64, 3)


@pytest.mark.parametrize(
    ("name", "codec", "open_gop"),
    [
        *[(f"in.{suffix}", "libx264", False) for suffix in ("ts", "mts", "mpg", "avi", "h264")],
        *[(f"in.{suffix}", "libx264", True) for suffix in ("mp4", "ts", "avi")],
        ("in.mpg", "mpeg2video", True),
        ("in.ts", "mpeg2video", True),
        ("in.avi", "mpeg4", True),
    ],
)
def test_reordered_frames_have_even_times_and_pieces_start_at_their_frame(name, codec, open_gop):
    wide = resize(np.random.default_rng(0).integers(0, 256, (8, 24, 3), np.uint8), 48, 144)
    pan = np.array([wide[:, 2 * i : 2 * i + 64] for i in range(40)])
    options = {"g": "12", "bf": "2", "x264-params": f"open-gop={open_gop:d}:b-adapt=0:scenecut=0"}
    source = encode(name, codec, pan, options=options)

    def places(images):
        return [np.abs(pan - image.astype(int)).mean((1, 2, 3)).argmin() for image in images]

    times, images = zip(*read_video(source))
    assert list(times) == [Fraction(i, 25) for i in range(40)] and places(images) == list(range(40))
    stamps = frame_stamps(source)
    for first in (0, 11, 12, 23, 37):
        assert places(video_piece(source, stamps[first], 3)) == [first, first + 1, first + 2]


def test_a_written_avi_is_shown_in_the_order_in_which_it_is_stored():
    with av.open(str(copy(encode("in.mp4", "libx264"), "out.avi"))) as result:
        assert np.diff([frame.pts for frame in result.decode(video=0)]).tolist() == [1] * 7


def test_interlaced_frames_show_their_first_field_without_combs():
    x = np.arange(64)[None, :, None] + np.zeros((48, 1, 3))
    fields = [np.uint8(128 + 100 * np.sin((x - 4 * i) / 5)) for i in range(12)]
    woven = [field.copy() for field in fields[1::2]]
    for frame, field in zip(woven, fields[::2]):
        frame[1::2] = field[1::2]  # the bottom field comes first
    source = encode("in.mkv", "libx264", woven, options={"crf": "5", "x264-params": "bff=1"})
    times, images = zip(*read_video(source))
    assert list(times) == [Fraction(i, 25) for i in range(6)]
    assert np.abs(np.array(images, int) - fields[::2]).mean() < 4 < np.abs(np.array(woven, int) - fields[::2]).mean()
    assert np.array_equal(video_piece(source, frame_stamps(source)[2], 4), images[2:])


# Black, an 18 % grey card, white paper and two highlights, as BT.2408 gives their signals; then BT.709's red.
HDR_SIGNALS = {
    16: [[0] * 3, [0.38] * 3, [0.58] * 3, [0.65] * 3, [0.75] * 3, [0.5325, 0.3270, 0.2201]],
    18: [[0] * 3, [0.38] * 3, [0.75] * 3, [0.85] * 3, [1] * 3, [0.7085, 0.2666, 0.1298]],
}


@pytest.mark.parametrize("curve", HDR_SIGNALS)
def test_hdr_is_tone_mapped_and_written_as_sdr(curve):
    signal = np.uint16(65535 * np.array([HDR_SIGNALS[curve]])).repeat(16, 0).repeat(16, 1)
    with av.open("in.mp4", "w") as container:
        tags = {"colorspace": 9, "color_primaries": 9, "color_trc": curve}
        video = container.add_stream("libx264", 25, {"qp": "0"}, width=96, height=16, pix_fmt="yuv420p10le", **tags)
        frame = av.VideoFrame.from_ndarray(signal, "rgb48le").reformat(
            format=video.pix_fmt, dst_colorspace=9, threads=1
        )
        container.mux([*video.encode(frame), *video.encode()])
    with av.open(str(copy(Path("in.mp4"), "out.mp4"))) as result:
        written = next(result.decode(video=0))
    assert (written.colorspace, written.color_primaries, written.color_trc) == (1, 1, 1)
    for image in (next(read_video(Path("in.mp4")))[1], written.to_ndarray(format="rgb24", threads=1)):
        black, grey, white, bright, brightest, red = image[8, 8::16].astype(int)
        assert black.max() <= 2 and grey == pytest.approx([108] * 3, abs=4)  # 26 of 203 nits, at a gamma of 2.4
        assert 215 < white[1] < bright[1] < brightest[1] < 255
        assert red[0] > 215 and red[1:].max() < 30


@pytest.mark.parametrize(("primaries", "curve"), [(12, 1), (12, 13), (9, 14), (12, 16)])
def test_a_wide_gamut_looks_as_its_bt_709_twin_does(primaries, curve):
    def to_xyz(corners):  # from the (x, y) of red, green and blue, with D65 as white
        columns = np.array([[x, y, 1 - x - y] for x, y in corners]).T
        return columns * np.linalg.solve(columns, [0.9505, 1, 1.0891])

    def filmed(light, primaries):
        power = (light * 203 / 10000) ** 0.1593018
        signal = {
            13: 1.055 * light ** (1 / 2.4) - 0.055,
            16: ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375,
        }.get(curve, light ** (1 / 2.4))
        image = np.tile(np.rint(255 * signal).astype(np.uint8), (16, 16, 1))
        tags = {"colorspace": 6, "color_primaries": primaries, "color_trc": curve}
        return encode(f"{primaries}.mp4", "libx264", [image], "yuv444p", options={"qp": "0"}, **tags)

    wide = {9: [(0.708, 0.292), (0.17, 0.797), (0.131, 0.046)], 12: [(0.68, 0.32), (0.265, 0.69), (0.15, 0.06)]}
    orange = np.array([0.6, 0.15, 0.04])
    xyz = to_xyz([(0.64, 0.33), (0.3, 0.6), (0.15, 0.06)]) @ orange
    source = filmed(np.linalg.solve(to_xyz(wide[primaries]), xyz), primaries)
    _, expected = next(read_video(filmed(orange, 1)))
    for path in (source, copy(source, "out.mp4")):
        assert next(read_video(path))[1] == pytest.approx(expected.astype(int), abs=4)
