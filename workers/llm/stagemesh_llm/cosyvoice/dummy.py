"""A dummy Fun-CosyVoice3-0.5B. Its two ONNX encoders are one layer each, with the real ones' inputs and outputs."""

from pathlib import Path

import numpy as np
from transformers import Qwen2Config, Qwen2ForCausalLM

from stagemesh.dummy import (
    Layout,
    Rules,
    Shapes,
    Size,
    biased,
    choose_variant,
    normed,
    pick,
    recipes,
    under,
    write_json,
)
from stagemesh_llm.cosyvoice.talker import BASE
from stagemesh_llm.qwen import dummy

CODES, BANDS = 6561, 80
CONFIG = """\
sample_rate: 24000
qwen_pretrain_path: ''
chunk_size: 25
allowed_special: all
llm: !new:cosyvoice.llm.llm.CosyVoice3LM
  llm_input_size: {hidden}
  llm_output_size: {hidden}
  speech_token_size: 6561
  llm: !new:cosyvoice.llm.llm.Qwen2Encoder
    pretrain_path: !ref <qwen_pretrain_path>
  sampling: !name:cosyvoice.utils.common.ras_sampling {{top_p: 0.8, top_k: 25, win_size: 10, tau_r: 0.1}}
flow: !new:cosyvoice.flow.flow.CausalMaskedDiffWithDiT
  input_size: 80
  vocab_size: 6561
  input_frame_rate: 25
  pre_lookahead_layer: !new:cosyvoice.transformer.upsample_encoder.PreLookaheadLayer
    {{in_channels: 80, channels: {dim}, pre_lookahead_len: 3}}
  decoder: !new:cosyvoice.flow.flow_matching.CausalConditionalCFM
    in_channels: 240
    cfm_params: !new:omegaconf.DictConfig
      content:
        {{sigma_min: 1.0e-6, solver: euler, t_scheduler: cosine, training_cfg_rate: 0.2, inference_cfg_rate: 0.7}}
    estimator: !new:cosyvoice.flow.DiT.dit.DiT
      {{dim: {dim}, depth: {depth}, heads: {heads}, dim_head: {head}, ff_mult: 2, spk_dim: 80, static_chunk_size: 50}}
hift: !new:cosyvoice.hifigan.generator.CausalHiFTGenerator
  base_channels: {channels}
  sampling_rate: 24000
  nsf_alpha: 0.1
  nsf_sigma: 0.003
  nsf_voiced_threshold: 10
  upsample_rates: [8, 5, 3]
  upsample_kernel_sizes: [16, 11, 7]
  resblock_dilation_sizes: [[1, 3, 5], [1, 3, 5], [1, 3, 5]]
  source_resblock_kernel_sizes: [7, 7, 11]
  source_resblock_dilation_sizes: [[1, 3, 5], [1, 3, 5], [1, 3, 5]]
  lrelu_slope: 0.1
  audio_limit: 0.99
  f0_predictor: !new:cosyvoice.hifigan.f0_predictor.CausalConvRNNF0Predictor {{cond_channels: {channels}}}
get_tokenizer: !name:cosyvoice.tokenizer.tokenizer.get_qwen_tokenizer
  {{token_path: !ref <qwen_pretrain_path>, skip_special_tokens: true, version: cosyvoice3}}
feat_extractor: !name:matcha.utils.audio.mel_spectrogram
  {{n_fft: 1920, num_mels: 80, sampling_rate: 24000, hop_size: 480, win_size: 1920, fmin: 0, fmax: null, center: false}}
"""
ENCODERS = {
    "campplus.onnx": (
        """(float[1, n, 80] input) => (float[1, 192] output) {
            squares = Mul(input, input)
            spread = ReduceMean<axes = [1], keepdims = 0>(squares)
            output = MatMul(spread, weight)
        }""",
        (80, 192),
    ),
    "speech_tokenizer_v3.onnx": (
        """(float[1, 128, n] feats, int32[1] feats_length) => (int64[1, m] indices) {
            scores = Conv<strides = [4], pads = [0, 3]>(feats, weight)
            indices = ArgMax<axis = 1, keepdims = 0>(scores)
        }""",
        (CODES, 128, 4),
    ),
}
RULES: Rules = {
    "*embedding.weight": {"std": 1}, "*embed_tokens.weight": {"std": 1}, "*inv_freq": {"mean": 0.1},
    "llm_decoder.weight": {"gain": 4, "rows": CODES},  # so the ends are far too unlikely to be drawn
    "*original0": {"mean": 1, "std": 0.1}, "*alpha": {"mean": 1}, "*convs2*original0": {"mean": 0.3, "std": 0.03},
    "conv_post*original0": {"mean": 0.3, "std": 0.03}, "conv_post.bias": {"mean": -0.5},
    "*classifier.weight": {"gain": 150},
}  # fmt: skip


