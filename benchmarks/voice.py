"""The demo through HTTP, against its three models run by their own libraries in one process."""

import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers
from openai import OpenAI
from piper_tts import PiperVoice

from common import serve, show, timed
from stagemesh import targets
from stagemesh.bench import load
from stagemesh.bench.workload import Workload
from stagemesh.checkpoint import Checkpoint
from stagemesh.settings import Settings
from stagemesh_gateway.media import Decoder

QUESTIONS = [
    "Tell me a long story about a lighthouse.",
    "How do bees make honey? Explain every step.",
    "Why is the sky blue, and why are sunsets red?",
    "Describe the history of the bicycle in detail.",
    "What should I see on a week in Italy?",
]
TOKENS = 100


class Libraries:
    def __init__(self):
        stages = targets.resolve("demo").stages
        self.processor = transformers.AutoProcessor.from_pretrained(stages["asr"].model)
        self.whisper = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(stages["asr"].model, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(stages["llm"].model)
        self.llm = transformers.AutoModelForCausalLM.from_pretrained(stages["llm"].model, dtype=torch.float32)
        self.piper = PiperVoice.load(Checkpoint(stages["vocoder"].model).download())

    def hear(self, file):
        samples = Decoder(Settings()).audio(file.read_bytes(), "file", 16000).samples
        long = {"truncation": False, "return_attention_mask": True} if len(samples) > 30 * 16000 else {}
        features = self.processor(samples, sampling_rate=16000, return_tensors="pt", **long)
        ids = self.whisper.generate(**features, return_timestamps=bool(long))
        return self.processor.decode(ids[0], skip_special_tokens=True).strip()

    def answer(self, text):
        messages = [{"role": "user", "content": text}]
        inputs = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = self.llm.generate(**inputs, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)
        return self.tokenizer.decode(ids[0, -TOKENS:], skip_special_tokens=True)

    def speak(self, text, start=None):
        """Seconds to the first sentence and to the last, and the seconds of audio."""
        start, times, seconds = start or time.monotonic(), [], 0
        for chunk in self.piper.synthesize(text):
            times.append(time.monotonic() - start)
            seconds += len(chunk.audio_float_array) / chunk.sample_rate
        return times[0], times[-1], seconds

    def converse(self, file):
        start = time.monotonic()
        return self.speak(self.answer(self.hear(file)), start)


def medians(rows):
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def main():
    transformers.logging.set_verbosity_error()
    peer, rows = Libraries(), []
    with serve("demo") as url, tempfile.TemporaryDirectory() as folder:

        def record(name, text):
            speech = {"model": "demo", "voice": "alloy", "response_format": "wav", "extra_body": {"seed": 1}}
            Path(folder, name).write_bytes(
                OpenAI(base_url=url, api_key="none").audio.speech.create(input=text, **speech).content
            )
            return Path(folder, name)

        def ours(kind, streams=1, **work):
            samples = load.run(load.Server(url), Workload(kind, "demo", **work), streams, streams, warmup=0)
            assert not any(sample.error or sample.underruns for sample in samples)
            start = min(sample.start for sample in samples)
            first = (samples[0].first_audio or start) - start
            return first, max(sample.end for sample in samples) - start, sum(sample.audio_seconds for sample in samples)

        files = [record(f"{i}.wav", question) for i, question in enumerate(QUESTIONS)]
        peer.converse(files[0])
        # With its end token barred, as `min_new_tokens` does, the model gives the peer's very answer.
        fields = {"max_tokens": TOKENS, "temperature": 0, "logit_bias": {peer.tokenizer.eos_token_id: -100}}
        mine, theirs = (
            medians([ours("voice", audio=file, fields=fields) for file in files]),
            medians(map(peer.converse, files)),
        )
        rows.append(["spoken answer: first audio (peer: its first sentence)", mine[0], theirs[0]])
        rows.append(["spoken answer: first audio (peer: its whole answer)", mine[0], theirs[1]])
        rows.append(["spoken answer: last audio", mine[1], theirs[1]])

        stories = [peer.answer(question) for question in QUESTIONS[:3]]
        for name, texts in ("a sentence", QUESTIONS), ("a paragraph", stories):
            mine, theirs = medians([ours("speech", prompts=[text]) for text in texts]), medians(map(peer.speak, texts))
            rows.append([f"speech, {name}: first audio", mine[0], theirs[0]])
            rows.append([f"speech, {name}: for each second of audio", mine[1] / mine[2], theirs[1] / theirs[2]])
        for name, clips in ("3 s", files), ("90 s", [record("long.wav", " ".join(stories))] * 3):
            mine = statistics.median(ours("transcription", audio=clip)[1] for clip in clips)
            rows.append(
                [f"transcription, about {name}", mine, statistics.median(timed(peer.hear, clip) for clip in clips)]
            )
    show(["median seconds", "stagemesh", "libraries", "our lead"], [[*row, row[2] / row[1]] for row in rows])


if __name__ == "__main__":
    main()
