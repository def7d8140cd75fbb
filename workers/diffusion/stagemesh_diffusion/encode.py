"""The first stage: prompts and input images become embeddings and latents."""

import hashlib
import inspect
import re
from collections import OrderedDict
from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial
from typing import Annotated, Any

import msgspec
import PIL.Image
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from stagemesh import memory
from stagemesh.errors import RequestError
from stagemesh.graph import Description
from stagemesh.messages import Brief, Chunk, Conversation, Params, Text
from stagemesh.nn.placement import budget
from stagemesh.stage import Context, Example, GeneratorStage, Job
from stagemesh_diffusion import arguments, tuning
from stagemesh_diffusion.chunks import Conditioning
from stagemesh_diffusion.families import diffusers_class
from stagemesh_diffusion.script import Script
from stagemesh_diffusion.source import ENCODERS, Source
from stagemesh_diffusion.vae import speed_up

MOST_CHARACTERS = 32_000


class EncodeOptions(tuning.LinearOptions):
    defaults: Params = msgspec.field(default_factory=Params)
    limits: arguments.Limits = msgspec.field(default_factory=arguments.Limits)
    cache_mb: Annotated[int, msgspec.Meta(ge=0)] = 256
    vae_tiling: bool = False


async def read_brief(inputs: AsyncIterator[Chunk]) -> tuple[Brief, bool]:
    """What the client sent, with an earlier stage's text as the prompt if there is any, and whether there is."""
    brief, words = Brief(""), []
    async for chunk in inputs:
        if isinstance(chunk, Text):
            words.append(chunk.text)
        elif isinstance(chunk, Brief | Conversation):
            brief = chunk if isinstance(chunk, Brief) else Brief.of(chunk)
    if len((brief := replace(brief, prompt="".join(words).strip()) if words else brief).prompt) > MOST_CHARACTERS:
        raise RequestError(f"The prompt is over the limit of {MOST_CHARACTERS:,} characters.", "prompt")
    return brief, bool(words)


def _describe(source: Source, options: EncodeOptions) -> Description:
    family, canvas = source.family, source.family.full_canvas()
    pipelines = [diffusers_class(name) for name in (family.plain, family.edit, family.masked) if name]
    honoured = {key for kind in pipelines for key in arguments.takes(kind.__call__) if key in arguments.PASSED}
    honoured |= {"num_inference_steps"} | ({"audio_start", "audio_length"} if canvas.max_seconds else set())
    honoured |= {"flow_shift"} if arguments.shift_key(source.scheduler) else set()
    honoured = honoured | {"boundary_ratio"} if source.index.get("boundary_ratio") else honoured - {"guidance_scale_2"}
    return arguments.describe(family.output, canvas, sorted(honoured), options.defaults, options.limits)


