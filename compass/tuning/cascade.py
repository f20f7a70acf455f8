"""Turns a tuned version into a cascade, by certifying its heads on held-out cases."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from compass.contract.response import get_distribution
from compass.contract.tuned import Measured, compute_wording_key
from compass.data.labels.case import Case, hash_state
from compass.deciders.local import LocalDecider
from compass.deciders.resolution import ModelReference
from compass.errors import CompassError, UsageError
from compass.evaluation.budget import (
    Certificate,
    certify_budget,
    compute_required_row_count,
    find_rare_option_threshold,
)
from compass.progress import ProgressCallback
from compass.tuning.dataset import LabelSource, classify_label
from compass.tuning.search import SearchResult
from compass.versions.directory import FALLBACK_PREFIX
from compass.versions.head_files import replace_heads
from compass.versions.hub import pin_source
from compass.versions.spec import Fallback, Head
from compass.versions.version import Version, find_version

_CERTIFICATION_FRACTION = 1 / 3
_MAX_CERTIFICATION_CASES = 5000


class FallbackModel(NamedTuple):
    spec: Fallback
    files: Mapping[str, bytes]
    """Those that a cascade adds to its own."""
    weights_key: str | None

    @classmethod
    def from_reference(cls, reference: ModelReference, error_budget: float) -> FallbackModel:
        """A server is not contacted."""
        if not 0 < error_budget < 1:
            raise UsageError(f"The error budget is between 0 and 1 (got {error_budget:g}).")
        if reference.address:
            url, name = str(reference.address), str(reference.model)
            return cls(Fallback(name=name, url=url, error_budget=error_budget), {}, None)
        version = find_version(reference.model)
        if version.spec.fallback:
            raise UsageError(f"{version.spec.name} is a cascade, so it cannot be a fallback.")
        spec = Fallback(
            name=version.spec.name, version=pin_source(version.spec), error_budget=error_budget
        )
        files = {FALLBACK_PREFIX + name: content for name, content in version.files.items()}
        return cls(spec, files, version.weights_key)


def split_cases(
    cases: Sequence[Case], base: Version, error_budget: float
) -> tuple[list[Case], list[Case]]:
    """Return the fitting cases and the certification cases.

    The latter are a uniform sample of cases, not of states, so a frequent state counts as often
    as it occurs. Their states are then removed from the fitting cases.
    """
    eligible = [
        case
        for case in cases
        if not case.picked
        and any(classify_label(case, name, base) > LabelSource.SELF for name in case.labels)
    ]
    min_count = compute_required_row_count(error_budget)
    if len(eligible) < min_count * 3 // 2:
        raise UsageError(
            f"An error budget of {error_budget:g} needs {min_count} held-out cases even if none is "
            f"wrong, and half as many more to fit on. There are {len(eligible)} cases, not "
            "counting unconfirmed answers and uncertainty-sampled rows."
        )
    count = min(round(_CERTIFICATION_FRACTION * len(eligible)), _MAX_CERTIFICATION_CASES)
    held_out = random.Random(0).sample(eligible, max(count, min_count))
    state_keys = {hash_state(case.request.state) for case in held_out}
    return [case for case in cases if hash_state(case.request.state) not in state_keys], held_out


def certify_heads(
    version: Version,
    searches: Mapping[str, SearchResult],
    cases: Sequence[Case],
    base: Version,
    error_budget: float,
    progress: ProgressCallback,
) -> dict[str, Certificate | None]:
    """Answer `cases` as `version` will serve them, and certify a threshold for each head."""
    # At a threshold of 0, `clears_threshold` shows only whether a state is inside the gate.
    measured = Measured(n_labels=0, accuracy=0, calibration_error=0, threshold=0)
    heads = {k: h.model_copy(update={"measured": measured}) for k, h in version.spec.heads.items()}
    decider = LocalDecider(replace_heads(version, heads))
    labelled = []
    for case in cases:
        questions = {
            name: question
            for name, question in case.request.questions.items()
            if name in case.labels
            and compute_wording_key(question) in heads
            and classify_label(case, name, base) > LabelSource.SELF
        }
        if questions:
            labelled.append((case, case.request.model_copy(update={"questions": questions})))
    rows: dict[str, list[tuple[float, int, int]]] = defaultdict(list)
    responses = decider.answer_each(request for _, request in labelled)
    for done_count, ((case, request), response) in enumerate(zip(labelled, responses, strict=True)):
        progress("Certifying", done_count, len(labelled))
        for name, question in request.questions.items():
            sureness, verdict = 0.0, 0  # a failed request gets no verdict from a head
            if not isinstance(response, CompassError):
                answer = response.answers[name]
                sureness = answer.sureness if answer.clears_threshold else 0.0
                verdict = int(np.argmax(get_distribution(question, answer)))
            rows[compute_wording_key(question)].append((sureness, verdict, case.labels[name]))
    return {key: _certify_head(rows[key], searches[key], error_budget) for key in heads}


def build_cascade(
    version: Version, certificates: Mapping[str, Certificate | None], fallback: FallbackModel
) -> Version:
    """Keep only the certified heads, unchanged but for their thresholds."""
    heads: dict[str, Head] = {}
    for key, certificate in certificates.items():
        if certificate and (measured := (head := version.spec.heads[key]).measured):
            fields = {"threshold": certificate.threshold, "threshold_accuracy": None}
            measured = measured.model_copy(
                update=fields | {"error_budget": fallback.spec.error_budget}
            )
            heads[key] = head.model_copy(update={"measured": measured})
    if not heads:
        raise UsageError(
            f"No head is certified for error_budget={fallback.spec.error_budget:g}, so every "
            "question would go to the fallback, and nothing was written. Add cases, or raise it."
        )
    version = replace_heads(version, heads)
    spec = version.spec.model_copy(update={"fallback": fallback.spec})
    return Version(spec, {**version.files, **fallback.files})


def _certify_head(
    rows: Sequence[tuple[float, int, int]], search: SearchResult, error_budget: float
) -> Certificate | None:
    if not rows or not (sample := search.after).labels:
        return None
    # A rare option may be absent from the held-out cases, so the cross-validated rows count too.
    arrays = sample.gated_sureness, np.array(sample.verdicts), np.array(sample.labels)
    min_threshold = find_rare_option_threshold(*arrays)
    sureness, verdicts, labels = map(np.array, zip(*rows, strict=True))
    return certify_budget(sureness, verdicts, labels, error_budget, min_threshold=min_threshold)
