"""What crosses between the three stages."""

from typing import Any

from stagemesh.messages import Brief, Chunk, Params, Tensor


class Conditioning(Chunk):
    params: Params  # with the defaults filled in
    brief: Brief
    answers: list[Any]  # what each of the pipeline's calls to an encoder returned, in order
    tokens: int = 0
    rewritten: str | None = None  # the prompt, if it came from an earlier stage


class Latents(Chunk):
    """Ready for the VAE."""

    values: Tensor
    params: Params
    partial: bool = False
