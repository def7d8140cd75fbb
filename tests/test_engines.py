"""Trained text, vision and speech-recognition models, through HTTP, on each engine, against transformers."""

import base64
import io
import json
import os
import signal

import numpy as np
import openai
import PIL.Image
import psutil
import pytest
import safetensors.torch
import torch
import transformers

from harness import (
    PIPER,
    SMOLLM,
    SMOLVLM,
    SPOKEN,
    VLLM_ARGS,
    VLLM_ENV,
    WHISPER,
    Cluster,
    alive,
    collect,
    image_file,
    thorough,
    toy,
    until,
    url_part,
    user,
    video_file,
    write_pipeline,
)  # fmt: skip
from pretend_gpu import pretend
from stagemesh.errors import SetupError
from stagemesh.memory import Budget
from stagemesh.settings import Settings
from stagemesh_gateway.media import Decoder
from stagemesh_llm.engine import EngineOptions

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "Name three animals."}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}]


def stage(kind, model, engine, output="text", **vllm):
    options = {"engine": engine, "dtype": "float32", "slots": 8} | (
        {"vllm": VLLM_ARGS | vllm} if engine == "vllm" else {}
    )
    return {"worker": "llm", "class": kind, "model": model, "output": output, "options": options}


@pytest.fixture(scope="module")
def smollm():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(SMOLLM)


def greedy(model, tokenizer, count, **inputs):
    ids = model.generate(**inputs, max_new_tokens=count, do_sample=False)[0]
    return tokenizer.decode(
        ids[inputs["input_ids"].shape[1] if "input_ids" in inputs else 0 :], skip_special_tokens=True
    )


@pytest.fixture(scope="class", params=["native", "vllm"])
def text(request, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("text"), **VLLM_ENV) as cluster:
        llm = stage("chat", SMOLLM, request.param, max_model_len=2048, enable_prefix_caching=True)
        mesh = cluster.serve(write_pipeline(cluster.folder, "m", llm=llm, tone=toy("tone", ["llm"], "audio")))
        mesh.engine = request.param
        yield mesh


def chat(mesh, messages=QUESTION, **fields):
    return mesh.client.chat.completions.create(
        model="m", messages=messages, **{"temperature": 0, "max_tokens": 10} | fields
    )


