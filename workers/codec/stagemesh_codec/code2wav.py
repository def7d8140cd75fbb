"""The stage that turns codes into sound. It serves the listener closest to running dry, and others with it."""

import math
import time
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from stagemesh.graph import Description
from stagemesh.memory import Claim
from stagemesh.messages import Audio, Chunk, Codes, Cutoff, Params, Usage
from stagemesh.nn import graphs, placement
from stagemesh.nn.placement import DeviceOptions
from stagemesh.stage import Context, Example, Job, Stage
from stagemesh_codec import pacing
from stagemesh_codec.causal import Rows
from stagemesh_codec.codec import CausalCodec
from stagemesh_codec.qwen3_codec import Qwen3Codec
from stagemesh_codec.stream import CodeStream

SOON, TICK = 0.3, 0.001  # seconds
SLOT_BYTES = 6 << 20  # in bfloat16: a stream's past, and its share of the largest step


class CodecOptions(DeviceOptions):
    graphs: bool | None = None


@dataclass(eq=False, kw_only=True)
class _Stream(CodeStream):
    unheard: int  # frames before the first that is to be sent: a cloned recording, and what other replicas have sent
    told: int  # chunks other than sound that other replicas have passed on
    seat: int = -1
    position: int = 0
    due: float = math.inf  # when its waiting frames must be decoded, where they gather for a graph


_Batch = tuple[list[_Stream], int, bool]  # with the frames of each, and whether they need all of the decoder


