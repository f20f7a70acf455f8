"""The report in Chromium, at 375 px and by keyboard, from the answers in `fixed_answers`."""

import re

import pytest
from playwright.sync_api import expect

from compass.evaluation.evaluate import Evaluation
from compass.evaluation.report import render_report
from harness.playground import DESKTOP_VIEWPORT, MOBILE_VIEWPORT
from tests.evaluation.fixed_answers import format_state, run_cascade, run_version
from tests.evaluation.stubs import make_case, make_choice, run_stub

pytestmark = pytest.mark.slow

FIND_OVERFLOWING = """() => [...document.querySelectorAll("main *:not(.scroll *)")]
    .filter(element => element.getBoundingClientRect().right > innerWidth)
    .map(element => element.outerHTML)"""


@pytest.fixture(scope="module")
def open_report(browser):
    page = browser.new_page(viewport=MOBILE_VIEWPORT)

    def open_runs(*model_runs):
        page.goto("about:blank")
        page.set_viewport_size(MOBILE_VIEWPORT)
        page.set_content(render_report(Evaluation.from_runs(model_runs)))
        return page

    return open_runs


def get_rows(parent):
    """Return the text of each cell of each body row."""
    return parent.locator("tbody tr").evaluate_all(
        r"rows => rows.map(row => [...row.cells].map(c => c.innerText.replace(/\s+/g, ' ').trim()))"
    )


def focus_by_keyboard(control):
    for _ in range(20):
        control.page.keyboard.press("Tab")
        if control.evaluate("element => element === document.activeElement"):
            break
    expect(control).to_be_focused()


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        (
            ("old", "new"),
            r"new is more accurate than old\. Accuracy is 96\.5% against 92\.8%, on 400 answers\. "
            r"In percentage points, the difference is 3\.8 in favour of new \(95% range: 1\.\d to",
        ),
        (("best", "new"), r"new is less accurate than best\..* is 2\.2 in favour of best"),
        (
            ("best", "close"),
            r"no clear difference between close and best\..* "
            r"range: \d\.\d in favour of best to \d\.\d in favour of close",
        ),
    ],
    ids=["better", "worse", "unclear"],
)
def test_finding_is_on_the_first_screen_and_names_the_favoured_version(
    open_report, versions, expected
):
    finding = open_report(*map(run_version, versions)).locator(".verdict")
    expect(finding).to_be_in_viewport(ratio=1)
    assert re.search(expected, " ".join(finding.inner_text().split()))


def test_three_versions_are_ranked_and_failed_cases_are_reported(open_report):
    page = open_report(run_version("old"), run_version("new", failed_count=2), run_version("best"))
    claims = page.locator(".verdict strong")
    pairs = [("best", "new"), ("new", "old"), ("best", "old")]
    expect(claims).to_have_text([f"{new} is more accurate than {old}." for new, old in pairs])
    expect(claims.last).to_be_in_viewport(ratio=1)
    expect(page.locator("#findings")).to_contain_text("new: 2 of 400 cases failed")
    failures = get_rows(page.locator("h4:text('Failed cases') + table"))
    assert failures == [["tickets", f"{q}-199", "Out of memory."] for q in ("team", "urgency")]

    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.evaluate(FIND_OVERFLOWING) == []
    labels = page.locator("#thresholds tbody tr:first-child td:nth-child(n + 3)").evaluate_all(
        "cells => cells.map(cell => getComputedStyle(cell, '::before').content.slice(1, -1))"
    )
    assert labels == ["Threshold", "Coverage", "Accuracy if decided", "Worst option"]
    page.set_viewport_size(DESKTOP_VIEWPORT)
    assert page.evaluate(FIND_OVERFLOWING) == []


def test_changed_answers_open_by_keyboard_and_show_their_states(open_report):
    page = open_report(run_version("old"), run_version("new"))
    focus_by_keyboard(page.get_by_text("Answers that changed: 33"))
    page.keyboard.press("Enter")
    rows = get_rows(page.locator(".comparison details"))
    assert [row[-1] for row in rows] == ["broken"] * 9 + ["fixed"] * 24
    level = "2 · Blocked right now"
    case_text = f"urgency-5 · tickets / urgency {format_state(5)}"
    assert rows[3] == [case_text, level, level, "1 · This week", "broken"]
    assert all("charged twice" in row[0] for row in rows)


