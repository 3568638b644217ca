"""How often guesses come true."""

_TRUST_IN_OTHERS = 3
_OWN_MEMORY, _SHARED_MEMORY = 0.95, 0.995


class AcceptanceRate:
    """The chance of a hit, for each kind of guess. A request starts from all requests' odds and learns its own."""

    def __init__(self, guess: list[float], shared: "AcceptanceRate | None" = None) -> None:
        self._shared, self._memory = shared, _OWN_MEMORY if shared else _SHARED_MEMORY
        self._start = [_TRUST_IN_OTHERS * chance for chance in guess]
        self._hits, self._tries = [0.0] * len(guess), [0.0] * len(guess)
        self.chances = guess.copy()

    def for_one_request(self) -> "AcceptanceRate":
        return AcceptanceRate(self.chances, self)

    def note(self, kind: int, hit: bool) -> None:
        hits = self._hits[kind] = self._hits[kind] * self._memory + hit
        tries = self._tries[kind] = self._tries[kind] * self._memory + 1
        self.chances[kind] = (hits + self._start[kind]) / (tries + _TRUST_IN_OTHERS)
        if self._shared:
            self._shared.note(kind, hit)

    def fade(self, kind: int) -> None:
        """Drift back to the first guess, so that a source which did badly gets another try some day."""
        self._hits[kind] *= 0.97
        self._tries[kind] *= 0.97
        self.chances[kind] = (self._hits[kind] + self._start[kind]) / (self._tries[kind] + _TRUST_IN_OTHERS)
