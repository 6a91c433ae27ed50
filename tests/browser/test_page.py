"""The page itself, in a headless Chromium: the one on the PATH, or else Playwright's own."""

import re
import shutil
from urllib.parse import urlsplit

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.evaluation.test_replay import Tolls
from tests.helpers import BRIEF, ROOT, rows

pytestmark = pytest.mark.slow
MARKUP = '<img src=x onerror="window.ran=1"></script>'
expect.set_options(timeout=60_000)


class Named(Tolls):
    def step(self, actions):
        *outcome, _ = super().step(actions)
        return *outcome, {"a": {MARKUP: 1, "said": MARKUP}}


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
        yield playwright.chromium.launch(
            executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )


@pytest.fixture
def page(browser):
    """No script may fail, and nothing may be fetched from elsewhere."""
    page = browser.new_page(viewport={"width": 1400, "height": 1000})
    errors, hosts = [], set()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
    yield page
    page.close()
    assert not errors and hosts <= {"127.0.0.1", None}


def listed(page):
    return page.locator("#episodes tbody button.link")


def worst_first(episodes):
    return [str(row["episode"]) for row in sorted(episodes, key=lambda row: row["return"])][:25]


def test_a_long_log_is_shown_in_part_at_once_and_then_whole(page, serve, relay, monkeypatch):
    monkeypatch.setattr("marl.browser.table.BLOCK", 2000)
    page.goto(serve(relay))
    expect(page.get_by_text("is still being read")).to_be_visible()
    page.get_by_role("button", name="return", exact=True).click()
    expect(page.get_by_text("is still being read")).to_be_hidden()
    expect(listed(page)).to_have_text(worst_first(rows(relay, "episodes")))


def test_the_table_sorts_and_filters_and_a_dip_leads_to_its_episodes(page, serve, relay):
    logged = rows(relay, "episodes")
    page.goto(serve(relay))
    page.get_by_role("button", name="return", exact=True).click()
    expect(listed(page)).to_have_text(worst_first(logged))
    page.get_by_label("most return").fill("-3.5")
    page.keyboard.press("Enter")
    expect(listed(page)).to_have_text(worst_first(row for row in logged if row["return"] <= -3.5))

    metrics = rows(relay)
    dip = min(range(len(metrics)), key=lambda row: metrics[row]["return"])
    point = [metrics[dip]["step"], metrics[dip]["return"]]
    x, y = page.evaluate("([x, y]) => [curves.charts[0].valToPos(x, 'x'), curves.charts[0].valToPos(y, 'y')]", point)
    width = page.locator(".u-over").first.bounding_box()["width"]
    page.locator(".u-over").first.click(position={"x": min(max(x, 2), width - 2), "y": y})
    expect(listed(page)).to_have_text(worst_first(row for row in logged if row["step"] == point[0]))

    page.get_by_role("button", name="Clear filters").click()
    page.get_by_role("button", name="evaluation").click()
    expect(listed(page)).to_have_text([f"eval-{each}" for each in worst_first(rows(relay, "evaluation_episodes"))])


def test_the_player_plays_steps_scrubs_and_links_to_a_step(page, serve, relay):
    page.goto(serve(relay))
    listed(page).first.click()
    counter = page.locator(".controls output")
    page.get_by_label("Speed").select_option("4")
    expect(counter).to_have_text("step 10 of 10")
    expect(page.locator(".play")).to_have_text("Play")
    shown = page.locator(".agents tbody tr td:last-child").all_inner_texts()
    assert list(map(float, shown)) == pytest.approx(list(rows(relay, "episodes")[-1]["returns"].values()), rel=2e-3)

    page.locator("h2").click()
    for key, step in (("Home", 0), ("ArrowRight", 1), ("Shift+ArrowRight", 10), ("ArrowLeft", 9)):
        page.keyboard.press(key)
        expect(counter).to_have_text(f"step {step} of 10")
    later = page.locator(".stage img").get_attribute("src")
    page.get_by_label("Step", exact=True).fill("4")
    assert page.locator(".stage img").get_attribute("src") != later
    rounds = page.locator(".cards").inner_text()
    assert all(word in rounds for word in ("round 2", "commits", "heard agent_", "lost agent_"))

    link = page.url
    page.goto("about:blank")
    page.goto(link)
    expect(counter).to_have_text("step 4 of 10")
    expect(page.locator(".cards")).to_have_text(rounds, use_inner_text=True)


