"""Running a request, and the display of its answers."""

import re

import pytest
from playwright.sync_api import expect

from compass.contract.request import Score
from compass.contract.response import build_answer
from compass.errors import Overloaded
from harness.playground import (
    DECIDE_URL,
    DESKTOP_VIEWPORT,
    MOBILE_VIEWPORT,
    MODELS_URL,
    PROGRESS_SELECTOR,
    assert_problem,
    click_button,
    copy_text,
    enter_key,
    get_control,
    run_request,
)
from tests.server.playground.helpers import TINY, TUNED, get_question_ids


def test_example_displays_server_answers_and_glossary(page):
    body = run_request(page).json()
    team, refund, urgency = body["answers"].values()
    expected = [
        *team["probabilities"].values(),
        *(refund["noul"], 1 - refund["noul"]),
        *urgency["probabilities"].values(),
    ]
    expect(page.locator(".value")).to_have_text([f"{p:.1%}" for p in expected])
    widths = page.locator(".fill").evaluate_all(
        "fills => fills.map(fill => fill.offsetWidth / fill.parentNode.offsetWidth)"
    )
    assert widths == pytest.approx(expected, abs=0.01)
    verdicts = page.locator(".verdict")
    expect(verdicts.first).to_have_text(f"{team['choice']}confidence {team['confidence']:.2f}")
    level = max(urgency["probabilities"], key=urgency["probabilities"].get)
    expect(verdicts.last).to_contain_text(
        f"{level} · {urgency['legend'][level]}score {urgency['score']:.2f} on a scale of 0 to 2"
    )
    tokens = body["usage"]["input_tokens"]
    expect(page.locator(".summary")).to_contain_text(re.compile(rf"{tokens} tokens in .*model\s\d"))
    expect(page.get_by_role("status")).to_have_text(f"Answered by {TINY}.")
    page.get_by_text("What confidence, score and tokens mean").click()
    assert {"Confidence", "Score", "Tokens"} <= set(page.get_by_role("term").all_inner_texts())
    confidence = build_answer(Score(type="score", criteria=[*"abc"]), [0.58, 0.12, 0.3]).confidence
    expect(page.locator("#glossary")).to_contain_text(
        f"58%, 12% and 30% have confidence {confidence:.2f}"
    )


def test_repeated_run_sends_one_request(page):
    pending = []
    with page.route(DECIDE_URL, lambda route: pending.append(route)):
        run = page.get_by_role("button", name="Run", exact=True)
        run.dblclick()
        page.keyboard.press("Control+Enter")
        expect(page.locator("#progress")).to_be_visible()
        assert len(pending) == 1
        pending[0].continue_()
        expect(page.locator("#results")).to_be_visible(timeout=30_000)
        run.dispatch_event("click", {"detail": 2})  # a second click that follows a fast response
        assert page.locator(PROGRESS_SELECTOR).count() == 0


@pytest.mark.parametrize("notice", ["The answers are below.", "cannot be reached"])
def test_response_does_not_scroll_away_from_the_edited_textarea(page, notice):
    page.set_viewport_size(MOBILE_VIEWPORT)
    state, pending = get_control(page, "State"), []
    with page.route(DECIDE_URL, lambda route: pending.append(route)):
        click_button(page, "Run")
        expect(page.locator("#progress")).to_be_visible()
        state.click()
        page.keyboard.type("More")
        (pending[0].continue_ if "answers" in notice else pending[0].abort)()
        expect(page.locator(PROGRESS_SELECTOR)).to_have_count(0, timeout=30_000)
    expect(state).to_be_in_viewport(ratio=1)
    expect(page.locator("#notice")).to_contain_text(notice)


def test_model_loading_time_is_displayed(page, server):
    listing = {
        "models": [model | {"x_status": "loading"} for model in server.list_models().values()]
    }
    pending = []
    with (
        page.route(MODELS_URL, lambda route: route.fulfill(json=listing)),
        page.route(DECIDE_URL, lambda route: pending.append(route)),
    ):
        click_button(page, "Run")  # the page's cached status is still ready
        expect(page.locator("#progress")).to_contain_text(f"Loading {TINY}", timeout=30_000)
        timing = {"server-timing": "queue;dur=100, model;dur=900, total;dur=21000"}
        pending[0].fulfill(response=pending[0].fetch(), headers=timing)
        expect(page.locator(".summary")).to_contain_text("in 21.0 sloading 20.0 s, model 900 ms")


