"""Reading and writing video files through PyAV."""

from __future__ import annotations

import collections
import contextlib
import heapq
import itertools
import statistics
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from configurator import UserError
from toolbox.formats.files import (
    IMAGE_SUFFIXES,
    UNREAD_SUFFIXES,
    VIDEO_SUFFIXES,
    WRITTEN_VIDEO_SUFFIXES,
    BadFile,
    replacing,
)
from toolbox.formats.images import mirrored, open_header
from toolbox.messages import counted, warn_once

if TYPE_CHECKING:  # at run time, these are imported only when needed
    from av import Packet, VideoFrame, VideoStream
    from av.container import InputContainer, OutputContainer

BT709 = 1  # FFmpeg's numbers for the matrix between RGB and YUV
UNSPECIFIED = 2
BT601_PAL = 5
BT601_NTSC = 6  # the same matrix as PAL's
BT2020 = 9
LIMITED_RANGE = 1  # black is 16 and white is 235
EXACT_COLOURS = 0x2 | 0x2000 | 0x40000  # BILINEAR, FULL_CHR_H_INT, ACCURATE_RND; the default darkens by a level
AV_THREADS = 1  # a loader worker forked while FFmpeg has threads would wait for them for ever
TICKS_PER_FRAME = 8  # the finest step between timestamps that we write
JITTER = 0.15  # in frames: a timestamp this close to an even beat is put on it
AUDIO_RATE = 48000  # samples a second, of audio that is encoded anew
LIBVPX = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
RATE_SAMPLE = 300  # frames from which a rate is measured
OVERLAP = Fraction(1, 5)  # seconds by which timestamps may go back; beyond that, their clock has started again
FASTEST_RATE = 250  # frames a second; timestamps that say more come in bursts
ENCODER_OPTIONS = {"crf": "16", "preset": "fast"}  # each encoder takes those that it knows
QUICK_ENCODER_OPTIONS = {"crf": "15", "preset": "veryfast", "cpu-used": "5"}  # above 720p; loses up to 0.5 dB
# Only these are copied, so no tag of any maker's can tell where a video was taken.
KEPT_TAGS = {"title", "artist", "album", "genre", "comment", "description", "copyright", "date", "creation_time"}
# FFmpeg lists these for a container, but may refuse them once it writes.
DOUBTFUL_AUDIO = {"mp4": ("pcm_", "truehd"), "mov": ("flac", "opus", "truehd"), "avi": ("aac",)}


def is_video(path: Path) -> bool:
    """By its suffix, except that a GIF of one frame is an image."""
    if path.suffix.lower() == ".gif" and path.is_file():
        with contextlib.suppress(BadFile), open_header(path) as header:  # a bad file is named when it is read
            return getattr(header, "is_animated", False)
    return path.suffix.lower() in VIDEO_SUFFIXES


def names_video(output: Path) -> bool:
    """Whether an output is a video to write, and not a folder. A name such as out.gif is neither, and is refused."""
    suffix = output.suffix.lower()
    if output.is_dir() or suffix not in IMAGE_SUFFIXES | VIDEO_SUFFIXES | UNREAD_SUFFIXES:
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


# ---- Reading


