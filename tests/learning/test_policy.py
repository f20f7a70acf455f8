"""The guarantee and the drift detection, on simulated streams whose distribution is known."""

import numpy as np
import pytest
from scipy.stats import binomtest

from compass.learning.drift import DriftDetector
from compass.learning.policy import Progress, Promotion
from compass.learning.trainer import (
    NO_LABEL,
    Examples,
    RoundHead,
    TrainingJob,
    run_training_job,
    select_training_rows,
)
from compass.tuning.encoder_head import Regularization
from harness.streams import Mixture, rotate_labels, simulate_stream

REGULARIZATIONS = [Regularization(0.0, 0.1)]


def measure_error_rate(head, threshold, population):
    sureness, verdicts = head.predict_verdicts(population.embeddings)
    return ((sureness >= threshold) & (verdicts != population.labels)).mean()


def build_job(stream, progress, is_audit, is_escalated=None, round_heads=()):
    row_count = len(stream.labels)
    examples = Examples(
        np.arange(row_count) + 1,
        stream.embeddings,
        is_audit,
        np.ones(row_count, bool) if is_escalated is None else is_escalated,
        stream.labels.copy(),
        np.full(row_count, NO_LABEL),
    )
    return TrainingJob(progress, examples, round_heads, None)


@pytest.mark.slow
def test_no_head_exceeds_the_budget_in_95_percent_of_200_streams():
    """A stream counts as broken if the true error rate of any head that it served is too high."""
    error_budget, broken_count, coverages, head_counts = 0.1, 0, [], []
    population = Mixture(0, noise=0.45).draw_stream(20_000)
    for seed in range(200):
        stream = Mixture(seed + 1, noise=0.45).draw_stream(1500)
        simulation = simulate_stream(stream, error_budget, seed, REGULARIZATIONS)
        error_rates = [measure_error_rate(*served, population) for served in simulation.promoted]
        broken_count += max(error_rates, default=0) > error_budget
        coverages.append(simulation.is_local[-300:].mean())
        head_counts.append(len(error_rates))
    assert binomtest(broken_count, 200, 0.05, alternative="greater").pvalue > 0.05
    # The budget binds, since answering everything would be wrong for a fifth of the requests.
    assert 0.4 < np.mean(coverages) < 0.8
    assert np.mean(head_counts) > 3


@pytest.mark.parametrize("seed", range(5))
def test_changed_labels_return_to_the_teacher_within_1000_requests_and_recover(seed):
    drift_index = 6500
    stream = rotate_labels(Mixture(seed).draw_stream(11_000), drift_index)
    simulation = simulate_stream(stream, 0.02, seed, REGULARIZATIONS)
    [alarm_index] = simulation.alarm_indices
    assert drift_index < alarm_index < drift_index + 1000
    assert simulation.is_local.argmax() < 1000
    assert not simulation.is_local[alarm_index : alarm_index + 500].any()
    assert simulation.is_local[-1000:].mean() > 0.7
    assert simulation.is_error[-2000:].mean() < 0.025


def test_significance_levels_of_all_rounds_sum_to_5_percent():
    progress, total = Progress(error_budget=0.02), 0.0
    for index in range(3000):
        total += progress.significance_level
        progress = progress.finish_stage((), False, index)
        if index % 11 == 10:
            progress = progress.restart(index)
    assert 0.048 < total <= 0.05


def test_interrupted_round_forfeits_its_level_only_if_it_was_tested():
    progress = Progress(error_budget=0.02)
    assert progress.restart(10).significance_level == progress.significance_level
    restarted = progress.finish_stage((), True, 10).restart(20)
    assert restarted.significance_level < progress.significance_level / 10


def test_audit_schedule_is_independent_of_test_results_and_the_detector():
    passed = failed = Progress(error_budget=0.02)
    for index in range(4):
        passed = passed.finish_stage((Promotion(1, 0.926, 0.5, 0.02),), True, index)
        passed, failed = passed.record_sample(True), failed.finish_stage((), False, index)
        assert passed.audit_rate == failed.audit_rate
        assert passed.required_audit_count == failed.required_audit_count
        assert passed.sample_rate > passed.audit_rate


