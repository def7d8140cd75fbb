"""Qwen3-TTS's talker: a named speaker, a described voice, or a cloned one.

Its prompt is two tracks that are added together, one of text and one of the codec's tokens.
"""

from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import Qwen2Tokenizer

from stagemesh.checkpoint import read_json
from stagemesh.errors import RequestError
from stagemesh.graph import Description
from stagemesh.messages import Audio, Chunk, Codes, Params, Text
from stagemesh.nn.weights import Weights
from stagemesh.stage import Context, Example, Job
from stagemesh_llm.qwen.common import qwen3_talker, sampling_defaults
from stagemesh_llm.talker.model import Script, Talker
from stagemesh_llm.talker.stage import TalkerOptions, TalkerStage

RATE = 24000
TASK_TYPES = {"custom_voice": "CustomVoice", "voice_design": "VoiceDesign", "base": "Base"}
CLONING = ["ref_audio", "ref_text", "speaker_embedding", "x_vector_only_mode"]
LANGUAGE_CODES = {
    "zh": "chinese", "en": "english", "de": "german", "it": "italian", "pt": "portuguese", "es": "spanish",
    "ja": "japanese", "ko": "korean", "fr": "french", "ru": "russian",
}  # fmt: skip


class Qwen3TtsTalker(TalkerStage):
    WEIGHTS = ("talker.", "speaker_encoder.")

    def __init__(self, context: Context) -> None:
        self._texts: dict[Job, list[str]] = {}
        self._clones: dict[Job, Future[Any]] = {}  # a job's input counts as open until its voice is encoded
        self._context = context
        super().__init__(context)

    def load(self, path: Path, weights: Weights, options: TalkerOptions) -> Talker:
        config = self._config = read_json(path / "config.json")
        self._codec, self._type = config["talker_config"], TASK_TYPES[config["tts_model_type"]]
        self._tokenizer = Qwen2Tokenizer.from_pretrained(path)
        self._turn = [config["im_start_token_id"], *self._encode("assistant\n")]
        self._words = weights["talker.model.text_embedding.weight"]
        defaults = sampling_defaults(
            path, "", temperature=0.9, top_k=50, top_p=1, repetition_penalty=1.05, max_new_tokens=2048,
            subtalker_temperature=0.9, subtalker_top_k=50, subtalker_top_p=1,
        )  # fmt: skip
        talker = qwen3_talker(
            weights / "talker", self._codec, options, self._words[config["tts_pad_token_id"]], defaults
        )
        self._words, talker.least_frames = self._words.to(talker.place.device), 2
        self._cloner, extra = None, ["instructions"] if config["tts_model_size"] != "0b6" else []
        if self._type == "Base":
            from stagemesh_llm.qwen.cloning import Cloner  # its imports take seconds

            own, device = config["speaker_encoder_config"], talker.place.device
            self._cloner, extra = Cloner(path, weights / "speaker_encoder", own, device, self._context.cores), CLONING
        weights.finish()
        self.description = Description(
            ("speech", "chat"),
            parameters=(*defaults, "voice", "language", "task_type", "non_streaming_mode", *extra),
            voices=tuple(self._codec["spk_id"]),
            sample_rate=RATE if self._cloner else None,
        )
        return talker

    def example(self) -> Example:
        params = Params(max_new_tokens=3)
        if self._cloner:
            params.ref_audio, params.ref_text = Audio(np.zeros(RATE, np.float32), RATE), "Hello."
        return Example("speech", [Text("Hello.")], params)

    def admit(self, job: Job) -> None:
        if (job.params.task_type or self._type) != self._type:
            raise RequestError(f"This checkpoint's `task_type` is {self._type}.", "task_type")
        super().admit(job)
        self._texts[job] = []

    def drop(self, job: Job) -> None:
        super().drop(job)
        del self._texts[job]
        if (clone := self._clones.pop(job, None)) and clone not in self._clones.values():
            clone.cancel()

    def feed(self, job: Job, source: str, chunk: Chunk | None) -> None:
        if chunk is None and self._cloner:
            self._clones[job] = self._cloner(job.params)
            self._clones[job].add_done_callback(lambda _: self._context.wake())
        else:
            super().feed(job, source, chunk)

    def step(self) -> bool:
        for job in [job for job, clone in self._clones.items() if clone.done()]:
            with job.guard():
                super().feed(job, job.inputs[0], None)
            del self._clones[job]
        return super().step()

    def hear(self, job: Job, script: Script, chunk: Chunk | None) -> None:
        if isinstance(chunk, Text):
            self._texts[job].append(chunk.text)
        elif chunk is None and (text := "".join(self._texts[job])).strip():
            self._write(script, text, job.params, self._clones.get(job))

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        return ids

    def _language(self, name: str | None, speaker: str | None) -> list[int]:
        codec, known = self._codec, self._codec["codec_language_id"]
        language = (name or "auto").strip().lower()
        language = LANGUAGE_CODES.get(language.replace("_", "-").partition("-")[0], language)
        names = ["auto", *(one for one in known if "dialect" not in one)]
        if language not in names:
            raise RequestError(f"Unknown language {name!r}; this model speaks {', '.join(names)}.", "language")
        if language in ("auto", "chinese"):
            language = codec["spk_is_dialect"].get(speaker) or language
        if language == "auto":
            return [codec["codec_nothink_id"], codec["codec_think_bos_id"], codec["codec_think_eos_id"]]
        return [codec["codec_think_id"], codec["codec_think_bos_id"], known[language], codec["codec_think_eos_id"]]

    def _write(self, script: Script, text: str, params: Params, clone: Future[Any] | None) -> None:
        config, codec, talker = self._config, self._codec, self.talker
        pad, start, end = (config[f"tts_{name}_token_id"] for name in ("pad", "bos", "eos"))
        voices = self.description.voices
        speaker = (params.voice or voices[0]) if voices else None
        words, script.tokens = [*(said := self._encode(text)), end], len(said)
        vector, frames = clone.result() if clone else (None, [])
        if frames:  # the speech continues the recording
            words = self._encode(params.ref_text or "") + words
            script.opening = Codes(frames, silent=True)

        ids, blank = [], codec["codec_pad_id"]
        if params.instructions:
            ids = [config["im_start_token_id"], *self._encode(f"user\n{params.instructions}")]
            ids += [config["im_end_token_id"], *self._encode("\n")]
        language = self._language(params.language, speaker)
        track = [*language, *([blank] if clone else [codec["spk_id"][speaker]] if speaker else []), blank]
        ids += [*self._turn, *[pad] * (len(track) - 1), start]
        if not self._cloner if params.non_streaming_mode is None else params.non_streaming_mode:
            ids, track, words = ids + words, track + [blank] * len(words), []
        count = 1 + len(frames)
        ids += (words + [pad] * count)[:count]
        sound = talker.place.rows(talker.table, [*track, codec["codec_bos_id"]])
        if vector is not None:
            sound[len(language)] = talker.place(vector)
        if frames:
            sound = torch.cat([sound, talker.embed(talker.place.indices(frames))])
        script.prompt = talker.project(talker.place.rows(self._words, ids))
        script.prompt[-len(sound) :].add_(sound)
        script.text = list(talker.place.rows(self._words, words[count:])) if words[count:] else []
