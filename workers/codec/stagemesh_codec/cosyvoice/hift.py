"""CosyVoice3's vocoder, the causal HiFT: a source of harmonics, a filter of convolutions, and an inverse STFT.

The STFT's frames are centred, so there is one more than the samples account for. A stream therefore begins a whole mel
frame early, with all of that frame blank but the last step, and its samples come out four late.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stagemesh.nn.linear import linear
from stagemesh.nn.placement import Placement
from stagemesh.nn.weights import Weights
from stagemesh_codec.causal import Conv, Downsample, Layer, Residual, Rows, Seating, Snake, Upsample, through

RATE, HOP, SIZE, STRIDE = 24000, 480, 16, 4
STEPS = HOP // STRIDE  # of the STFT, in a mel frame
AHEAD, LATE = 4, 4  # mel frames that it looks ahead, and samples
NOISE_FRAMES = 512


class Repeat(Upsample):
    """A convolution of samples that are each repeated. Summing the taps that meet one sample saves most of it."""

    def _read(self, weights: Weights) -> tuple[Tensor, Tensor]:
        weight, stride = weights["weight"].float(), self._stride
        back = -(-(weight.shape[2] - 1) // stride)
        start = back * stride - weight.shape[2] + 1
        phases = [F.pad(weight, (start + i, stride - 1 - i)).unflatten(2, (-1, stride)).sum(3) for i in range(stride)]
        return torch.cat(phases).transpose(1, 2), weights["bias"].repeat(stride)


def _resblock(weights: Weights, dilations: list[int], seating: Seating) -> list[Layer]:
    return [
        Residual(
            [weights / f"convs{side}.{i}" for side in (1, 2)],
            (Snake.plain(weights / f"activations{side}.{i}", seating.place) for side in (1, 2)), dilation, seating,
        )
        for i, dilation in enumerate(dilations)
    ]  # fmt: skip


def _inverse_stft(seating: Seating) -> Upsample:
    """From real parts, imaginary parts and a one, to the overlapped frames and the overlapped squares of the window."""
    window, units = torch.hann_window(SIZE), torch.eye(SIZE // 2 + 1)
    weight = torch.zeros(SIZE + 3, 2, SIZE)
    weight[:-1, 0], weight[-1, 1] = torch.fft.irfft(torch.cat([units + 0j, units * 1j])) * window, window**2
    return Upsample(Weights.take({}).derive({"weight": weight.clone, "bias": torch.zeros(2).clone}), STRIDE, seating)


class Source:
    """The pitch of each frame, as the tone and the amount of noise that last through it."""

    def __init__(self, weights: Weights, config: Mapping[str, Any], device: torch.device) -> None:
        # In float64 like the makers': an error in pitch adds up in the phase.
        names = [f"condnet.{i}" for i in range(0, 10, 2)] + ["classifier"]
        layers = [weights / "f0_predictor" / name for name in names]
        self._layers = [(one["weight"].to(device).double(), one["bias"].to(device).double()) for one in layers]
        self._mix, self._bias = (weights[f"m_source.l_linear.{kind}"].to(device)[0] for kind in ("weight", "bias"))
        self._harmonics, self._config = torch.arange(1, len(self._mix) + 1, device=device), config
        # The makers draw this table once too, and do not store it.
        noise = torch.rand(NOISE_FRAMES * HOP, len(self._mix), generator=torch.Generator().manual_seed(0))
        self._noise = noise.to(device) @ self._mix

    def frames(self, mel: Tensor, start: int, end: int, turns: Tensor | float) -> tuple[Tensor, Tensor]:
        """[frames, 2] for that stretch of the utterance `mel`, and the harmonics' phases after it."""
        (first, *later, last), config = self._layers, self._config
        begin = max(0, start - 2 * len(later))
        x = mel[begin : end + AHEAD - 1].double().T
        x = F.elu(F.conv1d(F.pad(x, (0, end + AHEAD - 1 - begin - x.shape[1])), *first))
        for layer in later:
            x = F.elu(F.conv1d(F.pad(x, (2, 0)), *layer))
        pitch = F.linear(x.T[start - begin :], *last).abs().float()
        phases = (pitch * self._harmonics / RATE % 1).double().cumsum(0) + turns
        tone = (phases.float() * 2 * torch.pi * HOP).sin() * config["nsf_alpha"] @ self._mix
        voiced = pitch[:, 0] > config["nsf_voiced_threshold"]
        noise = torch.where(voiced, config["nsf_sigma"], config["nsf_alpha"] / 3)
        return torch.stack([tone * voiced + self._bias, noise], 1), phases[-1]

    def samples(self, frames: Tensor, start: int, end: int) -> Tensor:
        """All that the STFT reads for those mel frames, mirrored at the ends of what `frames` covers."""
        last = len(frames) * HOP - 1
        at = torch.arange(start * HOP - STRIDE, end * HOP + SIZE // 2, device=frames.device).abs()
        at = (last - (last - at).abs()).clamp(min=0)
        tone, noise = frames[at // HOP].unbind(1)
        return torch.addcmul(tone, noise, self._noise[at % len(self._noise)]).tanh()


class Hift:
    def __init__(self, weights: Weights, config: Mapping[str, Any], slots: int, place: Placement) -> None:
        self.seating = seating = Seating(slots, place)
        self._slope, self._limit, rates = config["lrelu_slope"], config["audio_limit"], config["upsample_rates"]
        self._pre = linear(weights["conv_pre.weight"].flatten(1), weights["conv_pre.bias"], place)
        strides = STEPS // torch.tensor(rates).cumprod(0)
        downs = [Downsample(weights / "source_downs" / i, stride, seating) for i, stride in enumerate(strides.tolist())]
        seating.blank, self._levels, kinds = 1, [], config["resblock_dilation_sizes"]
        for i, down in enumerate(downs):
            up = Repeat(weights / "ups" / i, rates[i], seating)
            seating.blank -= seating.blank == STEPS
            source = _resblock(weights / "source_resblocks" / i, config["source_resblock_dilation_sizes"][i], seating)
            blocks = [
                _resblock(weights / "resblocks" / (i * len(kinds) + j), one, seating) for j, one in enumerate(kinds)
            ]
            self._levels.append((up, list[Layer]([down, *source]), blocks))
        self._post, self._inverse = Conv(weights / "conv_post", seating), _inverse_stft(seating)
        self._window = torch.hann_window(SIZE, device=place.device)

    def __call__(self, mel: Tensor, source: Tensor, lengths: Tensor, rows: Rows) -> Tensor:
        """From mel [streams, frames + AHEAD, bands] and the source's samples to [streams, frames * HOP].

        `rows.starts` counts the blank frame. `lengths` is how many frames each utterance has so far.
        """
        x, place = self._pre(mel.unfold(1, AHEAD + 1, 1).flatten(2).contiguous()), self.seating.place
        steps = torch.arange(1, x.shape[1] * STEPS + 1, device=place.device) + (rows.starts[:, None] - 1) * STEPS
        real = place((steps >= 0) & (steps <= lengths[:, None] * STEPS))[:, :, None]
        spectrum = torch.fft.rfft(source.unfold(1, SIZE, STRIDE) * self._window)
        source = place(torch.cat([spectrum.real, spectrum.imag], 2)) * real
        for up, heard, blocks in self._levels:
            x = up(F.leaky_relu(x, self._slope), rows)
            if x.shape[1] == source.shape[1] > STEPS:  # the extra step mirrors the second
                x[:, STEPS - 1] = torch.where(rows.starts[:, None] > 0, x[:, STEPS - 1], x[:, STEPS + 1])
            x = x + through(heard, source, rows)
            x = torch.stack([through(block, x, rows) for block in blocks]).mean(0)
        size, angle = self._post(F.leaky_relu(x), rows).chunk(2, 2)
        size, angle = size.exp().clamp(max=100) * real, angle.sin()
        sums = self._inverse(torch.cat([size * angle.cos(), size * angle.sin(), real], 2), rows).float()
        return (sums[..., 0] / sums[..., 1]).clamp(-self._limit, self._limit)
