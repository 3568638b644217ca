"""The draft model of an artifact: a second, smaller program that runs whole on the first device."""

import json
from typing import TYPE_CHECKING

from infc.artifact.schema.program import Program
from infc.errors import InfcError

if TYPE_CHECKING:
    from infc.compiler.frontend.common.imported_model import ImportedModel


def check_same_tokens(model: "ImportedModel", draft: "ImportedModel") -> None:
    """Drafts are token ids, so both must spell them alike. Special tokens may differ."""
    if not (model.text.tokenizer and draft.text.tokenizer):
        return
    ours, theirs = (_ordinary_tokens(text) for text in (model.text.tokenizer, draft.text.tokenizer))
    shared = ours.keys() & theirs.keys()
    if not shared or any(ours[token] != theirs[token] for token in shared):
        raise InfcError(
            "The draft has another tokenizer than the model, so none of its tokens could be accepted. "
            "Give --draft a smaller model of the same family."
        )


def check_keeps_no_state(draft: Program) -> None:
    if draft.has_states:
        raise InfcError(
            "The draft has recurrent layers, whose state cannot go back on a wrong guess. Use --draft builtin, or a "
            "draft that has only attention."
        )


def _ordinary_tokens(tokenizer: str) -> dict[int, str]:
    from tokenizers import Tokenizer

    added = {token["id"] for token in json.loads(tokenizer)["added_tokens"]}
    spellings = Tokenizer.from_str(tokenizer).get_vocab()
    return {token: text for text, token in spellings.items() if token not in added}