@contextlib.contextmanager
def open_video(path: Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    """The file, and the track that holds its film."""
    av = import_av(path)
    try:
        # Absolute, so that a colon is no protocol. Old files have titles in all kinds of encodings.
        with av.open(str(path.absolute()), metadata_errors="replace") as container:
            film = container.streams.best("video")  # the first may be a cover picture
            if film is None or film.codec_context is None:
                raise BadFile(f"{path}: holds no video that PyAV can decode")
            film.codec_context.thread_count = AV_THREADS
            yield container, film
    except av.FFmpegError as error:
        raise BadFile(f"{path}: cannot be read as a video ({error.strerror})") from error


def frame_stamps(path: Path, limit: int | None = None) -> list[int]:
    """The frames' timestamps in the file's own ticks, in order. Nothing is decoded."""
    with open_video(path) as (container, film):
        shown = (packet for packet in container.demux(film) if packet.size and not packet.is_discard)
        stamps = ((packet.dts or 0) if packet.pts is None else packet.pts for packet in shown)
        return sorted(itertools.islice(stamps, limit))


def video_length(path: Path) -> int:
    """The number of frames. They are counted, as many containers do not state it."""
    return len(frame_stamps(path))


def video_rate(path: Path) -> Fraction:
    """Frames a second: as stated, unless the timestamps disagree.

    A browser's WebM states its clock's 1000, and a recording with pauses states its mean.
    """
    with open_video(path) as (container, film):
        stated = Fraction(film.average_rate or film.guessed_rate or 25)
        is_gif = container.format.name == "gif"
        times = sorted({seconds_of(stamp, film.time_base) for stamp in frame_stamps(path, RATE_SAMPLE)})
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]  # seconds
    if not gaps:
        return stated
    usual = statistics.median_low(gaps)
    if is_gif:  # it states the mean, and often rests on a frame
        return 1 / usual
    if usual * stated >= 1.75:
        return (1 / statistics.mean(gap for gap in gaps if gap < 8 * usual)).limit_denominator(1001)
    between_pauses = (1 / statistics.mean(gap for gap in gaps if gap < 1.75 * usual)).limit_denominator(1001)
    return between_pauses if 1.05 * stated < between_pauses < FASTEST_RATE else stated


def seconds_of(ticks: int | None, time_base: Fraction | None) -> Fraction:
    """A timestamp or a duration in seconds; 0 where the file gives none."""
    return Fraction((ticks or 0) * (time_base or 0))


def _side_data(frame: VideoFrame, kind: str) -> Any:
    """Not frame.side_data, which makes a reference cycle, so that frames pile up until they are collected."""
    from av.sidedata.sidedata import SideDataContainer

    with contextlib.suppress(ValueError):  # PyAV lists nothing if one kind is new to it, such as EXIF
        return SideDataContainer(frame).get(kind)  # type: ignore[call-arg]


def orientation_of(frame: VideoFrame) -> tuple[bool, bool, bool]:
    """How a player turns and flips the frame, as the arguments of `mirrored`."""
    matrix = _side_data(frame, "DISPLAYMATRIX")
    if matrix is None:  # where it lists nothing, PyAV still tells the turn
        turn = round(frame.rotation / 90) % 4
        return turn in (1, 3), turn in (2, 3), turn in (1, 2)
    (a, b, _), (c, d, _), _ = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3).tolist()
    if abs(b) > abs(a):  # (x, y) is shown at (a x + c y, b x + d y)
        return True, c < 0, b < 0
    return False, a < 0, d < 0


def _matrix_of(colorspace: int, width: int, height: int) -> int:
    """Where a file names none, players take BT.709 for HD and BT.601 for anything smaller."""
    if colorspace != UNSPECIFIED:
        return colorspace
    return BT709 if max(width, height) >= 1280 or min(width, height) > 576 else BT601_PAL


def upright(frame: VideoFrame, size: tuple[int, int] | None = None, alpha: bool = False) -> np.ndarray:
    """uint8 RGB or RGBA, as a player shows it. `size` is a (width, height) to scale it to before it is turned."""
    width, height = size or (frame.width, frame.height)
    frame.colorspace = _matrix_of(frame.colorspace, frame.width, frame.height)
    image = frame.to_ndarray(
        width=width, height=height, format="rgba" if alpha else "rgb24", interpolation=EXACT_COLOURS, threads=AV_THREADS
    )
    return mirrored(image, *orientation_of(frame))


def has_side_alpha(film: VideoStream) -> bool:
    """WebM keeps transparency beside the picture, where only libvpx looks for it."""
    return film.name in LIBVPX and "1" in (film.metadata.get("alpha_mode"), film.metadata.get("ALPHA_MODE"))


