"""HunyuanImage-3.0-Instruct's prompts and eyes. It reasons, rewrites the prompt, and chooses the picture's shape."""

import ast
import math
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import PIL.Image
import torch
import torch.nn.functional as F
from transformers import PreTrainedTokenizerFast, Siglip2ImageProcessor

from stagemesh.errors import RequestError, SetupError
from stagemesh.messages import Message
from stagemesh.nn import autoencoder
from stagemesh.nn.linear import stored
from stagemesh.nn.placement import Placement
from stagemesh.nn.unified import hunyuan
from stagemesh.nn.unified.trunk import Memory, Passage
from stagemesh_llm.native.model import CacheSize
from stagemesh_llm.unified.model import Drawing, Piece, Primer, Thinking, Unified, siglip

SYSTEM_FILE, SYSTEM_NAME = "system_prompt.py", "unified_system_prompt_en"
TASKS = "think_recaption", "think", "recaption", "image"
ROLES = {"system": "", "user": "User: ", "assistant": "Assistant: "}


def _system_prompt(file: Path) -> str:
    """The checkpoint has it only in its code, which is parsed and never run."""
    try:
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == SYSTEM_NAME:
                return str(ast.literal_eval(node.value)).strip()
    except (OSError, SyntaxError, ValueError) as error:
        raise SetupError(f"cannot read {file}: {error}") from None
    raise SetupError(f"{file} has no `{SYSTEM_NAME}`; of HunyuanImage-3.0, only the Instruct model is supported")


def _filled(image: PIL.Image.Image, width: int, height: int) -> PIL.Image.Image:
    scale = max(width / image.width, height / image.height)
    image = image.resize((round(scale * image.width), round(scale * image.height)), PIL.Image.Resampling.LANCZOS)
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))


