"""Dummy checkpoints of the image families. What is not set here is the class's default, which is the real value."""

from pathlib import Path

from diffusers import FlowMatchEulerDiscreteScheduler as FlowMatch

from stagemesh.dummy import Layout, Size, choose_variant, pick
from stagemesh_diffusion.dummy import text
from stagemesh_diffusion.dummy.parts import Json, Parts

_FLUX_VAE: Json = {
    "latent_channels": 16, "scaling_factor": 0.3611, "shift_factor": 0.1159, "use_quant_conv": False,
    "use_post_quant_conv": False,
}  # fmt: skip


def _heads(size: Size, full: int) -> Json:
    return {"num_attention_heads": pick(size, 2, 3, full), "attention_head_dim": pick(size, 16, 128, 128)}


def z_image(folder: Path, size: Size, variant: str | None) -> Layout:
    parts, turbo = Parts(folder, size, "ZImagePipeline"), choose_variant(variant, ("Turbo", "Base")) == "Turbo"
    dim, heads, layers, refiners = pick(size, (48, 3, 2, 1), (384, 3, 4, 1), (3840, 30, 30, 2))
    parts.model(
        "transformer", "ZImageTransformer2DModel", dim=dim, n_heads=heads, n_kv_heads=heads, n_layers=layers,
        n_refiner_layers=refiners, cap_feat_dim=text.qwen3(parts), axes_lens=[1536, 512, 512],
        axes_dims=[4, 6, 6] if size == "tiny" else [32, 48, 48],
    )  # fmt: skip
    parts.image_vae(**_FLUX_VAE)
    parts.add("scheduler", FlowMatch(shift=3.0 if turbo else 6.0))
    return parts.square()


def qwen_image(folder: Path, size: Size, variant: str | None) -> Layout:
    variant = choose_variant(variant, ("Base", "Edit", "Edit-Plus"))
    parts = Parts(folder, size, f"QwenImage{variant.removeprefix('Base').replace('-', '')}Pipeline")
    parts.model(
        "transformer", "QwenImageTransformer2DModel", **_heads(size, 24), num_layers=pick(size, 2, 4, 60),
        joint_attention_dim=text.qwen_vl(parts, with_processor=variant != "Base"),
        axes_dims_rope=(4, 6, 6) if size == "tiny" else (16, 56, 56),
    )  # fmt: skip
    parts.video_vae("AutoencoderKLQwenImage")
    shifts = {"base_shift": 0.5, "max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02}
    parts.add("scheduler", FlowMatch(use_dynamic_shifting=True, **shifts))
    return parts.square()


def flux(folder: Path, size: Size, variant: str | None) -> Layout:
    variant = choose_variant(variant, ("1-dev", "1-schnell", "2-dev", "2-klein", "2-klein-base"))
    return (_flux1 if variant[0] == "1" else _flux2)(folder, size, variant[2:])


def _flux1(folder: Path, size: Size, variant: str) -> Layout:
    parts, dev = Parts(folder, size, "FluxPipeline"), variant == "dev"
    parts.model(
        "transformer", "FluxTransformer2DModel", **_heads(size, 24), num_layers=pick(size, 1, 2, 19),
        num_single_layers=pick(size, 2, 4, 38), guidance_embeds=dev, joint_attention_dim=text.t5(parts, "_2"),
        pooled_projection_dim=text.clip(parts, "", "CLIPTextModel"),
        axes_dims_rope=(4, 6, 6) if size == "tiny" else (16, 56, 56),
    )  # fmt: skip
    parts.image_vae(**_FLUX_VAE)
    parts.add("scheduler", FlowMatch(shift=3.0 if dev else 1.0, use_dynamic_shifting=dev))
    return parts.square()


def _flux2(folder: Path, size: Size, variant: str) -> Layout:
    if dev := variant == "dev":
        parts = Parts(folder, size, "Flux2Pipeline")
    else:
        parts = Parts(folder, size, "Flux2KleinPipeline", is_distilled=variant == "klein")
    width = text.mistral(parts) if dev else text.qwen3(parts, least_layers=28)  # three deep layers' states are read
    parts.model(
        "transformer", "Flux2Transformer2DModel", **_heads(size, 48 if dev else 24), guidance_embeds=dev,
        num_layers=pick(size, 1, 2, 8 if dev else 5), num_single_layers=pick(size, 2, 4, 48 if dev else 20),
        joint_attention_dim=3 * width, axes_dims_rope=(pick(size, 4, 32, 32),) * 4,
    )  # fmt: skip
    parts.image_vae("AutoencoderKLFlux2")
    parts.add("scheduler", FlowMatch(shift=3.0, use_dynamic_shifting=True))
    return parts.square()


def sd3(folder: Path, size: Size, variant: str | None) -> Layout:
    choose_variant(variant, ("Medium",))
    parts, clip = Parts(folder, size, "StableDiffusion3Pipeline"), "CLIPTextModelWithProjection"
    heads, head = pick(size, (2, 16), (6, 64), (24, 64))
    parts.model(
        "transformer", "SD3Transformer2DModel", num_attention_heads=heads, attention_head_dim=head,
        num_layers=pick(size, 2, 4, 24), caption_projection_dim=heads * head,
        pos_embed_max_size=pick(size, 32, 192, 192),
        pooled_projection_dim=text.clip(parts, "", clip) + text.clip(parts, "_2", clip, big=True),
        joint_attention_dim=text.t5(parts, "_3"),
    )  # fmt: skip
    parts.image_vae("AutoencoderKL", **_FLUX_VAE | {"scaling_factor": 1.5305, "shift_factor": 0.0609})
    parts.add("scheduler", FlowMatch(shift=3.0))
    return parts.square()
