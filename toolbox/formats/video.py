"""Video files, through PyAV. Frames are upright, progressive, 8-bit SDR of square pixels; times are in seconds."""

from __future__ import annotations

import collections
import contextlib
import heapq
import itertools
import re
import statistics
from collections.abc import Collection, Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from configurator import UserError
from toolbox.formats.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, WRITTEN_VIDEO_SUFFIXES, BadFile, replacing
from toolbox.formats.images import open_header
from toolbox.formats.messages import counted, warn_once

if TYPE_CHECKING:  # at run time, these are imported only when needed
    from av import Packet, VideoFrame, VideoStream
    from av.container import InputContainer, OutputContainer

BT709, UNSPECIFIED, BT601, SRGB, PQ, HLG = 1, 2, 6, 13, 16, 18  # ITU-T H.273's numbers, which describe colours
WIDE_GAMUTS = {  # by the number of their primaries: the matrix from their linear RGB to BT.709's
    9: ((1.660, -0.587, -0.073), (-0.125, 1.133, -0.008), (-0.018, -0.101, 1.119)),  # BT.2020
    11: ((1.158, -0.155, -0.003), (-0.042, 1.046, -0.004), (-0.018, -0.079, 1.097)),  # DCI-P3
    12: ((1.225, -0.225, 0), (-0.042, 1.042, 0), (-0.020, -0.078, 1.098)),  # Display P3
}
FLAT_LAYOUTS = {"SPHERICAL": (4,), "STEREO3D": (0, 8)}  # FFmpeg's rectilinear; 2D and unspecified
EXACT_COLOURS = 0x2 | 0x2000 | 0x40000  # BILINEAR, FULL_CHR_H_INT, ACCURATE_RND; the default darkens by a level
CODEC_NOISE = 8  # levels by which a video's black, or its transparency, may be off
AV_THREADS = 1  # a loader worker forked while FFmpeg has threads would wait for them for ever
TICKS_PER_FRAME = 8  # the finest step between timestamps that we write
JITTER = 0.15  # in frames: a timestamp this close to an even beat is put on it
FASTEST_RATE = 250  # frames a second; timestamps that say more come in bursts
LIBVPX = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
ENCODER_OPTIONS = {"crf": "16", "preset": "fast"}  # each encoder takes those that it knows
QUICK_ENCODER_OPTIONS = {"crf": "15", "preset": "veryfast", "cpu-used": "5"}  # above 720p; loses up to 0.5 dB
KEPT_TAGS = {"title", "language", "copyright", "date", "creation_time"}  # any other may tell a place or a person
POSITION = re.compile(  # as drones and dashcams log it in subtitles
    r"(GPS|latitude)[\WNSEW]+\d+\.\d|\d\.\d{4}.{1,40}\d\.\d{4}|\$G[NP][A-Z]{3},|\d° ?[\d.]+('|′)".encode(), re.I | re.S
)
UNFIT_AUDIO = {"mp4": ("truehd",), "mov": ("flac", "opus", "truehd"), "avi": ("aac", "adpcm")}  # listed, but refused


def is_video(path: Path) -> bool:
    """By its suffix, except that a GIF of one frame is an image."""
    if path.suffix.lower() == ".gif" and path.is_file():
        with contextlib.suppress(BadFile), open_header(path) as header:  # a bad file is named when it is read
            return getattr(header, "is_animated", False)
    return path.suffix.lower() in VIDEO_SUFFIXES


def names_video(output: Path) -> bool:
    """Whether an output is a video to write, and not a folder. A name such as out.gif is neither, and is refused."""
    suffix = output.suffix.lower()
    if output.is_dir() or suffix not in IMAGE_SUFFIXES | VIDEO_SUFFIXES:
        return False
    if suffix not in WRITTEN_VIDEO_SUFFIXES:
        choices = ", ".join(sorted(WRITTEN_VIDEO_SUFFIXES))
        raise UserError(f"{output}: {suffix} cannot be written; name a folder, or a video ending in one of {choices}")
    return True


