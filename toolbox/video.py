"""Reading and writing video files through PyAV."""

from __future__ import annotations

import collections
import contextlib
import heapq
import io
import itertools
import statistics
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from configurator import UserError
from toolbox.files import IMAGE_SUFFIXES, UNREAD_SUFFIXES, VIDEO_SUFFIXES, WRITTEN_VIDEO_SUFFIXES, BadFile, replacing
from toolbox.images import mirrored, open_header
from toolbox.messages import counted, some, warn_once

if TYPE_CHECKING:  # at run time, these are imported only when needed
    from av import Packet, VideoCodecContext, VideoFrame, VideoStream
    from av.container import InputContainer, OutputContainer
    from av.stream import Stream


BT709 = 1  # FFmpeg's numbers for the matrix between RGB and YUV
UNSPECIFIED = 2
BT601_PAL = 5
BT601_NTSC = 6  # the same matrix as PAL's
BT2020 = 9
LIMITED_RANGE = 1  # black is 16 and white is 235
HDR_CURVES = (16, 18)  # FFmpeg's numbers for PQ and HLG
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
# These describe the file, and would be wrong in a new one.
FILE_TAGS = {"major_brand", "minor_version", "compatible_brands", "encoder", "software", "duration", "timecode"}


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


@contextlib.contextmanager
def open_video(path: Path) -> Iterator[InputContainer]:
    av = import_av(path)
    try:
        # Absolute, so that a colon is no protocol. Old files have titles in all kinds of encodings.
        with av.open(str(path.absolute()), metadata_errors="replace") as container:
            if not container.streams.video:
                raise BadFile(f"{path}: holds no video")
            decoder = container.streams.video[0].codec_context
            if decoder is None:
                raise BadFile(f"{path}: its video codec is one that PyAV cannot decode")
            decoder.thread_count = AV_THREADS
            yield container
    except av.FFmpegError as error:
        raise BadFile(f"{path}: cannot be read as a video ({error.strerror})") from error


def frame_packets(container: InputContainer) -> Iterator[Packet]:
    """The packets that hold a frame to show, undecoded."""
    return (packet for packet in container.demux(video=0) if packet.size and not packet.is_discard)


def video_length(path: Path) -> int:
    """The number of frames. They are counted, as many containers do not state it."""
    with open_video(path) as container:
        return sum(1 for _ in frame_packets(container))


def frame_stamps(path: Path) -> list[int]:
    """The frames' timestamps in the file's own ticks, in order. Nothing is decoded."""
    with open_video(path) as container:
        return sorted((packet.dts or 0) if packet.pts is None else packet.pts for packet in frame_packets(container))


def video_rate(path: Path) -> Fraction:
    """Frames a second: as stated, unless the timestamps disagree.

    A browser's WebM states its clock's 1000, and a recording with pauses states its mean.
    """
    with open_video(path) as container:
        stream = container.streams.video[0]
        stated = Fraction(stream.average_rate or stream.guessed_rate or 25)
        is_gif = container.format.name == "gif"
        packets = itertools.islice(frame_packets(container), RATE_SAMPLE)
        times = sorted({seconds_of(packet.pts, stream.time_base) for packet in packets if packet.pts is not None})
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

    return SideDataContainer(frame).get(kind)  # type: ignore[call-arg]


def orientation_of(frame: VideoFrame) -> tuple[bool, bool, bool]:
    """How a player turns and flips the frame, as the arguments of `mirrored`."""
    try:
        matrix = _side_data(frame, "DISPLAYMATRIX")
    except ValueError:  # PyAV lists nothing if one kind is new to it, such as EXIF; it still tells the turn
        turn = round(frame.rotation / 90) % 4
        return turn in (1, 3), turn in (2, 3), turn in (1, 2)
    if matrix is None:
        return False, False, False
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


