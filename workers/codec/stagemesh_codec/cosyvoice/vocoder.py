"""The stage that turns CosyVoice3's spectrogram into sound."""

import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stagemesh.checkpoint import Checkpoint
from stagemesh.graph import Description
from stagemesh.memory import Claim
from stagemesh.messages import Audio, Chunk, Params, Usage
from stagemesh.nn import placement
from stagemesh.nn.placement import DeviceOptions, Placement
from stagemesh.nn.weights import Weights
from stagemesh.stage import Context, Example, Job, Stage
from stagemesh_codec.causal import Rows
from stagemesh_codec.cosyvoice.hift import AHEAD, HOP, LATE, RATE, Hift, Source
from stagemesh_codec.cosyvoice.relay import Mel, Relay

LONGEST, BANDS = 50, 80  # frames in a piece


class _Stream(Relay):
    def __init__(self, job: Job, seat: int, device: torch.device) -> None:
        super().__init__(job)
        self.seat, self._device = seat, device
        self.begin(sum(len(chunk.samples) for chunk in self.sent if isinstance(chunk, Audio)))

    def begin(self, played: int = 0) -> None:
        self.mel, self.source = (torch.empty(0, width, device=self._device) for width in (BANDS, 2))
        self.position, self.played = -1, played  # a frame, and samples
        self.phases: Tensor | float = 0

    def catch_up(self) -> None:
        while True:
            new = [torch.tensor(chunk.frames).to(self._device) for chunk in self.read() if isinstance(chunk, Mel)]
            self.mel = torch.cat([self.mel, *new]) if new else self.mel
            if not self.whole or self.played < len(self.mel) * HOP:
                return
            self.close()
            self.begin()

    @property
    def ready(self) -> int:
        """Frames. The first piece needs one after the blank, and the last samples need one past the end."""
        count = min(LONGEST, len(self.mel) + (1 if self.whole else -AHEAD) - self.position)
        return count if self.position + count > 0 else 0


class VocoderStage(Stage):
    description = Description(("speech", "chat"))

    def __init__(self, context: Context) -> None:
        options, path = context.options(DeviceOptions), context.model_path()
        placement.budget(context)
        self._place = place = Placement.choose(options.own_device, options.dtype, torch.float32)
        weights, config = (
            Weights.open(path / "hift.pt", place.device).unnormed(),
            Checkpoint(str(path)).config()["hift"],
        )
        with torch.inference_mode():
            self._source, self._hift = (
                Source(weights, config, place.device),
                Hift(weights, config, options.slots, place),
            )
        weights.finish()
        self.slots, self._free, self._most = options.slots, list(range(options.slots)), 1 if place.is_cpu else 32
        self._share_cores = placement.thread_sharer(context.cores, options.threads)
        self._streams: dict[Job, _Stream] = {}

    @classmethod
    def claim(cls, context: Context) -> Claim | None:
        return placement.claim(context, context.options(DeviceOptions), context.model_path() / "hift.pt", ("",), False)

    def example(self) -> Example:
        return Example("speech", [Mel(np.zeros((2, BANDS), np.float32)), Usage(1, 1)], Params())

    def admit(self, job: Job) -> None:
        self._streams[job] = _Stream(job, self._free.pop(), self._place.device)

    def drop(self, job: Job) -> None:
        self._free.append(self._streams.pop(job).seat)

    def feed(self, job: Job, source: str, chunk: Chunk | None) -> None:
        self._streams[job].inbox.append(chunk)
        self._streams[job].catch_up()

    def _inputs(self, stream: _Stream, count: int) -> tuple[Tensor, Tensor]:
        start, end = stream.position, stream.position + count
        if start < 0:
            self._hift.seating.clear(stream.seat)
        if (known := min(end + 1, len(stream.mel))) > len(stream.source):
            new, stream.phases = self._source.frames(stream.mel, len(stream.source), known, stream.phases)
            stream.source = torch.cat([stream.source, new])
        mel = F.pad(stream.mel[max(0, start) : end + AHEAD], (0, 0, start < 0, max(0, end + AHEAD - len(stream.mel))))
        return mel, self._source.samples(stream.source, start, end)

    @torch.inference_mode()
    def step(self) -> bool:
        if not (ready := sorted((s for s in self._streams.values() if s.ready > 0), key=lambda s: s.listener.dry_at)):
            return False
        self._share_cores()
        count = ready[0].ready
        batch = [stream for stream in ready if stream.ready >= count or stream.whole][: self._most]
        mel, source = (torch.stack(parts) for parts in zip(*(self._inputs(one, count) for one in batch), strict=True))
        seats, starts, lengths = self._place.indices([(s.seat, s.position + 1, len(s.mel)) for s in batch]).unbind(1)
        sound = self._hift(self._place(mel), source, lengths, Rows(seats, starts)).cpu().numpy()
        for stream, samples in zip(batch, sound, strict=True):
            first = stream.position * HOP - LATE
            if len(samples := samples[stream.played - first : len(stream.mel) * HOP - first]):
                stream.job.emit(Audio(samples, RATE))
                stream.listener.sent(len(samples) / RATE, time.monotonic())
            stream.position, stream.played = stream.position + count, stream.played + len(samples)
            stream.catch_up()
        return True
