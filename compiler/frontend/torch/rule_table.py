"""A frontend's table of translations, by the names of its ops."""

from collections.abc import Callable
from typing import Any

Translation = Callable[..., Any]


class RuleTable(dict[str, Translation]):
    def register(self, *names: str) -> Callable[[Translation], Translation]:
        def add(translation: Translation) -> Translation:
            self.update(dict.fromkeys(names, translation))
            return translation

        return add
