"""CosyVoice3's language model: a Qwen2 decoder that reads text and writes one speech token a frame."""

from pathlib import Path

import torch
from tokenizers import AddedToken
from transformers import Qwen2Tokenizer

from stagemesh import clauses
from stagemesh.checkpoint import Checkpoint, read_json
from stagemesh.graph import Description
from stagemesh.messages import Params, Speaker
from stagemesh.nn.decoder import BIASES, Decoder
from stagemesh.nn.linear import stored
from stagemesh.nn.placement import Placement
from stagemesh.nn.weights import Weights
from stagemesh_llm.cosyvoice import words
from stagemesh_llm.talker.model import Script, Talker
from stagemesh_llm.talker.reading import ReadingTalker
from stagemesh_llm.talker.sampling import Nucleus, Redraw
from stagemesh_llm.talker.stage import TalkerOptions

BASE, SYSTEM = "CosyVoice-BlankEN", "You are a helpful assistant."
LEAST = 2  # frames for each token of text


class CosyVoiceTalker(ReadingTalker):
    FILE, WEIGHTS = "llm.pt", ("",)
    passes_speaker_on = True

    def load(self, path: Path, weights: Weights, options: TalkerOptions) -> Talker:
        own, config = Checkpoint(str(path)).config()["llm"], read_json(path / BASE / "config.json")
        tokenizer = self._tokenizer = Qwen2Tokenizer.from_pretrained(path / BASE).backend_tokenizer
        tokenizer.add_tokens([AddedToken(one, normalized=False, special=one in words.CONTROL) for one in words.ADDED])
        tokenizer.encode_special_tokens = True  # as text, while tags such as [breath] keep their meaning
        table, self._codes = weights["speech_embedding.weight"], own["speech_token_size"]
        place = Placement.choose(options.own_device, options.dtype, table.dtype)
        self._words = weights["llm.model.model.embed_tokens.weight"].to(place.device)
        defaults = {key: own["sampling"][key] for key in ("top_p", "top_k")}
        defaults |= {"temperature": 1, "repetition_penalty": 1, "max_new_tokens": config["max_position_embeddings"]}
        talker = Talker(
            place, config, Decoder(weights / "llm.model.model", config, place, BIASES),
            stored(weights, place, "llm_decoder"), [table], None, codes=self._codes,
            ends=list(range(self._codes, len(table))), frame_rate=25, defaults=defaults, nucleus=Nucleus.OF_ALL,
            redraw=Redraw(1, other=True),
        )  # fmt: skip
        weights.finish("llm.model.lm_head.weight")
        self.description = Description(("speech", "chat"), parameters=(*defaults, "instructions", "voice"))
        return talker

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return ids

    def cut(self, text: str) -> list[str]:
        # The makers' examples have users write the system prompt themselves.
        text = text.removeprefix(SYSTEM + words.CONTROL[0])
        return clauses.joined(text, lambda piece: len(self.encode(piece)), *words.PIECES)

    def write(self, script: Script, text: str, speaker: Speaker | None, params: Params) -> None:
        """With instructions, or without the recording's words, only the flow hears the recording."""
        place, table, mark = self.talker.place, self.talker.table, words.CONTROL[0]
        system, _, said = ((speaker and speaker.text) or "").rpartition(mark)
        if asked := (params.instructions or "").strip().removesuffix(mark).removeprefix(SYSTEM).strip():
            system, said = f"{SYSTEM} {asked}", ""
        ids = [
            *self.encode(system or SYSTEM),
            self._tokenizer.token_to_id(mark),
            *self.encode(said),
            *self.encode(text),
        ]
        after = [self._codes + 2, *(code for (code,) in (speaker.frames if speaker and said else ()))]
        script.prompt = torch.cat(
            [table[self._codes, None], place(place.rows(self._words, ids)), place.rows(table, after)]
        )
        script.least_frames = LEAST * script.tokens
