"""Writes a diffusers checkpoint's folders: the index, each model's config, and the list of its tensors."""

from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from stagemesh.checkpoint import PIPELINE
from stagemesh.dummy import Layout, Size, pick, recipes, write_json

Json = dict[str, Any]

# T5 does not scale its attention scores, and leaves that to the weights. The last gains keep pixels from clipping.
_RULES: dict[str, dict[str, float]] = {
    "*embed_tokens.weight": {"std": 1}, "shared.weight": {"std": 1}, "*_embedding.weight": {"std": 1},
    "*SelfAttention.q.weight": {"gain": 0.2}, "*pad_token": {"std": 1}, "*.gamma": {"mean": 1, "std": 0.1},
    "*running_var": {"mean": 1}, "*.weight_g": {"mean": 0.5, "std": 0.05},
    "*positional_embedding.0.weights": {"std": 1},
    "time_proj.weight": {"mean": 0, "std": 1}, "patch_embedding.weight": {"std": 0.1},
    "decoder.conv_out.weight": {"gain": 0.5}, "decoder.conv2.weight_g": {"mean": 2, "std": 0.01},
}  # fmt: skip


class Parts:
    def __init__(self, folder: Path, size: Size, pipeline: str, **settings: Any) -> None:
        self.folder, self.size, self._layout = folder, size, Layout()
        self._index: Json = {"_class_name": pipeline, "_diffusers_version": diffusers.__version__, **settings}

    def add(self, name: str, part: Any, kind: str | None = None) -> None:
        """A scheduler, a tokenizer or a processor."""
        self._index[name] = [type(part).__module__.partition(".")[0], kind or type(part).__name__]
        part.save_pretrained(self.folder / name)

    def model(self, name: str, kind: str, **config: Any) -> None:
        library = diffusers if hasattr(diffusers, kind) else transformers
        build, dtype = getattr(library, kind), "BF16" if self.size == "full" and name != "vae" else "F32"
        with torch.device("meta"):
            model = build(**config) if library is diffusers else build(build.config_class(**config))
        state = model.state_dict()
        if library is diffusers:
            model.save_config(self.folder / name)
        else:
            state = {key: one for key, one in state.items() if key not in model.all_tied_weights_keys}
            state, model.config.architectures = revert_weight_conversion(model, state), [kind]
            if kind == "CLIPTextModel":  # published with a prefix that transformers has since dropped
                state = {f"text_model.{key}": one for key, one in state.items()}
            model.config.dtype = "bfloat16" if dtype == "BF16" else "float32"
            model.config.save_pretrained(self.folder / name)
        self._index[name] = ["stable_audio" if kind == "StableAudioProjectionModel" else library.__name__, kind]
        self._layout[name] = recipes({key: tuple(one.shape) for key, one in state.items()}, dtype, _RULES)

    def finish(self, **small_defaults: Any) -> Layout:
        """`small_defaults` are for a `tiny` or `small` model, which a request with no size should not keep busy."""
        defaults = {"_defaults": small_defaults} if small_defaults and self.size != "full" else {}
        write_json(self.folder / PIPELINE, self._index | defaults)
        return self._layout

    def square(self) -> Layout:
        side = pick(self.size, 64, 256, 1024)
        return self.finish(width=side, height=side)

    def image_vae(self, kind: str = "AutoencoderKL", **own: Any) -> None:
        self.model(
            "vae", kind, block_out_channels=pick(self.size, [8, 8, 16, 16], [32, 32, 64, 64], [128, 256, 512, 512]),
            down_block_types=["DownEncoderBlock2D"] * 4, up_block_types=["UpDecoderBlock2D"] * 4, sample_size=1024,
            layers_per_block=pick(self.size, 1, 1, 2), norm_num_groups=pick(self.size, 4, 32, 32), **own,
        )  # fmt: skip

    def video_vae(self, kind: str = "AutoencoderKLWan", full: int = 96, **own: Any) -> None:
        self.model("vae", kind, base_dim=pick(self.size, 4, 16, full), num_res_blocks=pick(self.size, 1, 1, 2), **own)
