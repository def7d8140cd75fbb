"""Text and vision models: on our decoder where it covers them, and otherwise on transformers' own code."""

from typing import Any

import torch
from torch import Tensor

from stagemesh.nn.decoder import Decoder
from stagemesh.nn.linear import fuse, pack_linears
from stagemesh.nn.placement import Placement
from stagemesh.nn.rotary import Rotary
from stagemesh.nn.weights import Weights
from stagemesh_llm.native.model import CacheSize, DecoderModel, Model, Running
from stagemesh_llm.native.scheduler import PAGE, Span

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe")
FIXED_ROPES = ("default", "linear", "llama3", "yarn")  # the others change with the longest sequence in the batch
SPLICING_MODELS = ("idefics3", "smolvlm", "llava")  # a picture only replaces the embeddings of its placeholders


def is_paged(config: Any) -> bool:
    text = config.get_text_config()
    return (
        (text is config or config.model_type in SPLICING_MODELS)
        and text.model_type in MODEL_TYPES
        and text.hidden_act == "silu"
        and text.rope_parameters["rope_type"] in FIXED_ROPES
        and not getattr(text, "sliding_window", None)
    )


def _to(media: dict[str, Tensor], place: Placement) -> dict[str, Tensor]:
    return {key: place(value) if value.is_floating_point() else value.to(place.device) for key, value in media.items()}


class PagedCausal(DecoderModel):
    def __init__(self, source: Any, cache_size: CacheSize, place: Placement) -> None:
        text = source.get_decoder()
        weights = Weights.take(text.state_dict())
        del text.layers  # so that only one is ever in memory twice
        decoder, table = Decoder(weights, text.config.to_dict(), place), source.get_input_embeddings().weight
        theirs = type(text.rotary_emb)(text.config)  # a new one: its frequencies must stay float32
        rotary = Rotary(theirs.inv_freq, place, theirs.attention_scaling)
        super().__init__(decoder, rotary, table, fuse(place, source.lm_head), cache_size, place)
        self.context_length = source.config.get_text_config().max_position_embeddings
        if source.config.model_type in SPLICING_MODELS:
            text.embed_tokens = None
            self._vision = source.model.to(*place)
            pack_linears(self._vision, place)

    def prepare(self, slot: Running) -> None:
        prompt = slot.sequence.input
        if prompt.embeds is not None:
            slot.state = self._place(torch.tensor(prompt.embeds))
        elif prompt.media and slot.state is None:
            features = self._vision.get_image_features(**_to(prompt.media, self._place), return_dict=True).pooler_output
            slot.state = self._embed(prompt.ids)
            slot.state[torch.tensor(prompt.ids) == self._vision.config.image_token_id] = torch.cat(list(features))

    def hidden(self, spans: list[Span[Running]]) -> Tensor:
        x, row = self._embed([token for slot, start, end in spans for token in slot.ids[start:end]]), 0
        for slot, start, end in spans:
            if slot.state is not None and start < len(slot.state):
                given = slot.state[start:end]
                x[row : row + len(given)] = given
            row += end - start
        positions = torch.tensor([at for _, start, end in spans for at in range(start, end)], dtype=torch.float32)
        return self.stepper(spans, x, positions[:, None].expand(-1, 3))[0]


class PlainCausal(Model):
    """Any other architecture. Sequences take turns, each with a cache of its own; pages only count their tokens."""

    def __init__(self, source: Any, slots: int, place: Placement) -> None:
        self._model, self._place = source.to(place.device), place
        self.context_length = getattr(source.config.get_text_config(), "max_position_embeddings", None) or 4096
        self.pages = slots * -(-self.context_length // PAGE)

    def prepare(self, slot: Running) -> None:
        """Runs the whole prompt, since a model's positions or masks may depend on all of its media."""
        prompt = slot.sequence.input
        inputs: dict[str, Any] = {"input_ids": torch.tensor([prompt.ids]), **prompt.media}
        if prompt.embeds is not None:
            inputs = {"inputs_embeds": torch.tensor(prompt.embeds)[None]}
        self._run(slot, None, **_to(inputs, self._place))

    def _run(self, slot: Running, rope_deltas: Tensor | None, **inputs: Any) -> None:
        # Qwen's vision models keep a sequence's position offset on the model, where the next sequence would find it.
        base = self._model.base_model
        base.rope_deltas = rope_deltas
        output = self._model(**inputs, use_cache=True, logits_to_keep=1)
        slot.state = output.logits[0, -1], output.cache, base.rope_deltas

    def forward(self, spans: list[Span[Running]]) -> Tensor:
        logits = []
        for slot, start, end in spans:
            if ids := slot.ids[max(start, len(slot.sequence.input.ids)) : end]:
                _, cache, rope_deltas = slot.state
                self._run(slot, rope_deltas, input_ids=torch.tensor([ids], device=self._place.device), cache=cache)
            if end == slot.length:
                logits.append(slot.state[0])
        return torch.stack(logits) if logits else torch.empty(0)
