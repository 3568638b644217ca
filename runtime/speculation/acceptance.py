"""Estimates how often draft tokens are accepted."""

_PRIOR_WEIGHT = 3
_OWN_DECAY, _SHARED_DECAY = 0.95, 0.995


class AcceptanceRate:
    """A moving average of hits, for each kind of draft token. A request starts from that of all requests."""

    def __init__(self, prior: list[float], shared: "AcceptanceRate | None" = None) -> None:
        self._shared, self._decay = shared, _OWN_DECAY if shared else _SHARED_DECAY
        self._start = [_PRIOR_WEIGHT * chance for chance in prior]
        self._hits, self._tries = [0.0] * len(prior), [0.0] * len(prior)
        self.chances = prior.copy()

    def for_one_request(self) -> "AcceptanceRate":
        return AcceptanceRate(self.chances, self)

    def record(self, kind: int, hit: bool) -> None:
        hits = self._hits[kind] = self._hits[kind] * self._decay + hit
        tries = self._tries[kind] = self._tries[kind] * self._decay + 1
        self.chances[kind] = (hits + self._start[kind]) / (tries + _PRIOR_WEIGHT)
        if self._shared:
            self._shared.record(kind, hit)

    def fade(self, kind: int) -> None:
        """Drift back to the prior, so that a proposer which did badly gets another try some day."""
        self._hits[kind] *= 0.97
        self._tries[kind] *= 0.97
        self.chances[kind] = (self._hits[kind] + self._start[kind]) / (self._tries[kind] + _PRIOR_WEIGHT)
