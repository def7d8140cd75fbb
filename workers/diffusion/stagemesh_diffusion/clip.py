"""Writes frames to a video file as they come."""

import io
import tempfile
from contextlib import ExitStack
from fractions import Fraction

import av
import PIL.Image

from stagemesh.messages import Clip, Tensor

BT709 = 1  # FFmpeg's number for it


class ClipWriter(ExitStack):
    """An MP4 is H.264 in 4:2:0 with its index first, which every browser plays as it loads. An MKV is lossless."""

    def __init__(self, container: str | None, fps: float) -> None:
        super().__init__()
        self._lossless, self._fps, self._count = container == "mkv", Fraction(fps).limit_denominator(1001), 0
        # FFmpeg can move the index only in a real file.
        self._file = self.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        options = {"fflags": "+bitexact"} | ({} if self._lossless else {"movflags": "+faststart"})
        kind = "matroska" if self._lossless else "mp4"
        self._output = self.enter_context(av.open(self._file.name, "w", kind, container_options=options))

    def _begin(self, first: Tensor) -> None:
        codec, options = ("ffv1", {}) if self._lossless else ("libx264", {"crf": "18", "preset": "veryfast"})
        stream = self._output.add_stream(codec, self._fps, options=options)
        assert isinstance(stream, av.VideoStream)
        stream.cctx.height, stream.cctx.width = first.shape[:2]
        stream.cctx.pix_fmt = "bgr0" if self._lossless else "yuv420p"
        if not self._lossless:  # untagged, players guess the colours from the size
            context = stream.cctx
            context.colorspace = context.color_primaries = context.color_trc = BT709
        PIL.Image.fromarray(first).save(thumbnail := io.BytesIO(), "WEBP", quality=85)
        self._stream, self._thumbnail = stream, thumbnail.getvalue()

    def add(self, frames: Tensor) -> None:
        """uint8 [frames, height, width, 3]"""
        for pixels in frames:
            if not self._count:
                self._begin(pixels)
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            if not self._lossless:
                frame = frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
            frame.pts, self._count = self._count, self._count + 1
            self._output.mux(self._stream.encode(frame))

    def finish(self) -> Clip:
        self._output.mux(self._stream.encode(None))
        width, height = self._stream.cctx.width, self._stream.cctx.height
        self._output.close()
        return Clip(self._file.read(), self._thumbnail, width, height, self._count)
