"""The chat page in the system's Chromium, against `infermux serve`."""

import json
import re
import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from servers import TEMPLATE, serving

from infermux_conformance.vision_checkpoint import noise_picture, write_vision_checkpoint

KEY = "secret"
MARKUP = '<img src="x" onerror="document.title=1"><b>a</b>'
ENDLESS = {"max_tokens": 90_000, "regex": r"(ab\n\n){22000}"}
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory, checkpoint):
    folder = tmp_path_factory.mktemp("page")
    write_vision_checkpoint(folder / "vision")
    (folder / "config.toml").write_text(
        f"[models.text]\nmodel = '{checkpoint}'\nsession.chat_template = {json.dumps(TEMPLATE)}\n"
        "[models.vision]\nmodel = './vision'\n"
    )
    with serving(folder, None, "--config", "config.toml", "--api-key", KEY, key=KEY) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "Install Chromium: apt install chromium"
    offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=offline)


class Chat:
    def __init__(self, page):
        self.page = page
        self.answers, self.footers = page.locator(".answer"), page.locator(".reply footer")
        #: What the page asked for, and what is added to that to make a random model say something known.
        self.requests, self.added = [], {"max_tokens": 4}
        page.route("**/v1/chat/completions", self._pass_on)

    def _pass_on(self, route):
        self.requests.append(route.request.post_data_json)
        route.continue_(post_data=self.added | self.requests[-1])

    def dictate(self, text):
        self.added = {"regex": re.sub(r"([^\w\s<>])", r"\\\1", text), "max_tokens": 2_000}

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.page.get_by_role("textbox", name="Message", exact=True).fill(text)
        self.page.keyboard.press("Enter")

    def ask(self, text):
        self.send(text)
        self.wait()

    def wait(self):
        expect(self.button("Regenerate")).to_be_visible()

    def give_key(self, key):
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")


@pytest.fixture
def chat(browser, server):
    """Whatever a test does, the page must keep to its policy and to its own server, and raise nothing."""
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(60_000)
        chat = Chat(page := context.new_page())
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
        page.on("request", lambda r: r.url.startswith((server.url, "data:")) or faults.append(r.url))
        page.goto(server.url)
        chat.give_key(KEY)
        expect(page.get_by_label("Model", exact=True)).to_have_value("text")
        yield chat
    assert faults == []


def test_a_reply_streams_and_stops_and_the_chat_survives_a_reload(chat, server):
    chat.added = ENDLESS
    chat.send("Hello")
    expect(chat.answers).to_contain_text("ab")
    expect(chat.answers).not_to_have_text(chat.answers.text_content())
    chat.button("Stop").click()
    chat.wait()
    expect(chat.footers).to_contain_text("Stopped")
    server.wait_for("infermux_open_requests", 0)
    chat.dictate("Done. " * 30)
    chat.ask("Again")
    expect(chat.footers.last).to_contain_text(re.compile(r"[\d.]+ tokens/s"))
    assert [message["role"] for message in chat.requests[-1]["messages"]] == ["user", "assistant", "user"]
    shown = chat.page.get_by_role("log").text_content()
    chat.page.reload()
    expect(chat.page.get_by_role("log")).to_have_text(shown)
    assert "/page/" not in server.log.read_text()


def test_a_reload_in_the_middle_keeps_what_had_come(chat):
    chat.added = ENDLESS
    chat.send("Hello")
    text = "import('./page/storage.js').then(s => s.loadChat(location.hash.slice(1))).then(c => c?.turns[0])"
    expect(chat.answers).to_contain_text("ab")
    while not chat.page.evaluate(text)["replies"][0]["text"]:
        expect(chat.button("Stop")).to_be_visible()
    chat.page.reload()
    expect(chat.answers).to_contain_text("ab")
    expect(chat.footers).to_contain_text("Stopped")


@pytest.mark.parametrize("can_render", [True, False])
def test_html_stays_text(chat, can_render):
    if not can_render:
        chat.page.route("**/page/markdown", lambda route: route.abort())
    chat.dictate(MARKUP)
    chat.ask(MARKUP)
    for _ in range(2):
        for place in (".message", ".answer", "#chats a"):
            expect(chat.page.locator(place)).to_have_text(MARKUP)
        expect(chat.page.locator("main img, b")).to_have_count(0)
        expect(chat.page).to_have_title("infermux")
        chat.page.reload()


def test_markdown_and_code(chat):
    chat.dictate("# A\n\n**b**\n\n```html\n<p>\n```\n\n1. c\n\n2. d\n\n|e|\n|-:|\n|f|")
    chat.ask("Hello")
    for selector, texts in {"h1": "A", "strong": "b", "pre": ["<p>"], "ol li": "cd", "td": "f"}.items():
        expect(chat.answers.locator(selector)).to_have_text(list(texts))
    chat.answers.get_by_role("button", name="Copy").click()
    expect(chat.button("Copied")).to_be_visible()
    assert chat.page.evaluate("navigator.clipboard.readText()") == "<p>\n"


