"""A tiny random sentence encoder, and versions with heads on it."""

import json
from pathlib import Path
from string import ascii_lowercase, digits, punctuation

import numpy as np
import torch
import transformers

from compass.contract.request import validate_request
from compass.contract.tuned import Measured, compute_wording_key
from compass.encoders.encoder import load_encoder
from compass.tuning.encoder_head import EmbeddedRows, fit_calibrated_head
from compass.versions.encoders import pin_encoder
from compass.versions.head_files import replace_heads
from compass.versions.spec import Head
from compass.versions.version import Version
from harness import tiny

WINDOW_TOKENS = 32
UNFAMILIAR_STATE = "zebra?! (quux)"
TEAM_WORDS = {"billing": "refund", "shipping": "order", "technical": "crash"}
"""By option of `tiny.TICKET`'s `team`, the word that `build_encoder_version` learns."""


def write_encoder(directory: Path, family="bert", pooling="mean", prompt="", seed=0, **sizes):
    """Write a checkpoint in the layout of sentence-transformers, and return its pinned source."""
    characters = ascii_lowercase + digits
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "please", *TEAM_WORDS.values()]
    words += [*characters, *punctuation, *(f"##{character}" for character in characters)]
    transformers.BertTokenizer(vocab={w: i for i, w in enumerate(words)}).save_pretrained(directory)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48} | sizes
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(words), pad_token_id=0, **{"num_hidden_layers": 2} | sizes
    )
    torch.manual_seed(seed)
    model = tiny.randomize_weights(transformers.AutoModel.from_config(config), seed)
    model.embeddings.word_embeddings.weight.mul_(10)  # so that words outweigh positions
    model.save_pretrained(directory)
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    files = {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{name}"}
            for i, (path, name) in enumerate(modules)
        ],
        "sentence_bert_config.json": {"max_seq_length": WINDOW_TOKENS},
        "config_sentence_transformers.json": {"prompts": {"query": prompt}},
        "1_Pooling/config.json": {
            "embedding_dimension": config.hidden_size,
            "pooling_mode": pooling,
        },
    }
    (directory / "1_Pooling").mkdir()
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    return pin_encoder(str(directory))


def format_team_state(team, number):
    return f"{number} " + f"{TEAM_WORDS[team]} " * 6


def build_encoder_version(base, source, name, fallback=None):
    """Return `base` with an encoder head for `team`, which is sure of `format_team_state`."""
    question = validate_request({"state": "", "questions": tiny.TICKET}).questions["team"]
    encoder, teams, key = load_encoder(source), list(TEAM_WORDS), compute_wording_key(question)
    states = [format_team_state(teams[index % 3], index * 37) for index in range(90)]
    rows = EmbeddedRows(
        encoder.embed_texts(states),
        np.eye(3, dtype=np.float32)[np.arange(90) % 3],
        encoder.embed_texts(list(TEAM_WORDS.values())),
    )
    head, gate = fit_calibrated_head(rows, gate_coverage=1.0)
    measured = Measured(
        n_labels=90, accuracy=1, calibration_error=0, threshold=0.6, threshold_accuracy=0.95
    )
    fields = {"feature": "embedding", "scale": 0, "bias": head.bias.tolist(), "has_gate": True}
    return replace_heads(
        Version(base.spec, {**base.files, **(fallback.files if fallback else {})}),
        {key: Head(id="team", question=question, measured=measured, **fields)},
        {key: head.weight} | gate.to_tensors(key),
        name=name,
        encoder=source,
        fallback=fallback and fallback.spec,
    )