def video_suffix(source: Path) -> str:
    """For a result that is named after its input: the same suffix, or else .mp4."""
    return source.suffix if source.suffix.lower() in WRITTEN_VIDEO_SUFFIXES else ".mp4"


def import_av(path: Path) -> ModuleType:
    try:
        import av
    except ImportError as error:
        raise UserError(f"{path}: video files need PyAV; run: pip install av") from error
    return av


def seconds(ticks: int | None, time_base: Fraction | None) -> Fraction:
    """0 where the file gives none."""
    return Fraction((ticks or 0) * (time_base or 0))


# ---- Reading


@contextlib.contextmanager
def open_video(path: Path) -> Iterator[tuple[Any, VideoStream]]:
    """The file, and the track that holds its film."""
    av = import_av(path)
    try:
        # Absolute, so that a colon is no protocol. Old files have titles in all kinds of encodings.
        with av.open(str(path.absolute()), metadata_errors="replace") as container:
            film = container.streams.best("video")  # the first may be a cover picture
            if film is None or film.codec_context is None:
                raise BadFile(f"{path}: holds no video that PyAV can decode")
            yield container, film
    except av.FFmpegError as error:
        raise BadFile(f"{path}: cannot be read as a video ({error.strerror})") from error


def stamped_packets(container: InputContainer, film: VideoStream) -> Iterator[Packet]:
    """The film's packets. One that has no timestamp, as in a raw stream, follows the one before."""
    following = 0
    for packet in container.demux(film):
        if packet.pts is None or lacks_order(container, film):
            packet.pts = following if packet.dts is None else packet.dts
        following = packet.pts + (packet.duration or 1)
        yield packet


def lacks_order(container: InputContainer, film: VideoStream) -> bool:
    """Whether the file tells only when frames are decoded, though they are shown in another order."""
    return container.format.name in ("avi", "mpeg", "h264", "hevc") and film.name in ("h264", "hevc")


def frame_stamps(path: Path) -> list[int]:
    """The frames' timestamps in the file's own ticks, in order. Nothing is decoded."""
    with open_video(path) as (container, film):
        packets = stamped_packets(container, film)
        return sorted(packet.pts or 0 for packet in packets if packet.size and not packet.is_discard)


def video_length(path: Path) -> int:
    """The number of frames. They are counted, as many containers do not state it."""
    return len(frame_stamps(path))


def video_rate(path: Path) -> Fraction:
    """As stated, unless the timestamps disagree: a browser states its clock's 1000, and a paused recording its mean."""
    with open_video(path) as (_, film):
        stated = Fraction(film.average_rate or film.guessed_rate or 25)
        gaps = np.diff(np.unique(frame_stamps(path))).tolist()  # ticks
        if not gaps:
            return stated
        pause = 1.75 * statistics.median_low(gaps)
        usual = [gap for gap in gaps if gap < pause]
        measured = len(usual) / seconds(sum(usual), film.time_base)
    if abs(measured / stated - 1) < 0.05 or measured > FASTEST_RATE:
        return stated
    return measured.limit_denominator(1001)


def decode(path: Path, seek: int | None = None) -> Iterator[VideoFrame]:
    """The frames from the start, or from a keyframe near the timestamp `seek`."""
    with open_video(path) as (container, film):
        decoder = film.codec_context
        # WebM keeps transparency beside the picture, where only libvpx looks for it.
        alpha_mode = film.metadata.get("alpha_mode") or film.metadata.get("ALPHA_MODE")
        if film.name in LIBVPX and alpha_mode == "1":
            decoder = import_av(path).CodecContext.create(LIBVPX[film.name], "r")
        decoder.thread_count = AV_THREADS
        packets = stamped_packets(container, film)
        if seek is not None:
            container.seek(seek, stream=film)
            # A packet without a position shares a block of an .mpg, and after a seek its timestamp is a guess.
            packets = itertools.dropwhile(lambda packet: not packet.is_keyframe or packet.pos is None, packets)
        waiting: collections.deque = collections.deque(maxlen=decoder.reorder_depth + 1)  # the decoder's timestamps
        for packet in packets:
            waiting.append(packet.pts)
            is_torn = packet.is_corrupt and container.format.name != "mpegts"  # which marks every seam of segments so
            for frame in decoder.decode(packet):
                if waiting and lacks_order(container, film):
                    frame.pts = waiting.popleft()
                if is_torn or frame.is_corrupt:
                    raise BadFile(f"{path}: the video is damaged")
                yield frame


