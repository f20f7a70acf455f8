"""Simulates one question's traffic through the learner's policy and trainer, with no database."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from compass.learning.policy import Progress
from compass.learning.trainer import (
    NO_LABEL,
    Examples,
    GatedHead,
    RoundHead,
    TrainingJob,
    run_training_job,
)
from compass.tuning.encoder_head import Regularization


class Stream(NamedTuple):
    embeddings: np.ndarray
    labels: np.ndarray
    option_embeddings: np.ndarray


class Mixture:
    """Overlapping Gaussian classes, projected onto the unit sphere."""

    def __init__(self, seed: int, option_count: int = 6, size: int = 8, noise: float = 0.25):
        self._generator, self._noise = np.random.default_rng(seed), noise
        self.means = np.eye(option_count, size)
        self.option_embeddings = self._perturb(self.means)

    def draw_stream(self, row_count: int, frequencies: Sequence[float] | None = None) -> Stream:
        labels = self._generator.choice(len(self.means), row_count, p=frequencies)
        return Stream(self._perturb(self.means[labels]), labels, self.option_embeddings)

    def _perturb(self, means: np.ndarray) -> np.ndarray:
        points = means + self._noise * self._generator.standard_normal(means.shape)
        return (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32)


def rotate_labels(stream: Stream, start_index: int) -> Stream:
    """From `start_index` on, each of the first third of the options means the next of them."""
    mapping, count = np.arange(len(stream.option_embeddings)), len(stream.option_embeddings) // 3
    mapping[:count] = np.roll(mapping[:count], 1)
    labels = np.concatenate([stream.labels[:start_index], mapping[stream.labels[start_index:]]])
    return stream._replace(labels=labels)


@dataclass
class Simulation:
    """The arrays are [requests]."""

    is_local: np.ndarray
    is_error: np.ndarray
    is_sampled: np.ndarray
    promoted: list[tuple[GatedHead, float]] = field(default_factory=list)
    """Each head that was served, and its threshold."""
    alarm_indices: list[int] = field(default_factory=list)

    @property
    def teacher_call_count(self) -> int:
        return int((self.is_sampled | ~self.is_local).sum())


def simulate_stream(
    stream: Stream,
    error_budget: float,
    seed: int,
    regularizations: Sequence[Regularization] = (),
    sync_interval: int = 10,
    training_delay: int = 0,
) -> Simulation:
    """Routes change every `sync_interval` requests, and a fit takes `training_delay` requests."""
    embeddings, labels, option_embeddings = stream
    draws = np.random.default_rng(seed).random(len(labels))
    is_local, is_error, is_sampled, is_audit = np.zeros((4, len(labels)), bool)
    simulation = Simulation(is_local, is_error, is_sampled)
    progress, round_heads, due_index = Progress(error_budget=error_budget), [], None
    for start in range(0, len(labels), sync_interval):
        block = slice(start, end := min(start + sync_interval, len(labels)))
        is_audit[block] = draws[block] < progress.audit_rate
        is_sampled[block] = draws[block] < progress.sample_rate
        served_head = None
        if promotion := progress.promotion:
            served_head = simulation.promoted[promotion.head_id][0]
            sureness, verdicts = served_head.predict_verdicts(embeddings[block])
            is_local[block] = sureness >= promotion.threshold
            is_error[block] = is_local[block] & (verdicts != labels[block])
        for is_sample_error in is_error[block][is_sampled[block]]:
            if (progress := progress.record_sample(bool(is_sample_error))).detector.has_alarm:
                progress, round_heads, due_index = progress.restart(end), [], None
                simulation.alarm_indices.append(end)
        audit_count = is_audit[progress.round_start_id : end].sum()
        if due_index is None and audit_count >= progress.required_audit_count:
            due_index = end
        if due_index is not None and end >= due_index + training_delay:
            indices = np.flatnonzero((is_sampled | ~is_local)[:due_index])
            examples = Examples(
                indices + 1,
                embeddings[indices],
                is_audit[indices],
                ~is_local[indices],
                labels[indices],
                np.full(len(indices), NO_LABEL),
            )
            job = TrainingJob(progress, examples, round_heads, served_head)
            result = run_training_job(job, option_embeddings, regularizations)
            head_id = len(simulation.promoted)
            if result.candidate and result.certificate:
                simulation.promoted.append((result.candidate, result.certificate.threshold))
            if progress.is_last_stage:
                round_heads = []
            elif result.candidate:
                round_heads.append(RoundHead(result.candidate.head, due_index))
            progress, due_index = result.advance_progress(progress, head_id, end), None
    return simulation