def warn_of_losses(path: Path, frame: VideoFrame, size: tuple[int, int], alpha: bool = False) -> None:
    """Say what `upright` does not keep of this frame."""
    bits = max(component.bits for component in frame.format.components)
    if frame.color_trc in HDR_CURVES:
        warn_once(f"{path}: HDR video is cut to 8 bits, so results may show banding; tone-map it to SDR first")
    elif bits > 8:
        warn_once(f"{path}: {bits}-bit video is cut to 8 bits")
    if frame.interlaced_frame:
        warn_once(f"{path}: is interlaced, so motion will look combed; deinterlace it first (ffmpeg -vf bwdif)")
    if (frame.width, frame.height) != size:
        warn_once(f"{path}: changes size in mid-stream; all frames are scaled to the first one's {size[0]}x{size[1]}")
    if not alpha and any(component.is_alpha for component in frame.format.components):
        warn_once(f"{path}: any transparency is dropped")
    with contextlib.suppress(ValueError):  # as in `orientation_of`
        if _side_data(frame, "SPHERICAL") is not None or _side_data(frame, "STEREO3D") is not None:
            warn_once(f"{path}: its mark as a 360-degree or 3D video is dropped, so players will show a flat picture")


def _decoder_of(path: Path, stream: VideoStream) -> VideoCodecContext:
    """WebM keeps transparency beside the picture, where only libvpx looks for it."""
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    if tags.get("alpha_mode") != "1" or stream.name not in LIBVPX:
        return stream.codec_context
    decoder = import_av(path).CodecContext.create(LIBVPX[stream.name], "r")
    decoder.thread_count = AV_THREADS
    return decoder


def decode_whole(path: Path, rate: Fraction) -> Iterator[tuple[Fraction, VideoFrame]]:
    """Every frame with its timestamp in seconds. A damaged or torn file is an error, not a shorter video."""
    count = 0
    packets = 0
    end = Fraction(0)  # seconds, of whichever track ends last
    with open_video(path) as container:
        stream = container.streams.video[0]
        decoder = _decoder_of(path, stream)
        start = seconds_of(stream.start_time, stream.time_base)
        for packet in container.demux():
            if packet.pts is not None:
                end = max(end, seconds_of(packet.pts + (packet.duration or 0), packet.time_base))
            if packet.stream is not stream:
                continue
            if packet.size:
                packets += 1
            is_torn = packet.is_corrupt and container.format.name != "mpegts"  # which marks every seam of segments so
            for frame in decoder.decode(packet):
                if is_torn or frame.is_corrupt:
                    raise BadFile(f"{path}: frame {count} of the video is damaged")
                stamp = count / rate if frame.pts is None else seconds_of(frame.pts, stream.time_base) - start
                yield stamp, frame
                count += 1
        missing = (container.duration or 0) / 1e6 - end  # seconds
        slack = 0 if packets < stream.frames else 0.25  # a header's duration is rough, but its frame count is not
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
        size = size or (frame.width, frame.height)
        warn_of_losses(path, frame, size, alpha)
        gap = (stamp - last_stamp) * rate  # frames
        on_beat = time + round(gap) / rate
        drift = abs(on_beat - stamp) * rate  # frames
        is_jitter = abs(gap - round(gap)) < JITTER and drift < 1
        earliest = time + 1 / rate / TICKS_PER_FRAME  # an encoder needs times that rise
        time = max(on_beat if is_jitter else stamp, earliest)
        last_stamp = stamp
        yield time, upright(frame, size, alpha)


def video_piece(path: Path, stamp: int, count: int) -> np.ndarray:
    with open_video(path) as container:
        container.seek(stamp, stream=container.streams.video[0])
        wanted = (frame for frame in container.decode(video=0) if frame.pts is None or frame.pts >= stamp)
        header = container.streams.video[0]
        size = (header.width, header.height)  # which a stream may leave on the way
        images = []
        for frame in itertools.islice(wanted, count):
            warn_of_losses(path, frame, size)
            images.append(upright(frame, size))
    if len(images) < count:
        raise BadFile(f"{path}: some of its frames cannot be decoded")
    return np.stack(images)


