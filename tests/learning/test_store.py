"""The store, driven as a server drives it, with synthetic embeddings."""

import json
import sqlite3
import stat
import subprocess
import sys
import time

import numpy as np
import pytest

from compass.contract.request import validate_request
from compass.contract.tuned import compute_wording_key
from compass.data.labels.cases import read_cases
from compass.encoders.messages import EncoderResult
from compass.errors import NotFound, Unavailable, UsageError
from compass.learning import jobs, recorder, retention, versions
from compass.learning.control import LearningDirectory
from compass.learning.database import DATABASE_FILE, Database, prepare_directory
from compass.learning.messages import Observation, ObservedQuestion, Teacher
from compass.learning.questions import Counts, list_questions
from compass.learning.status import build_status
from compass.learning.trainer import run_training_job, select_training_rows
from compass.runtime.pipeline import Pipeline, RequestPlan
from compass.versions.encoders import ENCODERS
from compass.versions.version import Version, find_version
from harness.streams import Mixture

TEACHER = Teacher("teacher", "http://127.0.0.1:9", "teacher-1")
REQUEST = validate_request(
    {
        "state": "",
        "questions": {
            "topic": {"type": "choice", "instructions": "Zebra?", "criteria": dict.fromkeys("abc")}
        },
    }
)
QUESTION = REQUEST.questions["topic"]
KEY = compute_wording_key(QUESTION)


class Server:
    def __init__(self, directory, error_budget=0.1):
        prepare_directory(directory)
        self.directory, self.database = directory, Database(directory, creates_schema=True)
        recorder.configure_store(self.database, error_budget, "encoder")
        self.mixture, self.generator = Mixture(0, 3, noise=0.3), np.random.default_rng(0)
        self.teacher, self.request_count, self.max_questions = TEACHER, 0, 10

    @property
    def routes(self):
        return versions.build_routes(self.database, self.max_questions)

    @property
    def status(self):
        return build_status(self.database).questions[0]

    def load_version(self, name):
        return Version.from_directory(versions.get_version_directory(self.database, name))

    def publish_versions(self, max_bytes=2**30):
        versions.publish_versions(
            self.database, ENCODERS["english"], lambda t: find_version(t.name), max_bytes
        )

    def build_observations(self, count, tenant="", label_shift=0, padding=""):
        routes, (embeddings, labels, _) = self.routes, self.mixture.draw_stream(count)
        name = routes.current_versions.get(tenant)
        pipeline = name and Pipeline.from_version(self.load_version(name))
        rates = routes.rates.get((tenant, KEY), routes.new_question_rates) or (0, 0)
        for embedding, label in zip(embeddings, (labels + label_shift) % 3, strict=True):
            is_audit, is_sampled = (self.generator.random() < np.array(rates)).tolist()
            verdict = None
            if pipeline:
                plan = RequestPlan(pipeline, REQUEST)
                plan.record_embedding(EncoderResult(embedding, {}, 1))
                if plan.get_fallback_request() is None:
                    verdict = "abc".index(plan.build_response().answers["topic"].verdict)
            answer = np.eye(3)[label].tolist() if is_sampled or verdict is None else None
            observed = ObservedQuestion(
                "topic", KEY, QUESTION, is_audit, is_sampled, verdict, answer
            )
            self.request_count += 1
            yield Observation(
                *(f"req_{self.request_count}", 0, tenant, tenant, time.time()),
                *(f"secret-{self.request_count}.{padding}", embedding),
                *(self.teacher if answer else None, [observed]),
            )

    def record(self, observations):
        return recorder.record_observations(self.database, observations, self.max_questions)

    def train_question(self, due):
        job = jobs.load_job(due)
        jobs.commit_result(due, run_training_job(job, self.mixture.option_embeddings))

    def serve_requests(self, count, **options):
        for _ in range(count // 50):
            self.record(list(self.build_observations(50, **options)))
            while due := jobs.find_due_question(self.database):
                self.train_question(due)
            self.publish_versions()

    def find_text(self, text):
        paths = (path for path in self.directory.rglob("*") if path.is_file())
        return [path.name for path in paths if text.encode() in path.read_bytes()]


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path / "learned")
    yield server
    server.database.close()


@pytest.fixture
def control(server):
    with LearningDirectory(server.directory) as control:
        yield control


def list_event_kinds(server):
    return [event.kind for event in server.status.events]


