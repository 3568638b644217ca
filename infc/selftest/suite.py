"""Lists the self-test's cases for some devices, and the artifacts that they run."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from typing import Any

from infc.selftest.checks import known_answer
from infc.selftest.checks.kernels import SANITIZER_TOOLS
from infc.selftest.fixtures.artifacts import ArtifactSpec
from infc.selftest.fixtures.model_cases import (
    ALL_CHOSEN,
    CASES,
    JOINED,
    ROUTED,
    WIDE_DENSE,
    WIDE_MIXTURE,
    ModelCase,
)
from infc.selftest.tasks import PHASES, SelftestTask
from infc.targets.catalog import TargetDevice, cards
from infc.targets.cuda.card import Card
from infc.utils.sizes import GB

OWN = "artifact"
"""The name of a user's artifact, whose path stays out of the report."""
_SHARED_CARD_BYTES = 3 * GB
"""The memory of each of two stages that share one card."""
_TIMED = {"q5_k": ("fp8", 8), "f16": ("f16", 18), "q4_k": ("f16", 7), "q6_k": ("f16", 9)}
"""Each weight format of the 8B shape, with its KV format and about the GB that it takes."""
_TUNED = {
    "one": "linear*one",
    "few": "linear*few",
    "attention": "attention*",
    "many": "linear*many",
    "some": "linear*some",
    "rest": "*",
}
"""The name of each tuning case, and the pattern of its launches, from the most valuable to the least."""
_HYBRID = next(case for case in CASES if case.draft == "builtin")
_WIDE = next(case for case in CASES if case.full_size)


def _kind(function: str, **needs: Any) -> SelftestTask:
    """A kind of case: its function, its limits and what it needs. `Suite` gives it a name and an artifact."""
    return SelftestTask("", f"infc.selftest.{function}", **needs)


def _at_8b(kind: SelftestTask, card_gb: float) -> SelftestTask:
    return replace(kind, seconds=240, card_gb=card_gb)


_KERNELS = _kind("checks.kernels.check")
_FROM_PTX = _kind("checks.cuda.kernels_from_ptx", seconds=240, card_gb=3)
_MODEL = _kind("checks.models.model")
_SAMPLING = _kind("checks.models.sampling")
_ENGINE = _kind("checks.models.engine")
_OVERLAP = _kind("checks.cuda.overlap")
_SANITIZER = _kind("checks.kernels.sanitized", seconds=60, card_gb=3)
_MODEL_SPEED = _kind("timing.speed.model", seconds=180)
_STAGE_SPEED = _kind("timing.stages.steps")
_TUNING = _kind("timing.tuning.jobs", seconds=600, card_gb=4, packages=("triton",))
_PYTORCH = _kind("timing.pytorch.kernels", seconds=180, card_gb=5, packages=("torch",))
_TRANSFORMERS = _kind("timing.pytorch.model", seconds=180, card_gb=19, packages=("torch", "transformers"))


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(name, f"*{pattern}*") for pattern in patterns)


