"""The stage that reads a recording to clone, ahead of a talker. The text to speak passes through it."""

import hashlib
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from typing import ClassVar

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from stagemesh.errors import RequestError
from stagemesh.graph import Description
from stagemesh.messages import Audio, Chunk, Params, Speaker, Text
from stagemesh.nn import placement
from stagemesh.nn.placement import DeviceOptions
from stagemesh.stage import Context, Example, GeneratorStage, Job

REMEMBERED = 256


class VoiceStage(GeneratorStage):
    RATE: ClassVar[int]

    @abstractmethod
    def encode(self, samples: Tensor) -> Speaker: ...

    @abstractmethod
    def check(self, params: Params) -> None:
        """Refuses a request that lacks what this model needs."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.options = context.options(DeviceOptions)
        placement.budget(context)
        self.slots, self._share_cores = self.options.slots, placement.thread_sharer(context.cores, self.options.threads)
        self.description = Description(("speech", "chat"), parameters=("ref_audio", "ref_text"), sample_rate=self.RATE)
        self._known: dict[bytes, Speaker] = {}  # the least recently used first

    def example(self) -> Example:
        silence = Audio(np.zeros(self.RATE // 4, np.float32), self.RATE)
        return Example("speech", [Text("Hello.")], Params(ref_audio=silence, ref_text="Hello."))

    async def run(self, job: Job, inputs: AsyncIterator[Chunk]) -> AsyncGenerator[Chunk, None]:
        if job.params.ref_text and not job.params.ref_audio:
            raise RequestError("`ref_text` is what is said in `ref_audio`, which is missing.", "ref_audio")
        self.check(job.params)
        if audio := job.params.ref_audio:
            if not (speaker := self._known.pop(key := hashlib.sha256(audio.samples).digest(), None)):
                self._share_cores()
                with torch.inference_mode():
                    speaker = self.encode(torch.tensor(audio.samples))
            self._known[key] = speaker
            if len(self._known) > REMEMBERED:
                del self._known[next(iter(self._known))]
            yield replace(speaker, text=job.params.ref_text)
        async for chunk in inputs:
            if isinstance(chunk, Text):
                yield chunk