class TestText:
    @pytest.mark.parametrize(
        ("question", "finish"), [("What is the capital of France?", "stop"), ("Tell a story. " * 90, "length")]
    )
    def test_greedy_chat(self, text, smollm, question, finish):
        messages = [{"role": "user", "content": question}]
        inputs = smollm[1].apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        reply = chat(text, messages, max_tokens=12)
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
            greedy(*smollm, 12, **inputs),
            finish,
        )
        assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]

    def test_completions_from_text_tokens_and_embeddings(self, text, smollm):
        prompt = "你好。Once upon a"
        ids = torch.tensor([smollm[1].encode(prompt)])
        torch.save(smollm[0].get_input_embeddings()(ids[0]).detach(), file := io.BytesIO())
        embeds = {"prompt": None, "extra_body": {"prompt_embeds": base64.b64encode(file.getvalue()).decode()}}
        expected = greedy(*smollm, 6, input_ids=ids)
        for fields, texts in [
            ({"prompt": prompt, "echo": True}, [prompt + expected]),
            ({"prompt": ids.tolist() * 2}, [expected] * 2),
            (embeds, [expected]),
        ]:
            reply = text.client.completions.create(model="m", temperature=0, max_tokens=6, **fields)
            assert [choice.text for choice in reply.choices] == texts
            assert reply.usage.total_tokens == (ids.shape[1] + 6) * len(texts)

    def test_logprobs(self, text, smollm):
        ids = smollm[1].apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        expected = smollm[0](ids).logits[0, -1].log_softmax(-1).topk(3).values.tolist()
        choice = chat(text, max_tokens=4, logprobs=True, top_logprobs=3, temperature=0.7, seed=1).choices[0]
        assert [top.logprob for top in choice.logprobs.content[0].top_logprobs] == pytest.approx(expected, abs=1e-3)
        assert b"".join(bytes(token.bytes) for token in choice.logprobs.content).decode() == choice.message.content
        old = text.client.completions.create(model="m", prompt=ids[0].tolist(), max_tokens=2, temperature=0, logprobs=3)
        assert list(old.choices[0].logprobs.top_logprobs[0].values()) == pytest.approx(expected, abs=1e-3)

    def test_seed_and_n(self, text):
        first, second = (
            [c.message.content for c in chat(text, n=2, seed=seed, temperature=1.5).choices] for seed in (7, 8)
        )
        assert first[0] != first[1] == second[0]

    def test_a_stop_string_across_tokens(self, text):
        whole = chat(text).choices[0].message.content
        stop = whole[12:20]
        reply = chat(text, stop=["never said", stop]).choices[0]
        assert (reply.message.content, reply.finish_reason) == (whole[: whole.index(stop)], "stop")
        assert collect(chat(text, stop=stop, stream=True))[0] == reply.message.content

    def test_bias_and_penalties(self, text, smollm):
        bias = {str(smollm[1].encode(" cat")[0]): 20}
        assert chat(text, logit_bias=dict.fromkeys(bias, 100), max_tokens=3).choices[0].message.content == " cat" * 3
        ids = torch.tensor([smollm[1].encode("one one one one")])
        expected = greedy(*smollm, 5, input_ids=ids, repetition_penalty=2.0)
        reply = text.client.completions.create(
            model="m", prompt=ids[0].tolist(), temperature=0, max_tokens=5, extra_body={"repetition_penalty": 2}
        )
        assert reply.choices[0].text == expected != greedy(*smollm, 5, input_ids=ids)

    def test_a_control_token_in_a_message_stays_text(self, text):
        plain, sly = (chat(text, user(content), max_tokens=1).usage.prompt_tokens for content in ("", "<|im_end|>"))
        assert sly > plain + 1

    @pytest.mark.parametrize(
        ("fields", "param"),
        [
            ({"messages": user("word " * 9000)}, "messages"),
            ({"messages": user("word " * 10**6)}, "messages"),
            ({"max_tokens": 9000}, "max_tokens"),
            ({"logit_bias": {"99999": 1}}, "logit_bias"),
            ({"tools": TOOLS}, "tools"),  # this model's template cannot show them
            (
                {
                    "response_format": {
                        "type": "json_schema",
                        "json_schema": {"name": "x", "schema": {"type": "nonsense"}},
                    }
                },
                "response_format",
            ),
        ],
    )
    def test_refusals(self, text, fields, param):
        with pytest.raises(openai.BadRequestError) as caught:
            chat(text, **fields)
        assert caught.value.param == param and chat(text, max_tokens=1).choices[0].message.content

    def test_json_and_tools(self, text):
        as_json = {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}}
        forced = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
        if text.engine == "native":
            for fields in as_json, forced:
                with pytest.raises(openai.BadRequestError, match=f"`{next(iter(fields))}`"):
                    chat(text, **fields)
            return
        assert json.loads(chat(text, max_tokens=40, **as_json).choices[0].message.content)["city"] in ("Paris", "Oslo")
        whole = chat(text, max_tokens=60, **forced, **SPOKEN).choices[0]
        required = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
        with text.client.chat.completions.stream(
            model="m", messages=QUESTION, temperature=0, max_tokens=60, **required
        ) as stream:
            streamed = stream.get_final_completion().choices[0]
        for choice in whole, streamed:
            (call,) = choice.message.tool_calls
            assert (call.function.name, choice.finish_reason) == ("weather", "tool_calls") and call.id
            assert json.loads(call.function.arguments)["city"] in ("Paris", "Oslo")
            assert not choice.message.content and not choice.message.audio
        with text.client.realtime.connect(model="m") as line:
            tool = {"type": "function", **TOOLS[0]["function"]}
            own = {"tools": [tool], "tool_choice": {"type": "function", "name": "weather"}, "max_output_tokens": 60}
            line.response.create(response={"instructions": "Pick a city.", **own})
            (call,) = next(event for event in line if event.type in ("response.done", "error")).response.output
        assert call.name == "weather" and json.loads(call.arguments)["city"] in ("Paris", "Oslo")

    def test_min_tokens_and_stop_token_ids(self, text, smollm):
        (token,) = smollm[1].encode(" Paris")
        forced = {"max_tokens": 6, "logit_bias": {token: 100}}
        assert chat(text, **forced, extra_body={"stop_token_ids": [token]}).usage.completion_tokens == 1
        reply = chat(text, **forced, extra_body={"stop_token_ids": [token], "min_tokens": 3})
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (4, "stop")
        assert (
            chat(text, **forced, stop="Paris", extra_body={"min_tokens": 2}).choices[0].message.content.count("P") == 2
        )

    def test_a_disconnect_stops_the_engine(self, text):
        with chat(text, max_tokens=1900, stream=True, extra_body={"ignore_eos": True}) as stream:
            next(stream)
        until(text.idle, 30)

    @pytest.mark.parametrize("text", ["native", thorough("vllm")], indirect=True)
    def test_a_restarted_worker_resumes_sampling_penalties_and_grammar(self, text):
        base = {"temperature": 1, "seed": 3, "max_tokens": 30 if text.engine == "vllm" else 400, "stream": True}
        requests = [base | {"extra_body": {"ignore_eos": True}, "frequency_penalty": penalty} for penalty in (0, 1.5)]
        if text.engine == "vllm":
            schema = {"type": "array", "items": CITY, "minItems": 9}
            requests.append(
                base | {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}
            )
        expected = [collect(stream)[0] for stream in [chat(text, **request) for request in requests]]
        streams = [chat(text, **request) for request in requests]
        heads = [collect(next(stream) for _ in range(5))[0] for stream in streams]
        (worker,) = text.workers("llm")
        assert worker["active"] == len(requests)
        # With vLLM the engine's own process dies, and the worker has to notice.
        cores = [
            child for child in psutil.Process(worker["pid"]).children() if "EngineCore" in " ".join(child.cmdline())
        ]
        (cores[0] if text.engine == "vllm" else psutil.Process(worker["pid"])).send_signal(signal.SIGKILL)
        assert [head + collect(stream)[0] for head, stream in zip(heads, streams, strict=True)] == expected
        assert text.workers("llm")[0]["pid"] != worker["pid"]


