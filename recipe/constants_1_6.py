"""Fit the similarity weight and the shortlist temperature of compass-1.6.0, by shortlist size.

    python -m recipe.constants_1_6 MIX.jsonl SCORES.jsonl

SCORES.jsonl caches the scores of compass-1.2.0, which take about ten minutes on one core. Its
branches do not attend to each other, so one pass over the widest shortlist serves every candidate.
"""

import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize

from compass.contract.request import Request, format_content
from compass.encoders.encoder import load_encoder
from compass.encoders.texts import format_option
from compass.runtime.model import Model
from compass.runtime.shortlist import Shortlist
from compass.versions.encoders import ENCODERS
from compass.versions.spec import Similarity
from compass.versions.version import find_version
from recipe.cases_1_6 import LabelledChoice, select_choices
from recipe.generate import read_jsonl

BASE = find_version("compass-1.2.0")
WIDEST = Similarity(weight=1, shortlist_size=12, shortlist_margin=0.1, max_full_options=16)
SHORTLIST_SIZES = (6, 8, 10, 12)


class ScoredChoice(NamedTuple):
    choice: LabelledChoice
    cosines: list[float]
    margins: dict[str, float]
    """By option key, before any temperature."""


def score_choices(choices: list[LabelledChoice], cache_path: Path) -> list[ScoredChoice]:
    """`cache_path` has a line for each of the leading `choices`. The others are appended."""
    cache_path.touch()
    if pending := choices[len(read_jsonl(cache_path)) :]:
        encoder, model = load_encoder(ENCODERS["english"]), Model(BASE, cache_checks=True)
        for _, state, question, _ in pending:
            texts = [format_content(state), *map(format_option, question.options)]
            embeddings = encoder.embed_texts(texts)
            cosines = (embeddings[1:] @ embeddings[0]).tolist()
            question = Shortlist.from_similarities(question, cosines, WIDEST).question
            request = Request(state=state, questions={"q": question})
            [finished] = model.run_requests([model.prepare_request(request)])
            pairs = zip(question.options, finished.compute_scores()["q"], strict=True)
            margins = {key: score * model.temperatures["choice"] for (key, _), score in pairs}
            with cache_path.open("a") as file:
                print(json.dumps({"cosines": cosines, "margins": margins}), file=file)
    rows = zip(choices, read_jsonl(cache_path), strict=True)
    return [ScoredChoice(choice, **row) for choice, row in rows]


def measure_choices(rows: list[ScoredChoice], config: Similarity) -> np.ndarray:
    """Return the means of log loss, accuracy, top probability, and the count of options read."""
    metrics = []
    for (_, _, question, label), cosines, margins in rows:
        shortlist = Shortlist.from_similarities(question, cosines, config)
        scores = torch.tensor([margins[key] for key in shortlist.question.criteria])
        scores = shortlist.combine_scores(scores / BASE.spec.temperatures["choice"]).log_softmax(0)
        values = -scores[label], scores.argmax() == label, scores.max().exp()
        metrics.append([*map(float, values), len(shortlist.indices)])
    return np.mean(metrics, axis=0)


def fit_constants(rows: list[ScoredChoice], shortlist_size: int) -> Similarity:
    """Minimise log loss. The version keeps its base's temperatures."""

    def build_config(values: np.ndarray) -> Similarity:
        fields = dict(zip(("weight", "shortlist_temperature"), values.tolist(), strict=True))
        return WIDEST.model_copy(update=fields | {"shortlist_size": shortlist_size})

    def compute_loss(values: np.ndarray) -> float:
        return float(measure_choices(rows, build_config(values))[0])

    options = {"xatol": 0.02, "fatol": 1e-4}
    result = minimize(compute_loss, [2.5, 1.25], method="Nelder-Mead", options=options)
    return build_config(result.x.round(1))


def main(mix_path: Path, cache_path: Path) -> None:
    groups = select_choices(mix_path)
    rows = score_choices(groups["long"] + groups["short"], cache_path)
    long, short = rows[: len(groups["long"])], rows[len(groups["long"]) :]
    print("Each row has log loss, accuracy, top probability and options read.")
    unweighted = WIDEST.model_copy(update={"weight": 0})
    print("short lists with no similarity", measure_choices(short, unweighted).round(3))
    for size in SHORTLIST_SIZES:
        print(config := fit_constants(rows, size))
        print("  short lists", measure_choices(short, config).round(3))
        print("  long lists", measure_choices(long, config).round(3), flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
