import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_test_that_the_privacy_page_names_exists():
    page = (ROOT / "docs/privacy.md").read_text(encoding="utf-8")
    source = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("tests/**/*.py"))
    named = set(re.findall(r"`(test_\w+)`", page))
    assert len(named) > 20
    assert named - set(re.findall(r"def (test_\w+)", source)) == set()
