"""BAGEL's prompts and eyes. It understands an image through SigLIP, and to edit one also reads its latents."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import PIL.Image
import torch
import torch.nn.functional as F
from transformers import Qwen2Tokenizer

from stagemesh.checkpoint import read_json
from stagemesh.messages import Message
from stagemesh.nn import autoencoder
from stagemesh.nn.linear import stored
from stagemesh.nn.placement import Placement
from stagemesh.nn.unified import bagel
from stagemesh.nn.unified.trunk import Memory
from stagemesh.nn.weights import Weights
from stagemesh_llm.native.model import CacheSize
from stagemesh_llm.unified.model import Drawing, Piece, Primer, Thinking, Unified, siglip

PLANNING = (  # the prompt that it was trained to plan under
    "You should first think about the planning process in the mind and then generate the image. \n"
    "The planning process is enclosed within <think> </think> tags, i.e. <think> planning process here </think> "
    "image here"
)


def _fitted(size: tuple[int, int], most: int, least: float, unit: int) -> tuple[int, int]:
    def scaled(by: float) -> tuple[int, int]:
        width, height = (max(unit, round(round(side * by) / unit) * unit) for side in size)
        return width, height

    size = scaled(max(min(most / max(size), 1), least / min(size)))
    if (area := size[0] * size[1]) > (largest := 9 * 14 * 14 * 1024):
        size = scaled(largest / area)
    return scaled(most / max(size)) if max(size) > most else size


class BagelThinker(Unified[bagel.Bagel]):
    TRUNK = bagel.Bagel
    SAMPLING: ClassVar[dict[str, Any]] = {"temperature": 0}
    thinking = Thinking(lambda task: PLANNING * (task == "think"), ("image", "think"), 1023)

    def __init__(self, path: Path, cache_size: CacheSize, places: Sequence[Placement]) -> None:
        super().__init__(path, cache_size, places)
        weights, place, config = self.weights, self._place, read_json(path / "vit_config.json")
        self.tokenizer, vision = Qwen2Tokenizer.from_pretrained(path), weights / "vit_model.vision_model"
        names = "im_start", "im_end", "vision_start", "vision_end"
        self._start, self.end, *self._marks = self.tokenizer.convert_tokens_to_ids([f"<|{name}|>" for name in names])
        self._siglip, self._patch = siglip(vision, config["num_attention_heads"], place), int(config["patch_size"])
        self._in = stored(vision, place, "embeddings.patch_embedding", biased=True)
        self._up, self._down = (stored(weights, place, f"connector.fc{i}", biased=True) for i in (1, 2))
        self._inner = bagel.grid(place(vision["embeddings.position_embedding.weight"]))
        self._outer = bagel.grid(place(weights["vit_pos_embed.pos_embed"]))
        self._vae = autoencoder.encoder(Weights.open(path / bagel.VAE_FILE, place.device) / "encoder", place)
        weights.finish()

    def _turn(self, text: str) -> list[int]:
        return [self._start, *self.encode(text), self.end]

    def chat(self, messages: list[Message]) -> list[Piece]:
        """It knows no roles: texts and images simply follow each other."""
        parts = (part for message in messages for part in message.parts)
        shown = (
            PIL.Image.fromarray(part.image.pixels) if part.image else self._turn(part.text or "") for part in parts
        )
        return [*shown, [self._start]]

    def _system(self, drawing: Drawing) -> list[int]:
        return self._turn(drawing.system) if drawing.system else []

    def opening(self, drawing: Drawing) -> tuple[list[Piece], list[int]]:
        return [self._system(drawing), *drawing.images], [*self._turn(drawing.prompt), self._start]

    def endings(self, task: str) -> tuple[int, dict[int, int]]:
        return self.end, {}

    def prime(self, drawing: Drawing, memory: Memory, thought: list[int]) -> Primer:
        prompt, plan = self._turn(drawing.prompt), self.tokenizer.decode([one for one in thought if one != self.end])
        whole = unseeing = self.write(memory, prompt)
        if drawing.images:
            unseeing = self.write(self.system(self._system(drawing)), prompt)
        if drawing.task == "think":
            whole = self.write(whole, self._turn(plan))
        size = self._sizes(drawing.images[-1])[0] if drawing.images else None
        return Primer([whole, memory, unseeing], size, self._marks, plan)

    def _sizes(self, image: PIL.Image.Image) -> list[tuple[int, int]]:
        """As the makers resize it: once on its way in, and from there for the VAE and for SigLIP."""
        most, seen = self.trunk.most_pixels, len(self._outer) * self._patch
        first = _fitted(image.size, most, most / 2, bagel.PIXELS)
        return [first, _fitted(first, most, most / 2, bagel.PIXELS), _fitted(first, seen, seen * 8 / 35, self._patch)]

    def count(self, image: PIL.Image.Image, drawing: bool) -> int:
        _, latent, seen = (width * height for width, height in self._sizes(image))
        return seen // self._patch**2 + 2 + drawing * (latent // bagel.PIXELS**2 + 2)

    def see(self, memory: Memory, image: PIL.Image.Image, noise: torch.Generator, drawing: bool) -> Memory:
        trunk, (first, latent, seen) = self.trunk, self._sizes(image)
        image = image.resize(first)
        if drawing:
            latents = autoencoder.sampled(self._vae(autoencoder.from_pixels(image.resize(latent))), noise)
            memory = trunk.read(trunk.noisy(memory, bagel.SCALE * (latents - bagel.SHIFT), 0, self._marks))
        values = bagel.patches(self._place(autoencoder.from_pixels(image.resize(seen))), self._patch)
        inner, outer = (table[: len(values), : values.shape[1]].flatten(0, 1) for table in (self._inner, self._outer))
        x = self._siglip(self._in(values.flatten(0, 1)) + inner, len(inner))
        x = self._down(F.gelu(self._up(x), approximate="tanh")) + outer
        return trunk.read(trunk.shown(memory, torch.cat([trunk.embed(self._marks), x]), x[:0]))
