"""Every example runs, except `console` blocks, which install things. The tutorial has a test of its own."""

import re
import subprocess
import sys

import attrs
import pytest
from pages import PAGES, ROOT, TUTORIAL, blocks, run_shell

from infermux.contract.settings import EngineSettings, Request, SessionOptions
from infermux.loading.config import read_config
from infermux.loading.load import backend_options
from infermux.loading.registry import Registry


def examples(language):
    found = {
        page: [code for _, kind, code in blocks(page) if kind == language]
        for page in PAGES
        if page != TUTORIAL
    }
    return [pytest.param(codes, id=page.name) for page, codes in found.items() if codes]


@pytest.mark.parametrize("codes", examples("python"))
def test_python(codes, tmp_path):
    subprocess.run([sys.executable, "-c", "\n".join(codes)], cwd=tmp_path, check=True)


@pytest.mark.parametrize("codes", examples("sh"))
def test_shell(codes, tmp_path):
    assert run_shell("\n".join(codes), tmp_path)


@pytest.mark.parametrize("codes", examples("toml"))
def test_config(codes, tmp_path):
    for code in codes:
        (tmp_path / "example.toml").write_text(code, encoding="utf-8")
        assert backend_options(read_config(tmp_path / "example.toml", {}), Registry.installed())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]


def test_every_setting_is_documented():
    for page, classes in (("configuration", [EngineSettings]), ("sessions", [SessionOptions, Request])):
        text = (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
        assert [
            field.name for cls in classes for field in attrs.fields(cls) if f"`{field.name}`" not in text
        ] == []


def test_the_tutorial_shows_the_example_plugin():
    shown = {name: code for name, _, code in blocks(TUTORIAL) if name.startswith("infermux-torch/")}
    assert len(shown) == 2
    for name, code in shown.items():
        assert code == (ROOT / "examples" / name).read_text(encoding="utf-8")
    assert set(re.findall(r"(?m)^(?:from|import) (infermux\S*)", "".join(shown.values()))) == {
        "infermux.plugin"
    }


def test_the_page_on_families_quotes_the_example_plugin():
    source = (ROOT / "examples/infermux-olmo/infermux_olmo.py").read_text(encoding="utf-8")
    quotes = [code for _, kind, code in blocks(ROOT / "docs/families.md") if kind == "py"]
    assert quotes
    assert [code for code in quotes if code not in source] == []
