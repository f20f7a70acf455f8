"""The `Compass` class: queries a version in this process or on a server."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compass.api.dataframes import extract_states, is_pandas
from compass.api.results import Responses
from compass.contract.body import parse_objects
from compass.contract.limits import Limits
from compass.contract.request import LATEST, Content, Question, Request
from compass.contract.response import Response
from compass.contract.tuned import TunedQuestion
from compass.data.tables.options import DEFAULT_OPTIONS, InputOptions
from compass.data.tables.questions import load_questions, parse_questions, read_questions
from compass.deciders.address import ServerAddress
from compass.deciders.resolution import ModelReference
from compass.errors import CompassError, UsageError
from compass.runtime.settings import Settings
from compass.versions.version import Version

if TYPE_CHECKING:
    from compass.runtime.model import Model

_PLACEHOLDER_QUESTIONS = {"q": {"type": "noul", "instructions": "?"}}  # to validate a state alone


class Compass:
    """One pinned version. It is thread-safe.

    `model` is a catalogue name, a version directory, or a checkpoint's directory or hub id, and is
    loaded in this process. With `url` it is a name on that server, and torch is never imported.
    A cascade in this process escalates to a server only if `fallback_url` names it.
    """

    def __init__(
        self,
        model: str | Path | Version = LATEST,
        *,
        url: str | None = None,
        key: str | None = None,
        fallback_url: str | None = None,
        settings: Settings = Settings(),
        limits: Limits = Limits(),
    ) -> None:
        if url is None and (key is not None or "://" in str(model)):
            raise UsageError("For a model on a server, pass the server as `url=`.")
        if url is not None and (not isinstance(model, str) or settings != Settings()):
            raise UsageError("With `url=`, `model` must be a name, and `settings` must be unset.")
        address = None if url is None else ServerAddress.from_url(url, is_default=True)
        reference = ModelReference(model, address, fallback_url)
        self._decider = reference.open_decider(key=key, settings=settings, limits=limits)
        self.name, self.limits = self._decider.name, limits

    @property
    def tuned(self) -> list[TunedQuestion]:
        """The questions that this version was tuned on, with their thresholds."""
        return self._decider.tuned

    def decide(self, state: Content, questions: Mapping[str, Any] | str | Path) -> Response:
        """Return the response of `POST /v1/systemone`, or raise its error as a `CompassError`."""
        if isinstance(questions, str | Path):
            questions = read_questions(Path(questions))
        request = parse_objects({"state": state, "questions": dict(questions)}, self.limits)
        [result] = self.answer_each([request])
        if isinstance(result, CompassError):
            raise result
        return result

    def decide_many(
        self,
        states: Iterable[Any],
        questions: Mapping[str, Any] | str | Path,
        *,
        keep_errors: bool = False,
        **input_options: Any,
    ) -> Responses:
        """Answer `questions`, a mapping or a file, for each of `states` in shared batches.

        `states` may be a pandas Series, or a DataFrame with a state in each row. `input_options`
        then select its columns, as in `state_columns=["subject", "body"]`.

        The first error is raised, and names its row. With `keep_errors`, a failed row has its
        error in place of a response.
        """
        if isinstance(states, str | bytes | Path | Mapping):
            raise UsageError("decide_many takes a list of states. For one state, use decide.")
        options, defaults = InputOptions(**input_options), DEFAULT_OPTIONS
        if isinstance(questions, str | Path):
            parsed, defaults = load_questions(Path(questions), DEFAULT_OPTIONS)
        else:
            parsed = parse_questions(dict(questions), self.limits)
        assert parsed is not None
        index = None
        if is_pandas(states):
            index, states = states.index, extract_states(states, parsed, options, defaults)
        elif input_options:
            raise UsageError(f"{', '.join(input_options)} requires a pandas Series or DataFrame.")

        def check_result[T](position: int, result: T) -> T:
            if isinstance(result, CompassError) and not keep_errors:
                location = f"states[{position}]" if index is None else f"Row {index[position]}"
                result.args = (f"{location}: {result}",)
                raise result
            return result

        # Every state is validated before any is answered, so that a bad last row wastes no work.
        requests = [check_result(i, self._build_request(s, parsed)) for i, s in enumerate(states)]
        responses = Responses(parsed, self.tuned, index)
        responses.extend(check_result(i, r) for i, r in enumerate(self.answer_each(requests)))
        return responses

    def answer_each(
        self, requests: Iterable[Request | CompassError]
    ) -> Iterator[Response | CompassError]:
        """Yield the response or the error of each request, in order."""
        return self._decider.answer_each(requests)

    def _build_request(self, state: Any, questions: dict[str, Question]) -> Request | CompassError:
        """All requests share `questions`, so a long rubric is validated and stored once."""
        if isinstance(state, CompassError):
            return state
        body = {"state": state, "questions": _PLACEHOLDER_QUESTIONS}
        try:
            return parse_objects(body, self.limits).model_copy(update={"questions": questions})
        except CompassError as error:
            return error

    @property
    def _model(self) -> Model:
        """The loaded model, for tests and benchmarks. A version on a server has none."""
        return self._decider.model  # type: ignore[attr-defined]
