"""Decodes what clients upload, within the limits of one request. These calls block, so they run on threads."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, groupby, islice
from typing import Any

import av
import numpy as np
import PIL.Image
import PIL.ImageOps

from stagemesh.errors import RequestError
from stagemesh.messages import Audio, Image, Tensor, Video
from stagemesh.settings import Settings
from stagemesh_gateway import budget

LOW_DETAIL, FRAME_SIDE = 512, 768
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
# Playlist formats, which name other files and URLs, are left out.
CONTAINERS = "wav,w64,mp3,aac,flac,ogg,mov,matroska,avi,aiff,caf,amr,asf,mpeg,mpegts,flv,gif"

# A few kilobytes can unpack to hours of work. These bound the work for each second of the limits on length.
SAMPLES_A_SECOND, PIXELS_A_SECOND = 8 * 48_000, 1920 * 1080 * 60
FRAME_PIXELS = 8192 * 4320  # a video decoder keeps many frames


class Decoder:
    def __init__(self, settings: Settings, slack: float = 0) -> None:
        """`slack` is seconds of audio that are allowed beyond the limit."""
        self._settings = settings
        self._audio_seconds, self._video_seconds, self._pixels = -slack, 0.0, 0.0
        self._frame_pixels = min(settings.max_pixels, FRAME_PIXELS)

    def _count_pixels(self, width: int, height: int, param: str) -> None:
        self._pixels += width * height
        if self._pixels > self._settings.max_pixels:
            raise RequestError(f"The images are over the limit of {self._settings.max_pixels:,} pixels.", param, 413)
        budget.charge(8 * width * height)  # as decoded, and as sent

    def _check_sound(self, seconds: float, param: str) -> None:
        if self._audio_seconds + seconds > (limit := self._settings.max_audio_seconds):
            raise RequestError(f"The audio is over the limit of {limit:g} seconds.", param, 413)

    def _check_video(self, seconds: float, param: str) -> None:
        if self._video_seconds + seconds > (limit := self._settings.max_video_seconds):
            message = f"The video is over the limit of {limit:g} seconds, or has more pixels than that much of 1080p60."
            raise RequestError(message, param, 413)

    def _survey(self, data: bytes, param: str, kind: str) -> None:
        """Refuses what is too long by its packets, before any is decoded. A header's length is often false."""
        with _open(data, param, kind) as container:
            stream: Any = container.streams.get({kind: 0})[0]
            if not (codec := stream.cctx):  # FFmpeg has no decoder for it
                raise ValueError
            seconds = 0.0
            for packet in container.demux(stream):
                length = float((packet.duration or 0) * (packet.time_base or 0))
                if kind == "audio":
                    self._check_sound((seconds := seconds + _weight(length, codec)) - 1, param)  # less its padding
                elif packet.size:
                    self._check_video(seconds := seconds + _frame_weight(length, codec), param)

    @contextmanager
    def _picture(self, data: bytes, param: str) -> Iterator[PIL.Image.Image]:
        try:
            image: PIL.Image.Image = PIL.Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)
            self._count_pixels(*image.size, param)
            PIL.ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I;16"):  # `convert` would clip these to white
                image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            yield image
        except PIL.Image.DecompressionBombError as error:  # in the Python API, where Pillow's own limit stays on
            raise RequestError(str(error), param, 413) from None
        except (OSError, ValueError, SyntaxError):
            raise RequestError(f"`{param}` is not a whole {', '.join(IMAGE_FORMATS)} image.", param) from None

    def image(self, data: bytes, param: str, low_detail: bool) -> Image:
        with self._picture(data, param) as image:
            if image.has_transparency_data:
                image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("RGB")
        if low_detail:
            image.thumbnail((LOW_DETAIL, LOW_DETAIL))
        return Image(np.asarray(image), low_detail)

    def mask(self, data: bytes, param: str) -> Tensor:
        """White where to redraw. In OpenAI's `mask` that is where it is transparent, if it is anywhere."""
        with self._picture(data, param) as image:
            grey, alpha = np.moveaxis(np.asarray(image.convert("RGBA").convert("LA")), -1, 0)
        marked = 255 - alpha if param == "mask" and alpha.min() < 255 else np.minimum(grey, alpha)
        if marked.max() < 128:
            raise RequestError(
                f"`{param}` marks nothing to redraw: it is nowhere transparent, and nowhere white.", param
            )
        return marked

    def frames(self, data: bytes, param: str, most: int) -> Video:
        """The first frames, whole, for a model that redraws or continues them."""
        kept: list[Tensor] = []
        with _open(data, param, "video") as container:
            pictures = islice(self._pictures(container, param), most)
            if not (first := next(pictures, None)):
                raise ValueError
            for frame in chain([first], pictures):
                self._count_pixels(first.width, first.height, param)
                kept.append(_upright(frame, first, longest=2**31))
            return Video(kept, min(120, max(1, float(container.streams.video[0].guessed_rate or 16))))

    def audio(self, data: bytes, param: str, rate: int) -> Audio:
        def counted(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
            for frame in frames:
                if not 1000 <= frame.sample_rate <= 768_000:
                    raise RequestError(f"`{param}` claims a rate of {frame.sample_rate} Hz.", param)
                self._audio_seconds += _weight(frame.samples / frame.sample_rate, frame)
                self._check_sound(-1e-6, param)
                budget.charge(8 * frame.samples * rate // frame.sample_rate)
                yield frame

        self._survey(data, param, "audio")
        with _open(data, param, "audio") as container:
            frames = resampled(counted(_sound_frames(container)), rate)
            samples = np.concatenate([frame.to_ndarray().mean(axis=0) for frame in frames])
        return Audio(np.nan_to_num(samples, copy=False, posinf=1, neginf=-1), rate)

    def _pictures(self, container: "av.container.InputContainer", param: str) -> Iterator[av.VideoFrame]:
        stream = container.streams.video[0]
        if stream.cctx.width * stream.cctx.height > FRAME_PIXELS:
            raise RequestError(f"The video's frames are over the limit of {FRAME_PIXELS:,} pixels.", param, 413)
        self._count_pixels(stream.cctx.width, stream.cctx.height, param)
        stream.cctx.options["max_pixels"] = str(self._frame_pixels)
        for frame in container.decode(stream):
            self._video_seconds += _frame_weight(_duration(frame), frame)
            self._check_video(-1e-6, param)
            budget.charge(0)
            yield frame

    def video(self, data: bytes, param: str) -> Video:
        """Keeps evenly spaced frames without knowing the length, which a browser's recording does not state."""
        wanted, kept, stride = self._settings.video_frames, [], 1
        self._survey(data, param, "video")
        with _open(data, param, "video") as container:
            for index, frame in enumerate(self._pictures(container, param)):
                if index % stride == 0:
                    kept.append(_upright(frame, frame))
                    if len(kept) == 8 * wanted:
                        kept, stride = kept[::2], stride * 2
            count = min(wanted, len(kept))
            frames = [kept[int((i + 0.5) * len(kept) / count)] for i in range(count)]
            if not frames:
                raise ValueError
        budget.charge(2 * sum(frame.nbytes for frame in frames))
        return Video(frames)

    def timed_video(self, data: bytes, param: str, fps: float, rate: int | None) -> Video:
        """What is on the screen `fps` times a second, or half as often until that is few enough, and the sound."""
        kept: list[Tensor] = []
        self._survey(data, param, "video")
        with _open(data, param, "video") as container:
            heard, pictures = bool(container.streams.audio), self._pictures(container, param)
            if not (first := next(pictures, None)):
                raise ValueError
            shown, until = first, 0.0
            for frame in chain(pictures, [None]):
                if frame and frame.time is not None and first.time is not None:
                    until = frame.time - first.time
                else:
                    until += _duration(shown)
                if until > (limit := self._settings.max_video_seconds):
                    raise RequestError(f"The video is over the limit of {limit:g} seconds.", param, 413)
                while len(kept) / fps < until - 1e-3:
                    kept.append(_upright(shown, first))
                    if len(kept) > self._settings.timed_video_frames:
                        kept, fps = kept[::2], fps / 2
                shown = frame or shown
        budget.charge(2 * sum(frame.nbytes for frame in kept))
        return Video(kept, fps, self.audio(data, param, rate) if rate and heard else None)


def _weight(seconds: float, sound: Any) -> float:
    return float(seconds * max(1, sound.sample_rate * sound.layout.nb_channels / SAMPLES_A_SECOND))


def _frame_weight(seconds: float, picture: Any) -> float:
    return float(max(seconds, 1 / 120, picture.width * picture.height / PIXELS_A_SECOND))


def _duration(frame: av.VideoFrame) -> float:
    return max(float((frame.duration or 0) * (frame.time_base or 0)), 1 / 120)


def _upright(frame: av.VideoFrame, like: av.VideoFrame, longest: int = FRAME_SIDE) -> Tensor:
    scale = min(1, longest / max(like.width, like.height))
    width, height = (max(1, round(side * scale)) for side in (like.width, like.height))
    return np.rot90(frame.to_ndarray(format="rgb24", width=width, height=height), round(like.rotation / 90))


def _sound_frames(container: "av.container.InputContainer") -> Iterator[av.AudioFrame]:
    """Passes over a packet that is not sound, as players do: a tag between two joined MP3s, or a scratch."""
    stream = container.streams.audio[0]
    for packet in container.demux(stream):
        with suppress(av.InvalidDataError):
            yield from stream.decode(packet)


def resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[av.AudioFrame]:
    for _, alike in groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)):
        resampler = av.AudioResampler("fltp", rate=rate, frame_size=rate)
        for frame in chain(alike, [None]):
            yield from resampler.resample(frame)


@contextmanager
def _open(data: bytes, param: str, kind: str) -> Iterator["av.container.InputContainer"]:
    options = {"format_whitelist": CONTAINERS, "protocol_whitelist": "none"}
    probing = {"max_pixels": str(FRAME_PIXELS)}  # opening a file already decodes some of it
    try:
        with av.open(io.BytesIO(data), "r", options=probing, container_options=options) as container:
            yield container
    except (av.FFmpegError, ValueError, IndexError):
        raise RequestError(f"`{param}` holds no {kind} that can be decoded.", param) from None
