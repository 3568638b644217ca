"""A suite of requests with expected answers, one on each line of a file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from infc.errors import InfcError, RequestError, explain_validation_error
from infc.evaluation.text import not_utf8, open_text
from infc.runtime.requests.request import Request
from infc.utils.progress import Progress, silent

if TYPE_CHECKING:
    from infc.runtime.engine import Engine

DEFAULT_MAX_TOKENS = 256


class Canary(Request):
    """A request, and what must all be true of its answer."""

    seed: int | None = 0
    contains: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    equals: str | None = None
    pattern: re.Pattern[str] | None = Field(None, alias="regex")
    regex: str | None = Field(None, alias="guided_regex")
    """A canary's own `regex` judges the answer, so the one that guides it has another name."""

    @field_validator("contains", mode="before")
    @classmethod
    def _one_phrase_is_a_list(cls, phrases: Any) -> Any:
        return [phrases] if isinstance(phrases, str) else phrases

    @model_validator(mode="after")
    def _expects_something(self) -> Self:
        if not self.contains and self.equals is None and self.pattern is None:
            raise ValueError("give contains, equals or regex")
        return self

    def unmet(self, answer: str) -> list[str]:
        faults = [f"lacks {phrase!r}" for phrase in self.contains if phrase not in answer]
        if self.equals is not None and answer.strip() != self.equals.strip():
            faults.append(f"is not {self.equals!r}")
        if self.pattern and not self.pattern.search(answer.strip()):
            faults.append(f"does not match {self.pattern.pattern!r}")
        return faults


@dataclass(frozen=True)
class CanaryResult:
    line: int
    id: str | int | None
    text: str
    """With several choices, the first that fails."""
    finish_reason: str
    unmet: list[str]


@dataclass(frozen=True)
class CanarySuite:
    path: Path
    canaries: Mapping[int, Canary]
    """By line."""

    @classmethod
    def read(cls, path: Path) -> Self:
        canaries = {}
        with open_text(path) as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise not_utf8(path)
                try:
                    if line.strip():
                        canaries[number] = Canary.model_validate_json(line.strip())
                except ValidationError as error:
                    raise InfcError(
                        f"Line {number} of {path} is no canary: "
                        f"{explain_validation_error(error).replace(' line 1 ', ' ')}. "
                        'Each line is one object, like {"prompt": "2 + 2 =", "contains": "4"}.'
                    ) from None
        if not canaries:
            raise InfcError(f"{path} has no canaries. Put one on each line.")
        return cls(path, canaries)

    def run(self, engine: "Engine", progress: Progress = silent) -> list[CanaryResult]:
        requests = (
            each.model_copy(update={"max_tokens": each.max_tokens or DEFAULT_MAX_TOKENS})
            for each in self.canaries.values()
        )
        outcomes, results = [], engine.generate_batch(requests)
        for (line, canary), result in zip(self.canaries.items(), results, strict=True):
            if isinstance(result, RequestError):
                raise InfcError(f"Line {line} of {self.path} cannot be run. {result}")
            shown = next((each for each in result.choices or () if canary.unmet(each.text)), result)
            unmet = canary.unmet(shown.text)
            outcomes.append(CanaryResult(line, canary.id, shown.text, shown.finish_reason, unmet))
            progress("Running the canaries", len(outcomes), len(self.canaries))
        return outcomes
