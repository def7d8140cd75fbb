"""Dynin-Omni's prompts, and the makers' settings for each task."""

from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch

from stagemesh.errors import RequestError
from stagemesh.graph import Description
from stagemesh.messages import Message, Part
from stagemesh.nn import autoencoder
from stagemesh.nn.dynin import BITS, EMOVA, MAGVIT, MAGVIT_FILE
from stagemesh.nn.placement import Placement
from stagemesh.nn.weights import Weights
from stagemesh.stage import Context
from stagemesh_llm.dynin.spiral import RATE, spiral
from stagemesh_llm.dynin.unmasking import PAD
from stagemesh_llm.engine import Engine
from stagemesh_llm.prompts import Reader

SOI, EOI, T2I, MMU, I2I, S2T, SOA, EOA, T2S, V2T = (126084 + i for i in (0, 1, 4, 5, 11, 12, 13, 14, 15, 16))
SIDE, FRAMES, MOST_SECONDS = 336, 5, 60
DRAWING_TEXT, SPEAKING_TEXT = 129, 1025  # tokens, to which these prompts are padded


class Pace(NamedTuple):
    tokens: int
    block: int
    per_step: int
    temperature: float


PLAIN = Pace(512, 128, 4, 1)
PACES = {MMU: Pace(1024, 1024, 2, 0), V2T: Pace(128, 128, 1, 0), S2T: Pace(128, 2, 1, 0)}  # by a prompt's first token


class Prompts(Reader):
    def __init__(self, tokenizer: Any, engine: Engine, context: Context, place: Placement) -> None:
        super().__init__(tokenizer, engine)
        place = place._replace(dtype=torch.float32)  # rounding would flip the bits of codes
        self._see = autoencoder.encoder(
            Weights.open(context.companion(MAGVIT) / MAGVIT_FILE, place.device) / "encoder", place
        )
        self._hear = spiral(Weights.open(context.companion(EMOVA), place.device) / "encoder", place)
        self.first_code, self.first_unit = len(tokenizer), len(tokenizer) + 2**BITS
        self._start, self.end = tokenizer.bos_token_id, tokenizer.eos_token_id
        marks = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
        self._open, self._close, self.end_of_turn = tokenizer.convert_tokens_to_ids(marks)

    def describe(self) -> Description:
        return Description(("chat", "image", "speech"), ("image", "video", "audio"), sample_rate=RATE)

    def _turns(self, turns: list[tuple[str, str]]) -> list[int]:
        ids = []
        for role, text in (*turns, ("assistant", "")):
            ids += [self._open, *self.encode(role), self._close, *self.encode("\n" + text.strip()), self.end_of_turn]
        return ids[:-1]

    def _codes(self, pixels: Any) -> list[int]:
        """Of the middle square."""
        image = PIL.Image.fromarray(pixels)
        if max(image.size) > 200 * (short := min(image.size)):
            raise RequestError("An image may be at most 200 times as long as it is wide.", "messages")
        image = image.resize((SIDE * image.width // short, SIDE * image.height // short), PIL.Image.Resampling.BICUBIC)
        left, top = (round((side - SIDE) / 2) for side in image.size)
        bits = self._see(autoencoder.from_pixels(image.crop((left, top, left + SIDE, top + SIDE))))[0].cpu() > 0
        codes: list[int] = (2 ** torch.arange(BITS).flip(0) @ bits.flatten(1).long() + self.first_code).tolist()
        return codes

    def _medium(self, part: Part) -> list[int]:
        if part.audio:
            if not 0.05 <= part.audio.seconds <= MOST_SECONDS:
                raise RequestError(f"This model hears from 0.05 to {MOST_SECONDS} seconds of audio.", "messages")
            return [S2T, SOA, *(self.first_unit + unit for unit in self._hear(torch.tensor(part.audio.samples))), EOA]
        if part.video:
            chosen = np.linspace(0, len(part.video.frames) - 1, FRAMES, dtype=int)
            return [V2T, SOI, *(code for i in chosen for code in self._codes(part.video.frames[i])), EOI, self._start]
        assert part.image
        return [MMU, SOI, *self._codes(part.image.pixels), EOI, self._start]

    def chat(self, messages: list[Message]) -> list[int]:
        turns = [(one.role, "\n".join(part.text for part in one.parts if part.text)) for one in messages]
        self.check_messages(messages)
        if len(media := [part for one in messages for part in one.parts if part.text is None]) > 1:
            raise RequestError("This model takes one image, video or recording in a conversation.", "messages")
        if media and media[0].audio and turns[-1] == ("user", ""):
            turns[-1] = "user", "Transcribe the given audio."
        return (self._medium(media[0]) if media else [self._start]) + self._turns(turns)

    def _padded(self, before: list[int], ids: list[int], length: int, param: str) -> list[int]:
        if (spare := length - len(ids := [*before, self._start, *ids, self.end])) < 0:
            raise RequestError(f"`{param}` is {-spare} tokens longer than this model can read.", param)
        return [PAD] * spare + ids

    def drawing(self, prompt: str, images: list[Any]) -> tuple[list[int], list[int]]:
        """With the prompt, and with none."""
        self.check_size(len(prompt), "prompt")
        source = [I2I, SOI, *self._codes(images[0]), EOI] if images else []
        own, empty = (
            self._padded([] if images else [T2I], ids, DRAWING_TEXT, "prompt") for ids in (self.encode(prompt), [])
        )
        return [*source, *own, SOI], [*source, *empty, SOI]

    def speaking(self, text: str) -> list[int]:
        ids = self._turns([("user", f"Generate speech for the given text.\n{text}")])
        return [*self._padded([T2S], ids, SPEAKING_TEXT, "input"), SOA]
