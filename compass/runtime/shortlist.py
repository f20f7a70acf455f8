"""Combines a choice's scores with the encoder's similarities, and shortlists its options."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from compass.contract.request import Choice, Option, format_content
from compass.versions.spec import Similarity

# Pinned versions depend on these patterns, so they can never change.
_CATCH_ALL_KEY = re.compile(
    r"\b(others?|otherwise|else|none|neither|nothing|unknown|unclear|unsure|unrelated|irrelevant"
    r"|misc|miscellaneous|general|fallback|default|oos|n a|catch ?all|off ?topic|out of \w+"
    r"|un(categori[sz]ed|classified|specified|supported|determined))$"
    r"|^(others?|none|neither|unknown|misc)\b|^(na|null|no)$"
    r"|^(no|not|cannot|can t) (match|fit|intent|category|tool|action|applicable|listed|stated"
    r"|mentioned|specified|relevant|sure|enough|tell|say|determine)"
)
_CATCH_ALL_DESCRIPTION = re.compile(
    r"\b((any|every|some)thing else|none of (the|these|those)|(any|all|no) other|catch ?all"
    r"|nothing (else|above|here)|fits (no|none)|(does not|doesn t) fit (any|the other|else)"
    r"|not (listed|covered) (above|here|elsewhere|by))|^(other|otherwise|none)$"
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_MAX_SCANNED_CHARS = 200


def is_catch_all(option: Option) -> bool:
    """Return whether `option` stands for whatever the others omit, as `other` does."""
    key, description = (
        " ".join(_WORD.findall(format_content(part)[:_MAX_SCANNED_CHARS])).lower()
        for part in option
    )
    return bool(_CATCH_ALL_KEY.search(key) or _CATCH_ALL_DESCRIPTION.search(description))


class Shortlist(NamedTuple):
    """The options of one choice that the language model reads, for one state."""

    question: Choice
    """The question with only those options."""
    indices: list[int]
    """Their indices in the original question's `options`."""
    similarity_scores: Tensor
    """[options]: the weighted similarities."""
    catch_all_mask: Tensor
    """[options]"""
    is_long: bool
    """Whether the option count is over `max_full_options`, so that `indices` vary by state."""
    temperature: float

    @classmethod
    def from_similarities(
        cls, question: Choice, similarities: Sequence[float], config: Similarity
    ) -> Shortlist:
        """Options with equal similarity are all read or all omitted, whatever their keys."""
        options, cosines = question.options, list(map(float, similarities))
        catch_alls = list(map(is_catch_all, options))
        pairs = list(zip(cosines, catch_alls, strict=True))
        ranked = sorted((cosine for cosine, is_fixed in pairs if not is_fixed), reverse=True)
        is_long, cutoff = len(options) > config.max_full_options, -math.inf
        if is_long and len(ranked) > config.shortlist_size:
            cutoff = min(ranked[config.shortlist_size - 1], ranked[0] - config.shortlist_margin)
        indices = [i for i, (cosine, is_fixed) in enumerate(pairs) if is_fixed or cosine >= cutoff]
        criteria = dict(options[index] for index in indices)
        return cls(
            Choice.model_construct(
                type="choice", instructions=question.instructions, criteria=criteria
            ),
            indices,
            config.weight * math.log(len(options) / 2) * torch.tensor(cosines),
            torch.tensor(catch_alls),
            is_long,
            config.shortlist_temperature if is_long else 1.0,
        )

    def combine_scores(self, model_scores: Tensor) -> Tensor:
        """Return [options], given the language model's [indices] after its temperature.

        An omitted option gets the lowest model score, so it never outranks one that was read.
        A catch-all has no useful embedding, and keeps the probability that the model gave it.
        """
        model_scores = model_scores / self.temperature
        mask, is_regular = self.catch_all_mask, ~self.catch_all_mask[self.indices]
        if not is_regular.any():
            return model_scores
        regular_scores = model_scores[is_regular]
        scores = regular_scores.min().repeat(len(mask))
        scores[self.indices] = model_scores
        combined = scores + self.similarity_scores
        shift = combined[~mask].logsumexp(0) - regular_scores.logsumexp(0)
        return torch.where(mask, scores, combined - shift)
