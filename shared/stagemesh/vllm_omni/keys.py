"""What each of vLLM-Omni's keys becomes. A flag is the same key with dashes. No I/O."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from stagemesh import targets
from stagemesh.errors import SetupError
from stagemesh.graph import StageSpec

Json = dict[str, Any]

REFUSED = {  # by the reason. A key here is taken only with a value that turns it off
    "pooling stages are not built": "default_pooling_params runner convert pooler_config",
    "prefill/decode transfer is not built": "kv_transfer_config omni_kv_config is_prefill_only is_decode_only",
    "HSDP is not built; use --usp": "use_hsdp hsdp_*",
    "VAE parallelism is not built; give `decode` more replicas": "vae_patch_parallel_size vae_parallel_mode",
    "only Ulysses parallelism is built; use --usp": "ring ring_degree allgather_degree ulysses_mode "
    "ulysses_a2a_permute text_encoder_tp_size",
    "stages find each other through NATS; use `stagemesh worker --stage` and --nats-url": "stage_id headless "
    "replica_id omni_master_* omni_replica_address omni_dp_size_local omni_heartbeat_timeout "
    "ray_address worker_backend",
    "each replica takes a job when it has a free slot": "omni_lb_policy batch_timeout request_batch_max_wait_ms "
    "active_stream_window strategy_config",
    "the checkpoint decides that": "task_type model_class_name diffusion_load_format diffusers_* custom_pipeline_args "
    "auxiliary_text_encoder",
    "use --set denoise.loras.NAME=FILE": "lora_path lora_backend lora_scale",
    "the step cache is --set denoise.step_cache=0.08": "cache_backend cache_config enable_cache_dit_summary",
    "use `stagemesh profile`": "profiler_config enable_*_profiler enable_orch_monitor",
    "upload voices to /v1/audio/voices": "custom_voice_dir",
    "a media URL never leads to a local file": "allowed_local_media_path",
    "logs go to standard error": "log_file",
    "/v1/realtime needs no mode": "session_mode duplex_session",
    "it is not built": "forced_aligner* diffusion_* fastvideo_* fa_deterministic force_cutlass_fp8 vae_fast_path dlo_* "
    "enable_distributed_layerwise_offload host_weight_runtime_* video_output_transport tts_max_instructions_length "
    "no_guardrails robot_openpi_idle_timeout silence_ban_frames *weight_load* shm_threshold_bytes",
}  # fmt: skip
_OFF: Json = {"worker_backend": "multi_process", "session_mode": "turn", "diffusion_load_format": "default"}

ALWAYS_ON = (
    "async_chunk",
    "step_execution",
    "vae_use_slicing",
    "enable_sleep_mode",
    "log_stats",
    "enable_auto_tool_choice",
)
# These steer vLLM's engine, or what takes its place there. A stage that is not on vLLM does the same job by itself.
SELF_TUNED = (
    "gpu_memory_utilization", "max_model_len", "max_num_batched_tokens", "async_scheduling", "compilation_config",
    "enable_prefix_caching", "enable_chunked_prefill", "moe_backend", "max_cudagraph_capture_size", "hf_overrides",
    "mm_processor_cache_gb", "enable_flashinfer_autotune", "distributed_executor_backend", "enforce_eager",
)  # fmt: skip
NEVER_NEEDED = ("model_runner", "init_timeout", "stage_init_timeout", "disable_log_stats")
_DTYPES = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"}
_ALL = ("encode", "denoise", "decode", "pipeline")
_DIFFUSION: dict[str, tuple[tuple[str, ...], str]] = {  # the classes of stage that take it, and their option
    "usp": (("denoise",), "context_parallel"),
    "ulysses_degree": (("denoise",), "context_parallel"),
    "cfg_parallel_size": (("denoise",), "guidance_parallel"),
    "max_num_seqs": (("denoise", "pipeline"), "slots"),
    "quantization": (("denoise", "pipeline"), "quantize"),
    "vae_use_tiling": (("encode", "decode", "pipeline"), "vae_tiling"),
    "enable_cpu_offload": (_ALL, "offload"),
    "enable_layerwise_offload": (_ALL, "offload"),
    "flow_shift": (("encode", "pipeline"), "defaults.flow_shift"),
    "boundary_ratio": (("encode", "pipeline"), "defaults.boundary_ratio"),
    "max_generated_image_size": (("encode", "pipeline"), "limits.max_pixels"),
    "default_sampling_params": (("encode", "pipeline"), "defaults"),
}
_OF_CHAT = {"chat_template": "chat_template", "tool_call_parser": "tool_parser"}
_COMMON = ("dtype", "devices", "trust_remote_code", "num_gpus", "subtalker_sampling_params", "num_replicas", "env")
KNOWN = (
    *_COMMON, *_OF_CHAT, *_DIFFUSION, *ALWAYS_ON, *SELF_TUNED, *NEVER_NEEDED,
    *(f"{k}_parallel_size" for k in ("tensor", "pipeline", "data")),
    *(key for keys in REFUSED.values() for key in keys.split() if "*" not in key),
)  # fmt: skip


def _is_off(key: str, value: Any) -> bool:
    if key.endswith("_id"):
        return False
    is_single = value == 1 and key.endswith(("size", "degree", "count", "ring"))
    return not value or is_single or value in ("none", _OFF.get(key))


def refusal(key: str) -> str | None:
    return next((why for why, keys in REFUSED.items() if any(fnmatchcase(key, one) for one in keys.split())), None)


class Translator:
    """Sets the options of the stages that are one stage to vLLM-Omni. `unused` gathers what nothing here needs."""

    def __init__(self, specs: dict[str, StageSpec], on_vllm: Callable[[StageSpec], bool], unused: set[str]) -> None:
        self._specs, self._name, self._on_vllm, self._unused = list(specs.values()), "/".join(specs), on_vllm, unused
        self._first = self._specs[0]
        self._is_engine = self._first.kind in ("llm.chat", "llm.thinker", "llm.whisper")
        self._is_talker = self._first.cls.endswith("talker")

    def _set(self, path: str, value: Any, classes: tuple[str, ...] | None = None) -> bool:
        chosen = [spec for spec in self._specs if classes is None or spec.cls in classes]
        for spec in chosen:
            targets.merge(spec.options, targets.nest(path.split("."), value))
        return bool(chosen)

    def apply(self, key: str, value: Any, name: str) -> bool:
        """False if the key is not for these stages. `name` is the key as the user wrote it."""
        if why := refusal(key):
            if not _is_off(key, value):
                raise SetupError(f"{name} is not supported: {why}")
        elif key in ALWAYS_ON or key in NEVER_NEEDED:
            self._unused |= {key} if key in NEVER_NEEDED or not value else set()
        elif key == "dtype":
            self._set("dtype", _DTYPES.get(str(value), value))
        elif key == "devices":
            self._devices(value)
        elif key == "trust_remote_code":  # a permission, which the other stages have no use for
            self._set(key, value, ("chat", "thinker"))
        elif not (self._diffusion(key, value) if self._first.worker == "diffusion" else self._decoder(key, value)):
            if key not in SELF_TUNED:
                return key in KNOWN and _is_off(key, value)
            self._unused.add(f"{key} (for {self._name})")
        return True

    def _devices(self, value: Any) -> None:
        """A diffusion model's other stages go on its first device."""
        listed = [one.strip() for one in map(str, value if isinstance(value, list) else str(value).split(","))]
        self._set("devices", listed)
        self._set("devices", listed[:1], ("encode", "decode"))

    def _diffusion(self, key: str, value: Any) -> bool:
        if key == "num_gpus":
            options = next((spec.options for spec in self._specs if spec.cls == "denoise"), {})
            if value != options.get("context_parallel", 1) * options.get("guidance_parallel", 1):
                raise SetupError("num_gpus must be the product of --usp and --cfg-parallel-size")
            return True
        if key == "default_sampling_params" and isinstance(value, dict):
            value = self._unseeded(value)
        return key in _DIFFUSION and self._set(_DIFFUSION[key][1], value, _DIFFUSION[key][0])

    def _unseeded(self, sampling: Json) -> Json:
        self._unused |= sampling.keys() & {"seed"}
        return {key: value for key, value in sampling.items() if key not in ("seed", "detokenize")}

    def _decoder(self, key: str, value: Any) -> bool:
        if key == "max_num_seqs":
            return self._set("slots", value)
        if key in _OF_CHAT:
            return self._set(_OF_CHAT[key], value, ("chat", "thinker"))
        if key.endswith("sampling_params"):
            return isinstance(value, dict) and self._sampling(key, self._unseeded(value))
        if self._is_engine and self._on_vllm(self._first):
            return key not in _DIFFUSION.keys() - {"quantization"} and self._set(f"vllm.{key}", value)
        if key == "max_num_batched_tokens" and (self._is_engine or self._is_talker):
            return self._set("native.prefill_tokens" if self._is_engine else "prefill_tokens", value)
        if key == "enforce_eager" and value:
            if self._is_engine or self._is_talker or self._first.cls == "qwen3-code2wav":
                self._set("native.graphs" if self._is_engine else "graphs", False)
            return True
        return False

    def _sampling(self, key: str, values: Json) -> bool:
        if key == "subtalker_sampling_params":
            values |= {} if values.pop("do_sample", True) else {"temperature": 0}
            return self._is_talker and self._set("defaults", {f"subtalker_{k}": v for k, v in values.items()})
        if self._is_talker and "max_tokens" in values:
            values["max_new_tokens"] = values.pop("max_tokens")
        # A codec samples nothing there either, though the files fill this in.
        return key == "default_sampling_params" and (self._first.worker == "codec" or self._set("defaults", values))