class Suite:
    """A list of cases that the `add_` methods extend. `real` says that the cards are not simulated."""

    def __init__(self) -> None:
        self._tasks: list[SelftestTask] = []
        self.models: dict[str, ArtifactSpec] = {}

    @property
    def tasks(self) -> list[SelftestTask]:
        """The cases by phase. Correctness cases run side by side, so the longest of them come first."""
        return sorted(
            self._tasks,
            key=lambda task: (PHASES.index(task.phase), -task.seconds * (task.phase == "correctness")),
        )

    def _model(self, name: str, model: ArtifactSpec) -> str:
        name += "." + "+".join(dict.fromkeys(target.name for target in model.targets))
        self.models[name] = model
        return name

    def _add(self, name: str, kind: SelftestTask, model: str | None, **arguments: Any) -> None:
        self._tasks.append(replace(kind, name=name, model=model, arguments=arguments))

    def _sanitize(self, name: str, model: str, wide: bool = False) -> None:
        for tool in SANITIZER_TOOLS:
            kind = replace(_SANITIZER, sanitizer=tool)
            self._add(f"sanitizer/{name}/{tool}", kind, model, layers_only=wide)

    def _kernels(self, name: str, model: str, wide: bool) -> None:
        name = f"correctness/{name}/kernels"
        if wide:
            for part in range(3):
                self._add(f"{name}-{part + 1}", _at_8b(_KERNELS, 3), model, part=part, parts=3)
        else:
            self._add(name, _KERNELS, model)

    def _tune(self, models: dict[str, str], parts: Sequence[str] = tuple(_TUNED)) -> None:
        for part in parts:
            for name, model in models.items():
                self._add(f"tuning/{name}/{part}", _TUNING, model, pattern=_TUNED[part])

    def add_own(self, on_cards: bool) -> None:
        """Adds the cases for a user's artifact."""
        self._add(f"correctness/{OWN}/kernels", replace(_KERNELS, seconds=600), OWN)
        if on_cards:
            self._sanitize(OWN, OWN, wide=True)
            self._tune({OWN: OWN})

    def add_shapes(self, kinds: Sequence[Card], real: bool, quick: bool = False) -> None:
        """Adds each model shape in two stages: on each pair of kinds of card, on one shared card, or on the CPU."""
        pairs = [tuple(map(TargetDevice, kinds[first : first + 2])) for first in range(0, len(kinds), 2)]
        for pair in pairs or [(TargetDevice(),) * 2]:
            targets = pair if len(pair) == 2 else (TargetDevice(pair[0].card, _SHARED_CARD_BYTES),) * 2
            suffix = f"@{'+'.join(target.name for target in pair)}" * (len(pairs) > 1)
            for case in CASES[:1] if quick else CASES:
                if real or not case.full_size:
                    self._add_shape(case, case.name + suffix, targets, real, quick)
            # DFlash2 has all the kernels of DFlash.
            for drafter in () if quick else ("eagle3", "dflash2"):
                model = self._model(drafter, ArtifactSpec(replace(CASES[0], draft=drafter), targets))
                self._kernels(drafter + suffix, model, wide=False)
                self._add(f"correctness/{drafter}{suffix}/engine", _ENGINE, model)
            for case in (CASES[0], _HYBRID) if kinds and not quick else ():
                name = f"{case.name}-deterministic"
                spec = ArtifactSpec(case, targets, {"deterministic": True}, is_own_draft=not case.draft)
                model = self._model(name, spec)
                self._add(f"correctness/{name}{suffix}/equality", _kind("checks.models.deterministic"), model)
                self._add(f"correctness/{name}{suffix}/drafts", _kind("checks.models.drafts"), model)

    def _add_shape(
        self, case: ModelCase, name: str, targets: tuple[TargetDevice, ...], real: bool, quick: bool
    ) -> None:
        model, on_cards = self._model(case.name, ArtifactSpec(case, targets)), bool(targets[0].card)
        self._kernels(name, model, case.full_size)
        if case.end_to_end:
            self._add(f"correctness/{name}/model", _at_8b(_MODEL, 6) if case.full_size else _MODEL, model)
        if on_cards and not case.full_size and (real or case is CASES[0]):
            self._sanitize(name, model)
        if case in (CASES[0], _HYBRID) and not quick:
            self._add(f"correctness/{name}/sampling", _SAMPLING, model)
            self._add(f"correctness/{name}/engine", _ENGINE, model)
            if on_cards:
                self._add(f"correctness/{name}/overlap", _OVERLAP, model)

    def add_shared_layers(self, kinds: Sequence[Card], timed: bool, real: bool) -> None:
        """Adds the stages of several devices. Two of one kind run on two such cards, or else on one with caps."""
        halves = [TargetDevice(card, _SHARED_CARD_BYTES) for card in kinds] or [TargetDevice()]
        pair = halves[0], replace(halves[-1], rank=1)
        model = self._model("joined", ArtifactSpec(JOINED, pair))
        self._kernels("joined", model, wide=False)
        self._add("correctness/joined/model", _MODEL, model)
        self._add("correctness/joined/engine", _ENGINE, model)
        if not kinds:
            return
        beside = TargetDevice(kinds[0]), TargetDevice()
        cached = self._model("cached-experts", ArtifactSpec(ALL_CHOSEN, beside))
        self._kernels("cached-experts", cached, wide=False)
        self._add("correctness/cached-experts/model", _kind("checks.experts.cache"), cached)
        exact = self._model(
            "cached-experts-deterministic", ArtifactSpec(ROUTED, beside, {"deterministic": True})
        )
        self._add("correctness/cached-experts/equality", _kind("checks.experts.equality"), exact)
        if real:
            self._sanitize("joined", model)
            self._sanitize("cached-experts", cached)
        if timed:
            if real:
                model = self._model("joined-8b", ArtifactSpec(WIDE_DENSE, pair, {"candidates": 1}))
                cached = self._model(
                    "cached-experts-30b", ArtifactSpec(WIDE_MIXTURE, beside, {"candidates": 1})
                )
            self._add("speed/joined/model", _at_8b(_STAGE_SPEED, 7), model)
            self._add(
                "speed/cached-experts/model", _at_8b(_STAGE_SPEED, 6), cached, cache_shares=(1, 0.5, 0.25)
            )

    def add_older_cards(self, kinds: Sequence[Card], ordinal: int, wide: bool) -> None:
        """Adds the PTX of older cards, to run on the card `ordinal`. With `wide`, the last also has an 8B's tiles."""
        names, newest = {card.name for card in kinds}, max(card.capability for card in kinds)
        older = [card for card in (cards()["rtx3090"], cards()["rtx4090"]) if card.capability < newest]
        for card in (card for card in older if card.name not in names):
            for case in (CASES[0], _WIDE) if wide and card is older[-1] else CASES[:1]:
                model = self._model(f"{case.name}-ptx", ArtifactSpec(case, (TargetDevice(card),)))
                self._add(f"correctness/{case.name}/ptx-{card.name}", _FROM_PTX, model, ordinal=ordinal)

    def add_known_answer(self, card: Card, name: str) -> None:
        """Adds a real model, whose answer from transformers is stored when it is built."""
        options = {"quant": "q6_k", "max_context": known_answer.CONTEXT, "candidates": 1}
        write_answer = partial(known_answer.write_answer, name)
        spec = ArtifactSpec(name, (TargetDevice(card),), options, after_build=write_answer)
        model = self._model("real", spec)
        self._add("correctness/real-model/answer", _kind("checks.known_answer.check"), model)

    def add_timed(self, card: Card, real: bool) -> None:
        """Adds the cases that time, check and tune the 8B shape. Simulated cards get a toy in its place."""
        stem, timed = ("8b", _TIMED) if real else ("toy", {"q5_k": ("fp8", 1)})
        layers, models = {"num_hidden_layers": 32 if real else 2}, {}
        config = ModelCase("llama", "f16", "f16", layers, full_size=real).config
        for index, (quant, (kv, size)) in enumerate(timed.items()):
            name, case = f"{stem}-{quant}", ModelCase("llama", quant, kv, layers, full_size=real)
            model = models[name] = self._model(name, ArtifactSpec(case, (TargetDevice(card),)))
            is_first, is_main = index == 0, index < 2
            if is_first:
                self._add("speed/bandwidth", _kind("timing.speed.bandwidth", card_gb=3), model)
            kind = replace(_MODEL_SPEED, card_gb=size)
            self._add(f"speed/{name}/model", kind, model, quant=quant, with_sampling=is_first)
            if is_main:
                self._add(f"speed/{name}/attention-{kv}", _kind("timing.speed.attention", card_gb=7), model)
            if is_first:
                self._add("speed/pytorch/kernels", _PYTORCH, None, config=config)
            if real:
                self._kernels(name, model, wide=True)
            if real and is_main:
                self._add(f"correctness/{name}/overlap", _at_8b(_OVERLAP, size), model)
                self._sanitize(name, model, wide=True)
        if real:
            self._add("correctness/8b-q5_k/sampling", _at_8b(_SAMPLING, 8), models["8b-q5_k"])
        self._add("speed/pytorch/transformers", _TRANSFORMERS, None, config=config)
        self._tune(models, tuple(_TUNED)[: None if real else 1])