def test_version_names_are_sticky_and_outdated_answers_are_marked(page):
    get_control(page, "Compare with").select_option(TUNED)
    run_request(page)
    names = page.locator("#names strong")
    expect(names).to_have_text([TINY, TUNED])
    for size in (DESKTOP_VIEWPORT | {"height": 500}, MOBILE_VIEWPORT | {"height": 400}):
        page.set_viewport_size(size)
        page.locator(".bar").last.scroll_into_view_if_needed()
        expect(page.locator(".summary").first).not_to_be_in_viewport()
        expect(names.last).to_be_in_viewport(ratio=1)
        left, right = (item.bounding_box() for item in page.locator(".answer ul").all()[-2:])
        assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]

    warning = page.locator("#outdated")
    get_control(page, "Compare with").select_option("tiny")
    expect(warning).to_contain_text("another choice of versions")
    get_control(page, "Compare with").select_option(TUNED)
    expect(warning).to_be_hidden()
    get_control(page, "State").fill("Something else")
    expect(warning).to_contain_text("Edited since")


def test_tuned_questions_load_and_their_answers_have_badges(page, server):
    tuned_ids = [entry["id"] for entry in server.list_models()[TUNED]["x_tuned"]]
    get_control(page, "Version").select_option(TUNED)
    click_button(page, "Use its questions")
    assert get_question_ids(page) == tuned_ids
    click_button(page, "Add question")
    page.keyboard.type("0")  # JSON.parse would move this id to the front
    get_control(page, "Instructions").last.fill("Is this a question that no head knows?")
    is_cleared = "x-compass-clears-threshold" in run_request(page).headers
    badges = ["tuned", "clears threshold" if is_cleared else "not cleared", "not tuned"]
    expect(page.locator(".badge")).to_have_text(badges)

    hidden = {"models": [server.list_models()[TUNED] | {"x_tuned": [{"key": "0" * 32}]}]}
    with page.route(MODELS_URL, lambda route: route.fulfill(json=hidden)):
        run_request(page)
        expect(page.locator("#tuned")).to_contain_text("1 question, which this server does not")


def test_failed_run_preserves_answers_and_focus(page):
    run_request(page)
    answers = page.locator("#answers").text_content()
    overloaded = {
        "status": 529,
        "json": Overloaded("Busy.").format_body(),
        "headers": {"retry-after": "3"},
    }
    failures = {
        "Busy. Try again in 3 s.": lambda route: route.fulfill(**overloaded),
        "The server cannot be reached.": lambda route: route.abort("connectionreset"),
        "with status 502": lambda route: route.fulfill(status=502, body="<b>Bad gateway</b>"),
    }
    page.set_viewport_size(MOBILE_VIEWPORT)
    for message, handler in failures.items():
        with page.route(DECIDE_URL, handler):
            get_control(page, "State").press("Control+Enter")
            expect(page.locator(".problem", has_text=message)).to_be_in_viewport(ratio=1)
        expect(get_control(page, "State")).to_be_focused()
        expect(page.locator("#outdated")).to_contain_text("from an earlier run")
        assert page.locator("#answers").text_content() == answers

    pending = []
    with page.route(DECIDE_URL, lambda route: pending.append(route)):
        click_button(page, "Run")
        with page.expect_event("requestfailed"):
            click_button(page, "Cancel")
        pending.pop().abort()
    expect(page.locator(PROGRESS_SELECTOR)).to_have_count(0)
    assert page.locator("#answers").text_content() == answers


def test_versions_are_listed_only_with_a_valid_key(initial_page, server):
    page, key = initial_page, get_control(initial_page, "API key")
    options = get_control(page, "Version").locator("option")
    for text, message in [("wrong", "does not accept this key"), ("clé", "printable ASCII")]:
        enter_key(page, text)
        assert_problem(key, message)
        expect(options).to_have_text(["compass-latest"])
    enter_key(page, f" {server.key} ")
    expect(options).to_have_count(len(server.list_models()))
    expect(page.locator(".problem")).to_have_count(0)


def test_api_key_is_required_and_never_stored(initial_page, server):
    page, key = initial_page, get_control(initial_page, "API key")
    expect(key).to_have_accessible_description("This server needs an API key.")
    page.set_viewport_size(MOBILE_VIEWPORT)
    enter_key(page, "wrong")
    click_button(page, "Run")
    assert_problem(key, "The server does not accept this key.")
    enter_key(page, server.key)
    get_control(page, "Version").select_option(TINY)
    assert run_request(page).ok
    expect(page.locator(".problem")).to_have_count(0)
    assert page.evaluate("localStorage.length + document.cookie") == "0"
    stored = page.evaluate("JSON.stringify([sessionStorage, history.state, location])")
    assert TINY in stored and server.key not in stored + copy_text(page, "Copy link")
