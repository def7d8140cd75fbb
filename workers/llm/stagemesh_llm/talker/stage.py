"""The stage that every talker is. It batches continuously, waits for late text, bounds the speech, and resumes."""

import math
import time
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import ClassVar

import msgspec
import torch
from torch import Tensor

from stagemesh.errors import RequestError, SetupError
from stagemesh.memory import Claim
from stagemesh.messages import Chunk, Codes, Cutoff, Params, Usage
from stagemesh.nn import graphs, placement
from stagemesh.nn.placement import DeviceOptions, Positive
from stagemesh.nn.weights import Weights
from stagemesh.stage import Context, Job, Stage
from stagemesh_llm.native.attention import cache_size
from stagemesh_llm.native.scheduler import Scheduler, Span
from stagemesh_llm.talker.bundles import Bundler
from stagemesh_llm.talker.frames import OVERFLOW, Frames, Stream
from stagemesh_llm.talker.model import Script, Talker
from stagemesh_llm.talker.sampling import Rule

# The bound on speech. People say about three tokens a second, and about two when they are digits.
LEAST_SECONDS, SECONDS_PER_TOKEN = 4, 0.8


class TalkerOptions(DeviceOptions):
    cache_mb: Positive | None = None
    prefill_tokens: Positive | None = None
    graphs: bool | None = None
    defaults: Params = msgspec.field(default_factory=Params)


@dataclass(eq=False, kw_only=True)
class _Speech(Stream):
    job: Job
    script: Script = field(default_factory=Script)
    most_frames: int
    started: bool = False
    input_ended: bool = False
    prompt_length: int = 0
    positions: Tensor = field(default_factory=lambda: torch.empty(0))  # of the prompt
    sent: int = 0  # frames
    bundler: Bundler = field(default_factory=Bundler)
    shift: float = 0  # from a later token's index to its position


