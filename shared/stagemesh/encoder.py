"""One audio file per reply, encoded as its samples arrive. Speech is 24 kHz mono, whatever rate the model has."""

import asyncio
import io
from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property

import av
import av.filter
import numpy as np

from stagemesh.messages import Audio

RATE = 24000
FRAME = 4096  # FFmpeg keeps several buffers the size of the largest frame, for as long as the encoder lives
FORMATS = {  # container, codec, bits a second, Content-Type
    "mp3": ("mp3", "libmp3lame", 96_000, "audio/mpeg"),
    "opus": ("ogg", "libopus", 48_000, "audio/ogg"),
    "aac": ("adts", "aac", 64_000, "audio/aac"),
    "flac": ("flac", "flac", 0, "audio/flac"),
    "wav": ("wav", "pcm_s16le", 0, "audio/wav"),
    "pcm": ("s16le", "pcm_s16le", 0, "audio/pcm"),
    "pcmu": ("mulaw", "pcm_mulaw", 0, "audio/pcmu"),
    "pcma": ("alaw", "pcm_alaw", 0, "audio/pcma"),
}


class _Pipe:
    """A file that cannot seek, so that the muxer writes a header fit for a stream."""

    def __init__(self, buffer: io.BytesIO) -> None:
        self.write = buffer.write


class Encoder:
    """If not `streamed`, all bytes come from `finish`, and the header has the true length."""

    def __init__(self, name: str, *, streamed: bool, speed: float = 1, like: tuple[int, int] = (RATE, 1)) -> None:
        """`like` is the rate and the channels to keep, as far as the format allows."""
        _, codec, _, self.media_type = FORMATS[name]
        rates, self._layout = av.Codec(codec, "w").audio_rates, "mono" if like[1] == 1 else "stereo"
        self.rate = like[0] if not rates or like[0] in rates else 48000
        self._name, self._streamed, self._speed, self._speech = name, streamed, speed, like == (RATE, 1)
        self._cheap = codec == "pcm_s16le" and speed == 1 and self._speech
        self._raw = self._cheap and name == "pcm"
        self._buffer = io.BytesIO()
        self._graph: av.filter.Graph | None = None
        self._samples_in = self._samples_out = 0

    @cached_property
    def _output(self) -> tuple[av.container.OutputContainer, av.AudioStream]:
        """Opened late, since a request would wait for it, and raw samples never need it."""
        container, codec, bit_rate, _ = FORMATS[self._name]
        # Bit-exact: no encoder tag, and so the plain 44-byte WAV header. Ogg pages go out every 100 ms, not 1 s.
        options = {"fflags": "+bitexact", "flush_packets": "1"} | (
            {"page_duration": "100000"} if self._name == "opus" else {}
        )
        target = _Pipe(self._buffer) if self._streamed else self._buffer
        file = av.open(target, "w", container, container_options=options)
        # At a constant bit rate and 44.1 kHz, LAME holds back more than FFmpeg has room to flush.
        average = {"abr": "1"} if self._name == "mp3" and self.rate > 32000 else {}
        stream = file.add_stream(codec, self.rate, options=average, layout=self._layout)
        assert isinstance(stream, av.AudioStream)
        stream.cctx.bit_rate = bit_rate * (1 if self._speech else 2)
        return file, stream

    @property
    def samples(self) -> int:
        """How many it has encoded."""
        return self._samples_out

    async def add(self, chunks: list[Audio]) -> bytes:
        return self.write(chunks) if self._cheap else await asyncio.to_thread(self.write, chunks)

    def write(self, chunks: list[Audio]) -> bytes:
        for chunk in chunks:
            samples = np.atleast_2d(chunk.samples)
            if self._raw and chunk.rate == RATE and not self._graph:  # FFmpeg's own rounding, in a tenth of its time
                self._buffer.write(np.rint(samples * 32768).clip(-32768, 32767).astype("<i2"))
                self._samples_out += samples.shape[1]
                continue
            for start in range(0, samples.shape[1], FRAME):
                frame = av.AudioFrame.from_ndarray(
                    samples[:, start : start + FRAME].T.reshape(1, -1), "flt", self._layout
                )
                frame.sample_rate, frame.pts, frame.time_base = chunk.rate, self._samples_in, Fraction(1, chunk.rate)
                self._samples_in += frame.samples
                self._graph = self._graph or self._filters(chunk.rate)
                self._graph.push(frame)
                self._encode_filtered()
        return self._take() if self._streamed else b""

    def finish(self) -> bytes:
        if self._graph:
            self._graph.push(None)
            self._encode_filtered()
        if self._graph or not self._raw:
            file, stream = self._output
            file.start_encoding()
            file.mux(stream.encode(None))
            file.close()
        return self._take()

    def _filters(self, rate: int) -> av.filter.Graph:
        graph = av.filter.Graph()
        graph.threads = 1
        _, stream = self._output
        assert stream.cctx.format
        # `atempo` keeps the pitch. It is at its best from half to double speed, so it is applied twice past those.
        tempos = [] if self._speed == 1 else [self._speed] if 0.5 <= self._speed <= 2 else [self._speed**0.5] * 2
        graph.link_nodes(
            graph.add_abuffer(sample_rate=rate, format="flt", layout=self._layout, time_base=Fraction(1, rate)),
            *(graph.add("atempo", str(tempo)) for tempo in tempos),
            graph.add("aformat", f"sample_fmts={stream.cctx.format.name}:sample_rates={self.rate}"),
            graph.add("abuffersink"),
        ).configure()
        return graph

    def _filtered(self) -> Iterator[av.AudioFrame]:
        assert self._graph
        try:
            while isinstance(frame := self._graph.pull(), av.AudioFrame):
                yield frame
        except (BlockingIOError, EOFError):
            return

    def _encode_filtered(self) -> None:
        file, stream = self._output
        for frame in self._filtered():
            frame.pts, frame.time_base = self._samples_out, Fraction(1, self.rate)
            self._samples_out += frame.samples
            file.mux(stream.encode(frame))

    def _take(self) -> bytes:
        data = self._buffer.getvalue()
        self._buffer.seek(0)
        self._buffer.truncate()
        return data


class Aligned:
    """Cuts a byte stream at multiples of 6: whole samples, and base64 pieces that can be joined before decoding."""

    def __init__(self) -> None:
        self._rest = b""

    def __call__(self, data: bytes, last: bool = False) -> bytes:
        data = self._rest + data
        cut = len(data) if last else len(data) - len(data) % 6
        self._rest = data[cut:]
        return data[:cut]
