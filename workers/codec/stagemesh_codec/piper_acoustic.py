"""Piper's first half: text, as it streams, to latent frames."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from pathlib import Path

import numpy as np
from piper_tts import PiperConfig, PiperVoice

from stagemesh.clauses import Clauses, without_markdown
from stagemesh.errors import RequestError
from stagemesh.graph import Description
from stagemesh.messages import Chunk, Params, Text, Usage
from stagemesh.stage import Context, Example, GeneratorStage, Job
from stagemesh_codec.piper_graph import Piece, PiperLatents, PiperOptions, Voice

FRAMES_PER_CHUNK = 256  # 200 KB: it travels inside its message, and so outlives this worker
THREADS = 2  # the same on every machine, so that each replica rounds alike
MAX_PHONEMES = 600  # the encoder is quadratic, and 300 characters of digits or symbols can be thousands


class PiperAcoustic(GeneratorStage):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        options, path = context.options(PiperOptions), context.model_path()
        config = json.loads(Path(f"{path}.json").read_bytes())
        self._config = PiperConfig.from_dict(config)
        self._phonemizer = PiperVoice(session=None, config=self._config)
        voice = Voice(path)
        self._encoder, self._flow = (Piece(model, THREADS) for model in voice.acoustic())
        self._names = voice.duration_noise, voice.prior, voice.latent_noise, voice.latents
        self._speaker_names = voice.decoder_inputs[1:]
        self._speakers: dict[str, int] = dict(self._config.speaker_id_map or {config.get("dataset", path.stem): 0})
        self.slots = options.slots
        self.description = Description(("chat", "speech"), parameters=("voice",), voices=tuple(self._speakers))

    def example(self) -> Example:
        return Example("chat", [Text("Hello.")], Params())

    async def run(self, job: Job, inputs: AsyncIterator[Chunk]) -> AsyncGenerator[Chunk, None]:
        speaker, usage = self._speakers.get(job.params.voice or "", 0), Usage(0, 0)
        async for clause in _clauses(inputs):
            for ids in self._utterances(without_markdown(clause) if job.task == "chat" else clause):
                # The noise is keyed by the seed and by how far into the text the utterance begins.
                for chunk in self._speak(ids, speaker, np.random.default_rng([job.seed, usage.input_tokens])):
                    usage.output_tokens += chunk.frames.shape[1]
                    yield chunk
                usage.input_tokens += len(ids)
        if job.task == "speech" and not usage.input_tokens:
            raise RequestError("`input` has nothing that can be spoken.", "input")
        yield usage

    def _utterances(self, text: str) -> Iterator[list[int]]:
        # A NUL would end the text for the phonemizer, and [[ ]] would be read as raw phonemes.
        for sentence in self._phonemizer.phonemize(text.replace("\0", " ").replace("[[", "[ [").strip()):
            # Piper logs each phoneme that the voice lacks, and users' text must stay out of logs.
            phonemes = [phoneme for phoneme in sentence if phoneme in self._config.phoneme_id_map]
            while any(phoneme.isalpha() for phoneme in phonemes):
                spaces = (i + 1 for i in range(MAX_PHONEMES - 1, 0, -1) if phonemes[i] == " ")
                cut = next(spaces, MAX_PHONEMES) if len(phonemes) > MAX_PHONEMES else MAX_PHONEMES
                yield self._phonemizer.phonemes_to_ids(phonemes[:cut])
                phonemes = phonemes[cut:]

    def _speak(self, ids: list[int], speaker: int, random: np.random.Generator) -> Iterator[PiperLatents]:
        config, (duration_noise, prior, latent_noise, latents) = self._config, self._names
        values = self._encoder({
            "input": np.array([ids]), "input_lengths": np.array([len(ids)]), "sid": np.array([speaker]),
            "scales": np.array([config.noise_scale, config.length_scale, config.noise_w_scale], np.float32),
            duration_noise: random.standard_normal((1, 2, len(ids)), np.float32),
        })  # fmt: skip
        values[latent_noise] = random.standard_normal(values[prior].shape, np.float32)
        frames = self._flow(values)[latents][0]
        for start in range(0, frames.shape[1], FRAMES_PER_CHUNK):
            end = start + FRAMES_PER_CHUNK
            yield PiperLatents(
                frames[:, start:end], end >= frames.shape[1], {n: values[n] for n in self._speaker_names}
            )


async def _clauses(inputs: AsyncIterator[Chunk]) -> AsyncIterator[str]:
    clauses = Clauses()
    async for chunk in inputs:
        if isinstance(chunk, Text):
            for clause in clauses.push(chunk.text):
                yield clause
    for clause in clauses.flush():
        yield clause
