"""Decides which questions of a request are recorded, and which are sampled for the teacher."""

from cachetools import LRUCache

from compass.contract.request import Question, Request
from compass.contract.response import Answer, get_distribution
from compass.contract.tuned import compute_wording_key
from compass.learning.messages import ObservedQuestion, Routes
from deployments.messages import count_chars

MIN_OCCURRENCES = 10
_MAX_COUNTED_QUESTIONS = 20_000
_MAX_QUESTION_CHARS = 100_000
_MAX_SHARED_QUESTIONS = 256

type Samples = dict[str, ObservedQuestion]
"""By question id. Their answers are not yet set."""


class Sampler:
    def __init__(self) -> None:
        self._counts: LRUCache[tuple[str, str], int] = LRUCache(_MAX_COUNTED_QUESTIONS)
        # Observations share one object for a question, so that a call serializes it once.
        self._questions: LRUCache[tuple[str, str], Question] = LRUCache(_MAX_SHARED_QUESTIONS)

    def sample_questions(
        self, request: Request, tenant: str, routes: Routes, draw: float
    ) -> Samples:
        """`draw` is uniform on [0, 1), and independent of `request`. At 1, nothing is sampled."""
        samples = {}
        for name, question in request.questions.items():
            key = tenant, compute_wording_key(question)
            if key in routes.rates:
                rates = routes.rates[key]
            else:
                count = self._counts[key] = self._counts.get(key, 0) + 1
                recurs = count >= MIN_OCCURRENCES and count_chars([question]) <= _MAX_QUESTION_CHARS
                rates = routes.new_question_rates if recurs else None
            if rates:
                flags = draw < rates.audit_rate, draw < rates.sample_rate
                shared = self._questions.setdefault(key, question)
                samples[name] = ObservedQuestion(name, key[1], shared, *flags, None, None)
        return samples


def add_answer(observed: ObservedQuestion, answer: Answer, is_local: bool) -> ObservedQuestion:
    probabilities = get_distribution(observed.question, answer)
    if is_local:
        return observed._replace(head_verdict=probabilities.index(max(probabilities)))
    return observed._replace(teacher_probabilities=probabilities)
