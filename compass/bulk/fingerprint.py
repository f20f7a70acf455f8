"""Everything that a run's answers depend on. A run resumes only if all of it is unchanged."""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from compass.data.formats.directory import list_parts
from compass.data.formats.text import format_values
from compass.data.tables.requests import RequestSource
from compass.deciders.base import Decider
from compass.deciders.pinned import PinnedModel
from compass.errors import UsageError

type Model = Decider | PinnedModel

FORMAT_VERSION = 2
_FIXED_PROMPT = "compass-2.0.0"  # its prompt was fixed after format 1


class RunFingerprint(BaseModel):
    """The header of a resume file. The field names are serialized."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    kind: Literal["compass-run"] = "compass-run"
    format_version: Literal[1, 2] = 2
    input: str
    """The SHA-256 of the input file."""
    n_rows: int
    state_columns: list[str]
    left_out: list[str] | None = None
    """The label and id fields that a whole-row state excludes. Format 1 does not record them."""
    html_columns: list[str] = []
    encoding: str | None = None
    layout: dict[str, int | str] | None = None
    """`InputOptions.layout`. Release 0.2 does not record it."""
    questions: dict[str, str]
    """Fingerprints by question id. Empty when a log is replayed."""
    model: str = ""
    model_digest: str | None = None
    """Distinguishes local versions with the same name. A server reports only the name."""

    @classmethod
    def from_requests(cls, requests: RequestSource, input_digest: str) -> RunFingerprint:
        """The model fields are unset, because loading a model is slow."""
        states, log = requests.states, requests.log
        fields = states.fields if states else [log.request_field] if log else []
        return cls(
            input=input_digest,
            n_rows=requests.table.row_count,
            state_columns=[field.name for field in fields],
            left_out=[field.name for field in states.excluded_fields] if states else [],
            html_columns=[field.name for field in states.html_fields] if states else [],
            encoding=requests.options.encoding,
            layout=requests.options.layout,
            questions={name: q.fingerprint for name, q in (requests.questions or {}).items()},
        )

    @classmethod
    def from_header(cls, header: dict[str, Any], path: Path) -> RunFingerprint:
        if (format_version := header.get("format_version")) not in range(1, FORMAT_VERSION + 1):
            raise UsageError(
                f"{path} has format_version {format_version}, and this release of Compass reads 1 "
                f"to {FORMAT_VERSION}. Resume with the release that wrote it, or delete it."
            )
        fields = dict(header)
        if format_version == 1:
            column = fields.pop("state_column", None)
            fields["state_columns"] = [] if column is None else [column]
        try:
            return cls.model_validate(fields)
        except ValidationError:
            raise UsageError(f"{path} has a corrupt header. Delete it to start again.") from None

    def with_model(self, model: Model) -> RunFingerprint:
        digest = model.version.digest if model.version else None
        return self.model_copy(update={"model": model.name, "model_digest": digest})

    def describe_mismatch(self, current: RunFingerprint, model: Model | None) -> str | None:
        """Describe the first way in which this stored run differs from `current` and `model`."""
        if self.input != current.input:
            return "another input, or an earlier revision of this one"
        if changed_ids := {name for name, _ in self.questions.items() ^ current.questions.items()}:
            return f"other questions ({format_values(sorted(changed_ids))})"
        if self.state_columns != current.state_columns and not self.questions:
            return f"`request_column={self.state_columns[0]!r}`"
        for parameter in ("state_columns", "html_columns", "encoding"):
            if (value := getattr(self, parameter)) != getattr(current, parameter):
                return f"`{parameter}=` set to {value!r}" if value else f"no `{parameter}=`"
        if self.layout not in (None, current.layout):
            settings = (f"`{name}={value!r}`" for name, value in (self.layout or {}).items())
            return f"another layout ({', '.join(settings) or 'the default'})"
        if self.left_out not in (None, current.left_out):
            return "other label or id columns"
        if self.n_rows != current.n_rows:
            return f"the input parsed as {self.n_rows} rows instead of {current.n_rows}"
        return self._describe_model_mismatch(model) if model else None

    def _describe_model_mismatch(self, model: Model) -> str | None:
        version, name, is_format_1 = model.version, model.name, self.format_version == 1
        if self.model != name:
            return f"another model ({self.model}, and this is {name})"
        if is_format_1 and (name == _FIXED_PROMPT or (version and version.spec.format == "h2o")):
            return f"{name} before its prompt was corrected"
        if version is None or (digest := self.model_digest) is None:
            return None
        is_same = (
            version.matches_format_1_digest(digest) if is_format_1 else version.digest == digest
        )
        return None if is_same else f"another model that is also named {name}"


def compute_file_digest(path: Path) -> str:
    """The digest of a directory covers the relative path and the content of each part."""
    if path.is_dir():
        parts = [(p.relative_to(path).as_posix(), compute_file_digest(p)) for p in list_parts(path)]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