def test_settings_reach_the_server_and_reasoning_is_folded(chat):
    chat.button("Settings").click()
    for label, value in {"System message": "Be brief", "Temperature": "0", "Maximum tokens": "40"}.items():
        chat.page.get_by_label(label).fill(value)
    chat.page.get_by_label("Thinking").select_option("Unlimited")
    chat.button("Done").click()
    chat.page.wait_for_function("() => localStorage.length")
    chat.page.reload()
    chat.added = {"max_thinking_tokens": 8, "regex": "Yes"}
    chat.ask("Hello")
    (request,) = chat.requests
    assert (request["temperature"], request["max_tokens"]) == (0, 40) and "top_p" not in request
    assert request["messages"][0] == {"role": "system", "content": "Be brief"}
    expect(chat.answers).to_have_text("Yes")
    expect(thoughts := chat.page.locator("details p")).to_be_hidden()
    chat.page.get_by_text("Reasoning").click()
    expect(thoughts).to_be_visible()


def test_an_image_is_refused_by_one_model_and_seen_by_another(chat, tmp_path):
    Image.fromarray(noise_picture(0)).save(tmp_path / "a.png")
    (tmp_path / "b.png").write_text("text")
    with chat.page.expect_file_chooser() as chooser:
        chat.button("Add image").click()
    chooser.value.set_files([tmp_path / "a.png", tmp_path / "b.png"])
    expect(chat.page.get_by_role("alert")).to_contain_text("b.png is not an image")
    chat.ask("What is it?")
    expect(chat.footers.get_by_role("alert")).to_be_visible()
    chat.page.get_by_label("Model", exact=True).select_option("vision")
    chat.button("Regenerate").click()
    expect(chat.footers).to_contain_text("first after")
    chat.wait()
    assert [part["type"] for part in chat.requests[-1]["messages"][0]["content"]] == ["image_url", "text"]
    chat.page.reload()
    expect(chat.page.get_by_alt_text("Attached image")).to_be_visible()
    chat.button("Edit last").click()
    expect(chat.page.get_by_placeholder("Message")).to_have_value("What is it?")
    expect(chat.button("Remove image 1")).to_be_visible()


def test_two_models_side_by_side_each_keep_their_own_history(chat):
    chat.button("Compare").click()
    chat.added = {"regex": "[a-z]{12}", "max_tokens": 40, "temperature": 0}
    chat.ask("One")
    first = [text.strip() for text in chat.answers.all_text_contents()]
    left, right = (answer.bounding_box() for answer in chat.answers.all())
    assert first[0] != first[1] and left["y"] == right["y"] and left["x"] + left["width"] < right["x"]
    chat.ask("Two")
    asked = [(request["model"], request["messages"][1]["content"]) for request in chat.requests[2:]]
    assert asked == list(zip(["text", "vision"], first, strict=True))


def test_by_keyboard_alone_on_a_dark_phone(chat):
    page, keyboard = chat.page, chat.page.keyboard

    def press(target):
        for _ in range(30):
            if target.evaluate("node => node === document.activeElement"):
                return keyboard.press("Enter")
            keyboard.press("Tab")
        return pytest.fail(f"Tab never reaches {target}.")

    page.set_viewport_size({"width": 320, "height": 640})
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(23, 25, 29)")
    chat.added = ENDLESS
    for key in ("a", "Shift+Enter", "b", "Enter"):
        keyboard.press(key)
    expect(chat.answers).to_contain_text("ab")
    keyboard.press("Escape")
    chat.wait()
    assert chat.requests[0]["messages"] == [{"role": "user", "content": "a\nb"}]
    chat.dictate(f"{'w' * 90}\n```\n{'w' * 90}\n```")
    press(chat.button("Regenerate"))
    expect(chat.footers).to_contain_text("tokens/s")
    assert page.evaluate("[document.body, scroller].every(node => node.scrollWidth <= 320)")
    for target, answers in [(chat.button("New chat"), 0), (page.get_by_role("link"), 1)]:
        press(chat.button("Chats"))
        press(target)
        expect(chat.answers).to_have_count(answers)
    page.on("dialog", lambda dialog: dialog.accept())
    press(chat.button("Chats"))
    press(chat.button("Delete a b"))
    expect(page.locator("#chats li, .turn")).to_have_count(0)


def test_a_wrong_key_is_asked_for_again_and_a_lost_server_is_named(chat):
    chat.page.evaluate("sessionStorage.clear()")
    chat.send("Hello")
    chat.give_key("wrong")
    expect(chat.page.get_by_text("That key is wrong.")).to_be_visible()
    chat.give_key(KEY)
    expect(chat.footers).to_contain_text("first after")
    chat.wait()
    chat.page.route("**/v1/chat/completions", lambda route: route.abort())
    chat.ask("Again")
    expect(chat.footers.last).to_contain_text("The server does not answer.")
