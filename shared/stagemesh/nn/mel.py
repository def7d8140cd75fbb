"""The log-mel spectrogram of HiFi-GAN and its descendants."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.audio_utils import mel_filter_bank


class LogMel:
    def __init__(self, rate: int, size: int, hop: int, bands: int, device: torch.device) -> None:
        bank = mel_filter_bank(size // 2 + 1, bands, 0, rate / 2, rate, "slaney", "slaney")
        self._bank = torch.tensor(bank, dtype=torch.float32, device=device)
        self._window, self._hop = torch.hann_window(size, device=device), hop

    def __call__(self, samples: Tensor) -> Tensor:
        """From [1, n] to [1, frames, bands]."""
        padded = F.pad(samples, ((len(self._window) - self._hop) // 2,) * 2, "reflect")
        spectrum = torch.stft(padded, len(self._window), self._hop, None, self._window, False, return_complex=True)
        magnitude = (torch.view_as_real(spectrum).square().sum(-1) + 1e-9).sqrt()
        return (magnitude.transpose(1, 2) @ self._bank).clamp(min=1e-5).log()