class TalkerStage(Stage):
    """A family loads its networks, and writes each request's `Script` from that request's input."""

    FILE = ""  # of its weights, where they are not simply those of the checkpoint's folder
    WEIGHTS: ClassVar[tuple[str, ...]] = ("talker.",)  # the prefixes of what it keeps on its device

    @abstractmethod
    def load(self, path: Path, weights: Weights, options: TalkerOptions) -> Talker:
        """Also sets `description`."""

    @abstractmethod
    def hear(self, job: Job, script: Script, chunk: Chunk | None) -> None:
        """A script that has no prompt when its input ends is silence."""

    def __init__(self, context: Context) -> None:
        options, path, budget = context.options(TalkerOptions), context.model_path(), placement.budget(context)
        with torch.inference_mode():
            self.talker = talker = self.load(path, Weights.open(path / self.FILE, options.own_device), options)
            size = cache_size(talker.decoder.shape, talker.place, options.slots, options.cache_mb, budget)
            self.frames = Frames(talker, options.slots, size, graphs.wanted(options.graphs, talker.place))
            self._filler = None if talker.filler is None else talker.project(talker.filler[None])
        own = *self.description.parameters, "min_tokens", "stop_token_ids"
        self.description = msgspec.structs.replace(self.description, parameters=own)
        self.slots, self._defaults = options.slots, options.defaults.given()
        if unknown := set(self._defaults) - (set(self.description.parameters) - {"voice", "ref_audio"}):
            raise SetupError(f"stage {context.name!r} cannot honour these `defaults`: {', '.join(sorted(unknown))}")
        # On a CPU a longer step would last more than a frame, and a stream that has just begun would run dry.
        prefill = options.prefill_tokens or (128 if talker.place.is_cpu else 4096)
        self._scheduler = Scheduler[_Speech](self.frames.cache.pages, prefill)
        self._share_cores = placement.thread_sharer(context.cores, options.threads)
        self.spare = int(bool(talker.predictor))  # the references of such models spend their last token on the end
        self._free = list(reversed(range(self.slots)))
        self._speeches: dict[Job, _Speech] = {}
        self.runs_ahead = bool(self.frames.graphs)  # a step is begun before the last one's frames are read
        self._under_way: list[tuple[list[_Speech], Callable[[], Tensor]]] = []

    @classmethod
    def claim(cls, context: Context) -> Claim | None:
        path = context.model_path() / cls.FILE
        return placement.claim(context, context.options(TalkerOptions), path, cls.WEIGHTS, caches=True)

    @property
    def cache_pages(self) -> int:
        return self.frames.cache.pages - len(self._scheduler.free)

    def admit(self, job: Job) -> None:
        talker, asked = self.talker, self._defaults | job.params.given()
        job.params = Params(**asked)
        values = talker.defaults | asked
        # Clients of vLLM-Omni spell out what a talker does in any case.
        if asked.get("min_tokens", 0) > talker.least_frames:
            raise RequestError(f"This talker's `min_tokens` can be {talker.least_frames} at most.", "min_tokens")
        if set(asked.get("stop_token_ids", ())) - set(talker.ends):
            raise RequestError(f"This talker stops only at {sorted(talker.ends)}.", "stop_token_ids")
        first = rest = Rule.of(values["temperature"], values["top_k"], values["top_p"], len(talker.table))
        again = None
        if (redraw := talker.redraw) and values["temperature"]:
            again = Rule.of(1, 0 if redraw.other else values["top_k"], redraw.top_p, len(talker.table))
        if talker.predictor:
            later = {key: values.get(f"subtalker_{key}", values[key]) for key in ("temperature", "top_k", "top_p")}
            if not values["temperature"]:  # greedy means the whole frame, unless more is said
                later["temperature"] = asked.get("subtalker_temperature", 0)
            rest = Rule.of(**later, vocabulary=talker.predictor.vocabulary)
        frames = [f for chunk in job.history if isinstance(chunk, Codes) and not chunk.silent for f in chunk.frames]
        most = values["max_new_tokens"] - self.spare
        self._speeches[job] = _Speech(
            0, job=job, seat=-1, seed=job.seed, first=first, rest=rest, again=again,
            penalty=values["repetition_penalty"], frames=frames, begun=len(frames), most_frames=most,
        )  # fmt: skip

    def drop(self, job: Job) -> None:
        speech = self._speeches.pop(job)
        if speech.started:
            self._scheduler.remove(speech)
        if speech.seat >= 0:
            self._free.append(speech.seat)

    @torch.inference_mode()
    def feed(self, job: Job, source: str, chunk: Chunk | None) -> None:
        speech = self._speeches[job]
        if len(job.inputs) > 1:
            raise RequestError("A talker reads one stage, and this pipeline gives it several.", status=500)
        self.hear(job, speech.script, chunk)
        if chunk is None:
            speech.input_ended = True
            if not job.params.max_new_tokens:
                speech.most_frames = min(speech.most_frames, self.bound(speech.script.tokens))
        if speech.script.prompt is not None:
            if not speech.started:
                self._start(speech, len(speech.script.prompt))
            self._advance(speech)
            if len(speech.frames) >= speech.most_frames or any(isinstance(c, Usage) for c in job.history[-1:]):
                self._finish(speech)
        elif speech.input_ended:
            job.finish()

    def bound(self, tokens: int) -> int:
        """The most frames that a text may take."""
        return math.ceil((LEAST_SECONDS + SECONDS_PER_TOKEN * tokens) * self.talker.frame_rate)

    def announce(self, job: Job, frames: int) -> None:
        if job.task == "speech":
            job.emit(Cutoff(frames / self.talker.frame_rate))

    def _start(self, speech: _Speech, length: int) -> None:
        job, script, room = speech.job, speech.script, self.frames.context_length - length
        if room < (speech.most_frames if job.params.max_new_tokens else 1):
            message = f"The talker's prompt has {length} tokens, and its context holds {self.frames.context_length}."
            param = "max_new_tokens" if room > 0 else "input" if job.task == "speech" else "messages"
            raise RequestError(message, param, code="context_length_exceeded")
        speech.most_frames = min(speech.most_frames, room)
        plain = torch.arange(float(length))[:, None].expand(-1, 3)
        speech.positions = plain if script.positions is None else script.positions
        speech.shift = float(speech.positions.max()) + 1 - length
        speech.least_frames = max(self.talker.least_frames, script.least_frames)
        self.announce(job, speech.most_frames)
        if script.opening:
            job.emit(script.opening)
        job.skip(sum(isinstance(chunk, Codes) and bool(chunk.frames) and not chunk.silent for chunk in job.history))
        speech.started, speech.prompt_length, speech.sent = True, length, len(speech.frames)
        self._scheduler.add(speech)

    def _advance(self, speech: _Speech) -> None:
        """Lets the scheduler have each frame whose text has come, up to the speech's limit."""
        count = min(speech.begun, speech.most_frames - 1)
        speech.length = speech.prompt_length + (count if speech.input_ended else min(count, len(speech.script.text)))

    def _send(self, speech: _Speech, crowd: int = 0) -> None:
        count, now = len(speech.frames) - speech.sent, time.monotonic()
        if count and not speech.bundler.holds(count, crowd, now):
            speech.job.emit(Codes(speech.frames[speech.sent :]))
            speech.sent = len(speech.frames)
            speech.bundler.sent(count / self.talker.frame_rate, now)

    def _finish(self, speech: _Speech) -> None:
        self._send(speech)
        if len(speech.frames) >= speech.most_frames:
            speech.job.emit(Cutoff(len(speech.frames) / self.talker.frame_rate, reached=True))
        speech.job.emit(Usage(speech.script.tokens, len(speech.frames)))
        speech.job.finish()

    def _inputs(self, spans: list[Span[_Speech]]) -> tuple[Tensor, Tensor]:
        """The spans' embeddings [tokens, hidden] and positions [tokens, 3]."""
        later = [
            (s, k) for s, start, end in spans for k in range(max(0, start - s.prompt_length), end - s.prompt_length)
        ]
        x = self.talker.table[:0]
        positions = torch.tensor([s.prompt_length + k + s.shift for s, k in later])[:, None].expand(-1, 3)
        if later:
            x = self.frames.embed(later)
        if later and self._filler is not None:
            text = self._filler.expand(len(later), -1)
            if words := {row: s.script.text[k] for row, (s, k) in enumerate(later) if k < len(s.script.text)}:
                rows = self.talker.project(torch.stack([*words.values()]))
                text = text.index_copy(0, self.talker.place.indices([*words]), rows)
            x.add_(text)
        if len(later) == sum(end - start for _, start, end in spans):
            return x, positions
        # Most spans are one frame, and come first.
        row = first = next(i for i, (s, start, end) in enumerate(spans) if start < s.prompt_length or end > start + 1)
        xs, places = [x[:row]], [positions[:row]]
        for speech, start, end in spans[first:]:
            assert speech.script.prompt is not None
            prompt = speech.script.prompt[start:end]
            own = slice(row, row := row + end - start - len(prompt))
            xs += [prompt, x[own]]
            places += [speech.positions[start:end], positions[own]]
        return torch.cat(xs), torch.cat(places)

    @torch.inference_mode()
    def step(self) -> bool:
        spans, fresh = self._scheduler.next()
        for speech in self._scheduler.running:
            if speech.seat < 0:
                speech.seat = self._free.pop()
                self.frames.seat(speech)
        self.frames.cache.clear(fresh)
        if spans:
            self._begin(spans)
        if len(self._under_way) > (self.runs_ahead and bool(spans)):
            self._collect(*self._under_way.pop(0))
            return True
        return bool(spans)

    def _begin(self, spans: list[Span[_Speech]]) -> None:
        # The codec may start at any moment, and a pool that loses a core in mid-step crawls.
        self._share_cores(spare=any(speech.frames for speech, _, _ in spans))
        speaking = [end == speech.prompt_length + speech.begun for speech, _, end in spans]
        speakers = [speech for speech, _, _ in compress(spans, speaking)]
        self._under_way.append((speakers, self.frames(spans, *self._inputs(spans), speaking)))
        for speech in speakers:
            speech.begun += 1
            self._advance(speech)

    def _collect(self, speakers: list[_Speech], frames: Callable[[], Tensor]) -> None:
        for speech, frame in zip(speakers, frames().tolist(), strict=True):
            if speech.job.ended:
                continue
            if frame[0] == OVERFLOW:
                speech.job.fail(RequestError("The model overflowed on this input, and gave NaN.", status=500))
            elif frame[0] in self.talker.ends:
                self._finish(speech)
            else:
                speech.frames.append(frame)
                if len(speech.frames) >= speech.most_frames:
                    self._finish(speech)
                else:
                    goes_on = speech.begun > len(speech.frames) or speech.length > speech.computed
                    self._send(speech, len(self._speeches) if goes_on else 0)