def first_frame(path: Path) -> VideoFrame:
    for frame in decode(path):
        return frame
    raise BadFile(f"{path}: none of its frames can be decoded")


def deinterlaced(frames: Iterable[VideoFrame]) -> Iterator[VideoFrame]:
    """One frame for each frame, at the time of its first field."""
    from av.filter import Graph

    # A filter takes frames of one form, and a broadcast may change it on the way.
    runs = itertools.groupby(frames, lambda frame: (frame.interlaced_frame, frame.width, frame.height))
    for (is_interlaced, _, _), run in runs:
        if not is_interlaced:
            yield from run
            continue
        first = next(run)
        graph: Any = Graph()
        graph.threads = AV_THREADS
        graph.link_nodes(graph.add_buffer(first), graph.add("bwdif", "send_frame"), graph.add("buffersink"))
        for frame in itertools.chain([first], run, [None]):  # None asks for the frame that it holds back  # noqa: B031
            graph.push(frame)
            with contextlib.suppress(BlockingIOError, EOFError):
                while True:
                    yield graph.vpull()


def hdr_light(signal: np.ndarray, curve: int) -> np.ndarray:
    """Linear RGB [3, N] by BT.2100's formulas. 1 is a sheet of white paper, at 203 nits."""
    if curve == PQ:
        power = signal ** (1 / 78.84375)
        ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
        return 10000 / 203 * ratio ** (1 / 0.1593018)
    highlights = (np.exp((signal - 0.5599107) / 0.1788328) + 0.2846689) / 12
    scene = np.where(signal < 0.5, signal**2 / 3, highlights)
    luminance = np.array([0.2627, 0.6780, 0.0593], np.float32) @ scene
    return 1000 / 203 * luminance**0.2 * scene


def in_bt709(signal: np.ndarray, curve: int, primaries: int) -> np.ndarray:
    """HDR or a wide gamut to SDR, as RGB [3, N] from 0 to 1. FFmpeg's own takes seconds to start, and greys white."""
    gamma = 2.2 if curve == SRGB else 2.4
    light = hdr_light(signal, curve) if curve in (PQ, HLG) else signal**gamma
    if primaries in WIDE_GAMUTS:
        light = np.array(WIDE_GAMUTS[primaries], np.float32) @ light
    if curve in (PQ, HLG):  # up to 0.5 nothing changes; above, x becomes 1 - 1 / 4x
        peak = np.maximum(light.max(0), 0.5)
        light *= (1 - 0.25 / peak) / peak  # one gain for all channels keeps the hue
    return light.clip(0, 1) ** (1 / gamma)


def is_beyond_bt709(frame: VideoFrame) -> bool:
    return frame.color_trc in (PQ, HLG) or frame.color_primaries in WIDE_GAMUTS


def side_data(frame: VideoFrame, kind: str) -> np.ndarray | None:
    """Its int32 fields. Not frame.side_data, which makes a reference cycle, so that frames pile up."""
    from av.sidedata.sidedata import SideDataContainer

    with contextlib.suppress(ValueError, KeyError):  # PyAV lists nothing if one kind is new to it, such as EXIF
        return np.frombuffer(SideDataContainer(frame)[kind], np.int32)  # type: ignore[call-arg, call-overload]
    return None


def assumed_matrix(colorspace: int, width: int, height: int) -> int:
    """Between RGB and YUV. Where a file names none, players take BT.709 for HD and BT.601 for anything smaller."""
    if colorspace != UNSPECIFIED:
        return colorspace
    return BT709 if max(width, height) >= 1280 or min(width, height) > 576 else BT601


def shown_size(film: VideoStream, width: int, height: int) -> tuple[int, int]:
    """(width, height) in square pixels, before any turn. One side is stretched, so that no detail is lost."""
    aspect = film.sample_aspect_ratio or 1  # a pixel's width over its height
    if aspect > 1.01:  # less is what a scaler's rounding leaves
        return 2 * round(width * aspect / 2), height
    if aspect < 0.99:
        return width, 2 * round(height / aspect / 2)
    return width, height