def decode_whole(path: Path, rate: Fraction) -> Iterator[tuple[Fraction, VideoFrame]]:
    """Every frame with its timestamp in seconds. A damaged or torn file is an error, not a shorter video."""
    count = 0
    packets = 0
    end = Fraction(0)  # seconds, of whichever track ends last
    with open_video(path) as (container, film):
        decoder = film.codec_context
        if has_side_alpha(film):
            decoder = import_av(path).CodecContext.create(LIBVPX[film.name], "r")
            decoder.thread_count = AV_THREADS
        start = seconds_of(film.start_time, film.time_base)
        for packet in container.demux():
            if packet.pts is not None:
                end = max(end, seconds_of(packet.pts + (packet.duration or 0), packet.time_base))
            if packet.stream is not film:
                continue
            if packet.size:
                packets += 1
            is_torn = packet.is_corrupt and container.format.name != "mpegts"  # which marks every seam of segments so
            for frame in decoder.decode(packet):
                if is_torn or frame.is_corrupt:
                    raise BadFile(f"{path}: frame {count} of the video is damaged")
                stamp = count / rate if frame.pts is None else seconds_of(frame.pts, film.time_base) - start
                yield stamp, frame
                count += 1
        missing = (container.duration or 0) / 1e6 - end  # seconds
        slack = 0 if packets < film.frames else 0.25  # a header's duration is rough, but its frame count is not
        if count == 0 or missing > 2 / rate + slack:
            raise BadFile(f"{path}: the video is cut short after {count} frames")


def read_video(path: Path, alpha: bool = False) -> Iterator[tuple[Fraction, np.ndarray]]:
    """Upright frames with their times in seconds. Jitter in the timestamps is removed; real gaps are kept.

    With `alpha`, they are RGBA [H, W, 4]; a video without transparency has 255 there.
    """
    rate = video_rate(path)
    time = -1 / rate  # of the frame before
    last_stamp = time
    shift = Fraction(0)  # seconds
    size = None
    for stamp, frame in decode_whole(path, rate):
        if stamp + shift < last_stamp - max(OVERLAP, 4 / rate):
            warn_once(f"{path}: its clock starts again on the way; the parts are joined, and sound may slip a little")
            shift = last_stamp + 1 / rate - stamp
        stamp += shift
        size = size or (frame.width, frame.height)  # which a stream may leave on the way
        gap = (stamp - last_stamp) * rate  # frames
        on_beat = time + round(gap) / rate
        drift = abs(on_beat - stamp) * rate  # frames
        is_jitter = abs(gap - round(gap)) < JITTER and drift < 1
        earliest = time + 1 / rate / TICKS_PER_FRAME  # an encoder needs times that rise
        time = max(on_beat if is_jitter else stamp, earliest)
        last_stamp = stamp
        yield time, upright(frame, size, alpha)


def video_piece(path: Path, stamp: int, count: int) -> np.ndarray:
    """uint8 [count, H, W, 3]: the frames from this one of `frame_stamps` on."""
    with open_video(path) as (container, film):
        size = (film.width, film.height)
        container.seek(stamp, stream=film)
        wanted = (frame for frame in container.decode(film) if frame.pts is None or frame.pts >= stamp)
        images = [upright(frame, size) for frame in itertools.islice(wanted, count)]
    if len(images) < count:
        raise BadFile(f"{path}: some of its frames cannot be decoded")
    return np.stack(images)


# ---- Writing


def first_frame(path: Path) -> VideoFrame:
    _, frame = next(decode_whole(path, video_rate(path)))
    return frame


def warn_of_dropped(path: Path, kept: Iterable[int] = (), chapters: bool = False, aspect: bool = False) -> None:
    """One line for all that a result lacks of this video. It has the tracks at `kept`, and what else is True."""
    frame = first_frame(path)
    with open_video(path) as (source, film):
        kinds = collections.Counter(track.type for track in source.streams if track.index not in (film.index, *kept))
        if source.chapters() and "mp4" in source.format.name:
            kinds -= collections.Counter(["data"])  # MP4 holds its chapters in a track
        dropped = [counted(count, f"{kind} track") for kind, count in kinds.items()]
        if source.chapters() and not chapters:
            dropped.append(counted(len(source.chapters()), "chapter"))
        if (film.sample_aspect_ratio or 1) != 1 and not aspect:
            dropped.append(f"the pixel aspect ratio of {film.sample_aspect_ratio}")
    if any(component.bits > 8 for component in frame.format.components):
        dropped.append("all but 8 bits (tone-map HDR to SDR first)")
    if any(component.is_alpha for component in frame.format.components):
        dropped.append("any transparency")
    if frame.interlaced_frame:
        dropped.append("the mark of interlacing (deinterlace first: ffmpeg -vf bwdif)")
    if _side_data(frame, "SPHERICAL") is not None or _side_data(frame, "STEREO3D") is not None:
        dropped.append("the mark of a 360-degree or 3D video")
    if dropped:
        warn_once(f"{path}: dropped from the result: {', '.join(dropped)}")