class Code2Wav(Stage):
    CODEC: ClassVar[type[CausalCodec]] = Qwen3Codec

    def __init__(self, context: Context) -> None:
        options = context.options(CodecOptions)
        placement.budget(context)  # it has no cache to size, but must not start where the plan has no room
        with torch.inference_mode():
            self._codec = self.CODEC(context.model_path(), options)
        self.slots, self._seating, self._longest = options.slots, self._codec.seating, self._codec.longest
        self._share_cores = placement.thread_sharer(context.cores, options.threads)
        # In one step, for which a new stream must wait.
        self._most_frames = 64 if self._codec.place.is_cpu else 256 if self.slots < 256 else 512
        self.graphs: dict[int, graphs.Graphs] = {}
        if graphs.wanted(options.graphs, self._codec.place):
            from stagemesh_codec.recorded import record  # only this path needs Triton

            with torch.inference_mode():
                self.graphs = record(self._codec, self._most_frames)
        self._cost = 1e-4  # the seconds that a frame has lately taken. On a slow CPU, that sets a step's size
        self._free = list(reversed(range(self.slots)))
        self._streams: dict[Job, _Stream] = {}
        self.description = Description(self._codec.tasks, parameters=("initial_codec_chunk_frames",))

    @classmethod
    def claim(cls, context: Context) -> Claim | None:
        folder, prefix = cls.CODEC.locate(context.model_path())
        options = context.options(CodecOptions)
        room = options.slots * SLOT_BYTES << (options.dtype == "float32")
        return placement.claim(context, options, folder, (prefix,), caches=False, room=room)

    def example(self) -> Example:
        return Example("chat", [Codes([[0] * self._codec.groups] * (2 * self._longest - 1))], Params())

    def admit(self, job: Job) -> None:
        sent = [len(chunk.samples) for chunk in job.history if isinstance(chunk, Audio)]
        job.skip(len(job.history))
        frames = math.ceil(sum(sent) / self._seating.rate)
        self._streams[job] = _Stream(job, unheard=frames, told=len(job.history) - len(sent))

    def drop(self, job: Job) -> None:
        if (seat := self._streams.pop(job).seat) >= 0:
            self._free.append(seat)

    def feed(self, job: Job, source: str, chunk: Chunk | None) -> None:
        stream = self._streams[job]
        if isinstance(chunk, Codes):
            stream.waiting += chunk.frames
            stream.unheard += len(chunk.frames) * chunk.silent
        elif isinstance(chunk, Cutoff | Usage):
            if (told := stream.told) > 0:
                stream.told = told - 1
            elif stream.waiting or stream.notes:
                stream.notes.append(chunk)
            else:
                job.emit(chunk)
        stream.input_ended = chunk is None
        self._set_due(stream, time.monotonic())
        stream.finish_if_done()

    def _set_due(self, stream: _Stream, now: float) -> None:
        if len(stream.waiting) >= self._longest:
            stream.due = min(stream.due, now)
        elif stream.waiting:
            started, count = stream.position > stream.unheard, len(self._streams)
            stream.due = min(stream.due, pacing.due(now, stream.listener.dry_at, count, started, stream.input_ended))

    def _next_piece(self, stream: _Stream, now: float) -> tuple[int, bool]:
        """How many frames to decode now, and whether all of the decoder is needed for them."""
        available, unheard = len(stream.waiting), stream.unheard - stream.position
        if (far := unheard - math.ceil(self._seating.reach)) > 0:
            return min(available, far, self._longest), False
        if unheard > 0:
            return min(available, unheard), True
        if not unheard and (first := stream.job.params.initial_codec_chunk_frames):
            return min(available, first, self._longest) * (available >= first or stream.input_ended), True
        if self.graphs:
            return pacing.frames_to_launch(available, stream.input_ended, len(self._streams), self._longest), True
        in_hand = (stream.listener.dry_at - now) * self._codec.rate / self._seating.rate
        return pacing.frames_to_decode(available, stream.input_ended, -unheard, in_hand, self._longest), True

    def _soonest(self, ready: dict[_Stream, tuple[int, bool]], now: float) -> _Batch:
        streams = sorted(ready, key=lambda stream: stream.listener.dry_at)
        frames, whole = ready[streams[0]]
        most = min(self._most_frames, 1 << max(4, int(SOON / self._cost).bit_length() - 1))
        if any(one.listener.dry_at < min(streams[0].listener.dry_at, now + SOON) for one in self._streams.values()):
            most //= 4  # a stream whose next frames have not come yet will need them at once
        alike = [stream for stream in streams if ready[stream] == (frames, whole)]
        return alike[: max(1, most // frames)], min(frames, most), whole

    def _gathered(self, ready: dict[_Stream, tuple[int, bool]], now: float) -> _Batch:
        """Each launch takes the device from the talker, so there is none until a stream is due. Others then join it."""
        streams = sorted(ready, key=lambda stream: stream.due)
        frames, whole = ready[streams[0]]
        if (early := streams[0].due - now) > TICK / 2:
            time.sleep(min(early, max(TICK, pacing.patience(len(self._streams)) / 4)))
            return [], frames, whole
        alike = [stream for stream in streams if ready[stream] == (frames, whole)]
        del alike[self.graphs[frames].sizes[-1] if frames in self.graphs else self._most_frames // frames :]
        filled = pacing.round_down(len(alike))  # a graph's size
        return alike[:filled] if all(stream.due > now for stream in alike[filled:]) else alike, frames, whole

    @torch.inference_mode()
    def step(self) -> bool:
        now = time.monotonic()
        ready = {stream: piece for stream in self._streams.values() if (piece := self._next_piece(stream, now))[0]}
        if not ready:
            return False
        batch, frames, whole = self._gathered(ready, now) if self.graphs else self._soonest(ready, now)
        if not batch:
            return True
        for stream in batch:
            if stream.seat < 0:
                stream.seat = self._free.pop()
                self._seating.clear(stream.seat)
        self._share_cores()
        sound = self._decode(batch, frames, whole)
        if whole and frames * len(batch) >= 16:
            self._cost += ((time.monotonic() - now) / (frames * len(batch)) - self._cost) / 4
        for stream, samples in zip(batch, sound, strict=True):
            if stream.position >= stream.unheard:
                end = len(stream.waiting) * self._seating.rate
                stream.play(samples[0 if stream.position else self._seating.blank : end], self._codec.rate)
            stream.position += frames
            del stream.waiting[:frames]
            if not stream.input_ended:
                stream.due = math.inf
                self._set_due(stream, now)
            stream.finish_if_done()
        return True

    def _decode(self, batch: list[_Stream], frames: int, whole: bool) -> Any:
        pieces = [stream.waiting[:frames] + stream.waiting[-1:] * (frames - len(stream.waiting)) for stream in batch]
        codes = torch.from_numpy(np.array(pieces))
        places = torch.tensor([[stream.seat for stream in batch], [stream.position for stream in batch]])
        if whole and frames in self.graphs:
            return self.graphs[frames](codes, *places)[0].cpu().numpy()
        codes, (seats, starts) = codes.to(self._codec.place.device), places.to(self._codec.place.device)
        rows = Rows(seats, starts)
        return self._codec(codes, rows).cpu().numpy() if whole else self._codec.read(codes, rows)
