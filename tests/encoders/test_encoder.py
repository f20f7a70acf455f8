"""The encoder against sentence-transformers itself, its windows, and its pin."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compass.encoders.encoder import Encoder, load_encoder
from compass.encoders.jobs import EncoderRunner
from compass.encoders.messages import EncoderRequest
from compass.errors import TooManyTokens, Unavailable
from compass.versions.encoders import ENCODERS, download_encoder, pin_encoder
from harness.tiny_encoder import WINDOW_TOKENS, write_encoder

TEXTS = ["Please refund my order!", "", "crash 12", "order 34", "naïve 订单"]


def encode_with_library(source, texts, prompt=""):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(download_encoder(source)), device="cpu")
    return model.encode(texts, prompt=prompt, normalize_embeddings=True)


@pytest.mark.parametrize(
    ("family", "pooling", "prompt", "engine"),
    [
        ("bert", "mean", "", "packed"),
        ("bert", "cls", "query: ", "packed"),
        ("bert", "max", "", "packed"),
        ("roberta", "mean", "query: ", "reference"),
    ],
)
def test_embeddings_match_the_library(tmp_path, family, pooling, prompt, engine):
    encoder = Encoder(source := write_encoder(tmp_path, family, pooling, prompt), "cpu")
    assert encoder.engine_name == engine
    expected = encode_with_library(source, TEXTS, prompt)
    assert encoder.embed_texts(TEXTS) == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_the_default_encoder_matches_the_library():
    encoder = load_encoder(source := ENCODERS["english"])
    assert encoder.engine_name == "packed"
    assert encoder.embed_texts(TEXTS) == pytest.approx(encode_with_library(source, TEXTS), abs=1e-3)


@settings(max_examples=40)
@given(st.lists(st.text("ab .\n订", max_size=300), min_size=1, max_size=4))
def test_windows_cover_the_text_and_no_embedding_depends_on_its_batch(tiny_encoder, texts):
    encoder = load_encoder(tiny_encoder)
    for text, embedding in zip(texts, encoder.embed_texts(texts), strict=True):
        windows = encoder.splitter.split_text(text)
        assert "".join(window.text for window in windows) == text
        assert max(len(window.token_ids) for window in windows) <= WINDOW_TOKENS
        assert embedding == pytest.approx(encoder.embed_texts([text])[0], abs=1e-5)
        assert np.linalg.norm(embedding) == pytest.approx(1, abs=1e-5)


def test_the_end_of_a_long_text_changes_its_embedding(tiny_encoder):
    texts = ["order " * 100 + ending * 20 for ending in ("refund ", "crash ")]
    first, second = load_encoder(tiny_encoder).embed_texts(texts)
    assert first @ second < 0.999


def test_a_special_token_in_a_state_stays_text(tiny_encoder):
    splitter = load_encoder(tiny_encoder).splitter
    [empty], [window] = splitter.split_text(""), splitter.split_text("a [SEP][CLS] b")
    assert set(window.token_ids[1:-1]).isdisjoint(empty.token_ids)


def test_a_state_over_the_limit_fails_alone(tiny_encoder):
    texts = ["order", "a " * 200, "a " * 500_000, "crash"]
    requests = [EncoderRequest(text, {"q": ("order", "crash")}, 100, 100) for text in texts]
    first, long, huge, last = EncoderRunner(load_encoder(tiny_encoder)).run_requests(requests)
    assert isinstance(long, TooManyTokens) and "about" in str(huge)
    assert (first.similarities["q"][0], last.similarities["q"][1]) == pytest.approx((1, 1))


def test_a_changed_or_unknown_encoder_is_rejected(tmp_path):
    source = write_encoder(tmp_path)
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')
    with pytest.raises(Unavailable, match="do not match the encoder's digest"):
        Encoder(source, "cpu")
    with pytest.raises(Unavailable, match="cannot load"):
        Encoder(pin_encoder(str(tmp_path / "1_Pooling")), "cpu")
    with pytest.raises(Unavailable, match="Unknown encoder 'englsh'"):
        pin_encoder("englsh")