def test_promoted_version_answers_as_it_was_certified(server):
    server.serve_requests(1500)
    status = server.status
    assert (status.state, status.request_count) == ("serving", 1500)
    assert status.error_bound <= 0.1
    last = status.history[-3:]
    coverage = sum(p.local_count for p in last) / sum(p.request_count for p in last)
    assert coverage == pytest.approx(status.certified_coverage, abs=0.08)
    names = [event.version for event in status.events if event.kind == "promoted"]
    assert len(set(names)) == len(names) >= 3 and names[-1] == status.version
    spec = server.load_version(status.version).spec
    assert spec.name.startswith("compass-9.")
    assert (spec.fallback.url, spec.heads[KEY].measured.threshold) == (
        TEACHER.url,
        status.threshold,
    )


def test_version_with_a_local_teacher_pins_it(server):
    teacher = find_version("compass-1.2.0")
    server.teacher = Teacher(teacher.spec.name, None, teacher.digest)
    server.serve_requests(250)
    assert server.load_version(server.status.version).fallback_digest == teacher.digest


def test_drift_withdraws_the_version_and_trains_on_later_rows_only(server):
    server.serve_requests(400)
    old_name = server.status.version
    server.serve_requests(150, label_shift=1)
    assert "drift" in list_event_kinds(server)
    assert server.routes.current_versions == {}
    assert old_name in server.routes.version_tenants
    server.serve_requests(600, label_shift=1)
    assert list_event_kinds(server).count("drift") == 1
    assert server.status.certified_coverage > 0.7


def test_changed_teacher_restarts_every_tenant_and_ignores_late_answers(server):
    server.serve_requests(250, tenant="first")
    late = list(server.build_observations(50, tenant="first"))
    server.teacher = TEACHER._replace(revision="teacher-2")
    server.serve_requests(50, tenant="second")
    server.record(late)
    assert (server.routes.teacher, server.routes.current_versions) == (server.teacher, {})
    assert list_event_kinds(server) == ["promoted", "teacher_changed"]
    assert server.status.audit_count == 0


def test_changed_budget_withdraws_the_heads(server):
    server.serve_requests(250)
    recorder.configure_store(server.database, 0.1, "encoder")
    assert server.status.state == "serving"
    recorder.configure_store(server.database, 0.05, "encoder")
    assert (server.status.state, list_event_kinds(server)[-1]) == ("learning", "budget_changed")


def test_result_is_discarded_if_the_question_restarted_during_the_fit(server):
    server.record(list(server.build_observations(250)))
    due = jobs.find_due_question(server.database)
    result = run_training_job(jobs.load_job(due), server.mixture.option_embeddings)
    server.teacher = TEACHER._replace(revision="teacher-2")
    server.record(list(server.build_observations(1)))
    jobs.commit_result(due, result)
    assert result.certificate and list_event_kinds(server) == ["teacher_changed"]


def test_audit_answer_that_arrives_later_is_counted_once(server):
    [complete] = server.build_observations(1)
    observed = complete.questions[0]._replace(is_audit=True, is_sampled=True, head_verdict=2)
    pending = complete._replace(questions=[observed._replace(teacher_probabilities=None)])
    complete = complete._replace(questions=[observed._replace(teacher_probabilities=[1.0, 0, 0])])
    assert server.record([pending])[0][1] == Counts(1, 1, 0, 0)
    assert server.status.audit_count == 0
    assert server.record([complete, complete, pending])[0][1] == Counts(0, 0, 1, 1)
    assert server.status.audit_count == 1


def test_missing_embeddings_are_listed_before_the_job_loads(server):
    observations = list(server.build_observations(250))
    server.record(o._replace(embedding=None) for o in observations)
    due = jobs.find_due_question(server.database)
    assert jobs.load_job(due) is None
    texts = jobs.list_missing_embeddings(due, 1000)
    assert jobs.list_unembedded(server.database, 0, 1000) == (texts, 250)
    by_text = {observation.state: observation.embedding for observation in observations}
    jobs.store_embeddings(server.database, {key: by_text[text] for key, text in texts.items()})
    assert np.array_equal(jobs.load_job(due).examples.embeddings, list(by_text.values()))


