"""A causal codec as graphs, one for each shape of batch."""

import logging

import torch
from torch import Tensor

from stagemesh import platforms
from stagemesh.nn import graphs
from stagemesh.nn.kernels import FUSED
from stagemesh_codec.causal import Rows
from stagemesh_codec.codec import CausalCodec
from stagemesh_codec.pacing import ALIKE, CROWD

log = logging.getLogger(__name__)


def record(codec: CausalCodec, most_frames: int) -> dict[int, graphs.Graphs]:
    """By the frames of a piece, which are a power of two. Empty if any graph disagrees with the plain decoder."""
    device, spare = codec.place.device, codec.seating.count - 1
    if (platform := platforms.of(device)).graph:
        # Codes come in and samples go out through the host, so this thread need never wait for another stage's kernels.
        platform.module.current_stream().synchronize()
        platform.module.set_stream(platform.module.Stream())
    recorder, recorded, generator = graphs.Recorder(device), {}, torch.Generator().manual_seed(0)

    def step(codes: Tensor, seats: Tensor, starts: Tensor) -> graphs.Tensors:
        return (codec(codes, Rows(seats, starts, FUSED)),)

    def plain(codes: Tensor, seats: Tensor, starts: Tensor) -> graphs.Tensors:
        return (codec(codes, Rows(seats, starts)),)

    def two_pieces(decode: graphs.Step, codes: Tensor, streams: int) -> Tensor:
        """Of as many equal streams, the last. The second piece needs what the first has left in their seats."""
        for seat in range(streams):
            codec.seating.clear(seat)
        seats = torch.arange(streams, device=device)
        for start, piece in zip((0, codes.shape[1]), codes, strict=True):
            (sound,) = decode(piece.expand(streams, -1, -1), seats, torch.full_like(seats, start))
        return sound[-1].to(codec.place.dtype)

    codec.seating.clear(spare)
    for frames in (codec.longest >> shift for shift in range(codec.longest.bit_length())):
        most = max(1, min(spare, most_frames // frames, CROWD if frames > ALIKE else 64))
        codes = torch.randint(256, (2, frames, codec.groups), generator=generator).to(device)
        sizes = [*(1 << shift for shift in range((most - 1).bit_length())), most]
        recorded[frames] = graphs.Graphs(recorder, step, (codes[0], torch.tensor(spare), torch.tensor(0)), sizes)
        expected = two_pieces(plain, codes, 1)
        if not all(graphs.agree(two_pieces(recorded[frames], codes, size), expected) for size in sizes):
            log.error("a graph of the codec for %d frames disagrees with its plain step, so none is used", frames)
            return {}
    return recorded
