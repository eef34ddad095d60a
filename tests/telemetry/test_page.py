"""The status page in Chromium, served by a gateway."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import gateway
from tests.support.fake_llama import fake_binary, fake_model
from tests.support.searches import searching, wait_for_the_end
from tests.support.tools import BROWSER_FLAGS, tool
from tests.support.virtual import gateway as virtual

KEY = "open-sesame"
NAME = '<img src=x onerror="document.title=1"><b>glimmer</b> it\'s'
ERROR = "unknown model architecture: <script>document.title=1</script><i>x</i>" + "y" * 90
SPEEDS = "--fake-speed 41 --fake-draft-speed 71 --fake-cliff 4096 --fake-cliff-speed 20"

# The page's timers run ten times as fast, so that it soon asks again.
HURRY = "{ const wait = setTimeout; window.setTimeout = (act, ms) => wait(act, ms / 10); }"

expect.set_options(timeout=20_000)


def config_of(folder, profiles, **settings):
    binary = fake_binary(folder, *SPEEDS.split(), "--fake-time-scale", "0.01")
    model = {"args": ["-m", str(fake_model(folder))], "profiles": profiles}
    return {"llama_server": str(binary), "models": {NAME: model}, "probe": False, **settings}


def chat(server, profile, words=5):
    server.chat(f"{profile} {words} " + "xyz " * words, profile).raise_for_status()


@pytest.fixture(scope="module", autouse=True)
def searched(tmp_path_factory):
    """What the page reads of a gateway before a search and after one, and the winner.

    It comes first, as no other event loop can run on this thread once Playwright's does.
    """
    folder = tmp_path_factory.mktemp("searched")
    setup = searching(folder, idle_after="1h")
    with virtual.serve(folder, setup.config) as server:
        before = server.status(), server.requests()
        server.reload(setup.config | {"idle_after": 0.05})
        winner = wait_for_the_end(server)["winner"]
        server.chat("Hello").raise_for_status()
        gateway.wait_until(lambda: server.model()["gain"]["ratio"], what=server.output)
        return before, (server.status(), server.requests()), winner


@pytest.fixture(scope="module")
def browser():
    program = tool("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=BROWSER_FLAGS)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page = context.new_page()
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        yield page
        page.unroute_all(behavior="ignoreErrors")  # it may be in the middle of a refresh
    assert faults == []


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    profiles = {
        "draft": {"args": "--spec-type ngram-simple"},
        "broken": {"args": ["--spec-type", "ngram-mod", "--fake-fail", ERROR]},
    }
    with gateway.serve(folder, config_of(folder, profiles, api_keys=[KEY])) as server:
        for words in (3000, 6000):
            for profile in ("off", "draft"):
                chat(server, profile, words)
        yield server


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Show status").click()


def visit(page, server):
    page.goto(f"{server.url}/draftgate/")
    sign_in(page, KEY)
    expect(page.locator(".model")).to_be_visible()


def test_it_asks_for_the_key_and_keeps_it_until_told_to_forget(page, server):
    page.goto(f"{server.url}/draftgate/")
    for wrong in ("wrong", "ключ"):
        sign_in(page, wrong)
        expect(page.get_by_text("refused that key")).to_be_visible()
        expect(page.locator("main")).to_be_hidden()
    sign_in(page, f" {KEY} ")
    expect(page.locator(".model")).to_be_visible()
    page.reload()
    expect(page.locator(".model")).to_be_visible()
    assert KEY not in page.url
    page.get_by_role("button", name="Forget key").click()
    expect(page.get_by_label("API key")).to_be_visible()
    expect(page.locator("main")).to_be_hidden()


def test_markup_stays_text_and_nothing_comes_from_elsewhere(page, server):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    visit(page, server)
    expect(page.locator(".model h2")).to_have_text(NAME)
    expect(page.locator(".backend", has=page.locator(".failed"))).to_contain_text(ERROR)
    expect(page.locator("main :is(img, b, i, script)")).to_have_count(0)
    assert page.title() == "draftgate"
    assert asked and all(url.startswith(f"{server.url}/draftgate/") for url in asked)


def test_the_chart_and_the_findings_show_the_cliff(page, server):
    visit(page, server)

    def height(profile, band):
        tip = f"{profile}, first turn, {band} tokens"
        return -float(page.locator(".tokens_per_second circle", has_text=tip).get_attribute("cy"))

    assert height("draft", "2k–4k") > height("off", "2k–4k")
    assert height("draft", "4k–8k") < height("off", "4k–8k")
    expect(page.locator(".acceptance circle", has_text="4k–8k")).to_have_count(1)
    expect(page.locator(".findings")).to_contain_text("draft pays in places")
    expect(page.locator(".backend", has_text="draft").first).to_contain_text("MiB host")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_fits_a_phone_and_its_text_stands_out(page, server, scheme):
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme=scheme)
    visit(page, server)
    page.get_by_text("Learned speeds as a table").click()
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    def luminance(selector, part):
        colour = page.locator(selector).first.evaluate(f"e => getComputedStyle(e).{part}")
        red, green, blue = ((int(value) / 255) ** 2.2 for value in colour[4:-1].split(","))
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05

    card = luminance(".model", "backgroundColor")
    assert (card > 0.5) == (scheme == "light")
    for selector in (".model h2", ".backend .quiet", ".state.ready", ".state.failed"):
        text = luminance(selector, "color")
        assert max(text, card) / min(text, card) >= 4.5, selector


def test_each_reason_is_a_sentence(page, server):
    rescued = [
        {"profile": "draft", "cause": "route", "switch": None, "generated_tokens": 12},
        {"profile": "off", "cause": "rescue", "switch": "handoff", "generated_tokens": 80},
    ]
    cases = {
        "soonest: 2.0 s, against 3.5 s on off.": {"predicted": {"off": 3.5, "draft": 2}},
        "2.0 s, against 9.0 s on off with its load.": {
            "predicted": {"off": 9, "draft": 2},
            "not_loaded": ["off"],
        },
        "not enough to make a change pay": {"predicted": {"off": 1.9, "draft": 2}},
        "The best choice on what was known.": {"predicted": {}},
        "Your rules left no other profile.": {"reason": "rule"},
        "needs speculation off": {"reason": "required"},
        "A trial": {"reason": "explore"},
        "The first choice had failed.": {"reason": "failover"},
        "Moved to off after 12 tokens, as draft was too slow. Its cache": {"attempts": rescued},
        "The client left.": {"outcome": "cancelled"},
        "Refused with status 400.": {"outcome": "refused", "status": 400, "profile": None},
    }
    like = server.requests()[0] | {"profile": "draft", "reason": "best", "not_loaded": []}
    requests = [like | change for change in cases.values()]
    page.route("**/requests?*", lambda route: route.fulfill(json={"requests": requests}))
    visit(page, server)
    expect(page.locator(".requests td:last-child")).to_contain_text(list(cases))


def test_an_error_that_is_over_is_told_from_one_that_holds(page, server):
    status = server.status()
    model = status["models"][NAME]
    draft = model["profiles"]["draft"]
    draft["error"] = "it does not draft"
    model["backends"][draft["backend"]]["error"] = "killed by signal 9"
    page.route("**/status", lambda route: route.fulfill(json=status))
    visit(page, server)
    notes = page.locator(".backend").first.locator(".note")
    expect(notes).to_have_text(["it does not draft", "Last error: killed by signal 9"])
    expect(notes).to_have_class(["note bad", "note"])


def test_from_no_data_to_a_live_request_to_a_gateway_that_is_gone(page, tmp_path):
    with gateway.serve(tmp_path, config_of(tmp_path, {"off": {}})) as server:
        page.add_init_script(HURRY)
        page.goto(f"{server.url}/draftgate/")
        expect(page.locator(".empty")).to_contain_text(f"curl {server.url}/v1/chat/completions")
        expect(page.get_by_label("API key")).to_be_hidden()
        chat(server, "off")
        expect(page.locator(".requests")).to_contain_text("The client asked for this profile.")
        expect(page.locator(".empty")).to_have_count(0)
    expect(page.get_by_text("No status from the gateway")).to_be_visible()


def test_the_verdict_heads_a_phone_s_page_before_any_traffic_and_after(page, server, searched):
    (status, requests), after, winner = searched
    page.set_viewport_size({"width": 360, "height": 740})
    page.add_init_script(HURRY)
    page.route("**/status", lambda route: route.fulfill(json=status))
    page.route("**/requests?*", lambda route: route.fulfill(json={"requests": requests}))
    page.goto(f"{server.url}/draftgate/")
    expect(page.locator(".verdict")).to_contain_text("No verdict yet")
    expect(page.locator(".search")).to_contain_text("To try when idle")
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    status, requests = after
    expect(page.locator(".verdict.gained")).to_contain_text("× your command")
    expect(page.locator(".verdict")).to_be_in_viewport()
    expect(page.locator(".search li").first).to_contain_text(winner)
    expect(page.locator(".command")).to_contain_text("--spec-type draft-mtp")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_loss_and_the_re_reads_are_shown(page, server):
    status = server.status()
    model = status["models"][NAME]
    model["gain"] |= {"ratio": 0.8, "low": 0.7, "high": 0.9, "verdict": "0.80× your command"}
    model["rereads"]["swap"] |= {"count": 2, "seconds": 16}
    model["rereads"]["new"] |= {"count": 9, "seconds": 70}
    page.route("**/status", lambda route: route.fulfill(json=status))
    visit(page, server)
    expect(page.locator(".verdict.lost")).to_have_text("0.80× your command")
    expect(page.locator(".rereads")).to_contain_text("re-reads: 16.0 s in 2 reads after a swap")
    expect(page.locator(".rereads")).not_to_contain_text("9 reads")


def test_the_button_unloads_and_says_why_it_could_not(page, tmp_path):
    with gateway.serve(tmp_path, config_of(tmp_path, {"off": {}}, api_keys=[KEY])) as server:
        visit(page, server)
        refusal = {"status": 403, "json": {"error": {"message": "Not from here."}}}
        page.route("**/unload", lambda route: route.fulfill(**refusal), times=1)
        button = page.get_by_role("button", name="Unload")
        button.click()
        expect(page.get_by_role("alert")).to_contain_text("was not unloaded: Not from here.")
        button.click()
        expect(page.locator(".state")).to_have_text("stopped")
        expect(button).to_be_hidden()
        assert server.profiles()["off"]["pid"] is None
