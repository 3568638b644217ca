"""Derives the markup around a model's reasoning and its text from what its chat template writes."""

import re
from collections.abc import Iterator, Sequence

from infc.runtime.chat import markup
from infc.runtime.chat.analysis.probes import REASONING_SLOT, SIMPLE_CALL, TemplateProber
from infc.runtime.chat.formats import ContentTags, ReasoningTags
from infc.runtime.chat.markup import ID, KEY, MARKER, NAME, TEXT

_SLOT = re.compile(f"[{TEXT}{NAME}{ID}{KEY}]")
_SPLIT_AT = re.compile(r"""split\(\s*(['"])([^'"\\\s]{3,64})\1""")
_NAMED_CLOSER = re.compile(r"[<\[◁][|]?/[\w:]*(?:think|thought|reason)[\w:]*[|]?[>\]▷]", re.I)
_CLOSES = re.compile(r"/|end|\|>$(?<!<\|)", re.I)
_OTHER_PAIRS = {"<|inner_suffix|>": "<|inner_prefix|>"}
"""Apertus's template writes these only for messages with fields of its own."""


def _opened_by(before: str, closer: str, gap: str, plain_turn: str = "") -> ReasoningTags:
    """The tags, given all that precedes the reasoning. A bare word after the marker is the name of a channel."""
    lead, opener = markup.leading_space(before), before.strip()
    found = MARKER.match(opener)
    if found and opener[found.end() :].isalpha() and found[0] not in plain_turn:
        opener = found[0]
    return ReasoningTags(opener, closer, gap, before[len(lead + opener) :], lead)


def _end_of(prompt: str) -> str:
    """The prompt from its last marker on, or else its last line."""
    line = prompt.rstrip().rpartition("\n")[2] + markup.trailing_space(prompt)
    return line[max((found.start() for found in MARKER.finditer(line)), default=0) :]


def _opener_in_prompt(prober: TemplateProber) -> str:
    """The end of the prompt, far enough back to tell it from the prompt with reasoning off."""
    on, off = prober.prompt, prober.generation_prompt(is_thinking=False)
    return on[len(markup.common_start(on, off)) :] if on != off and off.endswith(_end_of(on)) else _end_of(on)


def _from_history(prober: TemplateProber) -> ReasoningTags | None:
    answers = (
        prober.slotted_turn(has_text=True, has_reasoning=True),
        prober.slotted_turn([SIMPLE_CALL], has_reasoning=True),
    )
    turns = [each.split(REASONING_SLOT) for each in answers]
    turns = [turn for turn in turns if len(turn) == 2 and not _SLOT.search(turn[0])]
    afters = [_SLOT.split(after)[0].lstrip() for _, after in turns]
    if not afters or not (shared := markup.common_start(*afters).strip()):
        return None
    found = MARKER.match(shared)
    closer = found[0] if found and found["open"] is None else shared.partition("\n")[0]
    gap = markup.common_start(*(markup.leading_space(after[len(closer) :]) for after in afters))
    before = turns[0][0] if turns[0][0].strip() else _opener_in_prompt(prober)
    return _opened_by(before, closer, gap, prober.turn(has_text=True))


def _from_switch(prober: TemplateProber) -> ReasoningTags | None:
    """The tags as the prompt shows them with reasoning off: many templates write an empty pair, or only the closer."""
    off = prober.generation_prompt(is_thinking=False)
    shared = markup.common_start(prober.prompt, off)
    added, markers = off[len(shared) :], list(MARKER.finditer(off, len(shared)))
    if not (0 < len(markers) <= 2 and MARKER.match(added.lstrip()) and not off[markers[-1].end() :].strip()):
        return None
    # A model that begins its reasoning on a new line leaves an empty one after it.
    closer, gap = markers[-1][0], markup.trailing_space(off) or "\n\n" * shared.endswith("\n")
    if len(markers) == 2:
        opener = off[len(shared) : markers[1].start()]
        return _opened_by(opener, closer, gap) if shared == prober.prompt else None
    is_closer = _CLOSES.search(prober.decode_controls(closer))
    return _opened_by(_end_of(prober.prompt), closer, gap) if is_closer else None


