"""The stage that turns Qwen2.5-Omni's codes into sound: flow matching to a mel spectrogram, and then BigVGAN.

Its pieces depend on nothing but the codes, so a stream is the same whatever the load, and after any resume.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, Qwen2_5OmniToken2WavBigVGANModel
from transformers.initialization import no_init_weights

from stagemesh.graph import Description
from stagemesh.memory import Claim
from stagemesh.messages import Chunk, Codes, Cutoff, Params, Usage
from stagemesh.nn import placement
from stagemesh.nn.placement import DeviceOptions, Placement, Positive
from stagemesh.nn.weights import Weights, read_pickle
from stagemesh.stage import Context, Example, Job, Stage
from stagemesh_codec.flow import Flow, Window
from stagemesh_codec.stream import CodeStream

RATE = 24000
LONGEST = 8  # blocks in one piece. Its samples then fit inside a message


class Token2WavOptions(DeviceOptions):
    slots: Positive = 16
    lookahead_blocks: Positive = 2


class Token2WavState(Chunk):
    pieces: int  # that it has played
    start: int
    past: list[Any]
    last_mel: list[Any]


@dataclass(eq=False, kw_only=True)
class _Stream(CodeStream):
    random: torch.Generator  # drawn from block by block, it gives the reference's noise for this seed
    noise: list[Tensor] = field(default_factory=list)  # like `waiting`, it starts at the first unfinished block
    start: int = 0
    pieces: int = 0
    played: int = 0  # on a resume, how many codes to pass over
    voice: str = ""
    past: list[Tensor] = field(default_factory=list)
    last_mel: list[Tensor] = field(default_factory=list)  # the vocoder's context

    @property
    def piece(self) -> int:
        return min(LONGEST, self.start + 1)


class Token2Wav(Stage):
    description = Description(("chat",))
    saves = True

    def __init__(self, context: Context) -> None:
        options, path = context.options(Token2WavOptions), context.model_path()
        placement.budget(context)
        config, place = (
            AutoConfig.from_pretrained(path, trust_remote_code=False).token2wav_config,
            Placement.choose(options.own_device, options.dtype, torch.float32),
        )
        weights = Weights.open(path, place.device)
        with torch.inference_mode(), no_init_weights():
            self._flow = Flow(weights / "token2wav.code2wav_dit_model", config.dit_config, place)
            vocoder = Qwen2_5OmniToken2WavBigVGANModel(config.bigvgan_config)
            self._vocoder = (weights / "token2wav.code2wav_bigvgan_model").fill(vocoder).to(*place)
            voices = read_pickle(path / "spk_dict.pt")
            self._voices = {name: self._flow.speaker(one["cond"], one["ref_mel"]) for name, one in voices.items()}
        weights.finish("thinker.*", "talker.*", "token2wav.*.inv_freq")
        self.slots, self._lookahead, self._place = options.slots, options.lookahead_blocks, place
        self._hop = math.prod(config.bigvgan_config.upsample_rates)
        self._share_cores = placement.thread_sharer(context.cores, options.threads)
        self._most_windows = 4 if place.is_cpu else 16
        self._streams: dict[Job, _Stream] = {}

    @classmethod
    def claim(cls, context: Context) -> Claim | None:
        options = context.options(Token2WavOptions)
        options.dtype = "float32" if options.dtype == "auto" else options.dtype
        return placement.claim(context, options, context.model_path(), ("token2wav.",), caches=False)

    def example(self) -> Example:
        return Example("chat", [Codes([[0]], voice=next(iter(self._voices)))], Params())

    def admit(self, job: Job) -> None:
        stream = self._streams[job] = _Stream(job, random=torch.Generator().manual_seed(job.seed))
        if isinstance(state := job.state, Token2WavState) and None not in job.history:
            job.skip(state.pieces)
            stream.pieces, stream.start = state.pieces, state.start
            stream.past, stream.last_mel = ([self._place(one) for one in some] for some in (state.past, state.last_mel))
            stream.played = state.start * self._flow.codes_per_block
            for _ in range(state.start):
                self._draw(stream)

    def _draw(self, stream: _Stream) -> Tensor:
        return torch.randn(self._flow.block, self._flow.mels, generator=stream.random)

    def drop(self, job: Job) -> None:
        del self._streams[job]

    def feed(self, job: Job, source: str, chunk: Chunk | None) -> None:
        stream = self._streams[job]
        if isinstance(chunk, Codes):
            stream.waiting += chunk.frames[stream.played :]
            stream.played = max(0, stream.played - len(chunk.frames))
            stream.voice = chunk.voice or stream.voice
        elif isinstance(chunk, Cutoff | Usage):
            stream.notes.append(chunk)
        stream.input_ended = chunk is None
        stream.finish_if_done()

    def _wanted(self, stream: _Stream) -> int:
        return int((stream.piece + self._lookahead) * self._flow.codes_per_block)

    def _window(self, stream: _Stream) -> Window:
        codes = [code for (code,) in stream.waiting[: self._wanted(stream)]]
        blocks = math.ceil(len(codes) / self._flow.codes_per_block)
        while len(stream.noise) < blocks:
            stream.noise.append(self._draw(stream))
        noise, kept = torch.stack(stream.noise), min(blocks, stream.piece)
        return Window(codes, noise, self._voices[stream.voice], stream.start, kept, stream.past)

    @torch.inference_mode()
    def step(self) -> bool:
        ready = [s for s in self._streams.values() if len(s.waiting) >= (1 if s.input_ended else self._wanted(s))]
        if not (batch := sorted(ready, key=lambda stream: stream.listener.dry_at)[: self._most_windows]):
            return False
        self._share_cores()
        windows, block = list(map(self._window, batch)), self._flow.block
        by_length = defaultdict(list)
        for stream, window, mel in zip(batch, windows, self._flow(windows), strict=True):
            # The vocoder gets a block of context on each side.
            kept, left = window.kept * block, block * len(stream.last_mel)
            padded = torch.cat([*stream.last_mel, mel[: kept + block]])
            by_length[len(padded)].append((stream, padded.T, slice(left * self._hop, (left + kept) * self._hop)))
            stream.last_mel, stream.past, stream.start = (
                [mel[kept - block : kept]],
                window.past,
                stream.start + window.kept,
            )
            del stream.waiting[: window.kept * self._flow.codes_per_block], stream.noise[: window.kept]
        for alike in by_length.values():
            sound = self._vocoder(torch.stack([mel for _, mel, _ in alike])).view(len(alike), -1).float().numpy()
            for (stream, _, heard), samples in zip(alike, sound, strict=True):
                stream.play(samples[heard], RATE)
                stream.pieces += 1
                stream.job.state = Token2WavState(stream.pieces, stream.start, stream.past, stream.last_mel)
                stream.finish_if_done()
        return True
