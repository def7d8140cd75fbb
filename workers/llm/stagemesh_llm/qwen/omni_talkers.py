"""The talkers of Qwen3-Omni and Qwen2.5-Omni. Each reads its thinker's prompt, and then its tokens as they come."""

from abc import abstractmethod
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig

from stagemesh.errors import RequestError
from stagemesh.graph import Description
from stagemesh.messages import Chunk, Codes, Params, Prompted, Text
from stagemesh.nn.decoder import BIASES, ROUTER, SHARED_EXPERT, Decoder
from stagemesh.nn.linear import linear, stored
from stagemesh.nn.placement import Placement
from stagemesh.nn.weights import Weights, read_pickle
from stagemesh.stage import Context, Example, Job
from stagemesh_llm.qwen.common import qwen3_talker, sampling_defaults
from stagemesh_llm.talker.model import Script, Talker, text_projection
from stagemesh_llm.talker.stage import TalkerOptions, TalkerStage

WORDS = "thinker.model.embed_tokens.weight"  # stays mapped from its file: only the rows in use are read


@dataclass
class _Reply:
    prompted: Prompted | None = None
    last: Text | None = None  # its state comes with the next
    held: list[Tensor] = field(default_factory=list)


class _OmniTalker(TalkerStage):
    """A token is spoken once its text has been let through, so a stop string or a tool call never is. Nor, as in the
    references, is the last token, which is the end token unless the reply was cut short."""

    _words: Tensor
    _end: int
    _needs_states: bool

    def __init__(self, context: Context) -> None:
        self._replies: dict[Job, _Reply] = {}
        super().__init__(context)

    @abstractmethod
    def _open(self, script: Script, prompted: Prompted, first: Tensor, voice: str) -> None:
        """Writes the prompt, which ends with the reply's first row."""

    def admit(self, job: Job) -> None:
        super().admit(job)
        self._replies[job] = _Reply()

    def drop(self, job: Job) -> None:
        super().drop(job)
        del self._replies[job]

    def hear(self, job: Job, script: Script, chunk: Chunk | None) -> None:
        reply = self._replies[job]
        if isinstance(chunk, Prompted):
            reply.prompted = chunk
        elif isinstance(chunk, Text):
            if self._needs_states:
                if reply.last:
                    row = self._row(reply.last.token)
                    self._take(job, script, reply.last, row + row.new_tensor(chunk.state))
                reply.last = chunk
            if chunk.finish:
                self._take(job, script, chunk, None)
            elif not self._needs_states:
                self._take(job, script, chunk, self._row(chunk.token))
        elif chunk is None and script.prompt is not None:
            script.text.append(self._row(self._end))

    def _row(self, token: int | None) -> Tensor:
        return self._words[token].float()

    def _take(self, job: Job, script: Script, chunk: Text, row: Tensor | None) -> None:
        reply = self._replies[job]
        if not reply.prompted:
            raise RequestError("This talker must read its own model's thinker.", status=500)
        reply.held += [] if row is None else [row]
        if chunk.calls:
            reply.held.clear()
        elif chunk.text and reply.held:
            script.tokens += len(reply.held)
            if script.prompt is None:
                self._open(script, reply.prompted, reply.held.pop(0), job.params.voice or self.description.voices[0])
            script.text += reply.held
            reply.held.clear()

    def _example(self, prompted: Prompted, state: Any = None) -> Example:
        reply = [Text("a", 0, state=state), Text("", 0, finish="stop", state=state)]
        return Example("chat", [prompted, *reply], Params(max_new_tokens=3))


def _continued(positions: Tensor, count: int) -> Tensor:
    after = positions.max() + 1 if len(positions) else 0
    return torch.cat([positions, (after + torch.arange(float(count)))[:, None].expand(-1, 3)])


