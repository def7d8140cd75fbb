from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from stagemesh.graph import Description, StageSpec
from stagemesh.messages import Audio, Chunk, Segment, Transcript
from stagemesh.stage import Context, GeneratorStage, Job, Options

RATE, WINDOW = 16000, 20 * 16000


class Wav2Vec(GeneratorStage):
    description = Description(("transcription",), accepts=("audio",), parameters=("timestamps",), sample_rate=RATE)

    def __init__(self, context: Context) -> None:
        from transformers import pipeline  # here, so that `recognise` needs no torch

        super().__init__(context)
        context.options(Options)  # it has none, so this refuses any
        self._hear = pipeline("automatic-speech-recognition", str(context.model_path()))

    async def run(self, job: Job, inputs: AsyncIterator[Chunk]) -> AsyncGenerator[Chunk, None]:
        async for audio in inputs:
            assert isinstance(audio, Audio)
            for start in range(0, len(audio.samples) - RATE // 10, WINDOW):
                samples, at = audio.samples[start : start + WINDOW], start / RATE
                text = " " + self._hear(samples)["text"].lower()
                yield Transcript(at, "english", [Segment(at, at + len(samples) / RATE, text, [])], [], 0)


def recognise(config: dict[str, Any]) -> dict[str, StageSpec] | None:
    known = config.get("architectures") == ["Wav2Vec2ForCTC"]
    return {"asr": StageSpec("llm", "wav2vec", output="transcript")} if known else None
