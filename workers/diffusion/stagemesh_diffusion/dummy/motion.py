"""Dummy checkpoints of the video and sound families."""

from pathlib import Path

import diffusers

from stagemesh.dummy import Layout, Size, choose_variant, pick
from stagemesh_diffusion.dummy import text
from stagemesh_diffusion.dummy.parts import Json, Parts

_GAMMA = 0.333333  # with exactly a third, plain diffusers fails on a CPU
_14B, _5B, _1_3B = (40, 40, 13824), (30, 24, 14336), (30, 12, 8960)  # layers, heads and MLP size


def _wan(parts: Parts, full: tuple[int, int, int]) -> Json:
    layers, heads, mlp = pick(parts.size, (2, 2, 48), (4, 3, 1024), full)
    return {
        "num_layers": layers, "num_attention_heads": heads, "attention_head_dim": pick(parts.size, 12, 128, 128),
        "ffn_dim": mlp, "text_dim": text.t5(parts, kind="UMT5EncoderModel", vocabulary=256384),
    }  # fmt: skip


def _finish(parts: Parts, shift: float | None = None, frames: int = 9, tiny: int = 64) -> Layout:
    if shift:
        flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": shift}
        parts.add("scheduler", diffusers.UniPCMultistepScheduler(**flow))
    side = pick(parts.size, tiny, 256, 0)
    return parts.finish(width=side, height=side, num_frames=frames)


def wan22(folder: Path, size: Size, variant: str | None) -> Layout:
    variant = choose_variant(variant, ("TI2V-5B", "T2V-A14B", "I2V-A14B"))
    if variant == "TI2V-5B":
        parts = Parts(folder, size, "WanPipeline", expand_timesteps=True, boundary_ratio=None, transformer_2=[None] * 2)
        parts.model("transformer", "WanTransformer3DModel", **_wan(parts, _5B), in_channels=48, out_channels=48)
        parts.video_vae(
            full=160, decoder_base_dim=pick(size, 4, 16, 256), z_dim=48, is_residual=True, in_channels=12,
            out_channels=12, patch_size=2, scale_factor_spatial=16,
            latents_mean=[(i % 5 - 2) / 10 for i in range(48)], latents_std=[0.4 + i % 7 / 10 for i in range(48)],
        )  # fmt: skip
        return _finish(parts, shift=5)
    if variant == "T2V-A14B":
        parts, channels = Parts(folder, size, "WanPipeline", boundary_ratio=0.875), 16
    else:
        absent = {"image_encoder": [None] * 2, "image_processor": [None] * 2}
        parts, channels = Parts(folder, size, "WanImageToVideoPipeline", boundary_ratio=0.9, **absent), 36
    config = _wan(parts, _14B)
    for expert in ("transformer", "transformer_2"):
        parts.model(expert, "WanTransformer3DModel", **config, in_channels=channels)
    parts.video_vae()
    return _finish(parts, shift=3)


def wan_vace(folder: Path, size: Size, variant: str | None) -> Layout:
    choose_variant(variant, ("1.3B",))
    parts = Parts(folder, size, "WanVACEPipeline")
    config = _wan(parts, _1_3B)
    parts.model(
        "transformer", "WanVACETransformer3DModel", **config, vace_layers=list(range(0, config["num_layers"], 2))
    )
    parts.video_vae()
    return _finish(parts, shift=3)


def helios(folder: Path, size: Size, variant: str | None) -> Layout:
    variant = choose_variant(variant, ("Base", "Mid", "Distilled"))
    if variant == "Base":
        parts, scheduler = (
            Parts(folder, size, "HeliosPipeline"),
            diffusers.HeliosScheduler(stages=1, stage_range=[0, 1]),
        )
    elif variant == "Mid":
        parts, scheduler = (
            Parts(folder, size, "HeliosPyramidPipeline", is_cfg_zero_star=True),
            diffusers.HeliosScheduler(gamma=_GAMMA),
        )
    else:
        parts, scheduler = (
            Parts(folder, size, "HeliosPyramidPipeline", is_distilled=True),
            diffusers.HeliosDMDScheduler(gamma=_GAMMA),
        )
    rope = (4, 4, 4) if size == "tiny" else (44, 42, 42)
    parts.model("transformer", "HeliosTransformer3DModel", **_wan(parts, _14B), rope_dim=rope)
    parts.video_vae()
    parts.add("scheduler", scheduler)
    return _finish(parts, frames=33, tiny=64 if variant == "Base" else 128)


def stable_audio(folder: Path, size: Size, variant: str | None) -> Layout:
    choose_variant(variant, ("Open",))
    parts = Parts(folder, size, "StableAudioPipeline")
    width, heads, head = text.t5(parts, base=True), pick(size, 4, 8, 24), pick(size, 16, 64, 64)
    parts.model(
        "transformer", "StableAudioDiTModel", sample_size=pick(size, 64, 256, 1024), num_layers=pick(size, 2, 4, 24),
        num_attention_heads=heads, num_key_value_attention_heads=heads // 2, attention_head_dim=head,
        cross_attention_dim=width, cross_attention_input_dim=width, global_states_input_dim=2 * width,
    )  # fmt: skip
    sizes = {"text_encoder_dim": width, "conditioning_dim": width}
    parts.model("projection_model", "StableAudioProjectionModel", **sizes, min_value=0, max_value=512)
    parts.model(
        "vae",
        "AutoencoderOobleck",
        decoder_channels=pick(size, 4, 16, 128),
        channel_multiples=pick(size, [1, 1, 1, 2, 2], *[[1, 2, 4, 8, 16]] * 2),
    )
    parts.add("scheduler", diffusers.CosineDPMSolverMultistepScheduler())
    return parts.finish()
