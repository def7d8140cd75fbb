"""Prompts with sound, pictures and video for the Omni thinkers."""

from typing import Any

import numpy as np
import PIL.Image
from msgspec.structs import replace

from stagemesh.errors import RequestError
from stagemesh.graph import Description
from stagemesh.messages import Message, Params, Part, Tensor, Video
from stagemesh_llm.engine import Input
from stagemesh_llm.prompts import Prompter, too_long

FPS = 2  # what the models were trained with
SHORTEST = 1600  # samples. Less would give the encoder nothing


class OmniPrompter(Prompter):
    def describe(self) -> Description:
        assert self.processor
        return Description(
            ("chat", "completion"), ("audio", "image", "video"), parameters=("use_audio_in_video",),
            sample_rate=self.processor.feature_extractor.sampling_rate, video_fps=FPS,
        )  # fmt: skip

    def chat(self, messages: list[Message], params: Params) -> Input:
        if self._engine.takes_raw_media and any(part.audio for message in messages for part in message.parts):
            # vLLM cannot weave sound into a video when there is also a recording, so there the sound follows it.
            messages = [replace(m, parts=[piece for part in m.parts for piece in _unwoven(part)]) for m in messages]
        return super().chat(messages, params)

    def _content(self, part: Part) -> list[dict[str, Any]]:
        kind = "audio" if part.audio else "image" if part.image else "video" if part.video else None
        return [{"type": kind}] if kind else [{"type": "text", "text": part.text or ""}]

    def _with_media(self, messages: list[Message], turns: list[dict[str, Any]], render: dict[str, Any]) -> Input:
        assert self.processor
        parts, extractor = [part for message in messages for part in message.parts], self.processor.feature_extractor
        videos = [part.video for part in parts if part.video]
        fps, heard = min((video.fps or FPS for video in videos), default=FPS), any(video.sound for video in videos)
        clips = [np.stack(video.frames[:: round((video.fps or FPS) / fps)]) for video in videos]
        images = [PIL.Image.fromarray(part.image.pixels) for part in parts if part.image]
        sounds, sources = [], list[int | None]()  # in the order of the prompt, each with the number of its video
        for part in parts:
            if part.audio or (part.video and heard):
                samples = part.audio.samples if part.audio else _track(part.video, extractor.sampling_rate)
                sounds.append(np.pad(samples, (0, max(0, SHORTEST - len(samples)))))
                sources.append(None if part.audio else sum(source is not None for source in sources))
        self._check_media(images, sounds)

        if self._engine.takes_raw_media:
            if self.config.model_type == "qwen3_omni_moe":  # vLLM would count a partial frame, and transformers not
                sounds = [samples[: len(samples) - len(samples) % extractor.hop_length] for samples in sounds]
            given = {"image": images, "video": clips, "audio": sounds}
            options: dict[str, Any] = {"fps": fps, "use_audio_in_video": heard} if videos else {}
            data = {kind: items for kind, items in given.items() if items}
            return Input(self._ids(turns, render), media={"multi_modal_data": data, "mm_processor_kwargs": options})

        self._defuse(turns)
        options = {"fps": fps, "load_audio_from_video": heard, "audio_from_video_indices": sources} if videos else {}
        if sounds and self.config.model_type == "qwen2_5_omni":
            # It pads every recording to five minutes. One window of silence gives the same features.
            length = max(map(len, sounds)) + extractor.n_fft
            options["audio_kwargs"] = {"padding": "max_length", "max_length": length + -length % extractor.hop_length}
        text = self.tokenizer.apply_chat_template(turns, **render, tokenize=False)
        media = dict(
            self.processor(text, images or None, clips or None, sounds or None, return_tensors="pt", **options)
        )
        del media["attention_mask"]
        return Input(media.pop("input_ids")[0].tolist(), media=media | {"use_audio_in_video": heard})

    def _check_media(self, images: list[PIL.Image.Image], sounds: list[Tensor]) -> None:
        """Refuses what cannot fit before gigabytes of patches are made from it."""
        assert self.processor
        pictures, extractor = self.processor.image_processor, self.processor.feature_extractor
        seconds = [len(samples) / extractor.sampling_rate for samples in sounds]
        if self.config.model_type == "qwen2_5_omni" and max(seconds, default=0) > extractor.chunk_length:
            raise RequestError(
                f"This model hears at most {extractor.chunk_length} seconds of one recording.", "messages"
            )
        pixels = sum(min(image.width * image.height, pictures.size["longest_edge"]) for image in images)
        tokens = pixels / (pictures.patch_size * pictures.merge_size) ** 2
        tokens += sum(seconds) * self.config.thinker_config.position_id_per_seconds
        if tokens > 1.1 * self._engine.context_length:
            raise too_long(f"about {tokens:.0f}", self._engine, "messages")


def _unwoven(part: Part) -> list[Part]:
    video = part.video
    return [Part(video=replace(video, sound=None)), Part(audio=video.sound)] if video and video.sound else [part]


def _track(video: Video | None, rate: int) -> Tensor:
    """The model takes sound with all of a prompt's videos or with none, so a mute one gets silence."""
    assert video
    return (
        video.sound.samples
        if video.sound
        else np.zeros(round(len(video.frames) / (video.fps or FPS) * rate), np.float32)
    )