def test_two_play_side_by_side_and_can_be_taken_away(page, serve, relay, own, tmp_path):
    seed = rows(relay, "episodes")[3]["seed"]
    page.goto(serve(relay, own) + "#play=relay/3")
    page.locator("button.beside").first.click()
    expect(page.locator(".screen h2")).to_have_text(["relay · 3", "relay · 59"])
    page.get_by_label("Beside it, on its seed…").first.select_option("own/best")
    expect(page.locator(".screen .facts")).to_contain_text([f"seed {seed}"] * 2)
    left, right = (screen.bounding_box() for screen in page.locator(".screen").all())
    assert left["y"] == right["y"] and left["x"] < right["x"]

    for kind in ("GIF", "HTML"):
        with page.expect_download() as download:
            page.get_by_role("button", name=kind).first.click()
        download.value.save_as(tmp_path / f"a.{kind.lower()}")
    assert Image.open(tmp_path / "a.gif").n_frames == 11
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390")

    page.goto((tmp_path / "a.html").as_uri() + "#step=7")
    expect(page.locator(".controls output")).to_have_text("step 7 of 10")
    expect(page.locator(".stage img:visible")).to_have_count(2)


def test_names_stay_text_and_an_environment_that_cannot_draw_has_its_rounds(page, serve, train, tmp_path):
    run = train(f"{__file__}:Named", **BRIEF)
    page.goto(serve(run.path) + "#play=run0/1&step=2")
    expect(page.locator("#episodes thead")).to_contain_text(MARKUP)
    with page.expect_download() as download:
        page.get_by_role("button", name="HTML").click()
    download.value.save_as(tmp_path / "a.html")
    for address in (page.url, (tmp_path / "a.html").as_uri() + "#step=2"):
        page.goto(address)
        expect(page.locator(".card").first).to_contain_text(re.compile(f"round 1.*said {re.escape(MARKUP)}"))
        expect(page.locator(".notice")).to_contain_text("draws no picture")
        assert page.evaluate("window.ran") is None and page.locator("img:visible").count() == 0


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        ("marl/assignment-v0", {}, r"was granted \d"),
        ("marl/pollution-v0", {"payments": 4}, r"erms.*: play \d, and (pay|receive) .*(agreed|no deal)"),
    ],
)
def test_it_shows_claims_and_deals(page, serve, train, env, settings, words):
    page.goto(serve(train(env, **BRIEF, **settings).path) + "#play=run0/0&step=1")
    expect(page.locator(".card").first).to_contain_text(re.compile(words))


def test_it_follows_a_run_that_is_still_training_and_outlives_damage(page, serve, own):
    (own / "result.json").unlink()
    log = (own / "episodes.jsonl").read_text()
    (own / "episodes.jsonl").write_text(log[:-30])
    page.goto(serve(own))
    expect(listed(page).first).to_have_text("58")
    (own / "episodes.jsonl").write_text(log)
    (own / "metrics.jsonl").unlink()
    for path in own.glob("episodes/training_*"):
        path.write_bytes(b"half")
    expect(listed(page).first).to_have_text("59")
    expect(page.locator("#problems")).to_contain_text("metrics.jsonl cannot be read")
    listed(page).first.click()
    expect(page.locator(".screen .notice")).to_contain_text("is damaged")
    page.get_by_role("button", name="evaluation").click()
    page.get_by_role("button", name="eval-0").click()
    expect(page.locator(".stage img")).to_be_visible()


def test_an_older_run_opens_and_says_why_it_cannot_be_played(page, serve):
    page.goto(serve(next((ROOT / "tests/fixtures").rglob("episodes.jsonl")).parent))
    expect(page.locator("#episodes .notice")).to_contain_text("an earlier release")
    listed(page).first.click()
    expect(page.locator(".screen .notice")).to_contain_text("began under an earlier release")
