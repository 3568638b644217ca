"""Every case for some devices, with the artifacts that they run, in the order in which a card's time is best spent."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatch
from typing import Any

from infc.selftest.checks import known_answer
from infc.selftest.checks.sanitizer import TOOLS
from infc.selftest.fixtures.artifacts import ArtifactSpec
from infc.selftest.fixtures.model_cases import CASES, ModelCase
from infc.selftest.tasks import PHASES, SelftestTask
from infc.targets.catalog import TargetDevice, cards
from infc.targets.cuda.card import Card
from infc.utils.sizes import GB

OWN = "artifact"
"""The name of a user's artifact, whose path stays out of the report."""
_SHARED_CAP = 3 * GB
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
_HYBRID = next(case for case in CASES if case.draft == "builtin")
_WIDE = next(case for case in CASES if case.full_size)


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(name, f"*{pattern}*") for pattern in patterns)


class Suite:
    def __init__(self) -> None:
        self._tasks: list[SelftestTask] = []
        self.models: dict[str, ArtifactSpec] = {}

    @property
    def tasks(self) -> list[SelftestTask]:
        """Of those that run side by side, the correctness cases that take longest start first."""
        return sorted(
            self._tasks,
            key=lambda task: (PHASES.index(task.phase), -task.seconds * (task.phase == "correctness")),
        )

    def _model(self, name: str, model: ArtifactSpec) -> str:
        name += "." + "+".join(dict.fromkeys(slot.name for slot in model.slots))
        self.models[name] = model
        return name

    def _add(
        self,
        name: str,
        function: str,
        model: str | None,
        arguments: dict[str, Any] | None = None,
        **more: Any,
    ) -> None:
        self._tasks.append(SelftestTask(name, f"infc.selftest.{function}", model, arguments or {}, **more))

    def _sanitize(self, name: str, model: str, wide: bool = False) -> None:
        for tool in TOOLS:
            self._add(
                f"sanitizer/{name}/{tool}",
                "checks.sanitizer.kernels",
                model,
                {"layers_only": wide},
                seconds=60,
                card_gb=3,
                sanitizer=tool,
            )

    def _kernels(self, name: str, model: str, wide: bool) -> None:
        parts = 3 if wide else 1
        for part in range(parts):
            title, limits = (
                f"kernels-{part + 1}" if wide else "kernels",
                {"seconds": 240, "card_gb": 3} if wide else {},
            )
            self._add(
                f"correctness/{name}/{title}",
                "checks.correctness.kernels",
                model,
                {"part": part, "parts": parts},
                **limits,
            )

    def _tune(self, models: dict[str, str], parts: Sequence[str] = tuple(_TUNED)) -> None:
        for part in parts:
            for name, model in models.items():
                arguments = {"pattern": _TUNED[part]}
                self._add(
                    f"tuning/{name}/{part}",
                    "timing.tuning.jobs",
                    model,
                    arguments,
                    seconds=600,
                    card_gb=4,
                    packages=("triton",),
                )

    def add_own(self, on_cards: bool) -> None:
        self._add(f"correctness/{OWN}/kernels", "checks.correctness.kernels", OWN, seconds=600)
        if on_cards:
            self._sanitize(OWN, OWN, wide=True)
            self._tune({OWN: OWN})

    def add_shapes(self, kinds: Sequence[Card], real: bool, quick: bool = False) -> None:
        """Two stages always: on each pair of kinds of card, on one shared card, or on the CPU."""
        pairs = [tuple(map(TargetDevice, kinds[first : first + 2])) for first in range(0, len(kinds), 2)] or [
            (TargetDevice(),) * 2
        ]
        for pair in pairs:
            slots = pair if len(pair) == 2 else (TargetDevice(pair[0].card, _SHARED_CAP),) * 2
            suffix = f"@{'+'.join(slot.name for slot in pair)}" * (len(pairs) > 1)
            for case in CASES[:1] if quick else CASES:
                if real or not case.full_size:
                    self._add_shape(case, case.name + suffix, slots, real, quick)
            for case in (CASES[0], _HYBRID) if kinds and not quick else ():
                name = f"{case.name}-deterministic"
                model = self._model(
                    name, ArtifactSpec(case, slots, {"deterministic": True}, is_own_draft=not case.draft)
                )
                self._add(f"correctness/{name}{suffix}/equality", "checks.equality.deterministic", model)
                self._add(f"correctness/{name}{suffix}/drafts", "checks.equality.drafts", model)

    def _add_shape(
        self, case: ModelCase, name: str, slots: tuple[TargetDevice, ...], real: bool, quick: bool
    ) -> None:
        model, on_cards = self._model(case.name, ArtifactSpec(case, slots)), bool(slots[0].card)
        self._kernels(name, model, case.full_size)
        if case.end_to_end:
            limits = {"seconds": 240, "card_gb": 6} if case.full_size else {}
            self._add(f"correctness/{name}/model", "checks.correctness.model", model, {}, **limits)
        if on_cards and not case.full_size and (real or case is CASES[0]):
            self._sanitize(name, model)
        if case in (CASES[0], _HYBRID) and not quick:
            self._add(f"correctness/{name}/sampling", "checks.correctness.sampling", model)
            self._add(f"correctness/{name}/engine", "checks.correctness.engine", model)
            if on_cards:
                self._add(f"correctness/{name}/overlap", "checks.equality.overlap", model)

    def add_older_cards(self, kinds: Sequence[Card], ordinal: int, wide: bool) -> None:
        """`ordinal` is the newest card's. With `wide`, the last of the older ones also has the tiles of an 8B."""
        names, newest = {card.name for card in kinds}, max(card.capability for card in kinds)
        older = [card for card in (cards()["rtx3090"], cards()["rtx4090"]) if card.capability < newest]
        for card in (card for card in older if card.name not in names):
            for case in (CASES[0], _WIDE) if wide and card is older[-1] else CASES[:1]:
                model = self._model(f"{case.name}-ptx", ArtifactSpec(case, (TargetDevice(card),)))
                name, limits = f"correctness/{case.name}/ptx-{card.name}", {"seconds": 240, "card_gb": 3}
                self._add(name, "checks.correctness.kernels_from_ptx", model, {"ordinal": ordinal}, **limits)

    def add_known_answer(self, card: Card, name: str) -> None:
        options = {"quant": "q6_k", "max_context": known_answer.CONTEXT, "candidates": 1}
        self._add(
            "correctness/real-model/answer",
            "checks.known_answer.check",
            self._model("real", ArtifactSpec(name, (TargetDevice(card),), options)),
        )

    def add_timed(self, card: Card, real: bool) -> None:
        """The 8B shape, whose kernels are checked too. A rehearsal has a toy in its place."""
        stem, timed = ("8b", _TIMED) if real else ("toy", {"q5_k": ("fp8", 1)})
        layers, models = {"num_hidden_layers": 32 if real else 2}, {}
        for quant, (kv, _) in timed.items():
            case = ModelCase("llama", quant, kv, layers, full_size=real)
            models[quant] = self._model(f"{stem}-{quant}", ArtifactSpec(case, (TargetDevice(card),)))
        config = {"config": replace(case, quant="f16").config}
        self._add("speed/bandwidth", "timing.speed.bandwidth", models["q5_k"], card_gb=3)
        for index, (quant, (kv, size)) in enumerate(timed.items()):
            name, model, is_main = f"{stem}-{quant}", models[quant], index < 2
            self._add(
                f"speed/{name}/model",
                "timing.speed.model",
                model,
                {"quant": quant, "with_sampling": not index},
                seconds=180,
                card_gb=size,
            )
            if is_main:
                self._add(f"speed/{name}/attention-{kv}", "timing.speed.attention", model, card_gb=7)
            if not index:
                self._add(
                    "speed/pytorch/kernels",
                    "timing.pytorch.kernels",
                    None,
                    config,
                    seconds=180,
                    card_gb=5,
                    packages=("torch",),
                )
            if real:
                self._kernels(name, model, wide=True)
            if real and is_main:
                self._add(
                    f"correctness/{name}/overlap", "checks.equality.overlap", model, seconds=240, card_gb=size
                )
                self._sanitize(name, model, wide=True)
        if real:
            self._add(
                "correctness/8b-q5_k/sampling",
                "checks.correctness.sampling",
                models["q5_k"],
                seconds=240,
                card_gb=8,
            )
        packages = "torch", "transformers"
        self._add(
            "speed/pytorch/transformers",
            "timing.pytorch.model",
            None,
            config,
            seconds=180,
            card_gb=19,
            packages=packages,
        )
        self._tune(
            {f"{stem}-{quant}": model for quant, model in models.items()},
            tuple(_TUNED)[: None if real else 1],
        )