def test_training_rows_are_independent_of_the_audit_rows_and_the_threshold():
    stream, progress = Mixture(0, noise=0.35).draw_stream(2000), Progress(error_budget=0.02)
    is_audit = np.random.default_rng(0).random(2000) < 0.4
    head = run_training_job(
        build_job(stream, progress, is_audit), stream.option_embeddings
    ).candidate
    sureness, _ = head.predict_verdicts(stream.embeddings)
    heads = []
    for threshold in (progress.training_sureness, 0.99, np.inf):
        is_escalated = (sureness < threshold) | (np.arange(2000) < 500)
        job = build_job(stream, progress, is_audit, is_escalated, [RoundHead(head.head, 500)])
        job.examples.teacher_labels[is_audit] = len(heads)
        job.examples.human_labels[is_audit | ~is_escalated] = len(heads)
        assert select_training_rows(job)[500:].sum() > 100
        heads.append(
            run_training_job(job, stream.option_embeddings, REGULARIZATIONS).candidate.head
        )
    assert all(np.array_equal(heads[0].weight, other.weight) for other in heads[1:])


def test_human_labels_train_and_never_certify():
    stream, progress = Mixture(0, noise=0.1).draw_stream(1200), Progress(error_budget=0.02)
    job = build_job(stream, progress, np.arange(1200) >= 400)
    assert run_training_job(job, stream.option_embeddings).certificate.coverage > 0.9
    job.examples.human_labels[:] = (stream.labels + 1) % 6
    result = run_training_job(job, stream.option_embeddings)
    _, verdicts = result.candidate.predict_verdicts(stream.embeddings)
    assert (verdicts == job.examples.human_labels).mean() > 0.95
    assert result.certificate is None


@pytest.mark.parametrize("rare_indices", [[], [5, 50, 150], [5, 50, 500, 600, 700]])
def test_rare_option_that_the_head_cannot_recognize_is_escalated(rare_indices):
    """It occurs in no row, in training rows only, or in audit rows too."""
    mixture = Mixture(0, option_count=2, noise=0.1)
    stream = mixture.draw_stream(1200, [1, 0])
    stream.labels[rare_indices] = 1
    job = build_job(stream, Progress(error_budget=0.02), np.arange(1200) >= 400)
    result = run_training_job(job, stream.option_embeddings)
    if result.certificate:
        sureness, _ = result.candidate.predict_verdicts(stream.embeddings[rare_indices])
        assert (sureness < result.certificate.threshold).mean() > 0.5
    assert rare_indices or result.certificate is None


def test_unused_option_and_repeated_states_do_not_block_training():
    distinct = Mixture(0, noise=0.1).draw_stream(40, [0.5, 0.25, 0.25, 0, 0, 0])
    indices = np.random.default_rng(0).integers(40, size=1000)
    stream = distinct._replace(
        embeddings=distinct.embeddings[indices], labels=distinct.labels[indices]
    )
    job = build_job(stream, Progress(error_budget=0.02), np.arange(1000) >= 200)
    result = run_training_job(job, stream.option_embeddings)
    assert result.training_count <= 40
    assert result.certificate.coverage > 0.8


@pytest.mark.parametrize(("error_rate", "min_count", "max_count"), [(0.01, 0, 0), (0.05, 20, 200)])
def test_alarms_in_30000_samples(error_rate, min_count, max_count):
    detector, alarm_count = DriftDetector(), 0
    for is_error in np.random.default_rng(0).random(30_000) < error_rate:
        if (detector := detector.record_sample(bool(is_error), 0.02)).has_alarm:
            detector, alarm_count = DriftDetector(), alarm_count + 1
    assert min_count <= alarm_count <= max_count
