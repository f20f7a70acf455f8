"""Loads a sentence-transformers checkpoint, and embeds texts of any length with it."""

import logging
import threading
from collections.abc import Sequence
from weakref import WeakValueDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from compass import hardware
from compass.encoders.bert import PackedBert
from compass.encoders.windows import Window, WindowSplitter, pool_windows, split_batches
from compass.errors import Unavailable
from compass.versions.encoders import download_encoder
from compass.versions.spec import Source

logger = logging.getLogger(__name__)

_BATCH_TOKENS = {"cpu": 1024, "cuda": 16_384}
_DEFAULT_WINDOW_TOKENS = 512  # also the maximum, since attention is quadratic in it
_CHECK_TEXTS = ("My Card has NOT arrived, café [SEP] 订单?", "Refund.")
_MAX_CHECK_ERROR = 0.01  # the distance between two unit vectors

_encoders: WeakValueDictionary[tuple[Source, str], Encoder] = WeakValueDictionary()
_load_lock = threading.Lock()


def load_encoder(source: Source, device: str | None = None) -> Encoder:
    """Return this process's encoder for `source`, or load one."""
    key = source, hardware.select_device(None, device)
    with _load_lock:
        if (encoder := _encoders.get(key)) is None:
            encoder = _encoders[key] = Encoder(*key)
        return encoder


class Encoder:
    """Every embedding has unit length. It is thread-safe."""

    @torch.inference_mode()
    def __init__(self, source: Source, device: str) -> None:
        from sentence_transformers import SentenceTransformer
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        self.device, self.batch_tokens = device, _BATCH_TOKENS[device]
        self._packed: PackedBert | None = None
        self._reference_lock = threading.Lock()  # transformers reconfigures its tokenizer per call
        directory, options = download_encoder(source), {"dtype": torch.float32}
        try:
            model = self._model = SentenceTransformer(
                str(directory), device=device, local_files_only=True, model_kwargs=options
            )
            self._prompt = _select_prompt(model.prompts, model.default_prompt_name)
            tokenizer = getattr(model.tokenizer, "backend_tokenizer", model.tokenizer)
            window_tokens = min(model.max_seq_length or np.inf, _DEFAULT_WINDOW_TOKENS)
            self.splitter = WindowSplitter(tokenizer, self._prompt, int(window_tokens))
            expected = self.embed_texts(_CHECK_TEXTS)
        except Exception as error:  # a checkpoint's modules raise errors with no common base
            reason = str(error).strip().partition("\n")[0]
            raise Unavailable(f"The encoder {source.checkpoint} cannot load: {reason}") from error
        self.size: int = expected.shape[1]
        if PackedBert.supports(model):
            self._packed = PackedBert(model)
            if not np.linalg.norm(self.embed_texts(_CHECK_TEXTS) - expected) <= _MAX_CHECK_ERROR:
                self._packed = None
        logger.info("%s runs on %s, engine %s", source.checkpoint, device, self.engine_name)

    @property
    def engine_name(self) -> str:
        return "packed" if self._packed else "reference"

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return [texts, size]."""
        groups = list(map(self.splitter.split_text, texts))
        embeddings = self.embed_windows([window for group in groups for window in group])
        return pool_windows(embeddings, groups)

    @torch.inference_mode()
    def embed_windows(self, windows: Sequence[Window]) -> np.ndarray:
        """Return [windows, size]."""
        if not windows:
            return np.empty((0, self.size), np.float32)
        order = sorted(range(len(windows)), key=lambda index: len(windows[index].token_ids))
        batches = split_batches([windows[index] for index in order], self.batch_tokens)
        embeddings = F.normalize(torch.cat(list(map(self._embed_batch, batches)))).cpu().numpy()
        return embeddings[np.argsort(order)]

    def _embed_batch(self, windows: Sequence[Window]) -> Tensor:
        if self._packed:
            return self._packed.embed_tokens([window.token_ids for window in windows])
        options = {"batch_size": len(windows), "show_progress_bar": False}
        with self._reference_lock:
            texts = [window.text for window in windows]
            return self._model.encode(texts, prompt=self._prompt, convert_to_tensor=True, **options)


def _select_prompt(prompts: dict[str, str], default_name: str | None) -> str:
    """States and options get the same prompt, as models with prompts advise for classification."""
    names = (default_name or "", "classification", "Classification", "query")
    return next(filter(None, map(prompts.get, names)), "")
