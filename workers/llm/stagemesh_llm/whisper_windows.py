"""Whisper's conventions: 30-second windows, its special tokens, and when to distrust it. No engine, no I/O."""

from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from transformers import AutoTokenizer, GenerationConfig
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from stagemesh.errors import RequestError
from stagemesh.messages import Audio, Params, Segment, Tensor, Transcript
from stagemesh_llm.engine import Input, Recording, Token
from stagemesh_llm.text import Vocabulary

RATE = 16000
WINDOW = 30 * RATE
TICK = RATE // 50  # one timestamp token
SILENCE = 2e-4  # -74 dB. Whisper hears "you" in it


class Decode(NamedTuple):
    input: Input
    params: Params
    max_tokens: int


def split(samples: Tensor) -> list[tuple[int, int]]:
    """Cuts at the quietest 200 ms of each window's last third. Windows then need nothing from each other."""
    cuts = [0]
    while len(samples) - cuts[-1] > WINDOW:
        search = cuts[-1] + WINDOW * 2 // 3
        energy = np.square(samples[search : cuts[-1] + WINDOW]).reshape(-1, TICK).sum(axis=1)
        cuts.append(search + (int(np.convolve(energy, np.ones(10), "valid").argmin()) + 5) * TICK)
    return list(zip(cuts, [*cuts[1:], len(samples)], strict=True))


class Transcriber:
    def __init__(self, path: Path, context_length: int) -> None:
        self._tokenizer, config = (
            AutoTokenizer.from_pretrained(path, trust_remote_code=False),
            GenerationConfig.from_pretrained(path),
        )
        self._vocabulary, self._context_length = Vocabulary(self._tokenizer), context_length
        self._end, self._start, self._previous, self._task, self._untimed = self._tokenizer.convert_tokens_to_ids(
            ["<|endoftext|>", "<|startoftranscript|>", "<|startofprev|>", "<|transcribe|>", "<|notimestamps|>"]
        )
        self.end_tokens = frozenset([self._end])
        self._no_speech, self._time_zero = self._untimed - 1, self._untimed + 1
        languages = getattr(config, "lang_to_id", None) or {}  # none in the English-only models
        self._languages: dict[str, int] = {name[2:-2]: token for name, token in languages.items()}
        self._suppressed = dict.fromkeys([*(config.suppress_tokens or ()), self._untimed], -100.0)

    def language(self, name: str | None) -> str | None:
        """The code for `en`, `en-US` or `English`."""
        if name is None:
            return None
        name = name.strip().lower()
        code: str = TO_LANGUAGE_CODE.get(name) or name.replace("_", "-").partition("-")[0]
        if code not in (self._languages or ["en"]):
            raise RequestError(f"This model does not know the language {name!r}; use a code such as en.", "language")
        return code

    def window(
        self, audio: Audio, span: tuple[int, int], language: str | None, params: Params
    ) -> Generator[Decode, list[Token], Transcript]:
        """Yields each decode that it needs, and is sent the tokens."""
        start, end = span
        result = Transcript(start / RATE, language and LANGUAGES[language], [], [], 1.0)
        if np.abs(audio.samples[start:end]).max(initial=0) < SILENCE:
            return result
        recording = Recording(audio.samples[start:end], RATE)
        only_languages = Params(temperature=0, logprobs=20, logit_bias=dict.fromkeys(self._languages.values(), 100.0))
        (first,) = yield Decode(Input([self._start], recording=recording), only_languages, 1)
        result.no_speech_prob = float(np.exp(dict(first.logprobs or ()).get(self._no_speech, -np.inf)))
        language = language or next((code for code, token in self._languages.items() if token == first.id), "en")

        prompt = self._prompt(language, params)
        while True:
            tokens = yield from self._decode(Input(prompt, recording=recording), params.temperature or 0)
            words = [token.logprobs[0] for token in tokens if token.logprobs and token.id < self._end]
            if result.no_speech_prob > 0.6 and sum(logprob for _, logprob in words) < -len(words):
                return result  # Whisper's own test for a window with no speech
            result.language = LANGUAGES[language]
            result.logprobs += self._vocabulary.logprobs(words)
            ids = [token.id for token in tokens if token.id != self._end]
            result.segments += self._segments(ids, start / RATE, end / RATE)
            # Ending on two timestamps says that speech begins at the second, and is left for another pass.
            unfinished = len(ids) > 2 and min(ids[-2:]) > self._time_zero
            start += (ids[-1] - self._time_zero) * TICK if unfinished else WINDOW
            if end - start < RATE // 4:
                return result
            recording = Recording(audio.samples[start:end], RATE)

    def _prompt(self, language: str, params: Params) -> list[int]:
        prompt = [self._start, *([self._languages[language], self._task] if self._languages else [])]
        prompt.append(self._time_zero if params.timestamps else self._untimed)
        if text := (params.prompt or "").strip():
            earlier = self._tokenizer.encode(" " + text[-8192:], add_special_tokens=False, split_special_tokens=True)
            prompt = [self._previous, *earlier[1 - self._context_length // 2 :], *prompt]
        return prompt

    def _decode(self, prompt: Input, temperature: float) -> Generator[Decode, list[Token], list[Token]]:
        """A decode that never ends is repeating itself, so it is tried again warmer."""
        for warmth in (temperature,) if temperature else (0, 0.4, 0.8):
            params = Params(temperature=warmth, logprobs=0, logit_bias=self._suppressed)
            tokens = yield Decode(prompt, params, self._context_length - len(prompt.ids))
            if tokens[-1].id == self._end:
                break
        return tokens

    def _segments(self, ids: list[int], start: float, end: float) -> list[Segment]:
        segments, since = [], start
        words: list[int] = []
        for token in [*ids, self._time_zero + WINDOW // TICK]:
            if token < self._end:
                words.append(token)
            elif token >= self._time_zero:
                now = min(end, max(since, start + (token - self._time_zero) * TICK / RATE))
                if words:
                    segments.append(
                        Segment(round(since, 2), round(now, 2), self._vocabulary.backend.decode(words), words)
                    )
                since, words = now, []
        return segments
