"""`decide_dataset`: answers every row of a Ray Data dataset."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from compass.bulk.dataset.executor import load_ray_function
from compass.contract.request import LATEST
from compass.data.tables.options import InputOptions
from compass.data.tables.questions import load_questions
from compass.deciders.address import ServerAddress
from compass.deciders.resolution import ModelReference
from compass.versions.version import Version


def decide_dataset(
    dataset: Any,
    questions: Mapping[str, Any] | str | Path | None = None,
    *,
    model: str | Path | Version = LATEST,
    url: str | None = None,
    fallback_url: str | None = None,
    allow_untuned: bool = False,
    actors: int | None = None,
    actor_cpus: int | None = None,
    **input_options: Any,
) -> Any:
    """Return a lazy `ray.data.Dataset`: `dataset` with the columns that `compass run` adds.

    A row that fails has its error in `compass_error`. `input_options` select the state's columns,
    as in `state_columns="text"`. By default there is an actor for each GPU or group of cores.
    """
    source = Path(questions) if isinstance(questions, str) else questions
    parsed_questions, options = load_questions(source, InputOptions(**input_options))
    address = None if url is None else ServerAddress.from_url(url, is_default=True)
    reference = ModelReference(model, address, fallback_url)
    return load_ray_function("answer_dataset")(
        dataset, parsed_questions, options, reference, allow_untuned, actors, actor_cpus
    )
