"""The playground's Learning view in Chromium at 375 px, on a store that has recovered from drift.

The browser's requests are answered in this process, so no cluster is needed.
"""

from types import SimpleNamespace

import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.testclient import TestClient

from compass.errors import NotFound, Unauthorized, Unavailable
from compass.evaluation.metrics import compute_wilson_interval
from compass.learning.status import build_status
from deployments.ingress.static import build_static_routes
from harness.playground import MOBILE_VIEWPORT, click_button, enter_key
from tests.evaluation.test_report_browser import focus_by_keyboard
from tests.learning.test_store import Server

pytestmark = pytest.mark.slow

URL = "http://127.0.0.1:8000"
QUESTION_ID = "<img src=x>" + "long" * 20


@pytest.fixture(scope="module")
def status(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("learning") / "learned")
    server.serve_requests(400)
    server.serve_requests(750, label_shift=1)
    status = build_status(server.database)
    server.database.close()
    status.questions[0].id = QUESTION_ID
    return status


@pytest.fixture
def view(browser, status):
    """`view.reply` is the body, or the error, of `/v1/learning` for the key `secret`."""
    client, errors = TestClient(Starlette(routes=build_static_routes())), []

    def answer_request(route):
        path = route.request.url.removeprefix(URL)
        if not path.startswith("/v1/"):
            response = client.get(path)
            return route.fulfill(body=response.content, headers=dict(response.headers))
        reply = view.reply if path == "/v1/learning" else {"models": []}
        if route.request.headers.get("authorization") != "Bearer secret":
            reply = Unauthorized("No key.")
        if isinstance(reply, Exception):
            return route.fulfill(status=reply.status, json=reply.format_body())
        return route.fulfill(json=reply)

    with browser.new_page(viewport=MOBILE_VIEWPORT) as page:
        view = SimpleNamespace(page=page, reply=status.model_dump(mode="json"))
        page.route("**/*", answer_request)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Content Security" in line.text and errors.append(line))
        page.goto(f"{URL}/?learning")
        expect(page.locator("#learning-summary")).to_have_text("This server needs an API key.")
        enter_key(page, "secret")
        expect(page.locator("#learning-summary")).to_contain_text("Heads answer 1 of 1 question.")
        yield view
    assert errors == []


def test_charts_and_history_are_read_by_keyboard(view, status):
    page, [question] = view.page, status.questions
    expect(page.get_by_role("heading", level=3)).to_have_text(QUESTION_ID)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    events = page.locator(".events li")
    expect(events).to_have_count(len(question.events))
    expect(events.filter(has_text="Returned to the teacher")).to_have_count(1)
    expect(events.filter(has_text="Promoted").first).to_contain_text(question.version)

    low, high = compute_wilson_interval(question.error_count, question.sampled_count)
    readout = page.locator(".readout")
    expect(readout).to_contain_text(
        f"({question.error_count} of {question.sampled_count} samples), "
        f"95% range {low:.1%} to {high:.1%}."
    )
    focus_by_keyboard(page.get_by_role("slider"))
    page.keyboard.press("Home")
    for _ in range(2):
        page.keyboard.press("ArrowRight")
    local_count = question.history[2].local_count
    expect(readout).to_contain_text(f"Coverage {local_count / 100:.1%} ({local_count} of 100")
    x, y = page.locator(".line").first.get_attribute("d").split("L")[2].split(",")
    expected = 1000 * 300 / question.request_count, 1000 * (1 - local_count / 100)
    assert local_count and (float(x), float(y)) == pytest.approx(expected, abs=0.1)
    expect(page.locator(".cursor").last).to_have_attribute("d", f"M{x},0V1000")

    click_button(page, "Time")
    expect(page.locator(".x-labels").first).not_to_contain_text("requests")
    click_button(page, "Ask")
    expect(page.get_by_role("button", name="Run", exact=True)).to_be_visible()
    assert page.url == f"{URL}/"


def test_a_failure_keeps_the_charts_and_another_key_removes_them(view):
    page, summary = view.page, view.page.locator("#learning-summary")
    view.reply = Unavailable("The learner is down.")
    click_button(page, "Refresh")
    expect(summary).to_contain_text("The learner is down.")
    expect(page.locator(".chart")).to_have_count(2)
    enter_key(page, "other")
    expect(summary).to_have_text("The server does not accept this key.")
    expect(page.locator(".chart")).to_have_count(0)
    view.reply = NotFound("No such path.")
    enter_key(page, "secret")
    expect(summary).to_contain_text("compass serve --learn DIRECTORY")
