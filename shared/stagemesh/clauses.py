"""Cuts streaming text into pieces to speak. The cuts depend on the text alone, never on how it arrived."""

import re
from collections.abc import Callable

FIRST, LATER = (8, 60), (60, 300)
"""Characters before a comma may cut, and before any space does. The first piece is short: the listener waits for it."""

_SENTENCE = re.compile(r"""[.!?…]["'”’)\]*_]*\s|[。！？\n]""")  # noqa: RUF001
_CLAUSE = re.compile(r"""[,;:]["'”’)\]*_]*\s|[，；、]""")  # noqa: RUF001
_ABBREVIATION = re.compile(r"(?:\b(?:Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr|vs|e\.g|i\.e|[A-HJ-Z])|^\s*\d+)$")
_MARKUP = re.compile(r"\*+(?=\S)|(?<=\S)\*+|`+|^\s*(?:#+|[*-])\s")


class Clauses:
    def __init__(self, first: tuple[int, int] = FIRST, later: tuple[int, int] = LATER) -> None:
        self._text, self._limits, self._later = "", first, later

    def push(self, text: str) -> list[str]:
        self._text += text
        pieces = []
        while cut := self._cut():
            piece, self._text = self._text[:cut], self._text[cut:]
            if piece.strip():
                pieces.append(piece)
                self._limits = self._later
        return pieces

    def flush(self) -> list[str]:
        return [self._text] if self._text.strip() else []

    def _cut(self) -> int | None:
        soft, hard = self._limits
        text = self._text[: 2 * hard]  # text with no spaces is cut there
        ends = (m for m in _SENTENCE.finditer(text) if m[0][0] != "." or not _ABBREVIATION.search(text[: m.start()]))
        cuts = [match.end() for match in (next(ends, None), _CLAUSE.search(text, soft)) if match]
        cuts += [text.find(" ", hard) + 1, len(text) if len(text) == 2 * hard else 0]
        return min(filter(None, cuts), default=None)


def joined(
    text: str, count: Callable[[str], int], limits: tuple[int, int], long: int, enough: int, short: int
) -> list[str]:
    """Sentences, joined up to `long` tokens, or past that while there are not `enough`. So is a `short` end."""
    clauses, found, sizes = Clauses(limits, limits), [""], [0]
    for sentence in (*clauses.push(text), *clauses.flush()):
        if sizes[-1] + (size := count(sentence)) > long and sizes[-1] > enough:
            found.append("")
            sizes.append(0)
        found[-1] += sentence
        sizes[-1] += size
    if len(found) > 1 and sizes[-1] < short:
        found[-2:] = ["".join(found[-2:])]
    return [piece.strip() for piece in found]


def without_markdown(text: str) -> str:
    """A phonemizer would say "asterisk"."""
    return _MARKUP.sub("", text)
