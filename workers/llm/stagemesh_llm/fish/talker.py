"""Fish Speech's slow decoder, with its fast one as the code predictor.

The slow one may choose only a semantic token or the end, so its head is those 4,097 rows of 155,776.
"""

import re
from pathlib import Path

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer

from stagemesh.checkpoint import read_json
from stagemesh.graph import Description
from stagemesh.messages import Params, Speaker
from stagemesh.nn.decoder import Decoder
from stagemesh.nn.layouts import from_fish
from stagemesh.nn.linear import linear, stored
from stagemesh.nn.placement import Placement
from stagemesh.nn.weights import Weights
from stagemesh_llm.talker.model import Script, Talker
from stagemesh_llm.talker.predictor import Predictor
from stagemesh_llm.talker.reading import ReadingTalker
from stagemesh_llm.talker.sampling import Nucleus, Redraw
from stagemesh_llm.talker.stage import TalkerOptions

TASK = "convert the provided text to speech"
SAMPLING = {"temperature": 0.8, "top_p": 0.8, "top_k": 30, "repetition_penalty": 1}  # as the makers' server samples
_TAG = re.compile(r"(?=<\|speaker:\d+\|>)")


class FishTalker(ReadingTalker):
    WEIGHTS = ("",)

    def load(self, path: Path, weights: Weights, options: TalkerOptions) -> Talker:
        given, self._tokenizer = read_json(path / "config.json"), Tokenizer.from_file(str(path / "tokenizer.json"))
        self._tokenizer.encode_special_tokens = True  # as text
        added = {token.content: number for number, token in self._tokenizer.get_added_tokens_decoder().items()}
        *self._marks, first = (added[f"<|{name}|>"] for name in ("im_start", "im_end", "voice", "semantic:0"))
        text, audio = given["text_config"], given["audio_decoder_config"]
        slow, config = from_fish(weights / "text_model.model", text)
        fast, inner = from_fish(
            weights / "audio_decoder", audio | {key: text[key] for key in ("norm_eps", "rope_base")}
        )
        words, size, groups = slow["embeddings.weight"], audio["vocab_size"], audio["num_codebooks"]
        place = Placement.choose(options.own_device, options.dtype, words.dtype)
        self._words = words.to(place.device)
        chosen = place.indices([*range(first, first + size), self._marks[1]])
        head = (words if text["tie_word_embeddings"] else slow["output.weight"]).to(place.device)[chosen]

        def with_end(table: torch.Tensor) -> torch.Tensor:
            return F.pad(table.to(place.device), (0, 0, 0, 1))

        tables = list(fast["codebook_embeddings.weight"].float().split(size))
        tables[0] = with_end(tables[0]) + self._words[chosen]
        predictor = Predictor(
            Decoder(fast, inner, place), inner | {"vocab_size": size}, place,
            [place(with_end(fast["embeddings.weight"]))] * (groups - 1), [stored(fast, place, "output")] * (groups - 1),
        )  # fmt: skip
        defaults = SAMPLING | {"max_new_tokens": text["max_seq_len"]}
        talker = Talker(
            place, config | {"max_position_embeddings": text["max_seq_len"]}, Decoder(slow, config, place),
            linear(head, None, place), [table / (groups + 1) ** 0.5 for table in tables], predictor, codes=size,
            ends=[size], frame_rate=44100 / 2048, defaults=defaults, nucleus=Nucleus.WITHIN,
            redraw=Redraw(0.9, other=False, start=1),
        )  # fmt: skip
        weights.finish()
        later = (f"subtalker_{key}" for key in ("temperature", "top_k", "top_p"))
        self.description = Description(("speech", "chat"), parameters=(*defaults, *later, "voice"))
        return talker

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return ids

    def cut(self, text: str) -> list[str]:
        """In a dialogue, each speaker's turn is a line."""
        turns = _TAG.split(text)
        return ["\n".join(filter(None, map(str.strip, turns))) if len(turns) > 1 else text]

    def write(self, script: Script, text: str, speaker: Speaker | None, params: Params) -> None:
        (start, end, voice), encode, place = self._marks, self.encode, self.talker.place
        before, sound = [start, *encode("system\n")], []
        if speaker and speaker.text:
            said = speaker.text if _TAG.search(speaker.text) else f"<|speaker:0|>{speaker.text}"
            before += encode(f"{TASK} reference to the following:\n\nText:\n") + encode(said) + encode("\n\nSpeech:\n")
            sound.append(self.talker.embed(place.indices(speaker.frames)))
        else:
            before += encode(TASK)
        after = [end, *encode("\n"), start, *encode("user\n"), *encode(text)]
        after += [end, *encode("\n"), start, *encode("assistant\n"), voice]
        first, last = (place(place.rows(self._words, ids)) for ids in (before, after))
        script.prompt = torch.cat([first, *sound, last])
