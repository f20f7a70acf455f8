"""Renders narrowed states as prefix trees, in which the fields that they share occur once."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from os.path import commonprefix

from compass.contract.limits import Limits
from compass.contract.request import Content, Question
from compass.engine.planning.prefix_tree import Node
from compass.prompts.tokenizer import TextTree
from compass.runtime.paths.narrowing import Selection, StateNarrower
from compass.runtime.render import Renderer, check_token_count

_MAX_EXPANSION = 4
"""Narrowed states repeat text. Their tokens may total this multiple of `max_request_tokens`."""
_SUBJECT = "The states that the questions' paths select have"


class NarrowedTrees:
    """One tree for each collection: the other fields, then the kept items, then their questions."""

    def __init__(
        self,
        renderer: Renderer,
        state: Content,
        questions: Mapping[str, Question],
        shortlisted: Mapping[str, Question],
        limits: Limits,
    ) -> None:
        """Items are selected by `questions`. `shortlisted` has each of them as it is rendered."""
        narrower, self._roots = StateNarrower(state), []
        self._question_ids: dict[Node, str] = {}
        token_count, max_tokens = 0, _MAX_EXPANSION * limits.max_request_tokens
        for group in _group_questions(narrower.select_items(questions)):
            prompts = [
                renderer.prompt_format.render_prompts(
                    narrower.build_state(selection), [shortlisted[name] for name in names]
                )
                for selection, names in group.items()
            ]
            prefix = commonprefix([text for text, _ in prompts])
            branches = [
                TextTree(text[len(prefix) :], tuple(suffix.text for suffix in suffixes))
                for text, suffixes in prompts
            ]
            renderer.check_estimate(_SUBJECT, "".join(b.text for b in branches), max_tokens)
            if len(branches) == 1:
                tree = TextTree(prefix, branches[0].children)
            else:
                tree = TextTree(prefix, tuple(branches))
            root = renderer.prompt_format.prompt_tokenizer.encode_tree(tree)
            token_count += root.token_count
            check_token_count(f"{_SUBJECT} at least", token_count, max_tokens)
            check_token_count("A prompt has", root.max_path_tokens, limits.max_prompt_tokens)
            parents = [root] if len(branches) == 1 else root.children
            for parent, names in zip(parents, group.values(), strict=True):
                self._question_ids |= zip(parent.children, names, strict=True)
            self._roots.append(root)

    def select_roots(self, question_ids: Collection[str]) -> tuple[list[Node], list[str]]:
        """Return the trees pruned to `question_ids`, and those ids in depth-first order."""
        ordered_ids = []

        def prune_node(node: Node) -> Node | None:
            if (name := self._question_ids.get(node)) is None:
                children = list(filter(None, map(prune_node, node.children)))
                return Node(node.tokens, children) if children else None
            if name not in question_ids:
                return None
            ordered_ids.append(name)
            return node

        return list(filter(None, map(prune_node, self._roots))), ordered_ids


def _group_questions(selections: Mapping[str, Selection]) -> list[dict[Selection, list[str]]]:
    """Return, for each outermost collection, the question ids by selection."""
    groups: dict[object, dict[Selection, list[str]]] = defaultdict(dict)
    for name, selection in selections.items():
        groups[selection[0][0]].setdefault(selection, []).append(name)
    return list(groups.values())
