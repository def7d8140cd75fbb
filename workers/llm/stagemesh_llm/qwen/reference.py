"""The reference's side of `stagemesh verify`: python reference.py CHECKPOINT FOLDER DTYPE

It may run in an environment without Stagemesh, under either major version of transformers.
"""

import base64
import io
import json
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

Json = dict[str, Any]
Run = Callable[[Json], Any]  # from a served case to the reference's audio


@contextmanager
def following(case: Json, end: int) -> Iterator[list[float]]:
    """Makes every `generate` choose what was served, and notes how far behind its own choice each was."""
    gaps: list[float] = []
    served = {
        "Predictor": iter([code for frame in case["frames"] for code in frame[1:]]),
        "Talker": iter([frame[0] for frame in case["frames"]] + ([] if case["cut"] else [end])),
        "Thinker": iter(case["tokens"]),
    }
    original = transformers.GenerationMixin._get_logits_processor

    def processors(model: Any, *args: Any, **kwargs: Any) -> Any:
        choices = next(choices for part, choices in served.items() if part in type(model).__name__)

        def follow(ids: Any, scores: Any) -> Any:
            if (choice := next(choices, None)) is None:
                return scores
            gaps.append(float(scores.max() - scores[0, choice]))
            return scores.index_fill(1, torch.tensor(choice, device=scores.device), torch.inf)

        return transformers.LogitsProcessorList([*original(model, *args, **kwargs), follow])

    with mock.patch.object(transformers.GenerationMixin, "_get_logits_processor", processors):
        yield gaps
    gaps += [np.inf for choices in served.values() for _ in choices]  # the reference stopped before we did


def qwen3_tts(path: str, device: str, dtype: torch.dtype) -> tuple[Run, int]:
    from qwen_tts import Qwen3TTSModel

    tts = Qwen3TTSModel.from_pretrained(path, device_map=device, dtype=dtype)
    decoder = tts.model.speech_tokenizer.model.decoder
    decoder.chunked_decode = decoder.forward  # the chunked one is not exact past 300 frames
    names = {"input": "text", "voice": "speaker", "instructions": "instruct"}
    generate = getattr(tts, f"generate_{tts.model.tts_model_type.replace('base', 'voice_clone')}")

    def run(case: Json) -> Any:
        body = {names.get(key, key): value for key, value in case["body"].items()}
        del body["temperature"], body["response_format"]
        (audio,), _ = generate(**body, do_sample=False, subtalker_dosample=False)
        return audio[len(audio) % 1920 :]  # it cuts off a cloned recording by a ratio, which may leave a sample

    return run, tts.model.config.talker_config.codec_eos_token_id


def _media(messages: list[Json]) -> tuple[list[Json], dict[str, list[Any]], list[int | None]]:
    """Also returns, for each recording, the number of the video that it belongs to."""
    import av

    turns, sources = [], []
    media: dict[str, list[Any]] = {"image": [], "video": [], "audio": []}
    for message in messages:
        parts = [{**part, "type": part["type"].removesuffix("_url")} for part in message["content"]]
        turns.append({**message, "content": parts})
        for kind, part in ((part["type"], part) for part in parts if part["type"] != "text"):
            data = base64.b64decode(part.pop(f"{kind}_url")["url"].partition(",")[2])
            with av.open(io.BytesIO(data), "r") as file:
                frames = list(file.decode())
            pictures = [frame.to_ndarray(format="rgb24") for frame in frames if isinstance(frame, av.VideoFrame)]
            if pictures:
                media[kind].append(np.stack(pictures) if kind == "video" else pictures[0])
            if sound := [frame.to_ndarray()[0] for frame in frames if isinstance(frame, av.AudioFrame)]:
                media["audio"].append(np.concatenate(sound).astype(np.float32) / 32768)
                sources.append(len(media[kind]) - 1 if kind == "video" else None)
    return turns, media, sources


def _restore_mask(talker: Any, args: Any, kwargs: Json) -> None:
    """transformers 5.27 drops a mask that hides nothing. Qwen2.5-Omni's talker then skips its start token and its
    media positions, which it does use in a padded batch, and under transformers 4."""
    given = kwargs["input_ids"] if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]
    length = kwargs["cache"].get_seq_length() + given.shape[1]
    kwargs.setdefault("attention_mask", torch.ones(1, length, dtype=torch.long, device=given.device))


def omni(path: str, device: str, dtype: torch.dtype) -> tuple[Run, int]:
    config, processor = (
        transformers.AutoConfig.from_pretrained(path, trust_remote_code=False),
        transformers.AutoProcessor.from_pretrained(path, trust_remote_code=False),
    )
    older = config.model_type == "qwen2_5_omni"
    kind = "Qwen2_5Omni" if older else "Qwen3OmniMoe"
    model = getattr(transformers, f"{kind}ForConditionalGeneration").from_pretrained(path, dtype=dtype).to(device)
    if model.has_talker and not older:
        model.talker.config.audio_config = config.thinker_config.audio_config  # it crashes on audio without this
        model.code2wav.chunked_decode = lambda codes, **_: model.code2wav(codes)
    elif model.has_talker:
        model.talker.register_forward_pre_hook(_restore_mask, with_kwargs=True)

    def run(case: Json) -> Any:
        body = case["body"]
        turns, media, sources = _media(body["messages"])
        heard = any(source is not None for source in sources)
        text = processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        timing: Json = {"fps": 2, "load_audio_from_video": heard} if media["video"] else {}
        timing |= {"audio_from_video_indices": sources} if heard else {}
        inputs = processor(text, *(items or None for items in media.values()), return_tensors="pt", **timing).to(device)
        inputs.update({key: value.to(dtype) for key, value in inputs.items() if key.startswith(("pixel", "input_f"))})
        settings = {
            "thinker_do_sample": False,
            "thinker_max_new_tokens": body["max_tokens"],
            "use_audio_in_video": heard,
        }
        # Unless these are addressed to the thinker, Qwen2.5-Omni also hands them to its talker, which refuses them.
        settings |= {f"thinker_{key}": inputs.pop(key) for key in list(inputs) if key.startswith("pixel")}
        if "audio" not in body:
            model.generate(**inputs, **settings, generation_mode="text")
            return np.zeros(0)
        settings |= {
            "talker_max_new_tokens": body["stage_params"]["talker"]["max_new_tokens"],
            "talker_do_sample": False,
            "talker_use_audio_in_video": heard,
        }
        random, draw = torch.Generator().manual_seed(body["seed"]), torch.randn
        with mock.patch("torch.randn", lambda shape, **to: draw(shape, generator=random).to(**to)):  # on any device
            _, audio = model.generate(**inputs, **settings, speaker=body["audio"]["voice"])
        return audio.flatten().cpu().numpy()

    return run, config.talker_config.tts_codec_end_token_id if older else config.talker_config.codec_eos_token_id


def main(path: str, folder: str, dtype_name: str) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    dtype = getattr(torch, dtype_name.replace("auto", "float32" if device == "cpu" else "bfloat16"))
    is_tts = json.loads(Path(path, "config.json").read_bytes())["model_type"] == "qwen3_tts"
    run, end = (qwen3_tts if is_tts else omni)(path, device, dtype)
    for i, case in enumerate(json.loads(Path(folder, "served.json").read_bytes())):
        with following(case, end) as gaps:
            audio = run(case)
        # A GPU's convolutions round to TensorFloat-32.
        np.savez(
            Path(folder, f"reference-{i}.npz"), gaps=gaps, audio=audio, exact=(dtype, device) == (torch.float32, "cpu")
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
