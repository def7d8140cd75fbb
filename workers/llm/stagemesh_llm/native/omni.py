"""The Omni thinkers: transformers' encoders, and our decoder with positions in time, height and width."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.initialization import no_init_weights

from stagemesh.messages import Prompted
from stagemesh.nn.decoder import BIASES, HEAD_NORMS, ROUTER, Decoder
from stagemesh.nn.linear import pack_linears, stored
from stagemesh.nn.placement import Placement
from stagemesh.nn.rotary import Rotary
from stagemesh.nn.weights import Weights
from stagemesh_llm.engine import talker_layer
from stagemesh_llm.native.model import CacheSize, DecoderModel, Running
from stagemesh_llm.native.scheduler import Span

THINKERS = {
    "qwen3_omni_moe": ("Qwen3OmniMoeThinkerModel", (*HEAD_NORMS, ROUTER)),
    "qwen2_5_omni": ("Qwen2_5OmniThinkerModel", BIASES),
}


@dataclass
class _Prompt:
    embeds: Tensor | None = None
    positions: Tensor | None = None  # [tokens, 3]
    shift: float = 0  # from a later token's index to its position
    deep: Tensor | None = None  # [layers, tokens, hidden]: what pictures add to the first layers' outputs
    states: dict[int, Tensor] = field(default_factory=dict)  # for the talker, by where they start


class OmniThinker(DecoderModel):
    def __init__(self, path: Path, config: Any, cache_size: CacheSize, place: Placement) -> None:
        everything, (name, parts) = Weights.open(path, place.device), THINKERS[config.model_type]
        weights, text = everything / "thinker", config.thinker_config.text_config.to_dict()
        with torch.device("meta"):
            self._source = getattr(transformers, name)._from_config(config.thinker_config)
        del self._source.language_model
        for tower in "audio_tower", "visual":
            blank = getattr(self._source, tower)
            with no_init_weights():
                encoder = (weights / tower).fill(type(blank)(blank.config))
            for parameter in encoder.parameters():  # its buffers hold frequencies, which must stay float32
                parameter.data = place(parameter)
            pack_linears(encoder.to(place.device), place)
            setattr(self._source, tower, encoder)
        decoder, table = Decoder(weights / "model", text, place, parts), weights["model.embed_tokens.weight"]
        rotary, head = Rotary.of(text, decoder.shape.head_dim, place), stored(weights, place, "lm_head")
        super().__init__(decoder, rotary, table, head, cache_size, place, talker_layer(config))
        self.context_length = text["max_position_embeddings"]
        everything.finish("talker.*", "code2wav.*", "token2wav.*")

    def prepare(self, slot: Running) -> None:
        if slot.state is not None:
            return
        given, source = slot.sequence.input, self._source
        slot.state = prompt = _Prompt(None if given.embeds is None else self._place(torch.tensor(given.embeds)))
        if not (media := given.media):
            return
        ids, device, prompt.embeds = torch.tensor(given.ids), self._place.device, self._embed(given.ids)
        lengths = None
        if "input_features" in media:
            lengths = (mask := media["feature_attention_mask"]).sum(1)
            heard = source.get_audio_features(self._place(media["input_features"]), mask.to(device))
            prompt.embeds[ids == source.config.audio_token_id] = heard.last_hidden_state
        for kind, pixels in ("image", "pixel_values"), ("video", "pixel_values_videos"):
            if pixels in media:
                seen = source.visual(self._place(media[pixels]), grid_thw=media[f"{kind}_grid_thw"].to(device))
                where = ids == getattr(source.config, f"{kind}_token_id")
                prompt.embeds[where] = seen.pooler_output
                if deep := seen.get("deepstack_features"):
                    if prompt.deep is None:
                        prompt.deep = prompt.embeds.new_zeros(len(deep), *prompt.embeds.shape)
                    prompt.deep[:, where] = torch.stack(deep)
        grids = media.get("image_grid_thw"), media.get("video_grid_thw")
        timing = media["use_audio_in_video"], lengths, media.get("video_second_per_grid")
        positions, _ = source.get_rope_index(ids[None], *grids, torch.ones_like(ids)[None], *timing)
        prompt.positions = positions[:, 0].T.float()
        prompt.shift = float(positions.max()) + 1 - len(ids)

    def hidden(self, spans: list[Span[Running]]) -> Tensor:
        x = self._embed([token for slot, start, end in spans for token in slot.ids[start:end]])
        positions = torch.tensor([at + slot.state.shift for slot, start, end in spans for at in range(start, end)])
        positions, row = positions[:, None].repeat(1, 3).float(), 0
        deep: list[Tensor] = []
        for slot, start, end in spans:
            prompt: _Prompt = slot.state
            if prompt.embeds is not None and start < len(prompt.embeds):
                rows = slice(row, row + min(end, len(prompt.embeds)) - start)
                x[rows] = prompt.embeds[start:end]
                if prompt.positions is not None:
                    positions[rows] = prompt.positions[start:end]
                if prompt.deep is not None:
                    deep = deep or [torch.zeros_like(x) for _ in prompt.deep]
                    for extra, own in zip(deep, prompt.deep, strict=True):
                        extra[rows] = own[start:end]
            row += end - start
        outputs = self.stepper(spans, x, positions, deep)
        for span, states in zip(spans, outputs[-1].split([s.end - s.start for s in spans]), strict=True):
            _keep(span, states)
        return outputs[0]


def _keep(span: Span[Running], states: Tensor) -> None:
    slot, sequence = span.slot, span.slot.sequence
    if sequence.keeps_tokens:
        slot.last_state = states[-1]
    if sequence.keeps_prompt and not sequence.output:
        prompt: _Prompt = slot.state
        prompt.states = {start: rows for start, rows in prompt.states.items() if start < span.start} | {
            span.start: states
        }
        if span.end == slot.length:
            sequence.prompted = Prompted(sequence.input.ids, prompt.positions, torch.cat([*prompt.states.values()]))
            prompt.states = {}
