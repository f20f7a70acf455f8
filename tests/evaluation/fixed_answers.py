"""200 tickets and four versions with fixed answers, so that every metric of a report is known.

Only 3 tickets have the team `legal`, and 12 have urgency 2: in both cases the first ones. An
incorrect answer has sureness 0.6, and a correct one 0.9.
"""

from dataclasses import replace

from compass.contract.listing import FallbackInfo
from compass.contract.tuned import Measured, TunedQuestion, compute_wording_key
from compass.errors import ModelError
from tests.evaluation.stubs import make_case, make_choice, run_stub

TEAM = make_choice("billing", "legal", "technical") | {"instructions": "Which team handles this?"}
URGENCY = {"type": "score", "criteria": ["Can wait", "This week", "Blocked right now"]}
TICKET_COUNT = 200
_MISSED_INDICES = {
    "old": {"team": range(3, 27), "urgency": range(5)},
    "new": {"team": range(3), "urgency": range(11)},
    "best": {"team": range(0), "urgency": range(5)},
    "close": {"team": range(0), "urgency": range(6)},
}


def format_state(index):
    return f"Ticket {index}: the invoice page times out, and we were charged twice."


CASES = [
    make_case(format_state(index), label, question, "tickets", name, case_id=f"{name}-{index}")
    for index in range(TICKET_COUNT)
    for name, question, label in [
        ("team", TEAM, 1 if index < 3 else 2 * (index % 2)),
        ("urgency", URGENCY, 2 if index < 12 else index % 2),
    ]
]


def run_version(version, failed_count=0):
    """The last `failed_count` cases fail."""
    replies = []
    for position, each in enumerate(CASES):
        [(question_id, label)] = each.labels.items()
        is_missed = position // 2 in _MISSED_INDICES[version][question_id]
        verdict, sureness = ((label + 2) % 3, 0.6) if is_missed else (label, 0.9)
        replies.append([sureness if i == verdict else (1 - sureness) / 2 for i in range(3)])
    replies[len(CASES) - failed_count :] = [ModelError("Out of memory.")] * failed_count
    return run_stub(CASES, replies, version)


def run_cascade(failed_count=0):
    """Return a cascade with the heads of `new` and the fallback `best`, at a budget of 2%.

    It escalates the last 50 tickets. So its heads make 3 errors on `team` and 11 on `urgency`.
    """
    head_run, fallback_run = run_version("new", failed_count), run_version("best")
    case_results = head_run.case_results
    for position in range(2 * (TICKET_COUNT - 50), len(CASES) - failed_count):
        result = fallback_run.case_results[position]
        answers = [replace(answer, escalated=True) for answer in result.answers]
        case_results[position] = replace(result, answers=answers, input_tokens=2, fallback_tokens=1)
    measured = Measured(
        n_labels=99, accuracy=0.9, calibration_error=0, threshold=0.55, error_budget=0.02
    )
    questions = [question for case in CASES[:2] for question in case.request.questions.values()]
    return replace(
        head_run,
        name="cascade",
        tuned=[TunedQuestion(key=compute_wording_key(q), measured=measured) for q in questions],
        fallback=FallbackInfo(name="best", error_budget=0.02),
        fallback_run=fallback_run,
    )
