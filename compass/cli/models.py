"""`compass models`."""

import json
import reprlib
from typing import TYPE_CHECKING, Annotated, Any

from rich.table import Table
from typer import Argument, Option

from compass.cli.terminal import JsonFlag, print_json, print_section, sanitize_text, stdout
from compass.errors import UnknownModel

if TYPE_CHECKING:
    from compass.contract.tuned import TunedQuestion

_PARTS = {"encoder": {"checkpoint", "revision"}, "fallback": {"name", "url", "error_budget"}}


def models(
    version: Annotated[
        str | None,
        Argument(help="Show this version's encoder, fallback and tuned questions instead."),
    ] = None,
    url: Annotated[str | None, Option(help="List what this server has.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the versions that ship with Compass or that a server has, or one's tuned questions.

    Examples:

    \b
    compass models --url http://127.0.0.1:8000
    compass models versions/1.2.1
    """
    if version:
        details = _fetch_details(version, url)
        if as_json:
            print_json(details)
        else:
            _print_details(version, details)
        return
    entries = _list_models(url)
    if as_json:
        print_json({"models": entries})
        return
    table = Table("Name", "Status" if url else "Format", "Description", box=None)
    table.columns[0].no_wrap = True
    for model in entries:
        alias_of = model.get("x_alias_of")
        description = f"Alias of {alias_of}." if alias_of else model["description"]
        if not alias_of and (fallback := model.get("x_fallback")):
            description = f"{description} {_describe_fallback(fallback)}.".strip()
        status = model.get("x_status" if url else "format", "")
        description = model.get("x_reason", description)
        table.add_row(*map(sanitize_text, (model["name"], status, description)))
    stdout.print(table)


def _list_models(url: str | None) -> list[dict[str, Any]]:
    if url:
        from compass.deciders.remote import list_models

        return list_models(url)
    from compass.versions.version import list_catalogue, load_catalogue_version

    return [load_catalogue_version(n).spec.model_dump(mode="json") for n in list_catalogue()]


def _fetch_details(version: str, url: str | None) -> dict[str, Any]:
    """Return a version's `tuned` questions, and its `encoder` and `fallback` if it has them."""
    from compass.versions.version import find_version

    if url:
        served = {model["name"]: model for model in _list_models(url)}
        if version not in served:
            names = ", ".join(served)
            raise UnknownModel(f"Unknown model {reprlib.repr(version)}. {url} has {names}.")
        entry = served[version]
        parts = {name: entry[f"x_{name}"] for name in _PARTS if entry.get(f"x_{name}")}
        return parts | {"tuned": entry.get("x_tuned", [])}
    local = find_version(version)
    return local.spec.model_dump(include=_PARTS, exclude_none=True) | {
        "tuned": [entry.model_dump(mode="json", exclude_none=True) for entry in local.tuned]
    }


def _print_details(version: str, details: dict[str, Any]) -> None:
    from compass.contract.tuned import TunedQuestion

    lines = []
    if encoder := details.get("encoder"):
        revision = f"@{encoder['revision']}" if encoder.get("revision") else ""
        lines.append(f"Encoder: {encoder['checkpoint']}{revision}")
    if fallback := details.get("fallback"):
        lines.append(_describe_fallback(fallback))
    if not details["tuned"]:
        lines.append(f"{version} has no tuned questions.")
    for line in lines:
        stdout.print(sanitize_text(line), soft_wrap=True)
    for entry in map(TunedQuestion.model_validate, details["tuned"]):
        print_section(f"{entry.id or entry.key}: {entry.method}", _describe_tuned(entry))


def _describe_fallback(fallback: dict[str, Any]) -> str:
    location = f" at {fallback['url']}" if fallback.get("url") else ""
    budget = f"{100 * fallback['error_budget']:g}%"
    return f"Fallback: {fallback['name']}{location}, with an error budget of {budget}"


def _describe_tuned(entry: TunedQuestion) -> list[str]:
    lines = [f"key {entry.key}"]
    if entry.question:
        wording = entry.question.model_dump(mode="json", exclude_none=True)
        lines.append(json.dumps(wording, ensure_ascii=False))
    if measured := entry.measured:
        measure = "accuracy" if measured.labelled_by == "people" else "agreement"
        lines.append(
            f"{measured.n_labels} labels, {measure} {measured.accuracy:.3f}, "
            f"calibration error {measured.calibration_error:.3f}"
        )
        if measured.threshold is not None and measured.threshold_accuracy:
            target = f"{100 * measured.threshold_accuracy:g}% {measure}"
            lines.append(f"threshold {measured.threshold:g}, for {target}")
        elif measured.threshold is not None and measured.error_budget:
            budget = f"{100 * measured.error_budget:g}%"
            lines.append(f"threshold {measured.threshold:g}, for an error budget of {budget}")
    if entry.has_gate:
        lines.append("a gate, so an unfamiliar state never clears the threshold")
    return lines