class _Cache:
    """The answers of the last prompts, up to a number of bytes."""

    def __init__(self, room: int) -> None:
        self._room, self._entries = room, OrderedDict[bytes, tuple[Any, int]]()

    @staticmethod
    def key(call: Any) -> bytes:
        def digest(image: PIL.Image.Image) -> str:
            return f"{image.size}{hashlib.sha256(image.tobytes()).hexdigest()}"

        return hashlib.sha256(ascii(tree_map_only(PIL.Image.Image, digest, call)).encode()).digest()

    def get(self, key: bytes) -> Any:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: bytes, value: Any) -> None:
        size = 1000 + sum(leaf.untyped_storage().nbytes() for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
        self._entries[key] = value, size
        self._room -= size
        while self._room < 0:
            self._room += self._entries.popitem(last=False)[1][1]


class Encoders:
    """The models that run before the first step."""

    def __init__(self, context: Context, source: Source, options: EncodeOptions) -> None:
        family, place = source.family, tuning.placement(options)
        self.place, self._run, self._cache = place, tuning.Runner(options, place), _Cache(options.cache_mb << 20)
        self.parts = {part: source.load(part) for part in source.parts if "tokenizer" in part or "processor" in part}
        for part in (part for part in ENCODERS if part in source.parts):
            model = self.parts[part] = source.load(part, place.dtype, place.device)
            if hasattr(model, "lm_head"):  # only the states are wanted
                model.lm_head = nn.Identity()
            if part.startswith("text_encoder"):
                tuning.share_cores(context, options, place, tuning.tune(model, options, place))
            else:
                model.to(place.device)
        # Of several text encoders the last reads the most. The others are CLIP's, which sum up the first 77 tokens.
        main = max(part for part in self.parts if part.startswith("text_encoder"))
        tokenizer = self.parts[main.replace("text_encoder", "tokenizer")]
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        self._watch(self.parts[main], tokenizer.pad_token_id, family.window, family.drops_padding)
        self._control = re.compile("|".join(map(re.escape, tokenizer.get_added_vocab())))
        if family.edit:
            self._vae = source.load("vae", torch.float32 if family.exact_vae else place.dtype, place.device)
            self._vae.decoder = nn.Identity()
            speed_up(self._vae.encoder)
            self._vae.to(place.device).use_tiling = options.vae_tiling
            tuning.share_cores(context, options, place, self._vae.encoder)

    def as_text(self, prompt: str) -> str:
        """A zero-width space keeps a control token in a prompt from being read as one."""
        return self._control.sub(lambda token: f"{token[0][0]}\u200b{token[0][1:]}", prompt)

    def _watch(self, encoder: Any, pad: int, window: int, drops_padding: bool) -> None:
        forward = encoder.forward

        def watched(input_ids: Tensor, attention_mask: Any = None, **kwargs: Any) -> Any:
            count, length = int((input_ids != pad).sum()), input_ids.shape[1]
            if count >= window:
                message = f"The prompt is too long. This model reads {window - 1} tokens, its template included."
                raise RequestError(message, "prompt", code="context_length_exceeded")
            self._tokens += count
            if not (drops_padding and attention_mask[0, :count].all()):
                return forward(input_ids, attention_mask=attention_mask, **kwargs)
            output = forward(input_ids[:, :count], attention_mask=attention_mask[:, :count], **kwargs)
            for key in output.keys() & {"hidden_states", "last_hidden_state"}:
                output[key] = tree_map_only(Tensor, lambda one: F.pad(one, (0, 0, 0, length - count)), output[key])
            return output

        encoder.forward = watched

    def answer(self, name: str, method: Any, args: Any, kwargs: Any) -> tuple[Any, int]:
        """Returns the number of tokens too."""
        if name == "vae":
            pixels = args[0].to(self._vae.dtype)
            # A model that can redraw a video is given an empty one when there is none.
            key = None if pixels.any() else self._cache.key(tuple(pixels.shape))

            def work() -> Any:
                return self._vae.encode(pixels.to(self.place.device)).latent_dist.parameters
        else:
            call = inspect.signature(method).bind(*args, **kwargs).arguments | {"device": self.place.device}
            key, work = self._cache.key([name, method.__qualname__, call]), partial(method, **call)
        if not (found := key and self._cache.get(key)):
            self._tokens = 0
            found = self._run(work), self._tokens
            if key:
                self._cache.put(key, found)
        return found[0], found[1]


class _Recording(Script):
    def record(self, encoders: Encoders) -> Conditioning:
        self._encoders, self._result = encoders, Conditioning(self.params, self.brief, [])
        try:
            self.perform(**encoders.parts)
        except ValueError as error:  # the pipeline's own checks
            raise RequestError(f"The model refused this request: {error}") from None
        finally:
            tuning.give_back(encoders.place)
        return self._result

    def encode(self, name: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        answer, tokens = self._encoders.answer(name, method, args, kwargs)
        self._result.answers.append(answer)
        self._result.tokens += tokens
        return answer


class EncodeStage(GeneratorStage):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        options = context.options(EncodeOptions)
        budget(context)
        self._source = source = Source.of(context, (*ENCODERS, "vae"))
        self.slots, self.description = options.slots, _describe(source, options)
        assert self.description.canvas
        self._canvas = self.description.canvas
        self._encoders = Encoders(context, source, options)

    @classmethod
    def claim(cls, context: Context) -> memory.Claim | None:
        return tuning.claim(context, context.options(EncodeOptions), (*ENCODERS, "vae"), 1)

    def example(self) -> Example:
        return Example(self.description.tasks[0], [arguments.sample_brief(self._canvas)], arguments.least(self._canvas))

    async def run(self, job: Job, inputs: AsyncIterator[Chunk]) -> AsyncGenerator[Chunk, None]:
        brief, rewritten = await read_brief(inputs)
        params, as_text = self._canvas.fit(job.params, brief), self._encoders.as_text
        params.negative_prompt = params.negative_prompt and as_text(params.negative_prompt)
        script = _Recording(
            self._source, self._encoders.place.dtype, params, replace(brief, prompt=as_text(brief.prompt)), job.seed
        )
        yield replace(script.record(self._encoders), rewritten=brief.prompt if rewritten else None)