def test_feedback_is_atomic_and_private_to_its_tenant(server):
    server.serve_requests(50, tenant="owner")
    for tenant, labels, error in [
        ("other", {"topic": "a"}, NotFound),
        ("owner", {"topic": "z"}, UsageError),
        ("owner", {"topic": None}, UsageError),
        ("owner", {"topic": "a", "unknown": "a"}, UsageError),
    ]:
        with pytest.raises(error):
            recorder.record_feedback(server.database, tenant, "req_1", 0, labels)
    assert server.status.feedback_count == 0
    recorder.record_feedback(server.database, "owner", "req_1", 0, {"topic": "a"})
    assert server.status.feedback_count == 1
    assert build_status(server.database, "other").questions == []


def test_acknowledged_feedback_survives_sigkill_in_a_later_transaction(server):
    server.serve_requests(250)
    code = """
import os, pathlib, sys
from compass.learning import database, recorder
store = database.Database(pathlib.Path(sys.argv[1]))
recorder.record_feedback(store, "", "req_1", 0, {"topic": "a"})
store.execute("PRAGMA cache_size = 1")
with store.open_transaction():
    store.execute("DELETE FROM questions")
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", code, server.directory]).returncode == -9
    assert (server.status.state, server.status.feedback_count) == ("serving", 1)


def test_pause_resume_and_rollback(server, control):
    server.serve_requests(450)
    first, second = [event for event in server.status.events if event.kind == "promoted"][-2:]
    selected = control.select_questions(["topic"])
    assert selected == control.select_questions([KEY[:8]]) == control.select_questions()
    with pytest.raises(UsageError, match="no question 'other'"):
        control.select_questions(["other"])

    control.pause_questions(selected)
    server.serve_requests(50)
    assert (server.routes.current_versions, server.status.request_count) == ({}, 450)
    control.resume_questions(selected)
    assert server.routes.current_versions == {"": second.version}

    control.roll_back_questions(selected)
    assert server.routes.current_versions == {}
    server.publish_versions()
    restored = server.load_version(server.routes.current_versions[""])
    assert restored.spec.name not in (first.version, second.version)
    assert restored.files == server.load_version(first.version).files
    for _ in range(2):
        control.roll_back_questions(selected)
    server.publish_versions()
    assert (server.routes.current_versions, server.status.state) == ({}, "learning")


def test_deletion_removes_the_text_from_every_file(server, control):
    server.serve_requests(250, padding="x" * 5000)
    assert server.find_text("secret-17.") == [DATABASE_FILE]
    assert (control.delete_request("req_17"), control.delete_request("req_17")) == (1, 0)
    assert server.find_text("secret-17.") == []
    assert "version.json" in server.find_text("Zebra")
    control.delete_questions(control.select_questions(questions={"renamed": QUESTION}))
    assert server.find_text("secret-") == server.find_text("Zebra") == []
    assert server.routes.version_tenants == {}


def test_export_is_read_as_cases_of_which_only_audit_rows_are_unbiased(server, control, tmp_path):
    server.serve_requests(400)
    recorder.record_feedback(server.database, "", "req_1", 0, {"topic": "c"})
    path = tmp_path / "log.jsonl"
    assert control.export_log(path, control.select_questions()) == server.status.label_count + 1
    lines, cases = list(map(json.loads, path.read_text().splitlines())), read_cases([path])
    assert [not case.picked for case in cases] == [line["audit"] for line in lines]
    assert sum(line["audit"] for line in lines) == server.status.audit_count
    assert [(c.request.state, c.labels) for c in cases if not c.soft] == [
        ("secret-1.", {"topic": 2})
    ]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_directory_is_private_and_never_one_with_other_files(server, tmp_path):
    assert stat.S_IMODE(server.directory.stat().st_mode) == 0o700
    assert stat.S_IMODE((server.directory / DATABASE_FILE).stat().st_mode) == 0o600
    with pytest.raises(UsageError, match="is not empty"):
        prepare_directory(tmp_path)
    with pytest.raises(UsageError, match="not a usable learning directory"):
        LearningDirectory(tmp_path)


def test_size_limit_evicts_other_rows_before_feedback(server):
    limits = retention.StoreLimits(2**21, 1e9, 10)
    server.database.limit_size(limits.max_database_bytes)
    server.serve_requests(50)
    recorder.record_feedback(server.database, "", "req_1", 0, {"topic": "a"})
    for _ in range(30):
        server.serve_requests(50, padding="x" * 1500)
        retention.enforce_size(server.database, limits)
        assert (server.directory / DATABASE_FILE).stat().st_size <= limits.max_database_bytes
    assert server.database.fetch_value("SELECT count(*) FROM requests") < 1000
    assert (server.status.state, server.status.feedback_count) == ("serving", 1)


def test_full_database_rejects_a_write_and_keeps_its_routes(server):
    server.serve_requests(250)
    routes = server.routes
    server.database.limit_size(server.database.measure_size())
    with pytest.raises(sqlite3.OperationalError, match="full"):
        server.serve_requests(50, padding="x" * 5000)
    assert (server.routes, server.status.request_count) == (routes, 250)
    server.database.limit_size(2**30)
    server.serve_requests(50)
    assert server.status.request_count == 300


def test_old_versions_are_deleted_to_fit_a_new_one(server, control):
    server.serve_requests(700)
    size_bytes = versions.list_versions(server.database)[-1].size_bytes
    control.roll_back_questions(control.select_questions())
    with pytest.raises(Unavailable, match="does not fit"):
        server.publish_versions(max_bytes=size_bytes // 2)
    server.publish_versions(max_bytes=size_bytes * 3 // 2)
    [directory] = (server.directory / "versions").iterdir()
    assert directory.name == server.status.version
    assert sum(path.stat().st_size for path in directory.iterdir()) <= size_bytes * 1.05


def test_age_and_question_limits(server):
    server.max_questions, day_s = 2, retention.DAY_S
    limits = retention.StoreLimits(2**30, 10 * day_s, 2)
    server.serve_requests(250, tenant="first")
    server.serve_requests(50, tenant="second")
    server.serve_requests(50, tenant="third")
    assert [record.tenant for record in list_questions(server.database)] == ["first", "second"]
    assert server.routes.new_question_rates is None
    retention.enforce_age(server.database, limits, time.time() + 2 * day_s)
    [record] = list_questions(server.database)
    assert (record.tenant, record.progress.is_overdue) == ("first", True)
    retention.enforce_age(server.database, limits, time.time() + 11 * day_s)
    assert server.find_text("secret-") == server.find_text("Zebra") == []


def test_history_is_bounded_and_keeps_its_totals(server):
    server.serve_requests(100)
    [record] = list_questions(server.database)
    with server.database.open_transaction():
        for _ in range(999):
            record.add_counts(Counts(100, 50, 3, 1))
    status = server.status
    assert len(status.history) <= 400
    assert (status.request_count, status.error_count) == (100_000, 999)


def test_version_expires_with_the_age_of_its_successor(server):
    server.serve_requests(700)
    *_, replaced, current = versions.list_versions(server.database)
    with server.database.open_transaction():
        versions.trim_versions(server.database, 2**30, min_replaced_at=current.created_at)
    assert versions.list_versions(server.database) == [replaced, current]


def test_job_after_a_backlog_is_bounded(server):
    server.record(list(server.build_observations(1000)))
    job = jobs.load_job(jobs.find_due_question(server.database))
    assert job.examples.is_audit.sum() == 2 * job.progress.required_audit_count + 1
    assert 0 < (~job.examples.is_audit).sum() < 100


def test_renewal_round_trains_on_the_earlier_audit_rows_and_on_feedback(server):
    server.serve_requests(1600)
    [record] = list_questions(server.database)
    assert record.progress.round_index == 1
    with server.database.open_transaction():
        record.save_progress(record.progress.model_copy(update={"renewal_audit_rate": 0.5}))
    observations = list(server.build_observations(1200))
    server.record(observations)
    local = next(o for o in observations if o.teacher is None)
    recorder.record_feedback(server.database, "", local.request_id, 0, {"topic": "a"})
    due = jobs.find_due_question(server.database)
    [request] = jobs.list_missing_embeddings(due, 10)
    jobs.store_embeddings(server.database, {request: local.embedding})
    examples = (job := jobs.load_job(due)).examples
    is_training, is_old = select_training_rows(job), examples.ids <= job.progress.round_start_id
    assert is_training[examples.is_audit & is_old].sum() > 200
    assert not is_training[examples.is_audit & ~is_old].any()
    assert is_training[examples.human_labels == 0].tolist() == [True]
    server.train_question(due)
    assert list_questions(server.database)[0].progress.round_index == 2