def add_video_track(container: OutputContainer, suffix: str, rate: Fraction, image: np.ndarray) -> VideoStream:
    """An encoder for frames the size of `image`: H.264, or VP9 in WebM, at a quality that hides its losses."""
    rate = rate.limit_denominator(65535)
    codec = "libvpx-vp9" if suffix == ".webm" else "libx264"
    options = QUICK_ENCODER_OPTIONS if image.shape[0] * image.shape[1] > 1280 * 720 else ENCODER_OPTIONS
    try:
        video: Any = container.add_stream(codec, rate, dict(options))
    except ValueError as error:
        raise UserError(f"a video cannot be written as {suffix} ({error}); choose .mp4") from error
    video.height, video.width = image.shape[:2]
    video.pix_fmt = "yuv444p" if video.width % 2 or video.height % 2 else "yuv420p"  # 4:2:0 needs even sizes
    ticks_per_frame = 1 if suffix == ".avi" else TICKS_PER_FRAME  # AVI stores a frame for every tick
    video.codec_context.time_base = 1 / rate / ticks_per_frame
    video.codec_context.colorspace = BT601_NTSC
    video.codec_context.color_range = LIMITED_RANGE
    return video


def copy_colour_description(original: VideoStream, video: VideoStream) -> None:
    decoder = original.codec_context
    encoder = video.codec_context
    encoder.color_primaries = decoder.color_primaries
    encoder.color_trc = decoder.color_trc
    is_yuv = decoder.pix_fmt is not None and decoder.pix_fmt.startswith("yuv")  # a GIF has no matrix to keep
    if is_yuv and decoder.colorspace in (BT709, UNSPECIFIED, BT601_PAL, BT2020):
        encoder.colorspace = decoder.colorspace


def pixel_aspect(path: Path) -> Fraction:
    """The width of an upright frame's pixel over its height."""
    with open_video(path) as container:
        aspect = Fraction(container.streams.video[0].sample_aspect_ratio or 1)
        frame = next(container.decode(video=0), None) if aspect != 1 else None
        is_transposed = frame is not None and orientation_of(frame)[0]
        return 1 / aspect if is_transposed else aspect


def _tags_of(container: InputContainer) -> dict[str, str]:
    """Such as the title, the date and the place. MP4 lists some of them twice, once with a language."""
    tags = {key.lower().removesuffix("-eng"): value for key, value in container.metadata.items()}
    return {key: value for key, value in tags.items() if key not in FILE_TAGS}


def _warn_of_lost_tags(path: Path, source: InputContainer, kept: Iterable[str]) -> None:
    if lost := sorted(_tags_of(source).keys() - kept):
        warn_once(f"{path}: tags that the result cannot hold are dropped: {some(lost, 6)}")


def warn_of_dropped(path: Path, source: InputContainer, kept: Iterable[int], keeps_chapters: bool) -> None:
    """Name the tracks and chapters of the video at `path` that its result lacks. `kept` are tracks' indices."""
    chapters = source.chapters()
    kept = {source.streams.video[0].index, *kept}
    kinds = collections.Counter(track.type for track in source.streams if track.index not in kept)
    if chapters and "mp4" in source.format.name:
        kinds -= collections.Counter(["data"])  # MP4 holds its chapters in a track
    dropped = [counted(count, f"{kind} track") for kind, count in kinds.items()]
    if chapters and not keeps_chapters:
        dropped.append(counted(len(chapters), "chapter"))
    if dropped:
        warn_once(f"{path}: dropped from the result: {', '.join(dropped)}")


def warn_frames_only(path: Path) -> None:
    """Say what is lost when a video's frames are saved as images."""
    with open_video(path) as source:
        warn_of_dropped(path, source, kept=[], keeps_chapters=False)
        _warn_of_lost_tags(path, source, kept=[])
    if (aspect := pixel_aspect(path)) != 1:
        warn_once(f"{path}: its pixel aspect ratio of {aspect} is dropped, so the frames will look squeezed")


