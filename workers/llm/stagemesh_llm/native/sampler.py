"""Chooses tokens. The noise is a hash of (seed, position), so batching and resuming cannot change a sample.

It is the Gumbel-max method in two rounds, a block of the vocabulary and then a token in it. That is an exact sample
from a few hundred random numbers. Unlike inverting a cumulative sum, rounding changes it only on a near-tie.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stagemesh.messages import Params
from stagemesh_llm.engine import Sequence, Token

BLOCK = 256
_ONE = 0x3F800000  # the bits of 1.0


def _mix(x: Any) -> Any:
    """SplitMix64's finaliser."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


def random_bits(seeds: Iterable[int], positions: Iterable[int], count: int) -> Any:
    keys = _mix(_mix(np.array(seeds, np.uint64)) + np.array(positions, np.uint64))
    return _mix(keys[:, None] + np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15))


def exponential_noise(seeds: list[int], positions: list[int], count: int) -> Tensor:
    bits = random_bits(seeds, positions, count)
    return torch.from_numpy(-np.log(((bits >> 12) + 0.5) * 2.0**-52).astype(np.float32))


def draw(probs: Tensor, seeds: list[int], positions: list[int]) -> Tensor:
    """One index for each row of `probs`, which need not sum to one."""
    blocks = F.pad(probs, (0, -probs.shape[1] % BLOCK)) if probs.shape[1] % BLOCK else probs
    blocks = blocks.view(len(probs), -1, BLOCK)
    noise = exponential_noise(seeds, positions, blocks.shape[1] + BLOCK).to(probs.device)
    block = (blocks.sum(-1) / noise[:, BLOCK:]).argmax(-1)
    return block * BLOCK + (blocks[torch.arange(len(probs)), block] / noise[:, :BLOCK]).argmax(-1)


def _adjust(logits: Tensor, sequences: list[Sequence]) -> None:
    """The bias, and then the penalties, in vLLM's order."""
    for i, sequence in enumerate(sequences):
        if bias := sequence.params.logit_bias:
            logits[i, list(bias)] += logits.new_tensor(list(bias.values()))
        if len(sequence.output) < (sequence.params.min_tokens or 0):
            logits[i, [token for token in sequence.end_tokens if token < logits.shape[1]]] = -torch.inf
    _penalise_repeats(logits, sequences)
    for i, sequence in enumerate(sequences):
        params = sequence.params
        if (params.frequency_penalty or params.presence_penalty) and (counts := Counter(sequence.output)):
            times = logits.new_tensor(list(counts.values()))
            logits[i, list(counts)] -= times * (params.frequency_penalty or 0) + (params.presence_penalty or 0)
        if sequence.output and (forced := sequence.follows.get(sequence.output[-1])) is not None:
            logits[i].fill_(-torch.inf)[forced] = 0


def _penalise_repeats(logits: Tensor, sequences: list[Sequence]) -> None:
    """Many checkpoints ask for this by default, so all rows are done at once."""
    cells, penalties = [], []
    for i, sequence in enumerate(sequences):
        if (penalty := sequence.params.repetition_penalty or 1) != 1:
            seen = {*(sequence.input.ids if sequence.input.embeds is None else ()), *sequence.output}
            cells.append(np.fromiter(seen, np.int64) + i * logits.shape[1])
            penalties.append(np.full(len(seen), penalty, np.float32))
    if cells:
        at, by = (torch.from_numpy(np.concatenate(parts)).to(logits.device) for parts in (cells, penalties))
        scores = logits.take(at)
        logits.put_(at, torch.where(scores > 0, scores / by, scores * by))


def truncate(probs: Tensor, params: Params) -> None:
    """Zeroes what top-k and then top-p leave out of one row."""
    top_p = 1 if params.top_p is None else params.top_p
    if params.top_k and 0 < params.top_k < len(probs):
        candidates = probs.topk(params.top_k).values
        wanted = top_p * float(candidates.sum()) if top_p < 1 else 2
    elif top_p < 1:
        # Sorting a vocabulary costs as much as a model's step. The high bits of a positive float order it, so a
        # histogram of them finds the one narrow band in which the mass crosses top_p, and only that is sorted.
        bands = (_ONE - probs.view(torch.int32)) >> 20
        mass = torch.bincount(bands, probs).cumsum(0)
        band = int(torch.searchsorted(mass, max(1e-9, min(top_p, float(mass[-1])))))
        candidates = probs[bands == band].sort(descending=True).values
        wanted = top_p - (float(mass[band - 1]) if band else 0)
    else:
        return
    floor = candidates[min(int(torch.searchsorted(candidates.cumsum(0), wanted)), len(candidates) - 1)]
    torch.threshold_(probs, float(floor.nextafter(floor.new_zeros(()))), 0)


def truncate_together(probs: Tensor, params: list[Params]) -> None:
    """The same for every row, with no read of the device. For an accelerator, a sort costs less than that."""
    size = probs.shape[1]
    counts = [min(one.top_k or size, size) if (one.top_k or 0) >= 0 else size for one in params]
    shares = [2 if one.top_p is None or one.top_p >= 1 else one.top_p for one in params]
    if min(counts) < size or min(shares) < 1:
        best = probs.topk(max(counts)).values
        mass, last = best.cumsum(1), torch.tensor(counts, device=probs.device)[:, None] - 1
        wanted = mass.gather(1, last) * mass.new_tensor(shares)[:, None]
        probs.masked_fill_(probs < best.gather(1, torch.searchsorted(mass, wanted).minimum(last)), 0)


def _temperature(params: Params) -> float:
    return 1 if params.temperature is None else params.temperature


def _argmax(logits: Tensor) -> list[int]:
    # numpy's is vectorised, and ten times as fast as torch's on a CPU.
    best: list[int] = (logits.numpy() if logits.is_cpu else logits).argmax(-1).tolist()
    return best


def sample(logits: Tensor, sequences: list[Sequence]) -> list[Token]:
    logits = logits.float()
    raw = {i: logits[i].log_softmax(-1) for i, sequence in enumerate(sequences) if sequence.params.logprobs is not None}
    _adjust(logits, sequences)
    ids = _argmax(logits)
    if rows := [i for i, sequence in enumerate(sequences) if _temperature(sequence.params) > 1e-5]:
        warm = [sequences[i] for i in rows]
        scale = logits.new_tensor([[1 / _temperature(sequence.params)] for sequence in warm])
        probs = (logits if len(rows) == len(logits) else logits[rows]).mul_(scale).softmax(-1)
        if probs.is_cpu:
            for row, sequence in zip(probs, warm, strict=True):
                truncate(row, sequence.params)
        else:
            truncate_together(probs, [sequence.params for sequence in warm])
        drawn = draw(probs, [sequence.job.seed for sequence in warm], [len(sequence.output) for sequence in warm])
        for i, token in zip(rows, drawn.tolist(), strict=True):
            ids[i] = token
    tokens = [Token(token, None) for token in ids]
    for i, logprobs in raw.items():
        top = logprobs.topk(sequences[i].params.logprobs or 0)
        pairs = zip(top.indices.tolist(), top.values.tolist(), strict=True)
        tokens[i] = Token(ids[i], [(ids[i], float(logprobs[ids[i]])), *pairs])
    return tokens