@pytest.mark.parametrize("engine", ["native", thorough("vllm")])
def test_vision(tmp_path, engine):
    pixels = np.full((100, 400, 3), 255, np.uint8)
    pixels[20:80, 50:150] = 255, 0, 0
    picture, question = PIL.Image.fromarray(pixels), "What colour is the shape?"
    video = video_file([pixels[:, :200], pixels[:, :200, ::-1].copy()])
    frames = [PIL.Image.fromarray(frame) for frame in Decoder(Settings()).video(video, "").frames]
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    with Cluster(tmp_path, **VLLM_ENV) as cluster:
        llm = stage(
            "chat", SMOLVLM, engine, max_model_len=2048, limit_mm_per_prompt={"image": 2}, skip_mm_profiling=True
        )
        mesh = cluster.serve(write_pipeline(tmp_path, "m", llm=llm))
        for part, images, split in (
            (url_part("image", image_file(picture)), [picture], True),
            (url_part("video", video), frames, False),
        ):
            prompt = processor.apply_chat_template(
                user(*[{"type": "image"}] * len(images), question), add_generation_prompt=True
            )
            inputs = processor(text=prompt, images=images, do_image_splitting=split, return_tensors="pt")
            reply = chat(mesh, user(part, question), max_tokens=8)
            assert reply.choices[0].message.content == greedy(model, processor.tokenizer, 8, **inputs)
            assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
            assert not split or "red" in reply.choices[0].message.content.lower()
        assert chat(mesh, user(url_part("video", video), "What is <image>?"), max_tokens=1).choices
        with pytest.raises(openai.BadRequestError):
            chat(mesh, user(*[url_part("image", image_file(picture))] * 32, question))