def _write_encoders(folder: Path) -> None:
    import onnx

    for file, (graph, shape) in ENCODERS.items():
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> encoder {graph}')
        weight = np.random.default_rng(0).standard_normal(shape, np.float32)
        weight -= weight.mean(tuple(range(1, len(shape))), keepdims=True)  # or loudness alone would choose the token
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
        onnx.save(model, folder / file)


def _flow(dim: int, depth: int, head: int) -> Shapes:
    dit = biased("time_embed.time_mlp.0", dim, 256) | biased("time_embed.time_mlp.2", dim, dim)
    dit |= biased("input_embed.proj", dim, 4 * BANDS) | {"rotary_embed.inv_freq": (head // 2,)}
    dit |= biased("norm_out.linear", 2 * dim, dim) | biased("proj_out", BANDS, dim)
    for conv in "conv1", "conv2":
        dit |= biased(f"input_embed.conv_pos_embed.{conv}.0", dim, dim // 16, 31)
    block = (
        biased("attn_norm.linear", 6 * dim, dim) | biased("ff.ff.0.0", 2 * dim, dim) | biased("ff.ff.2", dim, 2 * dim)
    )
    for name in "to_q", "to_k", "to_v", "to_out.0":
        block |= biased(f"attn.{name}", dim, dim)
    for i in range(depth):
        dit |= under(f"transformer_blocks.{i}", block)
    shapes = biased("pre_lookahead_layer.conv1", dim, BANDS, 4) | biased("pre_lookahead_layer.conv2", BANDS, dim, 3)
    shapes |= biased("spk_embed_affine_layer", BANDS, 192) | {"input_embedding.weight": (CODES, BANDS)}
    return shapes | under("decoder.estimator", dit)


def _resblock(prefix: str, dim: int, taps: int) -> Shapes:
    shapes: Shapes = {}
    for name in (f"{side}.{i}" for side in (1, 2) for i in range(3)):
        shapes |= normed(f"convs{name}", dim, dim, taps) | {f"activations{name}.alpha": (dim,)}
    return under(prefix, shapes)


def _hift(dim: int) -> Shapes:
    shapes = biased("m_source.l_linear", 1, 9) | biased("f0_predictor.classifier", 1, dim)
    shapes |= normed("conv_pre", dim, BANDS, 5) | normed("conv_post", 18, dim // 8, 7)
    for i in range(5):
        shapes |= normed(f"f0_predictor.condnet.{2 * i}", dim, *((dim, 3) if i else (BANDS, 4)))
    for i, (up, down, source) in enumerate([(16, 30, 7), (11, 6, 7), (7, 1, 11)]):
        dim //= 2
        shapes |= normed(f"ups.{i}", dim, 2 * dim, up) | biased(f"source_downs.{i}", dim, 18, down)
        shapes |= _resblock(f"source_resblocks.{i}", dim, source)
        for j, taps in enumerate((3, 7, 11)):
            shapes |= _resblock(f"resblocks.{3 * i + j}", dim, taps)
    return shapes


def cosyvoice3(folder: Path, size: Size, variant: str | None) -> Layout:
    choose_variant(variant, ["0.5B"])
    config: dummy.Json = dummy.decoder(size, (24, 896, 4864, 14, 2)) | {
        "architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "vocab_size": 151936, "tie_word_embeddings": True,
        "max_position_embeddings": 32768,
    }  # fmt: skip
    del config["head_dim"]
    dim, depth, head, channels = pick(size, (64, 2, 32, 32), (256, 6, 64, 128), (1024, 22, 64, 512))
    sizes = {"hidden": config["hidden_size"], "dim": dim, "depth": depth, "heads": dim // head, "head": head}
    (folder / "cosyvoice3.yaml").write_text(CONFIG.format(**sizes, channels=channels))
    write_json(folder / "config.json", {})
    write_json(folder / BASE / "config.json", config)
    dummy.write_tokenizer(folder / BASE, "<|endoftext|> <|im_start|> <|im_end|>", {})
    _write_encoders(folder)
    base = dummy.shapes_of(lambda: Qwen2ForCausalLM(Qwen2Config(**config)))
    llm = under("llm.model", base)
    llm |= dict.fromkeys(("llm_decoder.weight", "speech_embedding.weight"), (CODES + 200, config["hidden_size"]))
    del base["lm_head.weight"]
    parts = {"llm.pt": llm, "flow.pt": _flow(dim, depth, head), "hift.pt": _hift(channels)}
    layout = {file: recipes(one, "F32", RULES) for file, one in parts.items()}
    layout["llm.pt"]["llm.model.lm_head.weight"] = layout["llm.pt"]["llm.model.model.embed_tokens.weight"]  # tied
    return layout | {BASE: recipes(base, "BF16", {})}