def test_each_question_has_a_threshold_and_a_worst_option(open_report):
    page = open_report(run_version("old"), run_version("new"))
    rows = get_rows(page.locator("#thresholds"))
    assert {row[2] for row in rows} == {"0.900 for 95% accuracy, certified on these cases"}
    assert [(row[0], row[1], row[3]) for row in rows] == [
        ("tickets / team", "old", "88.0% 176 of 200"),
        ("tickets / team", "new", "98.5% 197 of 200"),
        ("tickets / urgency", "old", "97.5% 195 of 200"),
        ("tickets / urgency", "new", "94.5% 189 of 200"),
    ]
    assert [row[5] for row in rows] == [
        "billing recall 87.8%, 86 of 98",
        "legal recall 0.0%, 0 of 3, too rare to test",
        "2 · Blocked right now recall 58.3%, 7 of 12",
        "2 · Blocked right now recall 8.3%, 1 of 12",
    ]
    team = page.locator(".question").first
    expect(team.get_by_text("target 95%")).to_be_visible()
    expect(team.locator(".threshold")).to_have_text(
        ["old: threshold 0.900", "new: threshold 0.900"]
    )
    assert not re.search(r"0\.96[45]|0\.92[78]", page.locator("main").inner_text())


def test_options_are_listed_lowest_recall_first_with_their_change(open_report):
    page = open_report(run_version("old"), run_version("new"))
    regression = "Recall of “2 · Blocked right now” in tickets / urgency fell from 7 of 12 to 1 of"
    expect(page.get_by_text(regression)).to_be_in_viewport(ratio=1)
    team, urgency = (get_rows(table) for table in page.locator(".question .grouped").all())
    assert [row[1:] for row in urgency[:2]] == [
        ["old", "58.3% 7 of 12", "100.0% 7 of 7", ""],
        ["new", "8.3% 1 of 12", "100.0% 1 of 1", "50.0 points lower clearly worse"],
    ]
    assert [row[0] for row in team[::2]] == ["legal", "billing", "technical"]
    assert team[0][3] == "20.0% 3 of 15"
    assert team[1][2:] == [
        "0.0% 0 of 3, too rare to test",
        "never answered",
        "100.0 points lower may be chance",
    ]


def test_cascade_has_its_errors_beside_the_budget_and_its_cost_beside_the_fallback(open_report):
    page = open_report(run_cascade())
    finding = page.locator(".verdict.cascade")
    expect(finding).to_be_in_viewport(ratio=1)
    expect(finding).to_have_text(
        "cascade is over its error budget of 2% on 'urgency'. It called best for 25.0% of 400 "
        "cases. Accuracy is 96.5% against 98.8% for the fallback alone (clearly lower)."
    )
    assert get_rows(page.locator("section.cascade")) == [
        ["tickets / team", "200", "75.0%", "1.5%", "0.5-4.3%", "2%", "unclear"],
        ["tickets / urgency", "200", "75.0%", "5.5%", "3.1-9.6%", "2%", "over"],
        ["tickets / team", "50 of 200", "98.5%", "100.0%", "unclear", "3"],
        ["tickets / urgency", "50 of 200", "94.5%", "97.5%", "worse", "6"],
        ["cascade", "100", "100", "400"],
        ["best alone", "400", "400", "0"],
    ]
    assert {tuple(row[2:4]) for row in get_rows(page.locator("#thresholds"))} == {
        ("0.550 for an error budget of 2%, stored by tune", "75.0% 150 of 200")
    }
    expect(page.locator(".target")).to_have_count(0)
    assert page.evaluate(FIND_OVERFLOWING) == []


def test_wide_matrix_has_a_cue_and_scrolls_by_keyboard(open_report):
    question = make_choice(*(f"{'long' * 20}_{index}" for index in range(20)))
    page = open_report(run_stub([make_case("x" * 500, 1, question)], [[1] + [0] * 19]))
    assert page.evaluate(FIND_OVERFLOWING) == []
    expect(page.get_by_text("Scroll sideways")).to_be_visible()
    matrix = page.get_by_role("region", name="Confusion matrix")
    focus_by_keyboard(matrix)
    page.keyboard.press("ArrowRight")
    expect(matrix).not_to_have_js_property("scrollLeft", 0)
