"""The English phrases by which a question refers to items that its paths do not name.

A false positive costs little: the question is then read with the whole collection.
"""

import re
from typing import NamedTuple

from compass.contract.request import Content, Question, format_content
from compass.runtime.paths.syntax import PLACEHOLDER, StatePath, extract_paths

_MAX_PATHS = 8
_WORD = re.compile(r"\w+(?:-\w+)*")
_ITEM_NOUNS = {"item", "one", "entry", "row", "record", "message", "turn", "line", "element"}
# Captures the two words after a determiner, either of which may be a noun for the items.
_DETERMINED_NOUN = re.compile(
    r"\b(?:other|another|previous|earlier|prior|preceding|next|following|later|last|first|second"
    r"|third|remaining|any|all|every|each|both|most|adjacent|neighbou?ring|surrounding|original"
    r"|opening|final|(?:by|to|on|with|of|from) (?:an?|some))(?= (?:the |of the )?(\w+)(?: (\w+))?)"
)
_COLLECTION_CUE = re.compile(
    r"\b(previous(ly)?|earlier|prior|preced\w+|subsequent\w*|already|so far|afterwards?|redundant"
    r"|unique|outliers?|anomal\w+|unusual\w*|a?typical|odd one|stands? out|average|median|majority"
    r"|minority|consensus|context|elsewhere|others|another|neighbou?rs?|peers|siblings|the rest"
    r"|(any|some|no|the|every|all) other|(any|some|every|no)(one|body) else|rank\w*|sorted"
    r"|out of (order|place|sequence)|in (the right |the correct )?(order|sequence)(?=[ ?.]*$)"
    r"|(what|that) (follows|came|comes)|(later|next|again|above|below|before)(?=[ ?.]*$)"
    r"|(the|this|whole) (conversation|thread|discussion|exchange|dialog\w*|history|list|batch"
    r"|group|set|series|sequence|collection|total))\b"
)
_SUPERLATIVE = (
    r"\b(the|its|their) (most|least|only|first|last|best|worst|top|final|second|third|m(ax|in)imum"
    r"|(?!(requ|inter|gu|t|w|for|cont|prot|harv|manif|ch|hon|dig|sugg|arr)est\b)\w{1,20}est)\b"
)
_ANY_SUPERLATIVE = re.compile(_SUPERLATIVE)
_ITEM_SUPERLATIVE = re.compile(rf"{PLACEHOLDER}( is| has| have)? {_SUPERLATIVE}")
# These relate two things, so they refer to another item only if the question names no second one.
_RELATION_CUE = re.compile(
    r"\b(same|differ\w*|similar\w*|identical|equal\w*|repeat\w*|repetit\w+|cop(y|ies)"
    r"|duplicate[sd]?(?! (charge|payment|bill|transaction))|contradict\w*|conflict\w*|overlap\w*"
    r"|(in)?consistent|compar\w+|relative|(dis)?agrees? with|depend\w*|blocked|supersede\w*"
    r"|improv\w+|increas\w+|decreas\w+|gr[eo]w\w*|rise|rose|drop\w*|spike|trend|changed"
    r"|follows? (on|up|from)|follow-up|(reply|replies|respon\w+|answer) to|answers? (the|a|an)"
    r"|(than|before|after|above|below)(?! [\d$€£\"'`-])"
    rf"|(?<={PLACEHOLDER} )match\w*|(worse|(cheap|bett|high|low|long|short|old|new|larg|small"
    r"|bigg|fast|slow)er)(?=[ ?.]*$))\b"
)
_DIALOGUE_CUE = re.compile(
    r"\b((un)?helpful|(in)?correct\w*|accura\w+|(in)?appropriate\w*|(ir)?relevan\w+|topic"
    r"|off-topic|resolv\w+|address\w*|accept\w*|(dis)?agree\w*|confirm\w*|declin\w+|refus\w+"
    r"|consent\w*|reject\w*|approv\w+|compl(y|ies)|follow\w*|ignor\w+|refers?|referring|answer\w*"
    r"|escalat\w+|still|again|sense|asked|requested|offer\w*)\b"
)


class ParsedQuestion(NamedTuple):
    paths: list[StatePath]
    instructions: str
    """In lower case, with a placeholder for each path."""
    words: set[str]
    """Those of the instructions."""
    nouns: set[str]
    """Those that follow a determiner such as "other", in the instructions or a description."""
    is_choice: bool

    @classmethod
    def from_question(cls, question: Question, state: Content) -> ParsedQuestion | None:
        """Return None if `question` has no path into `state`, or more than `_MAX_PATHS`."""
        contents = [question.instructions, *(text for _, text in question.options)]
        parts = [extract_paths(format_content(content), state) for content in contents]
        paths = list(dict.fromkeys(path for part_paths, _ in parts for path in part_paths))
        if not 0 < len(paths) <= _MAX_PATHS:
            return None
        instructions, *descriptions = (" ".join(text.lower().split()) for _, text in parts)
        keys = (key.replace("_", " ").lower() for key, _ in question.options)
        text = "\n".join([instructions, *descriptions, *keys])
        nouns = {to_singular(word) for pair in _DETERMINED_NOUN.findall(text) for word in pair}
        # Only a choice's descriptions are about its options. Any other states the question itself.
        if not (is_choice := question.type == "choice"):
            instructions = "\n".join([*descriptions, instructions])
        words = set(_WORD.findall(instructions))
        return cls(paths, instructions, words, nouns, is_choice)

    @property
    def has_number(self) -> bool:
        return any(word[0].isdigit() for word in self.words)

    def refers_to_other_items(self, name: str, is_dialogue: bool, names_field: bool) -> bool:
        """`name` is the collection's key. `names_field` is whether a field outside it is named."""
        text, noun = self.instructions, to_singular(name)
        superlative = _ITEM_SUPERLATIVE if self.is_choice else _ANY_SUPERLATIVE
        if (
            (name != noun and name in self.words)
            or not self.nouns.isdisjoint({noun, *_ITEM_NOUNS} - {""})
            or _COLLECTION_CUE.search(text)
            or superlative.search(text)
        ):
            return True
        if len(self.paths) > 1:
            return False
        if is_dialogue and _DIALOGUE_CUE.search(text):
            return True
        return not names_field and _RELATION_CUE.search(text) is not None


def to_singular(noun: str) -> str:
    return noun[:-3] + "y" if noun.endswith("ies") else noun.removesuffix("s")
