"""Publishes each tenant's promoted heads as a version directory, and derives the routes."""

import json
import os
import secrets
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save

from compass.contract.tuned import Measured
from compass.errors import Unavailable, UsageError
from compass.learning.database import Database
from compass.learning.jobs import parse_head
from compass.learning.messages import Routes, SampleRates, Teacher
from compass.learning.policy import Progress
from compass.learning.questions import QuestionRecord, list_questions
from compass.learning.recorder import get_teacher
from compass.versions.directory import FALLBACK_PREFIX, HEADS_FILE
from compass.versions.spec import LEARNED_PREFIX, Fallback, Head, Source, VersionSpec
from compass.versions.version import Version

VERSIONS_DIRECTORY = "versions"

type HeadIds = dict[int, int]
"""By the id of a question's record."""


class StoredVersion(NamedTuple):
    name: str
    tenant: str
    created_at: float
    size_bytes: int
    head_ids: HeadIds


def list_versions(database: Database) -> list[StoredVersion]:
    """Return them oldest first."""
    columns = ", ".join(StoredVersion._fields)
    rows = database.fetch_rows(f"SELECT {columns} FROM versions ORDER BY id")
    return [StoredVersion(*row[:-1], dict(json.loads(row[-1]))) for row in rows]  # type: ignore[call-arg]


def find_current_versions(
    records: Sequence[QuestionRecord], versions: Sequence[StoredVersion]
) -> dict[str, StoredVersion]:
    """Return each tenant's latest version, unless it has a head that must no longer be served."""
    servable = {
        (record.id, promotion.head_id)
        for record in records
        for promotion in record.progress.promotions
        if not record.progress.is_paused
    }
    latest = {version.tenant: version for version in versions}
    return {tenant: v for tenant, v in latest.items() if v.head_ids.items() <= servable}


def build_routes(database: Database, max_questions: int) -> Routes:
    with database.open_transaction(is_read_only=True):
        records, versions = list_questions(database), list_versions(database)
        teacher, error_budget = get_teacher(database), database.get_setting("error_budget")
    has_capacity = len(records) < max_questions
    return Routes(
        teacher,
        {tenant: v.name for tenant, v in find_current_versions(records, versions).items()},
        {version.name: version.tenant for version in versions},
        {(record.tenant, record.key): _get_rates(record.progress) for record in records},
        _get_rates(Progress(error_budget=error_budget)) if has_capacity else None,
    )


def publish_versions(
    database: Database, encoder: Source, load_teacher: Callable[[Teacher], Version], max_bytes: int
) -> None:
    """Write a version for each tenant whose promoted heads are not those of its latest version.

    `load_teacher` returns a local teacher. Older versions are deleted to stay within `max_bytes`.
    """
    with database.open_transaction(is_read_only=True):
        tenants, teacher = list(_find_unpublished(database)), get_teacher(database)
    if not (tenants and teacher):
        return
    teacher_version = None if teacher.url else load_teacher(teacher)
    for tenant in tenants:
        # The lock keeps `delete_unlisted_directories` from seeing a directory before its row.
        with database.open_transaction():
            if (head_ids := _find_unpublished(database).get(tenant)) is None:
                continue
            version = _build_version(database, head_ids, encoder, teacher, teacher_version)
            size_bytes = sum(map(len, version.stored_files.values()))
            size_bytes += 2 * len(version.spec.model_dump_json())  # the file is indented
            if trim_versions(database, max_bytes - size_bytes, tenant) + size_bytes > max_bytes:
                raise Unavailable(f"A version of {size_bytes} bytes does not fit in `max_bytes`.")
            delete_unlisted_directories(database)
            _write_version(database, version)
            name = version.spec.name
            database.execute(
                "INSERT INTO versions VALUES (NULL, ?, ?, ?, ?, ?)",
                *(name, tenant, time.time(), size_bytes, json.dumps(list(head_ids.items()))),
            )
            database.execute(
                "UPDATE events SET version = ? "
                "WHERE version IS NULL AND head_id IN (SELECT value FROM json_each(?))",
                *(name, json.dumps(list(head_ids.values()))),
            )


