"""The `demo` preset on trained weights, as a user meets it."""

import base64
import re
import wave
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher
from io import BytesIO

import numpy as np
import openai
import pytest

from harness import SPOKEN, Cluster, audio_file, audio_part, collect, pcm, until, url_part, user

pytestmark = pytest.mark.slow

STORY = user("Tell me a long story about a lighthouse.")
LONG_TEXT = (
    "The harbour was quiet before dawn. A single boat moved across the water, and its engine woke the birds. "
    "Maria stood on the deck with a cup of coffee, watching the hills turn from grey to green. "
    "She had promised her brother that she would return before winter. The letter in her pocket was already old, "
    "but she read it again every morning. Nobody in the village knew why she had left, and she would not explain. "
    "When the bell of the church began to ring, she picked up her bag and walked slowly toward the bridge. "
    "The baker was opening his shop, and the smell of bread filled the narrow street. He looked at her a long time. "
    "Then he smiled, and asked whether she still liked apples. It was the first question that she was glad to answer."
)


def likeness(said, heard):
    return SequenceMatcher(
        None, *(re.findall("[a-z]+", text.lower()) for text in (said, heard)), autojunk=False
    ).ratio()


def say(mesh, text, kind="wav", seed=1, **fields):
    return mesh.client.audio.speech.create(
        model="demo", voice="alloy", input=text, response_format=kind, extra_body={"seed": seed}, **fields
    ).content


def hear(mesh, data, **fields):
    return mesh.client.audio.transcriptions.create(model="demo", file=data, **fields)


def same_sound(one, other):
    """Equal but for the rounding of a sample to 16 bits."""
    return len(one) == len(other) > 0 and np.abs(pcm(one) - pcm(other)).max() <= 1


@pytest.fixture(scope="class")
def demo(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("demo")) as cluster:
        yield cluster.serve("demo")


class TestDemo:
    def test_a_spoken_question_gets_a_spoken_answer_and_a_second_turn(self, demo):
        messages = user(audio_part(say(demo, "What is the capital of France?")))
        request = {
            "model": "demo",
            "seed": 0,
            "modalities": ["text", "audio"],
            "audio": {"voice": "nova", "format": "wav"},
        }
        audio = demo.client.chat.completions.create(messages=messages, **request).choices[0].message.audio
        assert "Paris" in audio.transcript
        assert likeness(audio.transcript, hear(demo, base64.b64decode(audio.data)).text) > 0.9

        follow_up = url_part("audio", say(demo, "And what is the capital of Italy?", "mp3"))
        messages += [{"role": "assistant", "audio": {"id": audio.id}}, *user(follow_up)]
        assert (
            "Rome"
            in demo.client.chat.completions.create(messages=messages, **request).choices[0].message.audio.transcript
        )

    def test_audio_begins_before_the_last_token_and_equals_the_whole_reply(self, demo):
        request, seen = {"model": "demo", "messages": STORY, "seed": 1, "max_tokens": 150, **SPOKEN}, []
        stream = demo.client.chat.completions.create(**request, stream=True)
        text, sound = collect(stream, lambda text, sound: sound and seen.append(text))
        assert len(seen[0]) < len(text)
        whole = demo.client.chat.completions.create(**request).choices[0].message.audio
        assert whole.transcript == text and same_sound(base64.b64decode(whole.data), sound)

    def test_speech_is_seeded_and_the_same_among_others(self, demo):
        texts = [LONG_TEXT[: 20 + 4 * i] for i in range(32)]
        with ThreadPoolExecutor(32) as pool:
            crowded = list(pool.map(lambda text: say(demo, text, "pcm"), texts))
        assert all(same_sound(crowded[i], say(demo, texts[i], "pcm", stream_format="audio")) for i in range(0, 32, 3))
        assert not same_sound(crowded[0], say(demo, texts[0], "pcm", seed=2))

    def test_speed_keeps_the_words(self, demo):
        text = "Please close the window before you leave."
        assert all(likeness(text, hear(demo, say(demo, text, speed=speed)).text) > 0.8 for speed in (0.7, 1.3))

    @pytest.mark.parametrize(
        "text", ["9" * 400, "a\0b [[ c", "你好。 Привет 😀"], ids=["digits", "controls", "foreign"]
    )
    def test_odd_text_is_spoken(self, demo, text):
        assert np.abs(pcm(say(demo, text, "pcm"))).max() > 1000

    def test_nothing_to_say_is_refused(self, demo):
        with pytest.raises(openai.BadRequestError, match="nothing that can be spoken"):
            say(demo, "...", "mp3")

    @pytest.mark.parametrize(
        ("container", "codec"),
        [
            ("webm", "libopus"),
            ("ipod", "aac"),
            ("ogg", "libopus"),
            ("mp3", "libmp3lame"),
            ("flac", "flac"),
            ("wav", "pcm_f32le"),
        ],
    )
    def test_any_recording_gives_one_transcript(self, demo, container, codec):
        text = "The quick brown fox jumps over the lazy dog."
        data = audio_file(pcm(say(demo, text, "pcm")), container, codec, out_rate=48000, layout="stereo")
        assert likeness(text, hear(demo, data).text) == 1

    def test_a_long_recording_in_each_form(self, demo):
        data = say(demo, LONG_TEXT)
        with wave.open(BytesIO(data)) as file:
            seconds = file.getnframes() / file.getframerate()
        plain = hear(demo, data, include=["logprobs"])
        assert seconds > 40 and likeness(LONG_TEXT, plain.text) > 0.95
        assert "".join(token.token for token in plain.logprobs).strip() == plain.text
        *deltas, done = hear(demo, data, stream=True)
        assert len(deltas) > 1 and "".join(delta.delta for delta in deltas) == done.text == plain.text

        verbose = hear(demo, data, response_format="verbose_json", timestamp_granularities=["segment"])
        times = [time for segment in verbose.segments for time in (segment.start, segment.end)]
        assert likeness(LONG_TEXT, verbose.text) > 0.95 and verbose.duration == pytest.approx(seconds, abs=0.01)
        assert times == sorted(times) and seconds - 1.5 < times[-1] <= seconds + 0.01 and len(times) > 10
        assert re.match(r"1\n00:00:00,000 --> 00:00:\d\d,\d{3}\nThe ", hear(demo, data, response_format="srt"))
        assert hear(demo, data, response_format="vtt").startswith("WEBVTT\n\n00:00:00.000 --> ")

    def test_a_prompt_guides_the_spelling(self, demo):
        data = say(demo, "The colour of the harbour was grey.")
        hints = "Neighbours favour the colour grey in the harbour.", "Neighbors favor the color gray in the harbor."
        british, american = (hear(demo, data, prompt=hint, response_format="text") for hint in hints)
        assert "colour" in british and "color" in american

    def test_silence_and_garbage(self, demo):
        assert hear(demo, audio_file(np.zeros(24000 * 70))).text == ""
        for data, fields, param in [
            (b"garbage" * 100, {}, "file"),
            (audio_file(np.zeros(99)), {"language": "xx"}, "language"),
            (
                b"",
                {"response_format": "verbose_json", "timestamp_granularities": ["word"]},
                "timestamp_granularities[0]",
            ),
        ]:
            with pytest.raises(openai.BadRequestError) as caught:
                hear(demo, data, **fields)
            assert caught.value.param == param

    def test_a_24_mb_upload(self, demo):
        samples = np.concatenate([np.zeros(12 * 2**20 - 10**5), pcm(say(demo, "Good morning.", "pcm"))])
        assert likeness("good morning", hear(demo, audio_file(samples)).text) == 1