def warn_frames_only(path: Path) -> None:
    """Say what is lost when a video's frames are saved as images."""
    warn_of_dropped(path)


def add_video_track(container: OutputContainer, suffix: str, rate: Fraction, image: np.ndarray) -> VideoStream:
    """An encoder for frames the size of `image`: H.264, or VP9 in WebM, at a quality that hides its losses."""
    rate = rate.limit_denominator(65535)
    codec = "libvpx-vp9" if suffix == ".webm" else "libx264"
    options = QUICK_ENCODER_OPTIONS if image.shape[0] * image.shape[1] > 1280 * 720 else ENCODER_OPTIONS
    video: Any = container.add_stream(codec, rate, dict(options))
    video.height, video.width = image.shape[:2]
    video.pix_fmt = "yuv444p" if video.width % 2 or video.height % 2 else "yuv420p"  # 4:2:0 needs even sizes
    ticks_per_frame = 1 if suffix == ".avi" else TICKS_PER_FRAME  # AVI stores a frame for every tick
    video.codec_context.time_base = 1 / rate / ticks_per_frame
    video.codec_context.colorspace = BT601_NTSC
    video.codec_context.color_range = LIMITED_RANGE
    return video


def add_other_tracks(like: Path, source: InputContainer, container: OutputContainer) -> dict[int, tuple[Any, bool]]:
    """For each audio or subtitle track that can be kept, by its index: the new track, and whether it is a copy."""
    is_same_kind = like.suffix.lower() == Path(container.name).suffix.lower()
    doubtful = () if is_same_kind else DOUBTFUL_AUDIO.get(container.format.name, ())
    new_tracks: dict[int, tuple[Any, bool]] = {}
    for track in [*source.streams.audio, *source.streams.subtitles]:
        decoder: Any = track.codec_context
        if decoder is None:  # a codec that FFmpeg does not know, such as a phone's spatial audio
            continue
        is_copy = decoder.name in container.supported_codecs and not decoder.name.startswith(doubtful)
        if track.type == "audio" and not decoder.channels:  # announced, but never sent
            continue
        if is_copy:
            new: Any = container.add_stream_from_template(track)
        elif track.type == "audio":
            codec = "libopus" if container.format.name == "webm" else "aac"
            layout = f"{decoder.channels}c"  # the usual one for that many channels
            new = container.add_stream(codec, rate=AUDIO_RATE, layout=layout)
            warn_once(f"{like}: its {decoder.name} audio does not fit the output and is encoded as {codec}")
        else:
            continue
        new.metadata.update({key: value for key, value in track.metadata.items() if key in ("language", "title")})
        new.disposition = track.disposition.value  # such as default or forced
        new_tracks[track.index] = (new, is_copy)
    return new_tracks


def other_packets(source: InputContainer, new_tracks: dict[int, tuple[Any, bool]], skip: Fraction) -> Iterator[Packet]:
    """The content of the new tracks, `skip` seconds earlier than in the source."""
    if not new_tracks:
        return
    latest: dict[int, int] = {}  # each track's last timestamp, in its own ticks
    shifts: collections.Counter[int] = collections.Counter()
    for packet in source.demux(*new_tracks):
        track = packet.stream.index
        stream, is_copy = new_tracks[track]
        is_last = packet.size == 0  # each track ends with an empty packet
        if packet.dts is not None and stream.type == "audio":
            back = latest.get(track, packet.dts) - packet.dts
            if 0 < back * packet.time_base < OVERLAP:  # sound that the segment before has played
                continue
            if back > 0:  # the clock starts again
                shifts[track] += back + (packet.duration or 1)
            latest[track] = packet.dts
        ticks = round(skip / packet.time_base) - shifts[track]
        if packet.pts is not None:
            packet.pts -= ticks
        if packet.dts is not None:
            packet.dts -= ticks
        if not is_copy:
            for frame in packet.decode():
                yield from stream.encode(frame)
            if is_last:
                yield from stream.encode()
        elif not is_last:
            packet.stream = stream
            yield packet


