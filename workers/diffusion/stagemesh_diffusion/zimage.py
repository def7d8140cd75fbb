"""Z-Image's attention for `torch.compile`, which has no kernels for the complex numbers in diffusers' own."""

from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor


class RealAttention:
    _attention_backend: Any = None  # diffusers sets these two
    _parallel_config: Any = None

    def __call__(
        self, attn: Any, x: Tensor, *, freqs_cis: Tensor, attention_mask: Tensor | None, encoder_hidden_states: None
    ) -> Tensor:
        cos, sin = freqs_cis[:, :, None].chunk(2, -1)

        def turned(heads: Tensor) -> Tensor:
            swapped = heads.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
            return torch.addcmul(heads * cos, swapped, sin).to(heads.dtype)

        query, key, value = (layer(x).unflatten(-1, (attn.heads, -1)) for layer in (attn.to_q, attn.to_k, attn.to_v))
        heard = dispatch_attention_fn(
            turned(attn.norm_q(query)), turned(attn.norm_k(key)), value,
            None if attention_mask is None else attention_mask[:, None, None],
            backend=self._attention_backend, parallel_config=self._parallel_config,
        )  # fmt: skip
        out: Tensor = attn.to_out[0](heard.flatten(2))
        return out


def make_real(model: Any) -> None:
    """A position's turns become its cosines and then its signed sines, one for each of a head's dimensions."""
    complex_turns = model.rope_embedder

    def turns(ids: Tensor) -> Tensor:
        cos, sin = torch.view_as_real(complex_turns(ids)).unbind(-1)
        return torch.cat([torch.stack(pair, -1).flatten(-2) for pair in ((cos, cos), (-sin, sin))], -1)

    model.rope_embedder = turns
    for block in (*model.noise_refiner, *model.context_refiner, *model.layers):
        block.attention.set_processor(RealAttention())