def can_copy(like: Path, track: Stream, container: OutputContainer) -> bool:
    """Whether this kind of container takes the track as it is. Only a trial tells; some refuse at the very end."""
    av = import_av(like)
    with open_video(like) as source:
        try:
            with av.open(io.BytesIO(), "w", format=container.format.name) as trial:
                copy = trial.add_stream_from_template(source.streams[track.index])
                trial.start_encoding()
                for packet in itertools.islice(source.demux(track.index), 1):
                    if packet.size:
                        packet.stream = copy
                        trial.mux(packet)
        except (av.FFmpegError, ValueError):
            return False
    return True


class NewTrack(NamedTuple):
    stream: Any  # audio or subtitles
    is_copy: bool  # otherwise it is encoded anew


def add_other_tracks(like: Path, source: InputContainer, container: OutputContainer) -> dict[int, NewTrack]:
    """A new track for each of the source's audio and subtitle tracks that can be kept, by the old one's index."""
    new_tracks = {}
    for track in [*source.streams.audio, *source.streams.subtitles]:
        decoder: Any = track.codec_context
        if decoder is None:  # a codec that FFmpeg does not know, such as a phone's spatial audio
            continue
        if track.type == "audio" and not decoder.channels:  # announced, but never sent
            warn_once(f"{like}: has an empty audio track")
            continue
        if can_copy(like, track, container):
            new = NewTrack(container.add_stream_from_template(track), is_copy=True)
        elif track.type == "audio":
            codec = "libopus" if container.format.name == "webm" else "aac"
            layout = f"{decoder.channels}c"  # the usual one for that many channels
            new = NewTrack(container.add_stream(codec, rate=AUDIO_RATE, layout=layout), is_copy=False)
            warn_once(f"{like}: its {decoder.name} audio does not fit the output and is encoded as {codec}")
        else:
            continue
        for key in ("language", "title"):
            if key in track.metadata:
                new.stream.metadata[key] = track.metadata[key]
        new.stream.disposition = track.disposition.value  # such as default or forced
        new_tracks[track.index] = new
    return new_tracks


def other_packets(source: InputContainer, new_tracks: dict[int, NewTrack], skip: Fraction) -> Iterator[Packet]:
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
    like: Path, source: InputContainer, container: OutputContainer, video: VideoStream, audio: bool
) -> tuple[Fraction, Iterator[Packet]]:
    """Make the new video like the source. Returns the second at which its picture starts, and the packets to copy."""
    original = source.streams.video[0]
    container.metadata.update(_tags_of(source))
    copy_colour_description(original, video)
    aspect = pixel_aspect(like)
    if aspect != 1:
        video.codec_context.sample_aspect_ratio = aspect
        if video.codec_context.name != "libx264":  # PyAV can put it only into the codec's header, and VP9 has no room
            warn_once(f"{like}: its pixel aspect ratio of {aspect} is dropped in WebM; .mp4 and .mkv keep it")
    new_tracks = add_other_tracks(like, source, container) if audio else {}
    keeps_chapters = audio and container.format.name != "avi"
    if keeps_chapters:
        container.set_chapters(source.chapters())
    warn_of_dropped(like, source, new_tracks, keeps_chapters)
    picture_start = seconds_of(original.start_time, original.time_base)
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

    Its tags are copied too; and its audio, subtitles and chapters, unless `audio` is False as they would no longer fit.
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
                    start, copied = carry_over(like, source, container, video, audio)
                container.start_encoding()

                encoded = encoded_packets(video, itertools.chain([first], frames), start)
                # In the order of time, so that no track piles up in memory while it waits for another.
                for packet in heapq.merge(encoded, copied, key=lambda packet: seconds_of(packet.dts, packet.time_base)):
                    container.mux(packet)
        except av.FFmpegError as error:
            raise UserError(f"{path}: cannot be written ({error.strerror})") from error
        if like and source and _tags_of(source):
            with open_video(partial) as result:  # each kind of container has its own list
                _warn_of_lost_tags(like, source, _tags_of(result))
