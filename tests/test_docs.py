"""The docs' snippets run, their commands and links exist, and a typo gets one line."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
import typer

from harness import ROOT, UV, audio_file, pcm, toy, until, write_pipeline
from stagemesh.cli import app

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = ROOT / "examples/model"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.slow
def test_the_python_snippets_run(showroom, cluster, dummy):
    """Random weights stand in for the models that cannot be had here."""
    cloning = showroom.cluster.painter(showroom, dummy("qwen3-tts", "Base"))
    script = "\n".join(one for page in PAGES if page.stem != "adding-a-model" for one in blocks(page, "python"))
    for old, new in {
        "8091": str(showroom.port),
        'Omni(model="Tongyi-MAI/Z-Image-Turbo': f'Omni(model="{dummy("z-image")}',
        "Tongyi-MAI/Z-Image-Turbo": "z-image",
        "Wan-AI/Wan2.2-TI2V-5B-Diffusers": "wan2.2",
        "Qwen/Qwen3-TTS-12Hz-1.7B-Base": "Base",
        "512x512": "64x64",
    }.items():
        script = script.replace(old, new)
    (cluster.folder / "snippets.py").write_text(script)
    try:
        assert not cluster.spawn([sys.executable, "snippets.py"]).wait()
    finally:
        cloning.kill()
        cloning.wait()
        until(lambda: not showroom.cluster.run("retire", "Base").returncode)
    made = {file.name for file in cluster.folder.glob("*.*") if file.stat().st_size > 1000}
    assert made >= {"answer.wav", "answer.mp3", "coffee.png", "wave.mp4", "speech.pcm"}


@pytest.mark.slow
def test_the_example_model_is_short_and_works(cluster, question, showroom):
    code, source = (EXAMPLE / "stagemesh_wav2vec.py").read_text(), shutil.copytree(EXAMPLE, cluster.folder / "model")
    assert blocks(ROOT / "docs/adding-a-model.md", "python") == [code]
    assert len((code + (EXAMPLE / "pyproject.toml").read_text()).splitlines()) < 50
    site = cluster.folder / "site"
    subprocess.run([UV, "pip", "install", "-q", "-p", sys.executable, "--target", site, source], check=True)
    (cluster.folder / "a.wav").write_bytes(audio_file(pcm(question)))
    result = cluster.run("generate", "facebook/wav2vec2-base-960h", "-i", "a.wav", PYTHONPATH=site)
    assert "capital of france" in result.stdout, result.stderr


def test_every_command_and_flag_exists():
    commands, text = typer.main.get_command(app).commands, "".join(one for page in PAGES for one in blocks(page, "sh"))
    lines = re.findall(r"(?<![\w/])stagemesh ([^#&>\n]+)", text.replace("\\\n", ""))
    for name, *words in map(shlex.split, lines):
        flags = {flag for param in commands[name].params for flag in param.opts + param.secondary_opts}
        assert {word for word in words if word.startswith("-")} <= flags, (name, words)
    assert len(lines) > 30


def test_every_link_and_path_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]
            assert not anchor or anchor in anchors, (page.name, path, anchor)
    for path in re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/request-path.md").read_text()):
        own = (
            path.replace("gateway/", "gateway/stagemesh_gateway/") if "gateway/" in path else f"shared/stagemesh/{path}"
        )
        assert (ROOT / own).exists()


def test_help_imports_nothing_heavy():
    """This is what keeps it quick."""
    imported = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "stagemesh", "--help"], capture_output=True, text=True
    )
    assert "generate" in imported.stdout and not re.search(
        r"\| +(pydantic|msgspec|numpy|asyncio|yaml)$", imported.stderr, re.M
    )


@pytest.mark.slow
def test_a_typo_gets_one_line_that_says_what_to_write(cluster):
    write_pipeline(cluster.folder, "m", words=toy("words", output="text"))
    write_pipeline(cluster.folder, "key", words=toy("words") | {"ouput": "text"})
    write_pipeline(cluster.folder, "edge", words=toy("words"), upper=toy("upper", ["word"], "text"))
    write_pipeline(cluster.folder, "kind", words=toy("wrods", output="text"))
    (cluster.folder / "broken.yaml").write_text("name: a\nstages: [\n")
    for command, env, advice in [
        ("serve dmeo", {}, "Did you mean `demo`"),
        ("serve Z-Image-Turbo", {}, "Did you mean `Tongyi-MAI/Z-Image-Turbo`"),
        ("serve Tongyi-MAI/Z-Imag-Turbo", {"HF_HUB_OFFLINE": 1}, "Did you mean `Tongyi-MAI/Z-Image-Turbo`"),
        ("serve key.yaml", {}, "Did you mean `output`"),
        ("serve edge.yaml", {}, "use one of: input, words"),
        ("serve broken.yaml", {}, "line 3"),
        ("serve m.yaml --replicas wrds=2", {}, "use one of: m/words"),
        ("serve m.yaml --prot 1", {}, "Did you mean `--port`"),
        ("serve m.yaml", {"STAGEMESH_APIKEY": "a"}, "Did you mean STAGEMESH_API_KEY"),
        ("worker m.yaml --stage wrds", {}, "use one of: m/words"),
        ("generate kind.yaml hi", {}, "Did you mean `toy.words`"),
        ("generate m.yaml hi --set words.dealy=1", {}, "Did you mean `delay`"),
        ("generate m.yaml hi -p max_token=1", {}, "Did you mean `max_tokens`"),
    ]:
        result = cluster.run(*command.split(), **env)
        assert advice in result.stderr and result.stderr.count("\n") == result.returncode == 1, result.stderr
