"""A stage, and the family that recognises its checkpoints: text in, Morse code out."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import numpy as np

from stagemesh.checkpoint import read_json
from stagemesh.errors import RequestError
from stagemesh.graph import Description, StageSpec
from stagemesh.messages import Audio, Chunk, Text
from stagemesh.stage import Context, GeneratorStage, Job, Options

RATE = 24000
TREE = (
    "  etianmsurwdkgohvf l pjbxcyzq"  # a letter's place, in binary after the first 1, has 0 for a dot and 1 for a dash
)


class MorseOptions(Options):
    volume: float = 0.5


class Morse(GeneratorStage):
    description = Description(("speech",), parameters=("voice",), voices=("beep",))

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        config, volume = read_json(context.model_path() / "config.json"), context.options(MorseOptions).volume
        self._dot = round(config["dot_seconds"] * RATE)
        self._tone = volume * np.sin(2 * np.pi * config["hertz"] / RATE * np.arange(self._dot), dtype=np.float32)

    async def run(self, job: Job, inputs: AsyncIterator[Chunk]) -> AsyncGenerator[Chunk, None]:
        text = "".join([chunk.text async for chunk in inputs if isinstance(chunk, Text)]).lower()
        if unknown := set(text) - set(TREE):
            raise RequestError(f"There is no code for {min(unknown)!r}.", "input")
        for word in text.split():
            letters = ("0".join("111" if bit == "1" else "1" for bit in bin(TREE.index(one))[3:]) for one in word)
            keyed = np.array(list("000".join(letters) + "0000000"), np.float32)
            yield Audio(np.outer(keyed, self._tone).ravel(), RATE)


def recognise(config: dict[str, Any]) -> dict[str, StageSpec] | None:
    return {"key": StageSpec("example", "morse", output="audio")} if config.get("model_type") == "morse" else None
