"""Every Python block of the manual runs, and every link in it leads somewhere."""

import re
import runpy
from pathlib import Path

import pytest

import safepallas as sp

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def program_of(text):
    """The page with all but its Python blanked, so that line numbers stay the page's."""
    lines = [""] * text.count("\n")
    for block in BLOCK.finditer(text):
        if block[1] == "python":
            first = text.count("\n", 0, block.start(2))
            lines[first : first + block[2].count("\n")] = block[2].splitlines()
    return "\n".join(lines)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each([page for page in PAGES if program_of(page.read_text()).strip()])
def test_the_code_on_a_page_runs_in_order(page, tmp_path, monkeypatch, capsys):
    """A text block that comes after the word "prints:" must be in the output, but for line numbers and file names."""
    text, script = page.read_text(), tmp_path / f"{page.stem}.py"
    script.write_text(program_of(text))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    anywhere = lambda output: re.sub(r"\w+\.py:\d+", "", output)
    printed = anywhere(capsys.readouterr().out)
    for block in BLOCK.finditer(text):
        if text[: block.start()].endswith("prints:\n\n"):
            for part in anywhere(block[2]).split("...\n"):
                assert part in printed


@each([*PAGES, ROOT / "CHANGELOG.md"])
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        linked = page.parent / file if file else page
        assert linked.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_api_page_has_every_name_that_safepallas_defines():
    text = (ROOT / "docs" / "api.md").read_text()
    own = [name for name, x in vars(sp).items() if getattr(x, "__module__", "").startswith("safepallas")]
    assert len(own) > 30 and not [name for name in own if name[0] != "_" and not re.search(rf"\b{name}\b", text)]