def _mentioned(prober: TemplateProber) -> Iterator[tuple[str, str]]:
    """Pairs of markers that the template cuts old answers at, or whose names tell what they are for."""
    source, added_tokens = prober.source, prober.codec.added_tokens
    prompt = prober.decode_controls(_end_of(prober.prompt)).strip()
    for closer in markup.distinct(found[2] for found in _SPLIT_AT.finditer(source))[:8]:
        if prober.drops_before(closer):
            yield closer.replace("/", "", 1) if "/" in closer else prompt, closer
    for closer in *_NAMED_CLOSER.findall(source), *sorted(filter(_NAMED_CLOSER.fullmatch, added_tokens)):
        yield closer.replace("/", "", 1), closer
    yield from ((opener, closer) for closer, opener in _OTHER_PAIRS.items() if closer in source)
    if prompt == "<think>":
        yield prompt, "</think>"


def derive_reasoning(prober: TemplateProber) -> ReasoningTags | None:
    """The tags of the model's reasoning, if it has any. Their control tokens are not spelled out yet."""
    if found := _from_history(prober) or _from_switch(prober):
        return found
    for opener, closer in _mentioned(prober):
        gap = "\n\n" * (closer == "</think>")
        return ReasoningTags(prober.marked(opener), prober.marked(closer), gap)
    return None


def strip_reasoning(turn: str, tags: ReasoningTags | None) -> str:
    """A probe's turn from the end of its reasoning, or of an empty one."""
    if not tags:
        return turn
    opener, label, closer = map(re.escape, (tags.opener, tags.label.strip(), tags.closer))
    return re.sub(rf"^(?:\s*{opener}(?:{label})?)?(?:\s*{REASONING_SLOT})?\s*{closer}", "", turn)


def _as_opener(text: str) -> str:
    """The text as an opener. White space after a word belongs to it, since the word alone would also begin others."""
    return text.lstrip() if text.rstrip()[-1:].isalnum() else text.strip()


def _as_closers(text: str) -> list[str]:
    """A closer for each marker, with the white space before it and the words after it."""
    cuts = [len(text[: found.start()].rstrip()) for found in MARKER.finditer(text)][1:]
    pieces = (text[first:end].rstrip() for first, end in zip([0, *cuts], [*cuts, None], strict=True))
    return list(filter(None, pieces))


def derive_content_tags(prober: TemplateProber, tags: ReasoningTags | None) -> ContentTags:
    answers = [prober.slotted_turn(has_text=True, has_reasoning=each) for each in (False, True)]
    answers.append(prober.slotted_turn([SIMPLE_CALL], has_text=True))
    turns = [strip_reasoning(each, tags).split(TEXT) for each in answers]
    turns = [turn for turn in turns if len(turn) == 2 and not re.search(f"[{NAME}{REASONING_SLOT}]", turn[0])]
    endings = [prober.up_to_stop(after) for _, after in turns if NAME not in after]
    return with_content_tags(ContentTags(), [before for before, _ in turns], endings[:1])


def with_content_tags(tags: ContentTags, openers: Sequence[str], closers: Sequence[str] = ()) -> ContentTags:
    """The tags with more openers and closers, which are given as the template writes them."""
    return ContentTags(
        markup.distinct([*tags.openers, *(_as_opener(each) for each in openers if each.strip())]),
        markup.distinct([*tags.closers, *(part for each in closers for part in _as_closers(each))]),
        tags.lead
        or "".join(markup.trailing_space(each.removesuffix(_as_opener(each))) for each in openers[:1]),
    )


def strip_content_tags(turn: str, content_tags: ContentTags) -> str:
    """A probe's turn from the end of its text, or of an empty one."""
    tags = *content_tags.openers, *content_tags.closers, TEXT
    texts = sorted(map(str.strip, tags), key=len, reverse=True)
    return re.sub(rf"^(?:\s*(?:{'|'.join(map(re.escape, texts))}))*\s*", "", turn)
