import pytest

import infc
from infc.artifact.reader import Artifact
from infc.selftest.fixtures.model_cases import CASES


@pytest.fixture(scope="session")
def toy(once, shared):
    """`toy(target)` is the model of `cards_artifact` on other cards, with more options if given."""

    def find(target, **options):
        name = "-".join(["toy", target, *options])

        def build(folder):
            model = CASES[0].write_config(shared / f"{name}-model")
            infc.compile(
                model, target, folder, quant="q5_k", kv="fp8", weights="random", candidates=1, **options
            )

        return Artifact(once(name, build))

    return find