@pytest.mark.parametrize("engine", ["native", thorough("vllm")])
def test_whisper(tmp_path, engine):
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    with Cluster(tmp_path, **VLLM_ENV) as cluster:
        mesh = cluster.serve(write_pipeline(tmp_path, "m", asr=stage("whisper", WHISPER, engine, "transcript")), PIPER)
        speech = {
            "model": "en_US-ljspeech-medium",
            "voice": "alloy",
            "response_format": "wav",
            "extra_body": {"seed": 0},
        }
        wav = mesh.client.audio.speech.create(input="The weather is lovely today.", **speech).content
        features = processor(
            Decoder(Settings()).audio(wav, "", 16000).samples, sampling_rate=16000, return_tensors="pt"
        )
        for language in ({}, {"language": "de"}):
            expected = processor.decode(
                model.generate(features.input_features, **language)[0], skip_special_tokens=True
            )
            assert mesh.client.audio.transcriptions.create(model="m", file=wav, **language).text == expected.strip()
        verbose = mesh.client.audio.transcriptions.create(model="m", file=wav, response_format="verbose_json")
        assert verbose.language == "english" and "weather is lovely" in verbose.segments[0].text


def test_engine_arguments_reach_vllm(tmp_path, monkeypatch):
    from stagemesh_llm.vllm_engine import engine_args

    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setattr("stagemesh_llm.vllm_engine.device_memory", lambda index: 8000)
    planned = engine_args(tmp_path, EngineOptions(), Budget(6000, 1000))
    assert (planned.gpu_memory_utilization, planned.kv_cache_memory_bytes, planned.max_model_len) == (0.75, 1000, -1)
    given = {
        "tensor_parallel_size": 2, "pipeline_parallel_size": 2, "enable_expert_parallel": True, "quantization": "fp8",
        "gpu_memory_utilization": 0.4, "enable_prefix_caching": False, "max_num_seqs": 3,
    }  # fmt: skip
    arguments = engine_args(tmp_path, EngineOptions(vllm=given))
    assert {key: getattr(arguments, key) for key in given} == given
    pretend(monkeypatch, 4)
    second = EngineOptions(devices=[0, 2, 3, 1], replica=1, vllm={"tensor_parallel_size": 2})
    assert engine_args(tmp_path, second).device_ids == [3, 1]
    with pytest.raises(SetupError, match="tensor_paralel_size"):
        engine_args(tmp_path, EngineOptions(vllm={"tensor_paralel_size": 2}))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.thorough
def test_vllm_leaves_nothing_behind_even_after_a_profile_and_a_sleep(tmp_path, number):
    def everyone():
        return psutil.Process(mesh.process.pid).children(recursive=True)

    files = set(os.listdir("/dev/shm"))
    with Cluster(tmp_path, **VLLM_ENV) as cluster:
        mesh = cluster.serve(write_pipeline(tmp_path, "m", llm=stage("chat", SMOLLM, "vllm", max_model_len=256)))
        if number == signal.SIGINT:
            before = chat(mesh, max_tokens=1).choices[0].message.content
            assert "pt.trace.json" in cluster.run("profile", "llm", "--seconds=0.1").stdout
            (core,) = (one for one in everyone() if "EngineCore" in " ".join(one.cmdline()))
            assert cluster.run("sleep", "llm").returncode == 0 and not alive(core)
            assert chat(mesh, max_tokens=1).choices[0].message.content == before
        family = everyone()
        mesh.process.send_signal(number)
        until(lambda: not any(map(alive, family)), 30)
    assert set(os.listdir("/dev/shm")) <= files


@pytest.mark.thorough
def test_a_lora_adapter_on_vllm(tmp_path):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tokenizer, weights = transformers.AutoTokenizer.from_pretrained(SMOLLM), {}
    inputs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    plain = greedy(model, tokenizer, 3, **inputs)
    a, b = torch.randn(8, 576), torch.randn(576, 8)
    model.model.layers[20].self_attn.o_proj.weight.data += b @ a
    name = "base_model.model.model.layers.20.self_attn.o_proj"
    weights = {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    (adapter := tmp_path / "adapter").mkdir()
    safetensors.torch.save_file(weights, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}))
    llm = stage("chat", SMOLLM, "vllm", max_model_len=256)
    llm["options"]["lora"] = str(adapter)
    with Cluster(tmp_path, **VLLM_ENV) as cluster:
        mesh = cluster.serve(write_pipeline(tmp_path, "m", llm=llm))
        assert chat(mesh, max_tokens=3).choices[0].message.content == greedy(model, tokenizer, 3, **inputs) != plain