class Qwen3OmniTalker(_OmniTalker):
    _needs_states = False

    def load(self, path: Path, weights: Weights, options: TalkerOptions) -> Talker:
        config = self._config = AutoConfig.from_pretrained(path, trust_remote_code=False).to_dict()
        own, self._words, self._end = config["talker_config"], weights[WORDS], config["tts_eos_token_id"]
        defaults = sampling_defaults(
            path, "talker_", temperature=0.9, top_k=50, top_p=1, repetition_penalty=1.05, max_new_tokens=4096,
            subtalker_temperature=1, subtalker_top_k=50, subtalker_top_p=0.8,
        )  # fmt: skip
        filler = self._row(config["tts_pad_token_id"])
        talker = qwen3_talker(weights / "talker", own, options, filler, defaults, (ROUTER, SHARED_EXPERT))
        self._project_states = text_projection(weights / "talker.hidden_projection", talker.place)
        self._media = [config["thinker_config"][f"{kind}_token_id"] for kind in ("audio", "image", "video")]
        weights.finish("thinker.*", "code2wav.*")
        voices = sorted(own["speaker_id"], key=lambda name: name != "ethan")  # the reference's default comes first
        self.description = Description(("chat",), parameters=(*defaults, "voice"), voices=tuple(voices))
        return talker

    def example(self) -> Example:
        start = self._config["im_start_token_id"]
        return self._example(
            Prompted([start, self._config["user_token_id"], start, self._config["assistant_token_id"], 0])
        )

    def _open(self, script: Script, prompted: Prompted, first: Tensor, voice: str) -> None:
        """The user's turns, with the thinker's own states for their media, and then the start of the reply."""
        config, own, talker, ids = self._config, self._config["talker_config"], self.talker, np.array(prompted.ids)
        starts = np.flatnonzero(ids[:-1] == config["im_start_token_id"])
        if not len(starts) or ids[starts[-1] + 1] != config["assistant_token_id"]:
            raise RequestError("The chat template does not end by opening the assistant's turn.", status=500)
        turns = [(a, b) for a, b in pairwise(starts) if ids[a + 1] == config["user_token_id"]]
        kept, is_media = np.zeros(len(ids), bool), np.isin(ids, self._media)
        for a, b in turns:
            kept[a:b] = True
        asked = talker.project(self._words[ids[kept & ~is_media].tolist()]) if turns else talker.table[:0]
        if (kept & is_media).any():
            text, asked = asked, asked.new_empty(int(kept.sum()), asked.shape[1])
            asked[torch.from_numpy(~is_media[kept])] = text
            asked[torch.from_numpy(is_media[kept])] = self._project_states(prompted.states[kept[is_media]])

        # A template may go on past the role, with an empty thought for example. That counts as the reply's start.
        rows = [*self._words[prompted.ids[starts[-1] :]].float(), first]
        opening = talker.project(
            torch.stack(
                [
                    *rows[:3],
                    *[self._row(config["tts_pad_token_id"])] * 4,
                    self._row(config["tts_bos_token_id"]),
                    rows[3],
                ]
            )
        )
        track = [own[f"codec_{name}_id"] for name in ("nothink", "think_bos", "think_eos")]
        opening[3:] += talker.table[[*track, own["speaker_id"][voice], own["codec_pad_id"], own["codec_bos_id"]]]
        script.prompt, script.text = torch.cat([asked, opening]), rows[4:]
        if prompted.positions is not None:  # each turn moves back, to follow the one before it
            positions = torch.empty(0, 3)
            for a, b in turns:
                turn = prompted.positions[a:b]
                positions = torch.cat([positions, turn - turn[0] + _continued(positions, 1)[-1]])
            script.positions = _continued(positions, len(opening))


class Qwen25OmniTalker(_OmniTalker):
    _needs_states = True

    def load(self, path: Path, weights: Weights, options: TalkerOptions) -> Talker:
        config = AutoConfig.from_pretrained(path, trust_remote_code=False).to_dict()
        own = self._config = config["talker_config"]
        self._words, self._end = weights[WORDS], own["tts_text_end_token_id"]
        self._media = torch.tensor(
            [config["thinker_config"][f"{kind}_token_index"] for kind in ("audio", "image", "video")]
        )
        speakers = read_pickle(path / "spk_dict.pt")
        self._starts = {name: int(speakers[name]["bos_token"]) for name in sorted(speakers)}
        defaults = sampling_defaults(
            path, "talker_", temperature=0.9, top_k=40, top_p=0.8, repetition_penalty=1.05, max_new_tokens=4096
        )
        table, narrow = weights["talker.model.embed_tokens.weight"], weights / "talker.thinker_to_talker_proj"
        place = Placement.choose(options.own_device, options.dtype, table.dtype)
        ends = [own["tts_codec_pad_token_id"], own["tts_codec_end_token_id"]]
        project = linear(narrow["weight"], narrow["bias"], place)
        talker = Talker(
            place, own, Decoder(weights / "talker.model", own, place, BIASES),
            stored(weights, place, "talker.codec_head"), [place(table) @ place(narrow["weight"]).T], None,
            project=lambda rows: project(place(rows)), filler=self._row(own["tts_text_pad_token_id"]),
            codes=config["token2wav_config"]["dit_config"]["num_embeds"] + 1,
            ends=ends, frame_rate=50, defaults=defaults, penalised=ends[:1],
        )  # fmt: skip
        weights.finish("thinker.*", "token2wav.*")
        self.description = Description(("chat",), parameters=(*defaults, "voice"), voices=tuple(self._starts))
        return talker

    def example(self) -> Example:
        width = self._words.shape[1]
        return self._example(Prompted([0], states=torch.zeros(1, width)), np.zeros(width, np.float32))

    def _open(self, script: Script, prompted: Prompted, first: Tensor, voice: str) -> None:
        """Each token of the thinker's prompt is its last state plus its embedding; media have no embedding."""
        ids, talker = torch.tensor(prompted.ids), self.talker
        rows = self._words[ids].float() * ~torch.isin(ids, self._media)[:, None].to(self._words.device)
        rows = torch.cat([rows + prompted.states.to(rows), self._row(self._starts[voice])[None], first[None]])
        script.prompt, script.opening = talker.project(rows), Codes([], voice=voice)
        script.prompt[-2:] += talker.table[[self._config[f"tts_codec_{name}_token_id"] for name in ("pad", "start")]]
        script.positions = None if prompted.positions is None else _continued(prompted.positions, 2)
