"""Qwen2.5-Omni's flow-matching transformer, from codes to a mel spectrogram, a few blocks at a time.

A frame attends to its own block, in two layers also to the block before, and in one to the block after. For the past,
each stream keeps the keys and values of its last finished block from every evaluation. The future has to be guessed:
some blocks beyond those wanted are solved too, and solved again with the next window.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.initialization import no_init_weights
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet

from stagemesh.nn.linear import linear
from stagemesh.nn.placement import Placement
from stagemesh.nn.rotary import Rotary, Turns
from stagemesh.nn.weights import Weights
from stagemesh_codec.dit import Dit

TIMES, GUIDANCE = 10, 0.5  # the reference's


@dataclass
class Window:
    codes: list[int]
    noise: Tensor  # [blocks, block size, mels], the last block padded
    speaker: Tensor  # from `Flow.speaker`
    start: int  # in blocks
    kept: int  # the blocks that are final after this window
    past: list[Tensor]  # from the window before; it is replaced for the next


class _Blocks(NamedTuple):
    """All windows' blocks in a row, and after them each window's block from the past."""

    before: Tensor
    after: Tensor
    masks: list[Tensor]  # of the keys in the block before, its own and the block after
    last_kept: Tensor
    turns: Turns


def _attend(qkv: Tensor, blocks: _Blocks, past: Tensor | None, looks_ahead: bool) -> Tensor:
    """`qkv` is [blocks, 2 for guidance, block size, 3, heads, dim]."""
    own = qkv[..., 1:, :, :]
    seen = [(own, blocks.masks[1])]
    if past is not None:
        seen.append((torch.cat([own, past]).index_select(0, blocks.before), blocks.masks[0]))
    if looks_ahead:
        seen.append((own.index_select(0, blocks.after), blocks.masks[2]))
    keys, values = (torch.cat([kv for kv, _ in seen], 2) if len(seen) > 1 else own).unbind(3)
    query, keys, values = (part.flatten(0, 1).transpose(1, 2) for part in (qkv[..., 0, :, :], keys, values))
    heard = F.scaled_dot_product_attention(query, keys, values, torch.cat([mask for _, mask in seen], -1))
    return heard.transpose(1, 2).reshape(*qkv.shape[:3], -1)


class Flow:
    def __init__(self, weights: Weights, config: Any, place: Placement) -> None:
        self._place, self._repeats = place, config.repeats
        self.block, self.mels, self.codes_per_block = (
            config.block_size,
            config.mel_dim,
            config.block_size // config.repeats,
        )
        with no_init_weights():
            self._ecapa = ECAPA_TimeDelayNet(config)
        (weights / "input_embed.spk_encoder").fill(self._ecapa).to(*place)
        grid = torch.linspace(0, 1, TIMES)
        grid -= torch.cos(torch.pi / 2 * grid) - 1 + grid
        self._steps = grid.diff().tolist()
        thirds = [torch.stack([a, a + (b - a) * (1 / 3), a + (b - a) * (2 / 3), b]) for a, b in pairwise(grid)]
        self._dit = Dit(weights, config.head_dim, torch.cat(thirds), place)
        self._back, self._ahead = config.look_backward_layers, config.look_ahead_layers
        self._rotary = Rotary.of(config.to_dict(), config.head_dim, place)
        # The input is the noisy mel, two vectors of the speaker, and the code. Only the first changes as it is solved.
        sizes = config.mel_dim, config.enc_dim, config.emb_dim, config.enc_emb_dim
        noisy, timbre, code, vector = place(weights["input_embed.proj.weight"]).split_with_sizes(sizes, 1)
        self._in = linear(noisy.contiguous(), None, place)
        self._speaker = linear(torch.cat([timbre, vector], 1), weights["input_embed.proj.bias"], place)
        self._codes = place(weights["text_embed.codec_embed.weight"]) @ code.T
        self._kv_shape = 2, self.block, 2, config.num_attention_heads, config.head_dim

    def speaker(self, vector: Tensor, mel: Tensor) -> Tensor:
        """[2, hidden]: what a voice adds to the input, with and without guidance."""
        vector, mel = (self._place(torch.cat([part, torch.zeros_like(part)])) for part in (vector, mel))
        return self._speaker(torch.cat([self._ecapa(mel), vector], 1))

    def _arrange(self, windows: list[Window]) -> _Blocks:
        firsts = list(accumulate((len(window.noise) for window in windows), initial=0))
        before, after, lengths, positions = [], [], [], list[int]()
        for i, (window, first) in enumerate(zip(windows, firsts, strict=False)):
            count, frames = len(window.noise), len(window.codes) * self._repeats
            before += [firsts[-1] + i, *range(first, first + count - 1)]
            after += [*range(first + 1, first + count), first]
            sizes = [self.block * bool(window.start), *(frames - j * self.block for j in range(count)), 0]
            lengths += [sizes[j : j + 3] for j in range(count)]
            positions += range(window.start * self.block, (window.start + count) * self.block)

        def tensor(values: Any) -> Tensor:
            return torch.tensor(values, device=self._place.device)

        masks = tensor(range(self.block)) < tensor(lengths).repeat_interleave(2, 0).T[:, :, None, None, None]
        cos, sin = (part.view(firsts[-1], 1, self.block, 1, -1) for part in self._rotary(tensor(positions)))
        last_kept = [first + window.kept - 1 for window, first in zip(windows, firsts, strict=False)]
        return _Blocks(tensor(before), tensor(after), list(masks), tensor(last_kept), (cos, sin))

    def _condition(self, window: Window) -> Tensor:
        codes = window.codes + [0] * (-len(window.codes) % self.codes_per_block)
        both = torch.tensor([codes, [0] * len(codes)], device=self._place.device).repeat_interleave(self._repeats, 1)
        added: Tensor = self._codes[both] + window.speaker[:, None]
        return added.view(2, -1, self.block, added.shape[2]).transpose(0, 1)

    def __call__(self, windows: list[Window]) -> list[Tensor]:
        """The mel [frames, mels] of each whole window, by Runge and Kutta's 3/8 rule."""
        blocks, condition = self._arrange(windows), torch.cat(list(map(self._condition, windows)))
        nothing = condition.new_zeros(self._kv_shape)
        pasts = [iter(window.past) for window in windows]
        for window in windows:
            window.past = []

        def attend(layer: int, qkv: Tensor) -> Tensor:
            past = None
            if layer in self._back:
                past = torch.stack([next(one, nothing) for one in pasts])
                for window, last in zip(windows, qkv[..., 1:, :, :].index_select(0, blocks.last_kept), strict=True):
                    window.past.append(last.clone())
            return _attend(qkv, blocks, past, layer in self._ahead)

        def slope(time: int, mel: Tensor) -> Tensor:
            guided, free = self._dit(self._in(mel)[:, None] + condition, time, blocks.turns, attend).unbind(1)
            return guided + (guided - free) * GUIDANCE

        mel = self._place(torch.cat([window.noise for window in windows]))
        for i, step in enumerate(self._steps):
            k1 = slope(4 * i, mel)
            k2 = slope(4 * i + 1, mel + step * k1 / 3)
            k3 = slope(4 * i + 2, mel + step * (k2 - k1 / 3))
            k4 = slope(4 * i + 3, mel + step * (k1 - k2 + k3))
            mel = mel + (k1 + 3 * (k2 + k3) + k4) * step / 8
        parts = zip(mel.split([len(window.noise) for window in windows]), windows, strict=True)
        return [part.flatten(0, 1)[: len(window.codes) * self._repeats] for part, window in parts]
