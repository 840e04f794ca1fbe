"""The examples of the manual, run in the order of their page, in one folder.

The files that a page names without making them come from `prepare` in `pages/<page>.py`.
"""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MEASURED = r"-?\d(?:[\d,.]*\d)?(?:e[-+]?\d+)?"


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def pages_with(language):
    pages = [page for page in PAGES if examples(page, language)]
    return pytest.mark.parametrize("page", pages, ids=name_of)


def pattern(shown):
    """`...` stands for any text. Long numbers vary with the processor, so any number will do."""
    parts = re.split(rf"(\.\.\.|(?<![\w-]){MEASURED}(?![\w-])|\s+)", shown.strip())
    for part in filter(None, parts):
        if part == "...":
            yield ".*?"
        elif part.isspace():
            yield r"\s*"
        else:
            yield MEASURED if re.fullmatch(MEASURED, part) and len(part) > 2 else re.escape(part)


def shows(output, shown):
    """Whether the lines shown come in this order. Others may lie between them."""
    lines = ("".join(pattern(line)) for line in shown.splitlines())
    return re.search(".*?".join(lines), output, re.S) is not None


def download(arguments):
    pytest.importorskip("huggingface_hub")
    done = subprocess.run([Path(sys.executable).with_name("hf"), *arguments], capture_output=True)
    if done.returncode:
        pytest.skip(f"cannot download {arguments[1]}")


@pytest.fixture
def folder(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if (script := Path(__file__).with_name("pages") / f"{page.stem.lower()}.py").exists():
        runpy.run_path(script)["prepare"](request)


@pages_with("python")
def test_python_examples_run(page, folder):
    names = {"__name__": "example"}
    for code in examples(page, "python"):
        for extra in ("torch", "transformers"):
            if re.search(rf"^(import|from) {extra}", code, re.M):
                pytest.importorskip(extra)
        exec(compile(code, page.name, "exec"), names)
    assert len(names) > 2


@pages_with("console")
def test_console_examples_print_what_is_shown(page, folder, cli):
    for entry in re.split(r"^\$ ", "".join(examples(page, "console")), flags=re.M)[1:]:
        command, _, shown = entry.replace("\\\n", "").partition("\n")
        program, *arguments = shlex.split(command, comments=True)
        if program == "hf":
            download(arguments)
            continue
        assert program == "netident"
        run = cli(*arguments)
        assert run.code != 2 or shown.strip(), f"{command}\n{run.err}"
        assert shows(run.out + run.err, shown), f"{command}\n{run.out}{run.err}"


@pytest.mark.parametrize(
    ("shown", "matches"),
    [
        ("EQUIVALENT to 3e-07 ...\nlayers 2", True),
        ("DIFFERENT to 3e-07", False),
        ("layers 3", False),
        ("layers 2\nEQUIVALENT", False),
    ],
)
def test_output_is_matched_by_its_words_and_short_numbers(shown, matches):
    assert shows("EQUIVALENT to 1.2e-08 everywhere.\nneurons  1,200\nlayers   2", shown) == matches


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for name, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", text):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_every_page_is_linked_from_an_index():
    indexes = [ROOT / "README.md", ROOT / "docs" / "benchmarks.md"]
    linked = {
        index.parent / name
        for index in indexes
        for name in re.findall(r"\]\(([\w./-]+\.md)", index.read_text(encoding="utf-8"))
    }
    assert not set(PAGES[1:]) - linked
