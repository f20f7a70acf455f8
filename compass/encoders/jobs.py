"""Converts requests to windows, and the windows' embeddings to results, wherever they are run."""

import hashlib
import json
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from compass.encoders.encoder import Encoder
from compass.encoders.messages import EncoderRequest, EncoderResult, group_requests
from compass.encoders.windows import Window, count_tokens, pool_windows
from compass.errors import CompassError, TooManyTokens

_JOB_CHARS = 32_000
_OPTION_CACHE_BYTES = 64 * 2**20


class EncoderJob(NamedTuple):
    """Several requests, whose windows may be embedded in any batches."""

    requests: list[_PreparedRequest | CompassError]
    groups: list[list[Window]]
    """The windows of each text."""
    options: dict[bytes, np.ndarray | slice]
    """Each option list's cached embeddings, or its range in `groups`."""

    @property
    def windows(self) -> list[Window]:
        return [window for group in self.groups for window in group]


class _PreparedRequest(NamedTuple):
    group_index: int
    option_keys: dict[str, bytes]
    subject_indices: dict[str, int]
    """By question id, the index in `groups` of its subject, if it has one."""


class EncoderRunner:
    """It caches the embeddings of options, separately for each tenant, and never of a state."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self._lock = encoder, threading.Lock()
        self._cache: LRUCache[bytes, np.ndarray] = LRUCache(_OPTION_CACHE_BYTES, lambda a: a.nbytes)

    def run_requests(
        self, requests: Iterable[EncoderRequest]
    ) -> Iterator[EncoderResult | CompassError]:
        """Yield a result for each request, in order. This prefetches `_JOB_CHARS` of text."""
        for group in group_requests(requests, _JOB_CHARS):
            job = self.prepare_job(group)
            yield from self.finish_job(job, self.encoder.embed_windows(job.windows))

    def prepare_job(self, requests: Sequence[EncoderRequest]) -> EncoderJob:
        job = EncoderJob([], [], {})
        for request in requests:
            try:
                job.requests.append(self._add_request(job, request))
            except TooManyTokens as error:
                job.requests.append(error)
        return job

    def finish_job(
        self, job: EncoderJob, window_embeddings: np.ndarray
    ) -> list[EncoderResult | CompassError]:
        embeddings, options = pool_windows(window_embeddings, job.groups), {}
        for key, entry in job.options.items():
            options[key] = embeddings[entry].copy() if isinstance(entry, slice) else entry
            with self._lock:
                self._cache[key] = options[key]

        def build_result(request: _PreparedRequest) -> EncoderResult:
            index, keys, subject_indices = request
            similarities = {
                name: (options[key] @ embeddings[subject_indices.get(name, index)]).tolist()
                for name, key in keys.items()
            }
            return EncoderResult(embeddings[index], similarities, count_tokens(job.groups[index]))

        return [r if isinstance(r, CompassError) else build_result(r) for r in job.requests]

    def _add_request(self, job: EncoderJob, request: EncoderRequest) -> _PreparedRequest:
        splitter, max_tokens = self.encoder.splitter, request.max_state_tokens
        splitter.check_length("The state has", request.text, max_tokens)
        windows = splitter.split_text(request.text)
        if (token_count := count_tokens(windows)) > max_tokens:
            raise TooManyTokens(f"The state has {token_count} tokens; the limit is {max_tokens}.")
        all_options = " ".join(text for texts in request.options.values() for text in texts)
        splitter.check_length("The questions have", all_options, request.max_option_tokens)
        option_keys = {}
        for name, texts in request.options.items():
            content = json.dumps([request.tenant, texts]).encode()
            key = option_keys[name] = hashlib.sha256(content).digest()
            if key not in job.options:
                with self._lock:
                    cached = self._cache.get(key)
                group_range = slice(len(job.groups), len(job.groups) + len(texts))
                job.options[key] = group_range if cached is None else cached
                job.groups.extend(map(splitter.split_text, texts if cached is None else ()))
        subjects = dict.fromkeys(request.subjects.values())
        indices = {text: index for index, text in enumerate(subjects, len(job.groups))}
        job.groups.extend([*map(splitter.split_text, subjects), windows])
        subject_indices = {name: indices[text] for name, text in request.subjects.items()}
        return _PreparedRequest(len(job.groups) - 1, option_keys, subject_indices)