def as_shown(frame: VideoFrame, width: int, height: int, alpha: bool = False) -> np.ndarray:
    """uint8 RGB or RGBA, as a player shows it at this size."""
    frame.colorspace = assumed_matrix(frame.colorspace, frame.width, frame.height)
    has_alpha = any(component.is_alpha for component in frame.format.components)
    pixels = "rgba" if alpha or has_alpha else "rgb24"
    if is_beyond_bt709(frame):
        pixels = "gbrapf32le"  # FFmpeg garbles rgb48 here
    image = frame.to_ndarray(width=width, height=height, format=pixels, interpolation=EXACT_COLOURS, threads=AV_THREADS)
    if is_beyond_bt709(frame):
        planes = image.reshape(-1, 4).T.copy()  # [4, H * W]
        planes[:3] = in_bt709(planes[:3], frame.color_trc, frame.color_primaries)
        image = np.rint(255 * planes).astype(np.uint8).T.reshape(image.shape)
    if has_alpha and not alpha:  # over black, so that what was erased stays hidden
        opacity = np.where(image[..., 3:] > CODEC_NOISE, image[..., 3:] / np.float32(255), 0)
        image = np.rint(image * opacity).astype(np.uint8)
    matrix = side_data(frame, "DISPLAYMATRIX")
    if matrix is not None and np.linalg.det(matrix.reshape(3, 3)) < 0:  # it mirrors, as well as turning
        image = image[::-1]
    image = np.rot90(image, round(frame.rotation / 90))
    return np.ascontiguousarray(image if alpha else image[..., :3])


def read_video(path: Path, alpha: bool = False) -> Iterator[tuple[Fraction, np.ndarray]]:
    """(time, RGB), or with `alpha` RGBA. Jitter in the timestamps is removed; real gaps are kept."""
    rate = video_rate(path)
    count = video_length(path)
    with open_video(path) as (container, film):  # a torn file is an error, not a shorter video
        end = Fraction(0)
        for packet in container.demux():
            ticks = (packet.pts or 0) + (packet.duration or 0)
            end = max(end, seconds(ticks, packet.time_base))
        missing = (container.duration or 0) / 1e6 - end  # seconds
        slack = 0 if count < film.frames else 0.25  # a header's duration is rough, but its frame count is not
        if missing > 2 / rate + slack:
            raise BadFile(f"{path}: the video is cut short after {count} frames")
        first = first_frame(path)
        size = shown_size(film, first.width, first.height)  # later frames may have another

    time = last_stamp = -1 / rate  # of the frame before
    for frame in deinterlaced(decode(path)):
        stamp = seconds(frame.pts, frame.time_base) - seconds(first.pts, first.time_base)
        gap = (stamp - last_stamp) * rate  # frames
        if gap < -4:
            raise BadFile(f"{path}: its clock starts again after {float(time):.1f} s; give its parts one by one")
        on_beat = time + round(gap) / rate
        drift = abs(on_beat - stamp) * rate  # frames
        is_jitter = abs(gap - round(gap)) < JITTER and drift < 1
        earliest = time + 1 / rate / TICKS_PER_FRAME  # an encoder needs times that rise
        time = max(on_beat if is_jitter else stamp, earliest)
        last_stamp = stamp
        yield time, as_shown(frame, *size, alpha)


def video_piece(path: Path, stamp: int, count: int) -> np.ndarray:
    """uint8 [count, H, W, 3]: the frames from this one of `frame_stamps` on."""
    with open_video(path) as (_, film):
        size = shown_size(film, film.width, film.height)
        start = seconds(stamp, film.time_base)
        # Without an index, as in .ts and .mpg, a seek lands late, so earlier ones are tried. A raw stream has none.
        second = round(1 / seconds(1, film.time_base))  # ticks
        seeks = [stamp - lead * second for lead in (0, 1, 4, 16, 64)]
        seeks = [seek for seek in seeks if film.start_time is not None and seek > film.start_time]
    for seek in [*seeks, None]:
        frames = decode(path, seek)
        first = list(itertools.islice(frames, 1))
        if first and (first[0].pts or 0) <= stamp:
            break
    frames = deinterlaced(itertools.chain(first, frames))
    wanted = (frame for frame in frames if seconds(frame.pts, frame.time_base) >= start)
    images = [as_shown(frame, *size) for frame in itertools.islice(wanted, count)]
    if len(images) < count:
        raise BadFile(f"{path}: some of its frames cannot be decoded")
    return np.stack(images)


