"""Renders a request as a prefix tree of tokens, and enforces the token limits."""

from collections.abc import Mapping
from functools import cached_property
from os.path import commonprefix
from typing import NamedTuple

from compass.contract.limits import Limits
from compass.contract.request import Content, Question, format_content
from compass.engine.planning.prefix_tree import Node
from compass.errors import TooManyTokens
from compass.prompts.base import PromptFormat, Suffix

_CHARS_PER_TOKEN = 8  # text within this many characters per allowed token is counted exactly


class RenderedRequest(NamedTuple):
    root: Node
    """Holds the common prefix of all prompts, and has a child for each question."""
    suffixes: list[Suffix]
    state_tokens: list[int]
    """The prompt up to the end of the state."""
    state_span: range
    """The positions in `state_tokens` that state heads pool over."""


class Renderer:
    def __init__(self, prompt_format: PromptFormat) -> None:
        self.prompt_format, self._tokenizer = prompt_format, prompt_format.prompt_tokenizer
        self.prefix_tokens = self._tokenizer.encode_stable_prefix(prompt_format.prompt_prefix)
        """The tokens before the state."""

    def render_request(
        self,
        state: Content,
        questions: Mapping[str, Question],
        limits: Limits = Limits(),
        tenant: str = "",
    ) -> RenderedRequest:
        """With no `questions`, the root ends where the state does. Nothing is ever truncated."""
        self.check_estimate("The state has", format_content(state), limits.max_prompt_tokens)
        parts = (
            format_content(part)
            for question in questions.values()
            for pair in [(question.instructions, None), *question.options]
            for part in pair
        )
        self.check_estimate("The questions have", " ".join(parts), limits.max_request_tokens)

        text, suffixes = self.prompt_format.render_prompts(state, list(questions.values()))
        tokens = self._tokenizer.encode_text(text)
        state_tokens = tokens[: max(1, len(tokens) - self._delimiter_token_count)]
        if suffixes:
            root = self._tokenizer.encode_prompts(text, tokens, [s.text for s in suffixes], tenant)
        else:
            root = Node(state_tokens)
            check_token_count("The state has", len(state_tokens), limits.max_prompt_tokens)
        for name, node in zip(questions, root.children, strict=True):
            subject = f"The state and the question {name[:200]!r} have"
            check_token_count(
                subject, len(root.tokens) + node.max_path_tokens, limits.max_prompt_tokens
            )
        check_token_count("The request has", root.token_count, limits.max_request_tokens)
        start = min(len(self.prefix_tokens), len(state_tokens) - 1)
        return RenderedRequest(root, suffixes, state_tokens, range(start, len(state_tokens)))

    @cached_property
    def _delimiter_token_count(self) -> int:
        """How many of the shared text's last tokens introduce a question, as `Question:` does.

        The first token after the state, usually a line break, counts as part of the state: some
        tokenizers merge it with a full stop, and an empty state needs a token too. Stored state
        heads were fitted on this span, so it can never change.
        """
        texts = (self.prompt_format.render_prompts(state, [])[0] for state in ("a", "b c"))
        reversed_tokens = [self._tokenizer.encode_text(text)[::-1] for text in texts]
        return max(0, len(commonprefix(reversed_tokens)) - 1)

    def check_estimate(self, subject: str, text: str, limit: int) -> None:
        """Reject a `text` that is far over `limit`, without tokenizing all of it."""
        threshold = limit + limit // 4  # a format may render the same content slightly shorter
        if len(text) > _CHARS_PER_TOKEN * limit:
            count = self._tokenizer.estimate_token_count(text, threshold)
            if count > threshold:
                check_token_count(f"{subject} about", count, limit)


def check_token_count(subject: str, token_count: int, limit: int) -> None:
    if token_count > limit:
        raise TooManyTokens(f"{subject} {token_count} tokens; the limit is {limit}.")
