"""The page at /, in Chromium."""

import base64
import re
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from harness import audio_file, image_file, pcm, until
from painting import photo, pixels, same_picture
from toy_mesh import chain

pytestmark = pytest.mark.slow
expect.set_options(timeout=120_000)
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
COUNT_SOUNDS = """
const start = AudioBufferSourceNode.prototype.start;
window.played = [];
AudioBufferSourceNode.prototype.start = function (at) {
  played.push({ at, seconds: this.buffer.duration, streaming: !!document.querySelector("[name=stop]:not([hidden])") });
  start.call(this, at);
};
"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory, question):
    (file := tmp_path_factory.mktemp("microphone") / "question.wav").write_bytes(
        audio_file(pcm(bytes(24000) + question))
    )
    microphone = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
    microphone.append(f"--use-file-for-fake-audio-capture={file}%noloop")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET + microphone)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    page, problems, addresses = browser.new_page(), [], []
    page.add_init_script(COUNT_SOUNDS)
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda line: "Policy" in line.text and problems.append(line.text))
    page.on("request", lambda request: addresses.append(request.url))
    yield page
    page.close()
    assert not problems and all(re.match(r"(blob:)?http://127\.0\.0\.1:|data:", one) for one in addresses)


def choose(page, tab, model):
    page.get_by_role("tab", name=tab).click()
    page.get_by_label("Model", exact=True).select_option(model)


def send(page, text, label="Message"):
    page.get_by_label(label, exact=True).fill(text)
    page.get_by_label(label, exact=True).press("Enter")


def test_it_asks_for_the_key_and_treats_output_as_text(page, showroom):
    page.goto(showroom.keyed.url)
    for key in ("wrong", " sesame "):
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Unlock").click()
        if key == "wrong":
            expect(page.get_by_text("That key is not the server's.")).to_be_visible()
    choose(page, "Chat", "mirror")
    expect(page.get_by_label("Speak")).to_be_hidden()
    markup = "<img src=x onerror=document.title=1><b>a</b>"
    send(page, markup)
    expect(page.locator(".assistant .words")).to_have_text(f"user:{markup}")
    assert page.title() == "Stagemesh" and not page.locator(".log img, .log b").count()
    expect(page.get_by_role("button", name="Send")).to_be_visible()

    page.get_by_label("Attach").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": b"not one"})
    send(page, "look")
    expect(page.locator("#chat .error")).to_contain_text("not a whole")
    expect(page.get_by_label("Message")).to_have_value("look")
    page.get_by_title("Remove").click()
    page.get_by_label("Attach").set_input_files(
        {"name": "a.png", "mimeType": "image/png", "buffer": image_file(photo())}
    )
    send(page, "look")
    expect(page.locator(".assistant .words").last).to_have_text(
        re.compile(r"^user:<img.* \| assistant:.* \| user:<64px>look$")
    )
    page.reload()
    expect(page.get_by_role("tab", name="Chat")).to_be_visible()


def test_a_question_by_microphone_is_answered_aloud(page, showroom, question):
    page.goto(showroom.url)
    choose(page, "Chat", "demo")
    page.get_by_role("button", name="Record").click()
    expect(page.get_by_role("button", name="Send recording")).to_be_visible()
    page.wait_for_timeout(len(question) / 48 + 2000)
    page.get_by_role("button", name="Send recording").click()
    expect(page.locator(".assistant .words")).to_contain_text(re.compile("Paris|France"))
    expect(page.locator("#timeline span")).to_have_text(["asr", "llm", "acoustic", "vocoder"])
    expect(page.locator("#graph [data-stage=llm]")).to_contain_text("1 replica")
    until(lambda: page.evaluate("played.length"))


@pytest.mark.parametrize("form", ["openai", "omni"])
def test_speech_plays_as_it_streams(page, showroom, form):
    page.goto((showroom.omni if form == "omni" else showroom).url)
    choose(page, "Chat", "talking")
    send(page, "hi")
    expect(page.locator(".assistant audio")).to_have_js_property("duration", 0.08)
    expect(page.locator(".assistant .words")).to_have_text(re.compile(r"^(w\d-\d+ ){8}$"))
    choose(page, "Speech", "demo")
    expect(page.get_by_label("Steps")).to_be_hidden()
    page.evaluate("played.length = 0")
    send(page, "Good morning. It is a fine day, and the boats are out.", "Prompt")
    expect(page.get_by_role("link", name="save")).to_be_visible()
    played = page.evaluate("played")
    assert len(played) > 1 and played[0]["streaming"]
    assert all(b["at"] >= a["at"] + a["seconds"] - 1e-6 for a, b in zip(played, played[1:], strict=False))  # noqa: RUF007
    until(
        lambda: (
            page.evaluate("document.querySelector('figure audio').duration")
            == pytest.approx(sum(one["seconds"] for one in played), abs=1e-3)
        )
    )


def test_images_and_video(page, showroom):
    page.goto(showroom.url)
    tabs = ["Chat", "Speech", "Images", "Video", "Sound", "Transcribe"]
    expect(page.get_by_role("tab")).to_have_text(tabs)
    choose(page, "Images", "z-image")
    expect(page.locator("#model option")).to_have_text(["z-image"])
    page.get_by_label("Width").fill("50")
    send(page, "a cup", "Prompt")
    expect(page.locator("#studio .error")).to_contain_text("multiple of 16")
    page.get_by_label("Width").fill("32")
    page.get_by_label("Seed").fill("4")
    send(page, "a cup", "Prompt")
    with page.expect_download() as saved:
        page.get_by_role("link", name="save").click()
    drawn = showroom.client.images.generate(model="z-image", prompt="a cup", size="32x64", extra_body={"seed": 4})
    assert same_picture(pixels(saved.value.path().read_bytes()), pixels(base64.b64decode(drawn.data[0].b64_json)))

    choose(page, "Video", "wan2.2")
    jobs = len(showroom.client.videos.list(limit=100).data)
    for label, value in {"Steps": "200", "Width": "256", "Height": "256", "Frames": "33"}.items():
        page.get_by_label(label).fill(value)
    send(page, "waves", "Prompt")
    until(lambda: page.evaluate("document.querySelector('progress')?.value > 0"))
    expect(page.locator("#graph [data-stage=denoise]")).to_contain_text("1 running")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Generate")).to_be_visible()
    assert len(showroom.client.videos.list(limit=100).data) == jobs
    for label, value in {"Steps": "2", "Width": "64", "Height": "64"}.items():
        page.get_by_label(label).fill(value)
    send(page, "waves", "Prompt")
    expect(page.locator("figure video")).to_have_js_property("videoWidth", 64)


def test_it_offers_only_what_is_served(page, cluster):
    cluster.broker()
    gateway = cluster.gateway()
    page.goto(gateway.url)
    expect(page.get_by_role("status")).to_contain_text("No model is ready")
    cluster.worker(chain(cluster), "words,upper,tone")
    expect(page.get_by_role("tab")).to_have_text(["Chat", "Speech"])
    expect(page.get_by_role("button", name="Record")).to_be_hidden()
    assert httpx.get(f"{gateway.url}/playground/__init__.py").status_code == 404
