"""Builds a tuned version from labelled cases and a base version, whose weights do not change."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from threadpoolctl import threadpool_limits

from compass.contract.request import Question
from compass.contract.tuned import TunedQuestion, compute_wording_key, find_tuned_question
from compass.data.labels.case import Case, compute_cases_digest, hash_state
from compass.errors import UsageError
from compass.progress import ProgressCallback, ignore_progress
from compass.tuning.cache import FeatureCache
from compass.tuning.cascade import FallbackModel, build_cascade, certify_heads, split_cases
from compass.tuning.dataset import (
    MIN_STATES,
    QuestionDataset,
    build_datasets,
    find_head_keys,
    select_tunable,
)
from compass.tuning.features import FeatureExtractor
from compass.tuning.results import QuestionResult, build_result, get_head_tensors
from compass.tuning.tuner import Tuner
from compass.versions.directory import check_output_directory
from compass.versions.head_files import read_tensors, replace_heads, select_tensors
from compass.versions.hub import pin_source
from compass.versions.spec import Source
from compass.versions.version import Version, check_name

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuning:
    version: Version
    results: list[QuestionResult]
    too_few: dict[str, int]
    """By question id, the number of labels of each question that has too few to be tuned."""


# The BLAS thread pools of numpy and scipy busy-wait and starve each other. With one thread each,
# the many small fits are 3 to 30 times as fast. Torch keeps its own threads.
@threadpool_limits.wrap(limits=1, user_api="blas")
def tune(
    cases: Sequence[Case],
    base: Version,
    name: str,
    output: Path,
    accuracy: float = 0.95,
    progress: ProgressCallback = ignore_progress,
    *,
    teacher_heads: Sequence[TunedQuestion] = (),
    encoder: Source | None = None,
    fallback: FallbackModel | None = None,
    extractor: FeatureExtractor | None = None,
) -> Tuning:
    """Fit a head for each question with enough labels, and keep the base's other heads.

    An inherited head is never scored, because it may have been fitted on these rows: its question
    is refitted from the untuned weights, and a cascade omits it. `teacher_heads` are those of the
    model that gave the soft labels. `extractor` defaults to the base's own model.
    """
    check_base(base, name, output)
    base = original = Version(pin_source(base.spec), base.files)
    fitting_cases, held_out_cases = cases, list[Case]()
    if fallback:
        fitting_cases, held_out_cases = split_cases(cases, base, fallback.spec.error_budget)
        base = original = replace_heads(base, {})
    base = Version(
        base.spec.model_copy(update={"encoder": encoder or base.spec.encoder}), base.files
    )
    all_datasets = build_datasets(fitting_cases, base)
    for dataset in select_tunable(all_datasets):
        _check_label_count(base, dataset.name, dataset.question, len(dataset.rows_by_state))
        dataset.has_tuned_teacher = find_tuned_question(teacher_heads, dataset.question) is not None
    _check_encoder(original, base, select_tunable(all_datasets))
    tuner = Tuner(base, FeatureCache(output.parent), progress, extractor)
    searches = tuner.search_heads(all_datasets, encoder is not None, fallback)

    heads, tensors, results = dict(base.spec.heads), read_tensors(base), {}
    for key, search in searches.items():
        inherited_keys = find_head_keys(base, search.dataset.question)
        for inherited_key in inherited_keys:
            del heads[inherited_key]
        has_threshold = fallback or search.after.find_threshold(accuracy)
        if not has_threshold and search.candidate.method != "encoder head":
            search = search._replace(gate=None)  # it would only make the version need the encoder
        results[key] = build_result(search, accuracy, bool(inherited_keys))
        tensors = select_tensors(tensors, *heads) | get_head_tensors(search)
        heads[key] = results[key].head
    provenance = {"command": "tune", "base": base.spec.name, "data": compute_cases_digest(cases)}
    version = replace_heads(
        base,
        heads,
        tensors,
        name=name,
        description=f"{base.spec.name}, tuned on {len(cases)} cases.",
        release_date=date.today(),
        provenance=provenance | {"cases": len(cases), "base_provenance": base.spec.provenance},
    )
    if fallback:
        budget = fallback.spec.error_budget
        certificates = certify_heads(version, searches, held_out_cases, base, budget, progress)
        version = build_cascade(version, certificates, fallback)
        for key, result in results.items():
            head = version.spec.heads.get(key, result.head)
            results[key] = replace(result, head=head, threshold=None, certificate=certificates[key])
    version.write_directory(output)
    too_few: Counter[str] = Counter()
    for dataset in all_datasets:
        if dataset.key not in results:
            too_few[dataset.name] += len(dataset.rows_by_state)
    return Tuning(version, list(results.values()), dict(too_few))


def check_base(base: Version, name: str, output: Path) -> None:
    check_name(name, base.spec)
    check_output_directory(output)
    if base.spec.fallback:
        raise UsageError(
            f"{base.spec.name} is a cascade, whose heads cannot change once they are certified. "
            f"Tune its base, {base.spec.provenance.get('base', 'an untuned version')}."
        )


def check_state_counts(cases: Sequence[Case], base: Version) -> None:
    """Raise what `tune` would raise for an inherited head even if a teacher labelled every case."""
    if not base.spec.heads:
        return
    state_keys: dict[str, set[str]] = defaultdict(set)
    questions: dict[str, tuple[str, Question]] = {}
    for case in cases:
        state_key = hash_state(case.request.state)
        for name, question in case.request.questions.items():
            questions.setdefault(key := compute_wording_key(question), (name, question))
            state_keys[key].add(state_key)
    for key, (name, question) in questions.items():
        if len(state_keys[key]) >= MIN_STATES:
            _check_label_count(base, name, question, len(state_keys[key]))


def _check_label_count(base: Version, name: str, question: Question, label_count: int) -> None:
    """A version stores no cases, so a refit on fewer labels would discard the earlier ones."""
    for key in find_head_keys(base, question):
        if (measured := base.spec.heads[key].measured) and label_count < measured.n_labels:
            raise UsageError(
                f"The head of {base.spec.name} for {name!r} was fitted on {measured.n_labels} "
                f"labels, and these cases have {label_count}. A head is refitted from scratch, so "
                "pass the earlier files too. To discard their labels, use an untuned base."
            )


def _check_encoder(original: Version, base: Version, datasets: Sequence[QuestionDataset]) -> None:
    """A version has one encoder, so every head that it keeps must have been fitted on that."""
    if original.spec.encoder in (None, base.spec.encoder):
        return
    refitted_keys = {key for dataset in datasets for key in find_head_keys(base, dataset.question)}
    for key, head in base.spec.heads.items():
        if key not in refitted_keys and (head.has_gate or base.spec.similarity):
            raise UsageError(
                f"The head of {base.spec.name} for {head.id!r} needs the encoder that it was "
                "fitted on. Omit `encoder=`, or pass that question's labels too."
            )
    if base.spec.similarity:
        logger.warning("Untuned choices will use this encoder too, in place of the base's.")
