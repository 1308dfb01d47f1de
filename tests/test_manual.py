"""Every example, and every Python block of the README and the docs, runs as written."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SMALLER = {"many_decoys": ["--decoys", "20"]}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def _example(script):
    needs_a_model = "huggingface_hub" in script.read_text(encoding="utf-8")
    return pytest.param(
        script, id=script.stem, marks=pytest.mark.downloads if needs_a_model else ()
    )


@pytest.mark.parametrize("script", [_example(path) for path in sorted(ROOT.glob("examples/*.py"))])
def test_an_example_passes_its_own_checks(script, monkeypatch):
    assert "assert" in script.read_text(encoding="utf-8")
    monkeypatch.setattr(sys, "argv", [str(script), *SMALLER.get(script.stem, [])])
    runpy.run_path(str(script), run_name="__main__")


def run_blocks(page):
    text, names = page.read_text(encoding="utf-8"), {}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        exec(compile(block, page.name, "exec"), names)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.relative_to(ROOT).as_posix())
def test_a_page_runs_and_its_links_lead_somewhere(page):
    run_blocks(page)
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for file, heading in links:
        linked = page.parent / file if file else page
        assert linked.exists()
        assert not heading or heading in anchors(linked)


@pytest.mark.parametrize("page", ["architecture", "contributing"])
def test_the_files_that_a_page_for_developers_names_exist(page):
    text = (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
    names = set(re.findall(r"`([a-z_]+/[a-z_/0-9]+\.py)`", text))
    assert names
    folders = ROOT, ROOT / "splinterjax"
    assert {name for name in names if not any((at / name).exists() for at in folders)} == set()


if __name__ == "__main__":
    run_blocks(Path(sys.argv[1]))
