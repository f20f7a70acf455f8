"""Read version directories and resume files of format 1, which Compass 0.1 wrote."""

import hashlib
from collections.abc import Mapping
from datetime import date, timedelta
from typing import Any

from compass.versions.spec import BARE_NAME, VersionSpec

_MIN_DATE = date(2027, 1, 1)  # no resume file is older


def migrate_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the fields of a format 1 `version.json` to format 2, which format 3 extends.

    Heads are unchanged: a head without a `question` is matched by exact fingerprint.
    """
    updates: dict[str, Any] = {"format_version": 2}
    is_fitted = fields.get("heads") or fields.get("adapter") == "adapter"
    if fields.get("format") == "h2o" and is_fitted:
        updates["format"] = "h2o-0.1"  # the prompt format that it was fitted with
    return {**fields, **updates}


def matches_digest(spec: VersionSpec, files: Mapping[str, bytes], digest: str) -> bool:
    """Return whether a resume file's `digest` identifies this version with unchanged answers."""
    if spec.format == "h2o":  # this prompt format changed after Compass 0.1
        return False
    old_fields = {"digest": None, "format": "h2o" if spec.format == "h2o-0.1" else spec.format}
    dates = [spec.release_date]
    if spec.name == BARE_NAME:  # a bare checkpoint's release_date was the start date of the run
        dates += [_MIN_DATE + timedelta(n) for n in range((date.today() - _MIN_DATE).days + 1)]
    content = b"".join(files[name] for name in sorted(files))
    for release_date in dates:
        old_spec = spec.model_copy(update=old_fields | {"release_date": release_date})
        spec_json = old_spec.model_dump_json(exclude_defaults=True)
        if hashlib.sha256(spec_json.encode() + content).hexdigest() == digest:
            return True
    return False
