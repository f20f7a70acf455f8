"""Encoder heads on BANKING77, beside sentence-transformers with scikit-learn.

    python -m benchmarks.encoder TRAIN.csv TEST.csv QUESTIONS.json [SECTION ...]

The tables have the columns `text` and `intent`. `gate` also needs `--unrelated CASES.jsonl`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import cached_property
from itertools import count
from pathlib import Path

import numpy as np
import pandas
from sklearn.linear_model import LogisticRegression

import compass
from compass.evaluation.metrics import compute_summary
from compass.versions.encoders import ENCODERS, download_encoder

SECTIONS = ("accuracy", "tuning", "gate", "speed", "languages")
DRAW_COUNT = 3
TRANSLATOR = "google-t5/t5-small"


class Benchmark:
    def __init__(self, arguments, directory):
        self.arguments, self.directory, self._patch_numbers = arguments, directory, count(1)
        self.train, self.test = map(pandas.read_csv, (arguments.train, arguments.test))
        self.question = json.loads(arguments.questions.read_text())["intent"]

    @cached_property
    def peer_encoder(self):
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(str(download_encoder(ENCODERS["english"])), device="cpu")

    def draw_labels(self, per_option, seed, intents=None):
        rows = self.train if intents is None else self.train[self.train.intent.isin(intents)]
        return rows.sample(frac=1, random_state=seed).groupby("intent").head(per_option)

    def draw_intents(self, seed):
        intents = np.random.default_rng(seed).choice(sorted(self.question["criteria"]), 10, False)
        criteria = {key: self.question["criteria"][key] for key in intents.tolist()}
        return self.question | {"criteria": criteria}

    def tune_head(self, rows, question=None, **options):
        name, questions = (
            f"compass-0.0.{next(self._patch_numbers)}",
            {"intent": question or self.question},
        )
        options |= {"base": self.arguments.base, "name": name, "output": self.directory / name}
        tuning = compass.tune(rows, questions, state_columns="text", **options)
        return compass.Compass(tuning.version), tuning.results[0]

    def answer_texts(self, model, texts, question=None):
        responses = model.decide_many(list(texts), {"intent": question or self.question})
        return [response.answers["intent"] for response in responses]

    def measure_accuracy(self):
        """The peer gets the best of three penalties on the test rows, which favours it."""
        train_x, test_x = (self.peer_encoder.encode(list(t.text)) for t in (self.train, self.test))
        keys = sorted(self.question["criteria"])
        labels = list(map(keys.index, self.test.intent))
        for per_option in (1, 5, 20, len(self.train)):
            for seed in range(DRAW_COUNT if per_option <= 20 else 1):
                rows = self.draw_labels(per_option, seed)
                model, result = self.tune_head(rows)
                answers = self.answer_texts(model, self.test.text)
                summary = compute_summary(
                    [[a.probabilities[k] for k in keys] for a in answers], labels
                )
                peers = (LogisticRegression(alpha=a, max_iter=500) for a in (1, 0.1, 0.01))
                peers = (peer.fit(train_x[rows.index], rows.intent) for peer in peers)
                print(
                    f"{len(rows)} labels, draw {seed}: {result.method} {summary.accuracy:.4f}, "
                    f"calibration error {summary.calibration_error:.3f}, scikit-learn "
                    f"{max(peer.score(test_x, self.test.intent) for peer in peers):.4f}",
                    flush=True,
                )

    def measure_tuning(self):
        """Time the whole command, with no feature cache and then with one option reworded."""
        (directory := self.directory / "timed").mkdir()
        self.draw_labels(20, 0).to_csv(directory / "labels.csv", index=False)
        reworded = self.question["criteria"] | {"card_arrival": "The card is still in the post"}
        for patch, criteria in enumerate((self.question["criteria"], reworded), 1):
            questions = {"intent": self.question | {"criteria": criteria}}
            (directory / "questions.json").write_text(json.dumps(questions))
            command = "-m compass tune labels.csv --questions questions.json --state-column text"
            options = f"--base {self.arguments.base} --name compass-0.0.{patch} --output v{patch}"
            started_at = time.perf_counter()
            subprocess.run(
                [sys.executable, *f"{command} {options}".split()], cwd=directory, check=True
            )
            print(f"tune {patch}: {time.perf_counter() - started_at:.1f} s", flush=True)

    def measure_gate(self):
        lines = self.arguments.unrelated.read_text().splitlines()
        unrelated = [json.loads(line)["state"] for line in lines]
        questions = [self.draw_intents(seed) for seed in range(DRAW_COUNT)]
        if self.arguments.banking10:
            case = json.loads(self.arguments.banking10.read_text().partition("\n")[0])
            questions.append(case["questions"]["intent"])
        for seed, question in enumerate(questions):
            model, result = self.tune_head(
                self.draw_labels(60, seed, question["criteria"]), question
            )
            answers = self.answer_texts(model, [*self.test.text, *unrelated], question)
            clears = np.array([answer.clears_threshold for answer in answers])
            is_familiar = self.test.intent.isin(question["criteria"]).to_numpy()
            intents, others = np.split(clears, [len(self.test)])
            print(
                f"draw {seed}, {result.method}, threshold {result.threshold.at_least}: familiar "
                f"{intents[is_familiar].mean():.3f}, other intents "
                f"{intents[~is_familiar].mean():.3f}, unrelated {others.mean():.3f}",
                flush=True,
            )

    def measure_speed(self):
        rows, texts = self.draw_labels(20, 0), list(self.test.text)
        model, questions = self.tune_head(rows)[0], {"intent": self.question}
        classifier = LogisticRegression(alpha=0.01).fit(
            self.peer_encoder.encode(list(rows.text)), rows.intent
        )

        def ask_peer(batch, batch_size=32):
            return classifier.predict_proba(self.peer_encoder.encode(batch, batch_size=batch_size))

        def time_call(function, *arguments):
            started_at = time.perf_counter()
            function(*arguments)
            return time.perf_counter() - started_at

        # Blocks alternate, so that both see the same machine, but not each other's idle threads.
        ours, theirs = [], []
        for start in range(0, 600, 50):
            ours += [time_call(model.decide, text, questions) for text in texts[start : start + 50]]
            theirs += [time_call(ask_peer, [text]) for text in texts[start : start + 50]]
        print(
            f"one request: {1000 * np.median(ours):.2f} ms, peer {1000 * np.median(theirs):.2f} ms"
        )
        documents = [" ".join(texts[start : start + 12]) for start in range(0, 2400, 12)]
        for title, states in (("short", texts), ("long", documents)):
            rate = len(states) / time_call(model.decide_many, states, questions)
            peer_rate = max(len(states) / time_call(ask_peer, states, size) for size in (32, 128))
            print(f"bulk, {title}: {rate:.0f} a second, peer {peer_rate:.0f}", flush=True)

    def measure_languages(self):
        """The test rows are machine-translated, and keep their labels."""
        from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

        question = self.draw_intents(0)
        test = self.test[self.test.intent.isin(question["criteria"])].head(200)
        tokenizer = AutoTokenizer.from_pretrained(TRANSLATOR)
        translator, texts = (
            AutoModelForSeq2SeqLM.from_pretrained(TRANSLATOR),
            {"English": test.text},
        )
        for language in ("German", "French", "Romanian"):
            texts[language] = []
            for start in range(0, len(test), 25):
                batch = [
                    f"translate English to {language}: {t}" for t in test.text[start : start + 25]
                ]
                inputs = tokenizer(batch, return_tensors="pt", padding=True)
                tokens = translator.generate(**inputs, max_new_tokens=80)
                texts[language] += tokenizer.batch_decode(tokens, skip_special_tokens=True)
        rows = self.draw_labels(60, 0, question["criteria"])
        for encoder in (*ENCODERS, *self.arguments.encoder):
            model, result = self.tune_head(rows, question, encoder=encoder)
            for language, states in texts.items():
                answers = self.answer_texts(model, states, question)
                accuracy = (test.intent == [answer.choice for answer in answers]).mean()
                cleared = np.mean([answer.clears_threshold for answer in answers])
                print(
                    f"{encoder}, {result.method}, {language}: {accuracy:.3f}, {cleared:.2f} clear"
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "test", "questions"):
        parser.add_argument(name, type=Path)
    parser.add_argument("sections", nargs="*", choices=SECTIONS)
    parser.add_argument("--base", default="compass-1.6.0")
    parser.add_argument("--unrelated", type=Path, help="Cases on another subject.")
    parser.add_argument("--banking10", type=Path, help="Cases of ten more intents, for gate.")
    parser.add_argument("--encoder", action="append", default=[], help="One more, for languages.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        benchmark = Benchmark(arguments, Path(directory))
        for section in arguments.sections or SECTIONS:
            getattr(benchmark, f"measure_{section}")()


if __name__ == "__main__":
    main()
