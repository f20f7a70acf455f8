"""Merge the heads of several versions that were tuned on the same base."""

import reprlib
from collections.abc import Collection, Sequence
from datetime import date

import numpy as np

from compass.errors import UsageError
from compass.versions.head_files import Tensors, read_tensors, replace_heads, select_tensors
from compass.versions.spec import Head
from compass.versions.version import Version, check_name


def merge_versions(versions: Sequence[Version], name: str, drop: Collection[str] = ()) -> Version:
    """Return a version that answers each tuned question exactly as its source version does.

    `drop` lists the heads to exclude, by question id or by key.
    """
    first = versions[0]
    heads: dict[str, Head] = {}
    tensors: Tensors = {}
    sources: dict[str, str] = {}
    unmatched = set(drop)
    for version in versions:
        check_name(name, version.spec)
        _check_same_base(first, version)
        version_tensors = read_tensors(version)
        for key, head in version.spec.heads.items():
            if matched := {key, head.id}.intersection(drop):
                unmatched -= matched
                continue
            head_tensors = select_tensors(version_tensors, key)
            # A format 1 head is stored under the exact hash of its question.
            lookup_keys = _get_lookup_keys(key, head)
            conflicting_keys = [k for k in heads if _get_lookup_keys(k, heads[k]) & lookup_keys]
            has_same_weights = all(
                np.array_equal(tensors.get(n, ()), t) for n, t in head_tensors.items()
            )
            if conflicting_keys and not (heads.get(key) == head and has_same_weights):
                raise UsageError(
                    f"{sources[conflicting_keys[0]]} and {version.spec.name} have different heads "
                    f"for the question {reprlib.repr(head.id or key)}. Drop it from one of them."
                )
            heads[key], sources[key] = head, version.spec.name
            tensors |= head_tensors
    if unmatched:
        raise UsageError(
            f"No head has the id or key {reprlib.repr(min(unmatched))}. "
            "`compass models VERSION` lists them."
        )
    if len(encoders := {version.spec.encoder for version in versions} - {None}) > 1:
        raise UsageError("These versions have different encoders, and a version has only one.")
    names = [version.spec.name for version in versions]
    fields = {
        "name": name,
        "description": f"{len(heads)} tuned questions from {', '.join(names)}.",
        "release_date": date.today(),
        "encoder": next(iter(encoders), None),
        "provenance": {
            "command": "merge",
            "dropped": sorted(drop),
            "from": [{"name": v.spec.name, "provenance": v.spec.provenance} for v in versions],
        },
    }
    return replace_heads(first, heads, tensors, **fields)


def _get_lookup_keys(key: str, head: Head) -> set[str]:
    return {key, head.question.fingerprint} if head.question else {key}


def _check_same_base(first: Version, other: Version) -> None:
    if first.weights_key != other.weights_key:
        difference = "weights or prompt formats"
    elif first.spec.temperatures != other.spec.temperatures:
        difference = "temperatures"
    elif any(
        getattr(first.spec, n) != getattr(other.spec, n) for n in ("similarity", "narrows_paths")
    ):
        difference = "bases"
    elif (
        first.spec.fallback != other.spec.fallback or first.fallback_digest != other.fallback_digest
    ):
        difference = "fallbacks or error budgets"
    else:
        return
    raise UsageError(
        f"{first.spec.name} and {other.spec.name} have different {difference}. "
        "Only versions that were tuned on one base can be merged."
    )