def carry_over(
    like: Path, source: InputContainer, film: VideoStream, container: OutputContainer, video: VideoStream, audio: bool
) -> tuple[Fraction, Iterator[Packet]]:
    """Make the new video like the source. Returns the second at which its picture starts, and the packets to copy."""
    tags = {key.lower(): value for key, value in source.metadata.items()}
    container.metadata.update({key: value for key, value in tags.items() if key in KEPT_TAGS})
    decoder = film.codec_context
    encoder = video.codec_context
    encoder.color_primaries = decoder.color_primaries
    encoder.color_trc = decoder.color_trc
    is_yuv = decoder.pix_fmt is not None and decoder.pix_fmt.startswith("yuv")  # a GIF has no matrix to keep
    if is_yuv and decoder.colorspace in (BT709, UNSPECIFIED, BT601_PAL, BT2020):
        encoder.colorspace = decoder.colorspace
    aspect = Fraction(film.sample_aspect_ratio or 1)  # a pixel's width over its height
    if aspect != 1:
        is_transposed, _, _ = orientation_of(first_frame(like))
        encoder.sample_aspect_ratio = 1 / aspect if is_transposed else aspect

    new_tracks = add_other_tracks(like, source, container) if audio else {}
    keeps_chapters = audio and container.format.name != "avi"
    if keeps_chapters:
        container.set_chapters(source.chapters())
    keeps_aspect = encoder.name == "libx264"  # PyAV can put it only into the codec's header, and VP9 has no room
    warn_of_dropped(like, new_tracks, keeps_chapters, keeps_aspect)

    picture_start = seconds_of(film.start_time, film.time_base)
    file_start = Fraction(max(source.start_time or 0, 0), 10**6)  # a broadcast's clock may start at any hour
    skip = min(file_start, picture_start) if new_tracks else picture_start
    return picture_start - skip, other_packets(source, new_tracks, skip)


def encoded_packets(
    video: VideoStream, frames: Iterable[tuple[Fraction, np.ndarray]], start: Fraction
) -> Iterator[Packet]:
    import av

    encoder = video.codec_context
    matrix = _matrix_of(encoder.colorspace, video.width, video.height)
    converter = av.video.reformatter.VideoReformatter()  # one for all frames, as setting it up is slow
    for time, image in frames:
        frame = converter.reformat(
            av.VideoFrame.from_ndarray(image, "rgb24"),
            format=video.pix_fmt,
            dst_colorspace=matrix if matrix in (BT709, BT2020) else BT601_PAL,
            dst_color_range=LIMITED_RANGE,
            interpolation=EXACT_COLOURS,
            threads=AV_THREADS,
        )
        frame.time_base = encoder.time_base
        frame.pts = round((start + time) / encoder.time_base)
        yield from video.encode(frame)
    yield from video.encode()  # the frames that the encoder still holds


def write_video(
    path: Path, frames: Iterator[tuple[Fraction, np.ndarray]], rate: Fraction, like: Path | None, audio: bool = True
) -> None:
    """Encode (seconds, image) pairs, with the colour description and pixel shape of the video `like`.

    KEPT_TAGS are copied; and its audio, subtitles and chapters, unless `audio` is False as they would no longer fit.
    """
    av = import_av(path)
    first = next(frames)
    with open_video(like) if like else contextlib.nullcontext() as source, replacing(path) as partial:
        try:
            with av.open(str(partial.absolute()), "w") as container:
                video = add_video_track(container, path.suffix.lower(), rate, first[1])
                start = Fraction(0)
                copied: Iterator[Packet] = iter([])
                if like and source:
                    start, copied = carry_over(like, *source, container, video, audio)
                container.start_encoding()

                encoded = encoded_packets(video, itertools.chain([first], frames), start)
                # In the order of time, so that no track piles up in memory while it waits for another.
                for packet in heapq.merge(encoded, copied, key=lambda packet: seconds_of(packet.dts, packet.time_base)):
                    container.mux(packet)
        except av.FFmpegError as error:
            raise UserError(f"{path}: cannot be written ({error.strerror})") from error
