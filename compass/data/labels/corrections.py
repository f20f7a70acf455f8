"""Reconciles the human labels that several rows give to the same state and question."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from compass.contract.tuned import compute_wording_key
from compass.data.labels.case import Case, hash_state

logger = logging.getLogger(__name__)

_MAX_REPORTED_CONFLICTS = 5

type _LabelKey = tuple[str, str]
"""The hash of a state and the wording key of a question."""


def apply_corrections(cases: Sequence[Case], *, replace_model_labels: bool = False) -> list[Case]:
    """Return `cases` with each human label replaced by the last correction of it.

    Model labels stay by default: they remain an unbiased sample for measuring agreement, whereas
    the corrected rows usually are not one.
    """
    if not any(case.corrected for case in cases):
        return list(cases)
    labels = list(_iterate_labels(cases))
    corrections = {
        key: cases[index].labels[name]
        for index, name, key in labels
        if name in cases[index].corrected
    }
    corrected_cases = list(cases)
    for index, name, key in labels:
        case = corrected_cases[index]
        if key in corrections and (replace_model_labels or name not in case.soft):
            corrected_cases[index] = replace(
                case,
                labels=case.labels | {name: corrections[key]},
                soft={other: label for other, label in case.soft.items() if other != name},
            )
    return corrected_cases


def log_conflicts(cases: Sequence[Case]) -> None:
    """Log the human labels that disagree, other than a correction and the label it corrects."""
    cases = [case for case in cases if len(case.soft) < len(case.labels)]
    labels_by_key: dict[_LabelKey, list[tuple[Case, str]]] = defaultdict(list)
    for index, name, key in _iterate_labels(cases):
        if name not in cases[index].soft:
            labels_by_key[key].append((cases[index], name))
    conflicts: dict[str, list[str]] = defaultdict(list)
    for labels in labels_by_key.values():
        corrections = [(case, name) for case, name in labels if name in case.corrected]
        case_ids = {
            case.request.questions[name].options[case.labels[name]].key: case.id
            for case, name in corrections or labels
        }
        if len(case_ids) > 1:
            resolution = "the last correction is used" if corrections else "each label counts"
            conflicts[f"{labels[0][1]!r} ({resolution})"].append(
                " but ".join(f"{option!r} in {case_id!r}" for option, case_id in case_ids.items())
            )
    for subject, descriptions in conflicts.items():
        logger.warning(
            "Conflicting labels for %s in %d of the states: %s%s.",
            subject,
            len(descriptions),
            "; ".join(descriptions[:_MAX_REPORTED_CONFLICTS]),
            "; and more" if len(descriptions) > _MAX_REPORTED_CONFLICTS else "",
        )


def _iterate_labels(cases: Sequence[Case]) -> Iterator[tuple[int, str, _LabelKey]]:
    """Yield the case index, question id and key of every label."""
    for index, case in enumerate(cases):
        state_key = hash_state(case.request.state)
        for name in case.labels:
            yield index, name, (state_key, compute_wording_key(case.request.questions[name]))
