"""The thinker of Qwen3-Omni and Qwen2.5-Omni: a chat stage that hears and sees, and tells its talker what it read."""

from dataclasses import replace

import numpy as np
import torch

from stagemesh.messages import Audio, Chunk, Conversation, Image, Message, Params, Part, Prompted
from stagemesh.stage import Context, Example, Job
from stagemesh_llm.chat import ChatStage
from stagemesh_llm.engine import Sequence, Token
from stagemesh_llm.qwen.prompts import OmniPrompter

# Qwen2.5-Omni's makers say that it may not speak properly under any other system prompt.
SPEAKING_SYSTEM = (
    "You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of perceiving auditory and "
    "visual inputs, as well as generating text and speech."
)


class ThinkerStage(ChatStage):
    PROMPTER = OmniPrompter
    WEIGHTS = ("thinker.",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        config = self._prompter.config
        self._every_state = config.model_type == "qwen2_5_omni"  # Qwen3's talker needs only those of the media
        self._media = [getattr(config.thinker_config, f"{kind}_token_id") for kind in ("audio", "image", "video")]

    def example(self) -> Example:
        sound, picture = Audio(np.zeros(8000, np.float32), 16000), Image(np.zeros((64, 64, 3), np.uint8))
        parts = [Part(audio=sound), Part(image=picture), Part(text="Hello")]
        return Example("chat", [Conversation([Message("user", parts)])], Params(max_tokens=2))

    def _params(self, job: Job) -> Params:
        """These checkpoints ask for no sampling, so unless someone does, the thinker is greedy like its reference."""
        params = super()._params(job)
        if params.temperature is None and params.top_p is None and params.top_k is None:
            params.temperature = 0
        return params

    def _system(self, job: Job) -> str | None:
        return super()._system(job) or (SPEAKING_SYSTEM if self._every_state and job.readers else None)

    def _start(self, sequence: Sequence, history: list[Chunk | None]) -> None:
        job, start = sequence.job, super()._start
        sequence.keeps_tokens = self._every_state and bool(job.readers)

        def tell_first(token: Token) -> None:
            self._tell(sequence)
            sequence.on_token = push
            push(token)

        def tell_and_resume(_: Token) -> None:
            self._tell(prefill)
            start(sequence, history)

        if not job.readers:
            start(sequence, history)
        elif history and history[0]:
            job.skip(1)
            start(sequence, history)
        elif not (self._every_state or sequence.input.media):
            job.emit(Prompted(sequence.input.ids))
            start(sequence, history)
        elif history:  # the states died with their worker, and have to come before the tokens that are replayed
            prefill = replace(sequence, max_tokens=1, on_token=tell_and_resume, output=[], structure=None)
            prefill.keeps_prompt = True
            self._submit(prefill)
        else:
            sequence.keeps_prompt = True
            start(sequence, history)
            push, sequence.on_token = sequence.on_token, tell_first

    def _tell(self, sequence: Sequence) -> None:
        prompted, sequence.prompted = sequence.prompted, None
        assert prompted
        if not self._every_state:
            prompted.states = prompted.states[torch.from_numpy(np.isin(prompted.ids, self._media))]
        prompted.states = prompted.states.cpu()
        sequence.job.emit(prompted)
