"""What `Code2Wav` needs of a decoder whose layers are all causal."""

from abc import ABC, abstractmethod
from pathlib import Path

import torch
from torch import Tensor

from stagemesh.messages import Task
from stagemesh.nn.placement import DeviceOptions, Placement
from stagemesh_codec.causal import Layer, Rows, Seating, through


class CausalCodec(ABC):
    rate: int
    longest: int  # frames in one piece. Its samples must fit inside a message, and so outlive this worker
    groups: int
    tasks: tuple[Task, ...] = ("chat", "speech")

    @staticmethod
    @abstractmethod
    def locate(path: Path) -> tuple[Path, str]:
        """Where in a checkpoint its weights are, and their prefix."""

    def __init__(self, path: Path, options: DeviceOptions) -> None:
        # They are stored in float32, and the references run them in the talker's bfloat16.
        self.place = Placement.choose(options.own_device, options.dtype, torch.bfloat16)
        self.seating = Seating(options.slots + 1, self.place)  # the last is for rows that pad a batch
        self._context: list[Layer] = []  # these see far back
        self._wide: list[Layer] = []  # the weights of these are larger than their signals
        self._long: list[Layer] = []

    def read(self, codes: Tensor, rows: Rows) -> Tensor:
        """The part that sees far back. It is enough for frames that will not be heard, until the last few."""
        return through(self._context, codes, rows)

    def __call__(self, codes: Tensor, rows: Rows) -> Tensor:
        """From codes [streams, frames, groups] to samples [streams, frames * rate]."""
        x = through(self._wide, self.read(codes, rows), rows)
        size = max(1, 8 // codes.shape[1]) if self.place.is_cpu else len(x)  # a CPU does best with what fits its cache
        parts = zip(x.split(size), rows.seats.split(size), rows.starts.split(size), strict=True)
        samples = [through(self._long, part, Rows(seats, starts, rows.ops)) for part, seats, starts in parts]
        return torch.cat(samples)[:, :, 0].float().clamp_(-1, 1)
