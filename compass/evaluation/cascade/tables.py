"""Formats a cascade's metrics, for both the terminal and the report."""

from compass.data.formats.text import format_count, format_values
from compass.evaluation.cascade.metrics import CascadeMetrics
from compass.evaluation.comparison import Difference
from compass.evaluation.selection import Measure
from compass.evaluation.tables import TextTable, format_interval, format_percent

_DIFFERENCES = {"better": "clearly higher", "worse": "clearly lower", "unclear": "may be chance"}


def format_budget_finding(cascade: CascadeMetrics) -> str:
    name, budget = cascade.model, f"its error budget of {_format_budget(cascade)}"
    findings = {question.finding for question in cascade.questions} - {"no head"}
    if ids := dict.fromkeys(question.question for question in cascade.over_budget_questions):
        return f"{name} is over {budget} on {format_values(ids)}."
    if not findings:
        return f"No head of {name} answered these cases."
    if findings == {"within"}:
        return f"{name} is within {budget}."
    return f"These cases do not show whether {name} is within {budget}."


def format_saving(cascade: CascadeMetrics, measure: Measure) -> str:
    cost, difference = cascade.cost, cascade.against_fallback
    sentences = []
    if cost.cases:
        sentences.append(
            f"It called {cascade.fallback} for {format_percent(cost.fallback_calls / cost.cases)} "
            f"of {format_count(cost.cases, 'case')}."
        )
    if difference:
        sentences.append(
            f"{measure.capitalize()} is {difference.candidate_accuracy:.1%} against "
            f"{difference.baseline_accuracy:.1%} for the fallback alone"
            + (f" ({_DIFFERENCES[difference.verdict]})." if difference.difference else ".")
        )
    if cascade.fallback_failed:
        count = format_count(cascade.fallback_failed, "case")
        sentences.append(f"The fallback alone failed on {count}, which this leaves out.")
    if cascade.fallback_failed is None:
        sentences.append("The fallback was not measured alone.")
        if cascade.fallback_url:
            sentences.append(f"That needs {cascade.fallback_url} to be named as the fallback URL.")
    return " ".join(sentences)


def build_budget_table(cascade: CascadeMetrics) -> TextTable:
    rows = [
        [
            f"{q.task} / {q.question}",
            str(q.n),
            *map(format_percent, (q.coverage, q.error_rate)),
            "-" if q.finding == "no head" else format_interval(q.error_interval),
            _format_budget(cascade),
            q.finding,
        ]
        for q in cascade.questions
    ]
    note = (
        "Coverage is the fraction of requests that a head answered. Errors are a head's verdicts "
        "that differ from their label, as a fraction of all requests."
    )
    findings = {question.finding for question in cascade.questions}
    if "unclear" in findings:
        note += " Unclear: the range includes the budget, and more cases would narrow it."
    if "other labels" in findings:
        note += " Other labels: the budget was certified against a model's labels, not these."
    columns = ["Task / question", "N", "Coverage", "Errors", "95% range", "Budget", "Finding"]
    return TextTable(columns, rows, note=note if rows else "")


def build_fallback_table(cascade: CascadeMetrics, measure: Measure) -> TextTable:
    rows = [
        [
            f"{q.task} / {q.question}",
            f"{q.fallback_calls} of {q.n}",
            *_format_difference(q.against_fallback),
            str(q.changed_count),
        ]
        for q in cascade.questions
        if q.against_fallback
    ]
    note = (
        f"Cascade and Alone give the {measure} of {cascade.model} and of {cascade.fallback}. The "
        "finding is the cascade's. Changed counts the verdicts that differ."
    )
    columns = ["Task / question", "Escalated", "Cascade", "Alone", "Finding", "Changed"]
    return TextTable(columns, rows, note=note if rows else "")


def build_cost_table(cascade: CascadeMetrics) -> TextTable:
    cost, note = cascade.cost, ""
    counts = cost.fallback_calls, cost.fallback_tokens, cost.input_tokens - cost.fallback_tokens
    rows = [[cascade.model, *(f"{count:,}" for count in counts)]]
    if cost.alone_tokens:
        tokens = " to ".join(f"{count:,}" for count in dict.fromkeys(cost.alone_tokens))
        rows.append([f"{cascade.fallback} alone", f"{cost.alone_calls:,}", tokens, "0"])
        if cost.alone_tokens[0] < cost.alone_tokens[1]:
            note = (
                "The fallback alone has a range of tokens, because it read a partly escalated "
                "case in two requests, and would read the state once."
            )
    columns = ["Cost", "Fallback calls", "Fallback tokens", "Head tokens"]
    return TextTable(columns, rows, note=note)


def _format_difference(difference: Difference) -> list[str]:
    accuracies = difference.candidate_accuracy, difference.baseline_accuracy
    return [*map(format_percent, accuracies), difference.verdict]


def _format_budget(cascade: CascadeMetrics) -> str:
    return f"{100 * cascade.error_budget:g}%"
