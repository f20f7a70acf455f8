"""`compass tune`."""

from typing import Annotated

from typer import Option

from compass.cli import options
from compass.cli.terminal import JsonFlag, show_progress
from compass.cli.tune_report import print_tuning
from compass.data.tables.options import InputOptions


@options.with_input_options
def tune(
    cases: options.Cases,
    base: options.Base,
    name: options.Name,
    output: options.VersionDirectory,
    questions: options.Questions = None,
    *,
    input_options: InputOptions,
    teacher: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="A version, or NAME@URL, that labels the rows with no human label. Its answers "
            "are cached beside the output.",
        ),
    ] = None,
    encoder: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The sentence encoder: english, multilingual, a sentence-transformers hub id or "
            "directory, or none. Default: the base's, or english.",
        ),
    ] = None,
    fallback: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="Write a cascade: this version, or NAME@URL, answers where a head is unsure.",
        ),
    ] = None,
    error_budget: Annotated[
        float | None,
        Option(
            help="The fraction of all requests in which a cascade's head may differ from the "
            "label. Default: 0.02."
        ),
    ] = None,
    accuracy: Annotated[
        float, Option(help="The accuracy, or agreement with a model, to find a threshold for.")
    ] = 0.95,
    allow_untuned: options.AllowUntuned = False,
    as_json: JsonFlag = False,
) -> None:
    """Fit each question's answers to your labels, and write a version directory. Examples:

    \b
    compass tune tickets.csv --questions questions.yaml --state-column body \\
        --base compass-1.6.0 --name compass-1.2.1 --output versions/1.2.1
    compass tune unlabelled.csv --questions questions.yaml --teacher compass-2.0.0 \\
        --base compass-1.6.0 --name compass-1.2.2 --output versions/1.2.2
    """
    from compass.api import labelled

    with show_progress() as progress:
        tuning = labelled.tune(
            cases,
            questions,
            base=base,
            name=name,
            output=output,
            teacher=teacher,
            encoder=encoder,
            fallback=fallback,
            error_budget=error_budget,
            accuracy=accuracy,
            allow_untuned=allow_untuned,
            progress=progress,
            **vars(input_options),
        )
    print_tuning(tuning, accuracy, as_json, output)
    if not as_json:
        options.suggest_comparison(name, base, output)
