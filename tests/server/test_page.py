"""The built-in page, in headless Firefox and Chromium."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from queue import SimpleQueue

import pytest
from selenium.webdriver import ActionChains, Keys

from browsers import DRIVERS, Proxy, open_browser
from infc.runtime.server.accounts import ApiKey, Keyring
from infc.runtime.server.config import ServerConfig
from scripted import REASONED, THOUGHT, serving
from support import paused, wait_until

pytestmark = pytest.mark.slow
MARKUP = (
    "<img src=x onerror=\"document.title='hacked'\"><script>document.title='hacked'</script> &amp; **né**"
)
LONG = "a\n" * 60 + "b" * 300


@pytest.fixture(scope="module", params=DRIVERS)
def browser(request, tmp_path_factory):
    with open_browser(request.param, tmp_path_factory.mktemp("home")) as opened:
        yield opened


@pytest.fixture(scope="module")
def keyed(chat_artifact):
    keys = [ApiKey(key="secret", name="ann", operator=True), ApiKey(key="other", name="bob")]
    with serving(chat_artifact(), ServerConfig(Keyring(lambda: keys), alias="<b>house</b>")) as server:
        yield server


@pytest.fixture
def visit(browser, script):
    """`visit(server)` opens its page through a new proxy, whose address has a prefix and no last slash."""
    script.say("Fine.")
    with ExitStack() as proxies:

        def open_page(server, prelude="", answers=()):
            proxy = proxies.enter_context(Proxy(server.url))
            proxy.prelude += prelude
            proxy.answers.update(answers)
            browser.driver.get(proxy.url)
            return proxy

        yield open_page
        errors = browser.run("return window.errors")
        browser.driver.get("about:blank")
    assert not errors


def wait_for_the_end(browser):
    browser.wait_for("#send", "Send")


def chat(browser, text):
    browser.enter("#message", text)
    wait_for_the_end(browser)


def sent(proxy):
    return [message["content"] for message in proxy.chats[-1]["messages"]]


def legend(browser, title):
    return dict(zip(browser.texts("h2"), browser.texts(".legend"), strict=False)).get(title, "")


def test_with_no_key_the_page_chats_plots_and_shows_all_text_as_text(browser, server, script):
    script.say(REASONED + MARKUP)
    browser.driver.get(server.url)
    browser.wait_until(lambda: legend(browser, "Answers") == "now 0 tokens/s")
    for _ in 1, 2:
        chat(browser, MARKUP)
    assert browser.texts(".question, .answer") == [MARKUP] * 4
    assert browser.texts(".reasoning") == [THOUGHT] * 2
    assert browser.driver.title == "infc" and not browser.texts("img, main script")
    browser.wait_until(lambda: re.match(r"last \d", legend(browser, "First token")))
    fetched = browser.run("return performance.getEntriesByType('resource').map(each => each.name)")
    assert {url.removeprefix(server.url) for url in fetched} == {
        "/v1/models",
        "/metrics",
        "/v1/chat/completions",
    }
    browser.find("#clear").click()


def test_a_wrong_key_is_refused_and_a_right_one_survives_a_reload(browser, keyed, visit):
    visit(keyed)
    browser.wait_for("#trouble", "needs an API key")
    chat(browser, "Too soon")
    for wrong, advice in ("wrong", "Enter another"), ("“secret”", "quotes"):
        browser.enter("#key", wrong)
        browser.wait_for("#trouble", advice)
        assert "key was refused" in browser.find("#trouble").text
        assert browser.is_in_view("#key") and browser.value("#key") == wrong
    browser.enter("#key", " secret ")
    browser.wait_for("#model", "<b>house</b>, with a context of 4,096")
    browser.driver.refresh()
    browser.wait_for("h2", "Memory")
    assert not browser.find("#login").is_displayed() and browser.texts("#trouble, b") == [""]
    assert browser.value("#message") == "Too soon"


def test_a_key_that_is_not_an_operators_gets_the_plots_of_its_own_requests(browser, keyed, visit):
    visit(keyed)
    browser.wait_for("#trouble", "needs an API key")
    browser.enter("#key", "other")
    browser.wait_for("h2", "Cache")
    chat(browser, "Hello")
    assert browser.is_in_view("#scope") and not re.search("Memory|pages|NaN", browser.find("#plots").text)


def test_the_page_works_where_storage_is_blocked(browser, keyed, visit):
    visit(keyed, "Object.defineProperty(window, 'sessionStorage', { get() { throw new DOMException() } })")
    browser.wait_for("#trouble", "needs an API key")
    browser.enter("#key", "secret")
    browser.wait_for("#model", "house")
    chat(browser, "Hello")
    assert browser.texts(".answer") == ["Fine."]


def test_a_refusal_is_in_view_after_a_long_chat_and_the_text_is_kept(browser, server, visit):
    proxy = visit(server)
    chat(browser, LONG)
    assert browser.is_in_view("small")
    assert browser.run(
        "const pane = document.querySelector('#turns'); return pane.scrollWidth <= pane.clientWidth"
    )
    chat(browser, "a" * 5000)
    assert "context holds" in browser.find("#error").text and browser.is_in_view("#error")
    assert browser.value("#message") == "a" * 5000
    browser.wait_until(lambda: browser.is_in_view("small"))
    proxy.answers["/v1/chat/completions"] = lambda: (502, b"<h1>Bad gateway</h1>")
    chat(browser, "Again")
    assert "502" in browser.find("#error").text and browser.value("#message") == "Again"
    browser.driver.refresh()
    assert browser.texts(".question, .answer") == [LONG, "Fine."] and browser.is_in_view("small")


def test_a_question_stopped_before_its_first_token_goes_back_to_the_box(browser, server, visit):
    proxy = visit(server)
    with paused(server.engine):
        browser.enter("#message", "First")
        browser.find("#message").send_keys("Second", Keys.ENTER)
        browser.find("#send").click()
        wait_for_the_end(browser)
    assert browser.value("#message") == "First\n\nSecond" and browser.texts("#turns, #error") == ["", ""]
    chat(browser, "Third")
    assert sent(proxy) == ["Third"] == browser.texts(".question")


def test_an_interrupted_answer_is_sent_as_it_is_shown_also_after_a_reload(browser, server, visit, script):
    proxy = visit(server)
    script.say("<think>\nHm#\n</think>\n\nOne~two")
    proxy.hold_at = b"#"
    browser.enter("#message", "Stopped")
    browser.wait_for(".reasoning", "Hm")
    assert browser.is_in_view(".reasoning")
    browser.find("#message").send_keys(Keys.ESCAPE)
    wait_for_the_end(browser)
    proxy.hold_at = b"~"
    proxy.hang_up.set()
    chat(browser, "Cut")
    assert "connection ended" in browser.find("#error").text
    browser.driver.refresh()
    assert browser.texts("small") == ["The answer was interrupted."] * 2
    proxy.hold_at = None
    chat(browser, "Next")
    assert [*sent(proxy), "One~two"] == browser.texts(".question, .answer")
    assert sent(proxy) == ["Stopped", "", "Cut", "One", "Next"]
    assert [each["reasoning_content"] for each in proxy.chats[-1]["messages"][1::2]] == ["Hm", "Hm#"]


def test_an_answer_does_not_move_a_chat_that_was_scrolled_back(browser, server, visit):
    visit(server)
    with paused(server.engine):
        browser.enter("#message", LONG)
        browser.run("document.querySelector('#turns').scrollTop = 100")
    wait_for_the_end(browser)
    assert browser.texts(".answer") == ["Fine."] and browser.find("#turns").get_property("scrollTop") == 100


def test_clear_ends_an_open_answer_and_leaves_no_history(browser, server, visit):
    proxy = visit(server)
    proxy.hold_at = b'"."'
    browser.enter("#message", "Old")
    browser.wait_for(".answer", "Fine")
    browser.find("#clear").click()
    wait_for_the_end(browser)
    proxy.hold_at = None
    chat(browser, "New")
    assert sent(proxy) == ["New"] and browser.texts(".question, .answer") == ["New", "Fine."]


def test_enter_does_not_send_with_shift_or_inside_a_composition(browser, server, visit):
    proxy = visit(server)
    browser.wait_until(lambda: browser.driver.switch_to.active_element == browser.find("#message"))
    ActionChains(browser.driver).send_keys("a").key_down(Keys.SHIFT).send_keys(Keys.ENTER).perform()
    ActionChains(browser.driver).key_up(Keys.SHIFT).send_keys("b").perform()
    for composing in {"isComposing": True}, {"keyCode": 229}:
        browser.run(
            "document.activeElement.dispatchEvent(new KeyboardEvent('keydown', { key: 'Enter', ...arguments[0] }))",
            composing,
        )
    assert browser.value("#message") == "a\nb"
    browser.find("#send").click()
    wait_for_the_end(browser)
    assert sent(proxy) == ["a\nb"] and browser.driver.switch_to.active_element == browser.find("#message")


@pytest.fixture(scope="module")
def readings(chat_artifact):
    """/metrics before a prompt of 1,500 tokens, and after each of its steps of 250."""
    with serving(chat_artifact(), step_budget=1e6) as server, ThreadPoolExecutor(1) as reader:
        core = server.engine.client
        core.scheduler.limits = replace(core.scheduler.limits, step_tokens=250)
        found, update = [reader.submit(server.http.get, "/metrics")], core._update
        found[0].result()

        def update_and_read(*arguments):
            update(*arguments)
            found[-1].result()
            found.append(reader.submit(server.http.get, "/metrics"))
            wait_until(lambda: core.input_queue.qsize() or found[-1].done())

        core._update = update_and_read
        server.engine.generate([1] * 1500, max_tokens=1)
        return [each.result().content for each in found]


class Playback:
    """It gives the page one answer of /metrics at a time."""

    def __init__(self, browser, visit, server):
        self._browser, self._polls, self._answers = browser, SimpleQueue(), SimpleQueue()
        visit(server, answers={"/metrics": self._answer})
        self._polls.get(timeout=60)

    def _answer(self):
        self._polls.put(None)
        return self._answers.get(timeout=60)

    def give(self, body, after=1):
        """The next poll shows that the page has drawn this one."""
        self._browser.run("window.skipped += arguments[0]", after)
        self._answers.put(body and (200, body))
        self._polls.get(timeout=60)

    def close(self):
        self._answers.put(None)


@pytest.fixture
def playback(browser, visit, server):
    yield (made := Playback(browser, visit, server))
    made.close()


def drawn_spans(browser, title):
    """Where the plot has coloured ink, in seconds before now."""
    inked = browser.run(
        """const canvas = document.querySelectorAll("canvas")[arguments[0]], { width, height } = canvas;
        return [...Array(width).keys()].map(x => {
            const { data } = canvas.getContext("2d").getImageData(x, 0, 1, height);
            const isInk = (red, at) => at % 4 == 0 && Math.abs(data[at + 2] - red) > 60 && data[at + 3] > 99;
            return data.some(isInk) ? "#" : " ";
        }).join("")""",
        browser.texts("h2").index(title),
    )
    return [120 * (1 - edge / len(inked)) for run in re.finditer("#+", inked) for edge in run.span()]


def test_a_long_prompt_is_plotted_while_it_is_computed(browser, playback, readings):
    shown = []
    for reading in [*readings, readings[-1]]:
        playback.give(reading)
        shown.append(legend(browser, "Prompts"))
    assert shown[1:] == ["now 250 tokens/s"] * 6 + ["now 0 tokens/s"]
    # The server has started again, so its counters have fallen.
    playback.give(readings[1])
    assert not re.search(r"\d", legend(browser, "Prompts"))
    # A key's own metrics are also given inside a step. This one takes two seconds.
    for reading in readings[1], readings[3]:
        playback.give(reading)
    assert legend(browser, "Prompts") == "now 250 tokens/s"


def test_a_server_that_freezes_or_dies_is_reported_and_leaves_a_gap(browser, playback, readings):
    def runs_for_ten_seconds(after):
        for seconds in after, 5, 5:
            playback.give(readings[0], seconds)
        assert browser.texts("#trouble") == [""] and "running 0" in legend(browser, "Requests")

    def is_reported():
        browser.wait_for("#trouble", "does not answer")
        return browser.is_in_view("#trouble") and not re.search(r"\d", legend(browser, "Requests"))

    runs_for_ten_seconds(after=1)
    browser.run("window.skipped += 30")
    assert is_reported()
    runs_for_ten_seconds(after=0)
    playback.give(readings[0] + b'infc_worker_up{worker="replica-2"} 0.0\n', after=0)
    assert browser.texts("#trouble") == ["replica-2 is down."]
    playback.give(b"<h1>Log in to the proxy</h1>")
    assert "other than infc" in browser.find("#trouble").text
    playback.give(None)
    assert is_reported()
    runs_for_ten_seconds(after=18)
    assert drawn_spans(browser, "Requests") == pytest.approx([80, 70, 40, 30, 10, 0], abs=2)


def test_a_page_of_another_port_cannot_use_a_server_with_no_keys(browser, server, visit):
    """`test_with_no_key_the_page_chats…` shows that the server's own page can."""
    before = server.engine.statistics().prompt_tokens
    visit(server, answers={"/": lambda: (200, b"<title>Another site</title>")})
    outcomes = browser.run(
        """const body = JSON.stringify({ messages: [{ role: "user", content: "Hi" }], max_tokens: 1 });
        return Promise.all([{ mode: "no-cors" }, { mode: "no-cors", referrerPolicy: "no-referrer" }, {},
            { headers: { "Content-Type": "application/json" } }].map(options =>
                fetch(arguments[0], { method: "POST", body, ...options }).then(got => got.type, () => "failed")))""",
        server.url + "/v1/chat/completions",
    )
    # An opaque response shows that the request reached the server, and that the server has dealt with it.
    assert outcomes == ["opaque", "opaque", "failed", "failed"]
    assert server.engine.statistics().prompt_tokens == before