# ---- Writing


def warn_frames_only(path: Path, tracks: Collection[int] = ()) -> None:
    """One line for all that a result lacks of this video. It is bare frames, or a video with these other `tracks`."""
    with open_video(path) as (source, film):
        kept = {film.index, *tracks}
        kinds = collections.Counter(track.type for track in source.streams if track.index not in kept)
        dropped = [counted(count, f"{kind} track") for kind, count in kinds.items() if kind != "data"]
    frame = first_frame(path)
    if frame.format.components[0].bits > 8 or is_beyond_bt709(frame):
        dropped.append("all but 8 bits of SDR in BT.709")
    if dropped:
        warn_once(f"{path}: dropped from the result: {', '.join(dropped)}")


def kept_tags(tags: dict[str, str]) -> dict[str, str]:
    return {key.lower(): value for key, value in tags.items() if key.lower() in KEPT_TAGS}


def add_video_track(container: OutputContainer, rate: Fraction, image: np.ndarray) -> VideoStream:
    """An encoder for frames the size of `image`: H.264, or VP9 in WebM, at a quality that hides its losses."""
    rate = rate.limit_denominator(65535)
    height, width, _ = even_sized(image).shape
    codec = "libvpx-vp9" if container.format.name == "webm" else "libx264"
    options = QUICK_ENCODER_OPTIONS if height * width > 1280 * 720 else ENCODER_OPTIONS
    video: Any = container.add_stream(codec, rate, options, width=width, height=height, colorspace=BT601)
    video.color_range = 1  # black is 16 and white is 235
    video.codec_context.time_base = 1 / rate / TICKS_PER_FRAME
    if container.format.name == "avi":  # it stores a frame for every tick, and no order of showing
        video.codec_context.time_base = 1 / rate
        video.max_b_frames = 0
    return video


def copy_look(like: Path, frame: VideoFrame, video: VideoStream) -> None:
    """Give the new video the colour description of `like`, of which this is a frame."""
    for kind, flat in FLAT_LAYOUTS.items():
        fields = side_data(frame, kind)
        if fields is not None and fields[0] not in flat:  # PyAV cannot mark a result so, and it would play flat
            raise BadFile(f"{like}: is a 360-degree or 3D video; export a flat view of it, or its frames")
    if is_beyond_bt709(frame):
        video.colorspace = video.color_primaries = BT709
        video.color_trc = SRGB if frame.color_trc == SRGB else BT709
    else:
        video.color_primaries = frame.color_primaries
        video.color_trc = frame.color_trc
        if frame.format.name.startswith("yuv"):  # a GIF has no matrix to keep
            video.colorspace = frame.colorspace


def add_other_tracks(like: Path, source: InputContainer, container: OutputContainer) -> dict[int, Any]:
    """A new track for each audio or subtitle track that can be kept, by the old one's index."""
    unfit = UNFIT_AUDIO.get(container.format.name, ())
    tracks = {}
    for old in [*source.streams.audio, *source.streams.subtitles]:
        decoder: Any = old.codec_context
        if decoder is None or (old.type == "audio" and not decoder.channels):  # an unknown codec, or never sent
            continue
        if decoder.name in container.supported_codecs and not decoder.name.startswith(unfit):
            new: Any = container.add_stream_from_template(old)
            if decoder.name.startswith("pcm_"):  # MP4 needs a layout, which many files leave out
                new.layout = f"{decoder.channels}c"
        elif old.type == "audio":
            codec = "libopus" if container.format.name == "webm" else "aac"
            new = container.add_stream(codec, rate=48000, layout=f"{decoder.channels}c")  # the usual layout for so many
            warn_once(f"{like}: its {decoder.name} audio does not fit the output and is encoded as {codec}")
        else:
            continue
        new.metadata.update(kept_tags(old.metadata))
        new.disposition = old.disposition.value  # such as default or forced
        tracks[old.index] = new
    return tracks


