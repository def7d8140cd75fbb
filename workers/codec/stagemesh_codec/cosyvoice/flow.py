"""The stage that solves CosyVoice3's spectrogram, some blocks at a time, for the listeners closest to running dry."""

import hashlib
import time

import numpy as np
import torch

from stagemesh.checkpoint import Checkpoint
from stagemesh.graph import Description
from stagemesh.memory import Claim
from stagemesh.messages import Chunk, Codes, Params, Speaker, Usage
from stagemesh.nn import placement
from stagemesh.nn.placement import DeviceOptions, Placement, Positive
from stagemesh.nn.weights import Weights
from stagemesh.settings import MB
from stagemesh.stage import Context, Example, Job, Stage
from stagemesh_codec.cosyvoice.matching import Matching, Past, Window
from stagemesh_codec.cosyvoice.relay import FRAME_RATE, Mel, Relay

SILENT, PAUSE = frozenset({1, 2, 28, 29, 55, 248, 494, 2241, 2242, 2322, 2323}), 5  # the makers cut a longer run
FIRST = 10  # tokens in a first piece, at least: the listener must have something to play until the next block
MESSAGE = 500  # frames


class FlowOptions(DeviceOptions):
    slots: Positive = 32
    cache_mb: Positive | None = None


class _Stream(Relay):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.speaker, self.voice = Speaker([], None), b""
        self.begin(sum(len(chunk.frames) for chunk in self.sent if isinstance(chunk, Mel)) // 2)

    def begin(self, done: int = 0) -> None:
        self.tokens, self.done, self.quiet, self.past = list[int](), done, 0, Past()

    def catch_up(self) -> None:
        while True:
            for chunk in self.read():
                if isinstance(chunk, Speaker):
                    self.speaker = chunk
                    parts = np.array(chunk.frames), chunk.mel, chunk.vector
                    self.voice = hashlib.sha256(b"".join(part.tobytes() for part in parts)).digest()
                for (token,) in chunk.frames if isinstance(chunk, Codes) else ():
                    self.quiet = self.quiet + 1 if token in SILENT else 0
                    self.tokens += [token] * (self.quiet <= PAUSE)
            if not self.whole or self.done < len(self.tokens):
                return
            self.close()
            self.begin()


class FlowStage(Stage):
    description = Description(("speech", "chat"), parameters=("non_streaming_mode",))

    def __init__(self, context: Context) -> None:
        options, path, budget = context.options(FlowOptions), context.model_path(), placement.budget(context)
        place = Placement.choose(options.own_device, options.dtype, torch.float32)
        with torch.inference_mode():
            weights = Weights.open(path / "flow.pt", place.device)
            self._flow = Matching(weights, Checkpoint(str(path)).config(), place)
        weights.finish()
        # While a step runs, its streams have both their old past and their new one.
        size = budget.cache // 2 if budget and not options.cache_mb else (options.cache_mb or 4096) * MB
        self._room = size // self._flow.token_bytes
        self._most_tokens, self.slots = 100 if place.is_cpu else 2000, options.slots
        self._share_cores = placement.thread_sharer(context.cores, options.threads)
        self._streams: dict[Job, _Stream] = {}
        self._voices: dict[bytes, Past] = {}  # the least recently used first

    @classmethod
    def claim(cls, context: Context) -> Claim | None:
        return placement.claim(context, context.options(FlowOptions), context.model_path() / "flow.pt", ("",), True)

    def example(self) -> Example:
        speaker = Speaker([[0]], None, np.zeros((2, 80), np.float32), np.ones(192, np.float32))
        return Example("speech", [speaker, Codes([[0]]), Usage(1, 1)], Params())

    def admit(self, job: Job) -> None:
        self._streams[job] = _Stream(job)

    def drop(self, job: Job) -> None:
        del self._streams[job]

    def feed(self, job: Job, source: str, chunk: Chunk | None) -> None:
        self._streams[job].inbox.append(chunk)
        self._streams[job].catch_up()

    def _settled(self, tokens: int) -> int:
        """How many of them are in blocks that no later token can change."""
        return max(0, tokens - self._flow.lookahead) // self._flow.block * self._flow.block

    def _window(self, stream: _Stream) -> Window | None:
        """What to solve next. The recording's own blocks come first, and need no word from the talker."""
        speaker, heard, block = stream.speaker, len(stream.speaker.frames), self._flow.block
        tokens = [code for (code,) in speaker.frames] + stream.tokens
        if stream.job.params.non_streaming_mode:
            return Window(speaker, tokens, Past(), len(tokens), False, False) if stream.whole else None
        past = stream.past if stream.past.tokens else self._voices.get(stream.voice, stream.past)
        if not past.tokens and 0 < (end := self._settled(heard)) <= self._room - self._pinned():
            return Window(speaker, tokens, past, end, True)
        end = len(tokens) if stream.whole else self._settled(len(tokens))
        if end - heard - stream.done < (1 if stream.whole or stream.done else FIRST):
            return None
        if stream.past.tokens or not stream.done:  # pieces double. If the past was given up, all is solved again anyway
            end = min(end, -(-(heard + max(FIRST, 2 * stream.done)) // block) * block)
        return Window(speaker, tokens, past, end, end <= self._room and not (stream.whole and end == len(tokens)))

    def _pinned(self) -> int:
        """The tokens of the kept voices that are in use, which are never given up."""
        used = {stream.voice for stream in self._streams.values()}
        return sum(past.tokens for voice, past in self._voices.items() if voice in used)

    def _batch(self) -> dict[_Stream, Window]:
        batch, new_voices, left = dict[_Stream, Window](), set[bytes](), self._most_tokens
        for stream in sorted(self._streams.values(), key=lambda stream: stream.listener.dry_at):
            if left > 0 and stream.voice not in new_voices and (window := self._window(stream)):
                batch[stream], left = window, left - (window.end - window.past.tokens)
                if window.end < len(stream.speaker.frames):
                    new_voices.add(stream.voice)
        return batch

    @torch.inference_mode()
    def step(self) -> bool:
        if not (batch := self._batch()):
            return False
        self._share_cores()
        for (stream, window), mel in zip(batch.items(), self._flow([*batch.values()]), strict=True):
            stream.past, count = window.past, window.end - len(stream.speaker.frames) - stream.done
            if window.end < len(stream.speaker.frames):
                self._voices[stream.voice] = window.past
                continue
            if stream.voice in self._voices:
                self._voices[stream.voice] = self._voices.pop(stream.voice)
            for piece in mel[-2 * count :].float().cpu().split(MESSAGE):
                stream.job.emit(Mel(piece.contiguous().numpy()))
            stream.done += count
            stream.listener.sent(2 * count / FRAME_RATE, time.monotonic())
            stream.catch_up()
        self._make_room()
        return True

    def _make_room(self) -> None:
        """Unused voices go first, then the pasts of those with most to play. What is given up is solved again."""
        streams = sorted(self._streams.values(), key=lambda stream: -stream.listener.dry_at)
        used = {stream.voice for stream in streams}
        own = [stream for stream in streams if stream.past is not self._voices.get(stream.voice)]
        over = sum(past.tokens for past in (*self._voices.values(), *(stream.past for stream in own))) - self._room
        for voice in [voice for voice in self._voices if voice not in used]:
            over -= self._voices.pop(voice).tokens if over > 0 else 0
        for stream in own:
            if over > 0:
                over, stream.past = over - stream.past.tokens, Past()