def trim_versions(
    database: Database, max_bytes: int, tenant: str = "", min_replaced_at: float = 0.0
) -> int:
    """Unlist old versions that are not current, `tenant`'s first. Return the remaining bytes."""
    versions = list_versions(database)
    current = find_current_versions(list_questions(database), versions)
    size_bytes = sum(version.size_bytes for version in versions)
    # A version expires with the age of its successor, since a client may have pinned it until then.
    kept = {v.tenant: index for index, v in enumerate(versions) if v.created_at < min_replaced_at}
    for index, version in sorted(enumerate(versions), key=lambda item: item[1].tenant != tenant):
        is_excess = size_bytes > max_bytes or index < kept.get(version.tenant, 0)
        if is_excess and version != current.get(version.tenant):
            database.execute("DELETE FROM versions WHERE name = ?", version.name)
            size_bytes -= version.size_bytes
    return size_bytes


def delete_questions(database: Database, question_ids: Collection[int]) -> None:
    """Delete their rows, and the versions that hold their wording. It must run in a transaction."""
    for version in list_versions(database):
        if not version.head_ids.keys().isdisjoint(question_ids):
            database.execute("DELETE FROM versions WHERE name = ?", version.name)
    for question_id in question_ids:
        database.execute("DELETE FROM questions WHERE id = ?", question_id)


def delete_unlisted_directories(database: Database) -> None:
    """This includes what an interrupted write left. It must run in a transaction."""
    names = {version.name for version in list_versions(database)}
    for path in (database.directory / VERSIONS_DIRECTORY).glob(f"*{LEARNED_PREFIX}*"):
        if path.name not in names:
            shutil.rmtree(path)


def get_version_directory(database: Database, name: str) -> Path:
    return database.directory / VERSIONS_DIRECTORY / name


def _get_rates(progress: Progress) -> SampleRates | None:
    return None if progress.is_paused else SampleRates(progress.audit_rate, progress.sample_rate)


def _find_unpublished(database: Database) -> dict[str, HeadIds]:
    promoted: dict[str, HeadIds] = defaultdict(dict)
    for record in list_questions(database):
        if (promotion := record.progress.promotion) and not record.progress.is_paused:
            promoted[record.tenant][record.id] = promotion.head_id
    latest = {version.tenant: version.head_ids for version in list_versions(database)}
    return {tenant: ids for tenant, ids in promoted.items() if ids != latest.get(tenant)}


def _build_version(
    database: Database,
    head_ids: HeadIds,
    encoder: Source,
    teacher: Teacher,
    teacher_version: Version | None,
) -> Version:
    if teacher_version and teacher_version.spec.fallback:
        raise UsageError(f"{teacher.name} is a cascade, so it cannot be a teacher.")
    heads, tensors = {}, dict[str, np.ndarray]()
    for question_id, head_id in head_ids.items():
        [record] = list_questions(database, "id = ?", question_id)
        [row] = database.fetch_rows("SELECT measured, tensors FROM heads WHERE id = ?", head_id)
        head, gate = parse_head(row["tensors"])
        tensors |= {record.key: head.weight} | (gate.to_tensors(record.key) if gate else {})
        heads[record.key] = Head(
            scale=0.0,
            bias=head.bias.tolist(),
            feature="embedding",
            has_gate=gate is not None,
            id=record.name,
            question=record.load_question(),
            measured=Measured.model_validate_json(row["measured"]),
        )
    now = datetime.now(UTC)
    spec = VersionSpec(
        # Its heads need no language model, so the encoder is the only checkpoint that it pins.
        **encoder.model_dump(),
        # A counter would recur after the directory is deleted, or restored from a backup.
        name=f"{LEARNED_PREFIX}{now:%Y%m%d%H%M%S}.{secrets.randbelow(10**9)}",
        description=f"Learned from traffic that {teacher.name} answered.",
        release_date=now.date(),
        heads=heads,
        encoder=encoder,
        fallback=Fallback(
            name=teacher.name,
            url=teacher.url,
            version=teacher_version.spec if teacher_version else None,
            error_budget=database.get_setting("error_budget"),
        ),
        provenance={"command": "compass serve --learn", "teacher_revision": teacher.revision},
    )
    teacher_files = teacher_version.files if teacher_version else {}
    files = {FALLBACK_PREFIX + name: content for name, content in teacher_files.items()}
    return Version(spec, files | {HEADS_FILE: save(tensors)})


def _write_version(database: Database, version: Version) -> None:
    """Its directory entries must be on disk before its row is."""
    directory = get_version_directory(database, version.spec.name)
    version.write_directory(directory)
    for path in (*directory.glob("**/"), directory.parent):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