def other_packets(source: InputContainer, tracks: dict[int, Any], skip: Fraction) -> Iterator[Packet]:
    """The content of the new tracks, `skip` seconds earlier than in the source."""
    latest: dict[int, int] = {}  # each track's last timestamp
    for packet in source.demux(*tracks):
        index = packet.stream.index
        new = tracks[index]
        if packet.pts is not None and packet.dts is not None:
            if packet.dts < latest.get(index, packet.dts):  # sound that the segment before has played
                continue
            latest[index] = packet.dts
            packet.pts -= round(skip / packet.time_base)
            packet.dts -= round(skip / packet.time_base)
        if new.codec_context.is_encoder:
            for frame in packet.decode():
                yield from new.encode(frame)
            if packet.size == 0:  # each track ends with an empty packet
                yield from new.encode()
        elif packet.size and not (new.type == "subtitle" and POSITION.search(bytes(packet))):
            packet.stream = new
            yield packet


def even_sized(image: np.ndarray) -> np.ndarray:
    """With an odd last row or column repeated. Most players show only 4:2:0, which needs even sizes."""
    height, width, _ = image.shape
    padding = [(0, height % 2), (0, width % 2), (0, 0)]
    return np.pad(image, padding, "edge")


def encoded(video: VideoStream, frames: Iterable[tuple[Fraction, np.ndarray]], delay: Fraction) -> Iterator[Packet]:
    import av

    converter = av.video.reformatter.VideoReformatter()  # one for all frames, as setting it up is slow
    for time, image in frames:
        frame = av.VideoFrame.from_ndarray(even_sized(image), "rgb24")
        frame.colorspace = assumed_matrix(video.colorspace, video.width, video.height)
        frame.time_base = video.codec_context.time_base
        frame.pts = round((delay + time) / frame.time_base)
        frame = converter.reformat(
            frame, format="yuv420p", dst_color_range="MPEG", interpolation=EXACT_COLOURS, threads=AV_THREADS
        )
        yield from video.encode(frame)
    yield from video.encode()  # the frames that the encoder still holds


def write_video(
    path: Path, frames: Iterator[tuple[Fraction, np.ndarray]], rate: Fraction, like: Path | None, audio: bool = True
) -> None:
    """Encode (time, RGB) pairs. With `audio`, the sound, subtitles and chapters of the video `like` go with them."""
    av = import_av(path)
    first = next(frames)
    delay = Fraction(0)  # seconds by which the picture starts after the sound
    copied: Iterable[Packet] = []
    with open_video(like) if like else contextlib.nullcontext() as opened, replacing(path) as partial:
        try:
            with av.open(str(partial.absolute()), "w") as container:
                video = add_video_track(container, rate, first[1])
                if like and opened:
                    source, film = opened
                    frame = first_frame(like)
                    copy_look(like, frame, video)
                    container.metadata.update(kept_tags(source.metadata))
                    container.set_chapters(source.chapters() if audio else [])
                    tracks = add_other_tracks(like, source, container) if audio else {}
                    warn_frames_only(like, tracks)
                    if tracks:
                        start = Fraction(max(source.start_time or 0, 0), 10**6)  # a broadcast's may be any hour
                        delay = seconds(max(frame.pts or 0, film.start_time or 0), film.time_base) - start
                        copied = other_packets(source, tracks, start)
                container.start_encoding()

                pictures = encoded(video, itertools.chain([first], frames), delay)
                # In the order of time, so that no track piles up in memory while it waits for another.
                for packet in heapq.merge(pictures, copied, key=lambda packet: seconds(packet.dts, packet.time_base)):
                    container.mux(packet)
        except av.FFmpegError as error:
            raise UserError(f"{path}: cannot be written ({error.strerror})") from error
