"""From tokens to text, one at a time."""

import re
from collections.abc import Sequence
from typing import Any

from tokenizers import decoders

from stagemesh.messages import Logprob

# Byte-level vocabularies write these bytes as themselves, and the others as the code points from 256 up.
_PLAIN = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(b): b for b in _PLAIN} | {chr(256 + i): b for i, b in enumerate(sorted({*range(256)} - {*_PLAIN}))}


def as_text(tokenizer: Any, text: str) -> list[int]:
    """A control token that a user types stays text."""
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
    return ids


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.backend = tokenizer.backend_tokenizer
        self._byte_level = "ByteLevel" in repr(self.backend.decoder)
        self._added = set(tokenizer.added_tokens_decoder)

    def token_bytes(self, token: int) -> bytes:
        piece: str = self.backend.id_to_token(token) or ""
        if self._byte_level and token not in self._added:
            return bytes(_BYTES[character] for character in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()

    def logprobs(self, pairs: Sequence[tuple[int, float]]) -> list[Logprob]:
        return [Logprob(self.token_bytes(token), logprob) for token, logprob in pairs]


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, prompt: list[int], keep_special: bool) -> None:
        self._backend = vocabulary.backend
        # Some tokenizers drop the space before a first word, so the stream starts with the prompt's end.
        self._stream = decoders.DecodeStream(prompt[-8:], skip_special_tokens=not keep_special)

    def push(self, token: int) -> str:
        return self._stream.step(self._backend, token) or ""


class StopStrings:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""

    def push(self, text: str, last: bool) -> tuple[str, bool]:
        """Returns the text that can go out, and whether a stop string ended it."""
        text = self._held + text
        # The one that is complete first wins, however the text was cut into tokens.
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            return text[: min(found)[1]], True
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        cut = len(text) if last or not self._stops else next(starts, len(text))
        self._held = text[cut:]
        return text[:cut], False
