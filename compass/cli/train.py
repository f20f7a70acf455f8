"""`compass train`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from compass.cli import options
from compass.cli.terminal import JsonFlag, print_json, show_progress
from compass.data.tables.options import InputOptions


@options.with_input_options
def train(
    cases: options.Cases,
    base: options.Base,
    name: options.Name,
    output: options.VersionDirectory,
    input_options: InputOptions,
    questions: options.Questions = None,
    calibration: Annotated[
        Path | None, Option(help="Cases for the temperatures. Default: a tenth of CASES.")
    ] = None,
    format: Annotated[
        Literal["chat", "verify"] | None, Option(help="The prompt format. Default: the base's.")
    ] = None,
    epochs: Annotated[int, Option(min=1)] = 1,
    rank: Annotated[int, Option(min=1, help="Of a new adapter.")] = 8,
    learning_rate: Annotated[float, Option(min=0)] = 4e-4,
    seed: int = 0,
    keep_order: Annotated[
        bool, Option("--keep-order", help="Train on the cases in the files' order, unshuffled.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Train a LoRA adapter on labelled cases, and write a version directory.

    If it is interrupted, the same command resumes from its last checkpoint. Example:

    \b
    compass train cases.jsonl --base compass-1.6.0 \\
        --name compass-1.3.0 --output versions/1.3.0
    """
    from compass.data.labels.cases import read_cases
    from compass.data.labels.corrections import apply_corrections
    from compass.versions.version import find_version

    training_cases, base_version = read_cases(cases, questions, input_options), find_version(base)
    training_cases = apply_corrections(training_cases, replace_model_labels=True)
    calibration_cases = read_cases([calibration], questions, input_options) if calibration else []
    with show_progress() as progress:
        from compass.training import run

        config = run.TrainingConfig(
            format, epochs, rank, learning_rate, seed=seed, keep_order=keep_order
        )
        version = run.train_adapter(
            training_cases, base_version, name, output, config, calibration_cases, progress
        )
    if as_json:
        print_json(version.spec.model_dump(mode="json"))
    else:
        options.suggest_comparison(name, base, output)