class HunyuanThinker(Unified[hunyuan.Hunyuan]):
    TRUNK = hunyuan.Hunyuan

    def __init__(self, path: Path, cache_size: CacheSize, places: Sequence[Placement]) -> None:
        system = _system_prompt(path / SYSTEM_FILE)
        super().__init__(path, cache_size, places)
        weights, place, config = self.weights, self._place, self.trunk.config
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(path / "tokenizer.json"))
        self._ids = {token.content: number for number, token in self.tokenizer.added_tokens_decoder.items()}
        self.thinking, self.end = Thinking(lambda _: system, TASKS, 2048), self._ids["<|endoftext|>"]
        self._ratios = self._marks(*(f"img_ratio_{i}" for i in range(len(self.trunk.sizes))))
        self._image = self._marks("boi", f"img_size_{self.trunk.base}")
        vision, self._processor = weights / "vision_model", Siglip2ImageProcessor.from_dict(config["vit_processor"])
        self._siglip = siglip(vision, config["vit"]["num_attention_heads"], place)
        self._in, table = (
            stored(vision, place, "embeddings.patch_embedding"),
            vision["embeddings.position_embedding.weight"],
        )
        self._grid = table.to(place.device).float().T.unflatten(1, (math.isqrt(len(table)), -1))[None]
        self._up, self._down = (stored(weights, place, f"vision_aligner.layers.{i}", biased=True) for i in (0, 2))
        self._vae = autoencoder.encoder(weights / "vae.encoder", place, timed=True)
        weights.finish("vae.decoder.*", "vision_model.head.*")

    def _marks(self, *names: str) -> list[int]:
        return [self._ids[f"<{name}>"] for name in names]

    def chat(self, messages: list[Message]) -> list[Piece]:
        pieces: list[Piece] = [self._marks("|startoftext|")]
        for role, turns in groupby(messages, lambda message: message.role):
            if role not in ROLES:
                raise RequestError(f"This model has no place for a message from a {role}.", "messages")
            pieces.append(self.encode(ROLES[role]))
            before, after = ([mark] * (role == "assistant") for mark in self._marks("answer", "/answer"))
            for part in (part for turn in turns for part in turn.parts):
                shown = part.image and PIL.Image.fromarray(part.image.pixels)
                pieces.append(shown or before + self.encode(part.text or "") + after)
            pieces.append(self.encode("\n\n"))
        return [*pieces, self.encode(ROLES["assistant"])]

    def _asked(self, prompt: list[int]) -> list[int]:
        return prompt + self.encode("\n\n") + self.encode(ROLES["assistant"])

    def opening(self, drawing: Drawing) -> tuple[list[Piece], list[int]]:
        system = self.encode(drawing.system) + self.encode("\n\n") if drawing.system else []
        first = self._marks(drawing.task.partition("_")[0]) if drawing.task != "image" else []
        head: list[Piece] = [self._marks("|startoftext|") + system + self.encode(ROLES["user"]), *drawing.images]
        return head, self._asked(self.encode(drawing.prompt)) + first

    def endings(self, task: str) -> tuple[int, dict[int, int]]:
        thought, caption, end = self._marks("/think", "recaption", "/recaption")
        return (thought, {}) if task == "think" else (end, {thought: caption} if "think" in task else {})

    def _sections(self, task: str, thought: list[int]) -> dict[str, str]:
        """The text between each pair of marks. A thought that was cut short is closed where it stopped."""
        sections = {}
        for name in () if task == "image" else task.split("_"):
            start, end = self._marks(name, f"/{name}")
            if own := thought[: (length := [*thought, end].index(end))]:
                sections[name] = self.tokenizer.decode(own[own[0] == start :], clean_up_tokenization_spaces=False)
            thought = thought[length + 1 :]
        return sections

    def prime(self, drawing: Drawing, memory: Memory, thought: list[int]) -> Primer:
        """In the copy for guidance, each token of the prompt and of the thought is a blank."""
        sections, (blank, answer) = self._sections(drawing.task, thought), self._marks("cfg", "answer")
        prompt = self.encode(drawing.prompt)
        whole, free = self._asked(prompt), self._asked([blank] * len(prompt))
        for name, text in sections.items():
            (start, end), ids = self._marks(name, f"/{name}"), self.encode(text)
            whole, free = [*whole, start, *ids, end], [*free, start, *[blank] * len(ids), end]
        if memory.tokens + len(whole) + (self.trunk.base // hunyuan.PIXELS) ** 2 > self.context_length:
            message = f"The prompt, the images and the thought leave no room to draw in {self.context_length} tokens."
            raise RequestError(message, "prompt", code="context_length_exceeded")
        memories = [self.write(memory, [*ids, answer, self._image[0]]) for ids in (whole, free)]
        last = self.trunk.run([self.trunk.text(memories[0], self._image[1:])])[0]
        size = self.trunk.sizes[int(self._head(self.trunk.reader.norm.apply(last))[0, self._ratios].argmax())]
        return Primer(memories, size, self._image[1:] + self._ratios, sections.get("recaption", ""))

    def _size(self, image: PIL.Image.Image) -> int:
        return hunyuan.nearest(self.trunk.sizes, *image.size)

    def count(self, image: PIL.Image.Image, drawing: bool) -> int:
        patches: int = self._processor.max_num_patches
        return math.prod(self.trunk.sizes[self._size(image)]) // hunyuan.PIXELS**2 + patches + 6

    def see(self, memory: Memory, image: PIL.Image.Image, noise: torch.Generator, drawing: bool) -> Memory:
        """Its latents and SigLIP's view of it are one stretch, all of which sees all."""
        trunk, index, (between, end) = self.trunk, self._size(image), self._marks("joint_img_sep", "eoi")
        latents = autoencoder.sampled(self._vae(autoencoder.from_pixels(_filled(image, *trunk.sizes[index]))), noise)
        drawn = trunk.noisy(
            memory, latents * trunk.config["vae"]["scaling_factor"], 0, [*self._image, self._ratios[index]]
        )
        given = self._processor(image, return_tensors="pt")
        (values,), ((height, width),) = given["pixel_values"], given["spatial_shapes"].tolist()
        table = F.interpolate(self._grid, (height, width), mode="bilinear", antialias=True)[0].flatten(1).T
        x = self._in(self._place(values)) + self._place(
            torch.cat([table, table[:1].expand(len(values) - len(table), -1)])
        )
        seen = torch.cat([trunk.embed([between]), self._down(F.gelu(self._up(self._siglip(x, len(table)))))])
        where = torch.cat([drawn.positions, hunyuan.positions(drawn.after, len(seen), [(1, height, width)])])
        whole = Passage(memory, drawn.lead, torch.cat([drawn.image, seen]), where, drawn.after + len(seen))
        return self.write(trunk.read(whole), [end])
