"""The chat page's routes. `browser.py` drives the page itself."""

import re

import hypothesis
import hypothesis.strategies as st
import pytest
from starlette.testclient import TestClient

from infermux import InputError
from infermux.server.app import create_app
from infermux.server.page import PUBLIC_PATHS
from infermux.server.page.markdown import MAX_CHARACTERS, render
from infermux.server.served import Served
from infermux.server.settings import ServerSettings

PIECES = [
    "\n",
    "\n\n",
    "a",
    " ",
    "    ",
    "1",
    ". ",
    "- ",
    "#",
    "> ",
    "```",
    "*",
    "|",
    "|-|",
    "=",
    "[a]",
    ": a",
]


def html_of(text):
    rendered = render(text)
    return rendered["settled"] + rendered["open"]


def test_only_the_pages_files_need_no_key():
    app = create_app(Served(), ServerSettings(api_key="secret", allow_host=("box",)))
    with TestClient(app, base_url="http://box:8000") as http:
        for path in PUBLIC_PATHS:
            reply = http.get(path, headers={"Origin": "http://box:8000"})
            assert re.match("text/|image/svg", reply.headers["content-type"])
            assert "default-src 'none'" in (policy := reply.headers["content-security-policy"])
            assert "unsafe" not in policy
        assert http.get("/", headers={"Host": "other"}).status_code == 403
        assert http.post("/page/markdown", json={"text": "a"}).status_code == 401
        http.headers["x-api-key"] = "secret"
        assert http.get("/page/markdown.py").status_code == 404
        sizes = (MAX_CHARACTERS, MAX_CHARACTERS + 1)
        assert [http.post("/page/markdown", json={"text": "a" * n}).status_code for n in sizes] == [200, 400]


@pytest.mark.parametrize(
    "text",
    ["<b>a</b>", "<!-- a -->", "[a](javascript:a)", "[a](data:image/png;base64,AA)", "[a](/a)", "[a]: b"],
)
def test_markup_and_other_links_than_to_the_web_stay_text(text):
    assert html_of(text) == f"<p>{text.replace('<', '&lt;').replace('>', '&gt;')}</p>\n"


def test_an_image_is_a_link_and_a_table_has_no_style():
    assert html_of("![a](https://example.com/a)") == '<p>!<a href="https://example.com/a">a</a></p>\n'
    assert '<th class="right">a</th>' in html_of("|a|\n|-:|")


@pytest.mark.parametrize(
    "text",
    ["[" * 30_000, ">" * 99 + "a\n" * 15_000, "|a" * 250 + "\n" + "|-" * 250 + "\na" * 250],
    ids=["brackets", "quotes", "table"],
)
def test_costly_markdown_is_refused(text):
    with pytest.raises(InputError, match="steps"):
        render(text)


def test_real_markdown_is_within_the_limits(pytestconfig):
    for page in (pytestconfig.rootpath / "docs").glob("*.md"):
        assert "<h1>" in html_of((page.read_text(encoding="utf-8") * 30)[:MAX_CHARACTERS])


@hypothesis.settings(max_examples=300, derandomize=True, deadline=None, database=None)
@hypothesis.given(st.lists(st.sampled_from(PIECES), min_size=10, max_size=40))
def test_a_text_that_arrives_in_pieces_looks_as_it_would_whole(pieces):
    settled, rest = "", ""
    for piece in pieces:
        rendered = render(rest := rest + piece)
        settled += rendered["settled"]
        rest = "\n".join(rest.split("\n")[rendered["settled_lines"] :])
    assert settled + rendered["open"] == html_of("".join(pieces))