@pytest.mark.thorough
def test_more_replicas_and_their_deaths_change_nothing(cluster, elsewhere):
    stages = ["asr", "llm", "acoustic", "vocoder"]
    cluster.broker()
    gateways = [cluster.gateway()]

    def start(names, prefix=()):
        for name in names:
            cluster.worker("demo", name, prefix=prefix)

    def ask(gateway, seed, during=lambda *_: None, max_tokens=40):
        request = {"model": "demo", "messages": user(audio_part(question)), "seed": seed, "max_tokens": max_tokens}
        return collect(
            gateway.client.chat.completions.create(**request, temperature=0.8, stream=True, **SPOKEN), during
        )

    def same(one, other):
        return one[0] == other[0] and same_sound(one[1], other[1])

    start(stages)
    until(gateways[0].answers, 300)
    question = say(gateways[0], "Hello there, my good friend. Please tell me a very long story about a lighthouse.")
    assert len(question) / 48000 * 16000 * 4 > 256 << 10  # so it travels by handle
    expected = [ask(gateways[0], seed) for seed in range(6)]
    long_answer = ask(gateways[0], 0, max_tokens=200)

    gateways.append(cluster.gateway(prefix=elsewhere))
    start(stages[::2], elsewhere)
    start(stages[1::2])
    until(lambda: len(gateways[1].workers()) == 8, 300)
    with ThreadPoolExecutor(6) as pool:
        assert all(map(same, pool.map(lambda seed: ask(gateways[seed % 2], seed), range(6)), expected))

    victims = ["vocoder", "acoustic", "llm"]

    def kill(_, sound):
        if victims and len(sound) > 48000 * 3 * (4 - len(victims)) - 48000 * 2:
            gateways[0].signal_active(victims.pop())

    assert same(ask(gateways[1], 0, kill, max_tokens=200), long_answer)
    assert not victims and len(gateways[0].workers()) == 5
