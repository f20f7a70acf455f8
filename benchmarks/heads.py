"""How fast state heads, encoder heads and a cascade answer, on random weights."""

import time
from statistics import fmean, median

from benchmarks.comparison import print_header, print_row, time_contender
from benchmarks.contenders import InProcess, TokenizedRequest
from compass import Compass
from compass.tuning.cascade import FallbackModel
from compass.versions.spec import Fallback
from harness import tiny, tiny_encoder
from harness.workloads import WORKLOADS, generate_requests, generate_text

MINILM_SHAPE = {
    "hidden_size": 384,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
    "intermediate_size": 1536,
}
UNFAMILIAR_FRACTION = 0.1


def time_state_heads(version, runner, rng):
    """Time a 77-option choice on 20-token states. A head's speed does not depend on its weights."""
    [template] = generate_requests(rng, WORKLOADS["routing"]._replace(option_count=77))
    print_header("A 77-option choice", "One request, p50 ms", "Requests/s in bulk")
    for layer in (None, runner.layer_count // 2, max(1, runner.layer_count // 8)):
        if layer:
            tuned = tiny.build_tuned_version(
                version,
                questions=template["questions"],
                layer=layer,
                hidden_size=runner.hidden_size,
            )
        contender = InProcess(Compass(tuned if layer else version))
        requests = [
            TokenizedRequest(template | {"state": generate_text(rng, 20)}, [], [], 0)
            for _ in range(2000 if layer and runner.device == "cuda" else 60)
        ]
        latency_s = median(time_contender(contender, [request])[0] for request in requests[:20])
        bulk_s, rows = time_contender(contender, requests[20:])
        name = f"State head at layer {layer}" if layer else "Untuned"
        print_row(name, f"{1000 * latency_s:.1f}", f"{len(rows) / bulk_s:,.0f}")


def time_encoder_heads(version, runner, rng, directory):
    """Time a 3-option choice on states of about 12 tokens. `version` is the cascade's fallback."""
    source = tiny_encoder.write_encoder(directory, **MINILM_SHAPE)
    spec = Fallback(name=version.spec.name, version=version.spec, error_budget=0.02)
    fallbacks = {"Encoder head": None, "Cascade": FallbackModel(spec, {}, version.weights_key)}
    questions = {"team": tiny.TICKET["team"]}

    def generate_state():
        if rng.random() < UNFAMILIAR_FRACTION:
            return generate_text(rng, 4)
        team = rng.choice(list(tiny_encoder.TEAM_WORDS))
        return tiny_encoder.format_team_state(team, rng.randrange(3000))

    print_header("A 3-option choice", "One request, p50 ms", "Requests/s in bulk", "Escalated")
    for name, fallback in fallbacks.items():
        model = Compass(
            tiny_encoder.build_encoder_version(version, source, "compass-0.0.2", fallback)
        )
        model.decide(tiny_encoder.UNFAMILIAR_STATE, questions)  # this opens the fallback
        states = [generate_state() for _ in range(5000 if runner.device == "cuda" else 200)]
        latencies_s = []
        for state in states[:50]:
            start_time = time.perf_counter()
            model.decide(state, questions)
            latencies_s.append(time.perf_counter() - start_time)
        start_time = time.perf_counter()
        responses = model.decide_many(states[50:], questions)
        rate = len(responses) / (time.perf_counter() - start_time)
        escalated = fmean(response.answers["team"].escalated for response in responses)
        print_row(name, f"{1000 * median(latencies_s):.1f}", f"{rate:,.0f}", f"{escalated:.0%}")
