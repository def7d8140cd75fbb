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


class Midway(Chunk):
    """What `denoise` saves. A pipeline that is run again, and given these in place of its own, arrives where it was."""

    steps: int = 0  # calls to the scheduler
    outputs: list[tuple[list[int], str]] = []  # the shape and the type of each row that the transformer returned
    results: dict[int, Tensor] = {}  # of the last step, and of each that ended a schedule, by their numbers
    scheduler: dict[str, Any] = {}  # what a multistep solver remembers
    previews: list[Tensor] = []
