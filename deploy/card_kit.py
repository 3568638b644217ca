"""Builds the card kit, with no card: infc, compiled artifacts, known answers and wheels in one archive."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import click  # noqa: E402

from infc.artifact.reader import Artifact  # noqa: E402
from infc.build_cache.store import digest  # noqa: E402
from infc.errors import InfcError  # noqa: E402
from infc.files.folders import file_hash  # noqa: E402
from infc.selftest.fixtures.artifacts import ArtifactSpec  # noqa: E402
from infc.selftest.kit import ARTIFACTS, DESCRIPTION, WHEELS, KitManifest, kit_suite  # noqa: E402
from infc.selftest.suite import matches  # noqa: E402
from infc.targets.catalog import find_card  # noqa: E402
from infc.targets.cuda.card import Card  # noqa: E402

NAME = "infc-card-kit"
PACKAGES = "click", "cuda-bindings", "jinja2", "ml-dtypes", "numpy", "pydantic", "regex"
ALONE = "tokenizers"
"""It needs the hub's client only to download."""
OLDEST_GLIBC, NEWEST_GLIBC = 17, 28


def wheels_archive(python: str, folder: Path, preset: int) -> Path:
    """An archive of the packages at the versions installed here. Unpacked, xz makes them half their wheels' size."""
    *pins, alone = (f"{name}=={version(name)}" for name in (*PACKAGES, ALONE))
    machine = platform.machine()
    if (archive := folder / f"wheels-{digest(python, machine, pins, alone)[:16]}.tar.xz").exists():
        return archive
    click.echo(f"Fetching the wheels for Python {python}...")
    tags = [f"manylinux_2_{minor}_{machine}" for minor in range(OLDEST_GLIBC, NEWEST_GLIBC + 1)]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        site, partial = Path(scratch, "site"), Path(scratch, "archive")
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"]
        install += ["--target", str(site), "--python-version", python, "--implementation", "cp"]
        install += [f"--platform={tag}" for tag in (*tags, f"manylinux2014_{machine}")]
        for wanted in pins, ["--no-deps", alone]:
            if subprocess.run([*install, *wanted]).returncode:
                raise InfcError(f"pip could not fetch the wheels for Python {python}. Its reason is above.")
        for unused in site / "bin", *site.glob("numpy/**/tests"):
            shutil.rmtree(unused, ignore_errors=True)
        write_archive(site, ".", partial, preset)
        return partial.replace(archive)


def write_archive(folder: Path, name: str, archive: Path, preset: int) -> None:
    """Packs a folder with no owner. Large files with the same content, such as rotary tables, are stored once."""
    first: dict[str, str] = {}
    with tarfile.open(archive, "w:xz", preset=preset) as output:
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            status, member = path.stat(), tarfile.TarInfo(f"{name}/{path.relative_to(folder)}")
            member.mode, member.mtime = 0o755 if status.st_mode & 0o100 else 0o644, int(status.st_mtime)
            twin = first.setdefault(file_hash(path), member.name) if status.st_size > 4096 else member.name
            if twin != member.name:
                member.type, member.linkname = tarfile.LNKTYPE, twin
                output.addfile(member)
                continue
            member.size = status.st_size
            with path.open("rb") as file:
                output.addfile(member, file)


def chosen_models(
    cards: list[Card], real_model: str | None, only: tuple[str, ...]
) -> dict[str, ArtifactSpec]:
    """The artifacts that the chosen cases run, on real and on simulated cards."""
    suites = [kit_suite(card, real, real_model) for card in cards for real in (False, True)]
    models = {
        task.model: suite.models[task.model]
        for suite in suites
        for task in suite.tasks
        if task.model and matches(task.name, only or [""])
    }
    if not models:
        raise InfcError("ONLY matches no case that has an artifact. docs/card-kit.md lists the cases.")
    return models


def commit() -> str:
    described = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True
    )
    return described.stdout.strip() or "an unknown commit"


def build(
    cards: list[Card], python: str, real_model: str | None, only: tuple[str, ...], output: Path, preset: int
) -> list[str]:
    """Returns the artifacts that did not compile. The kit has the others."""
    models, work = chosen_models(cards, real_model, only), output.parent
    work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work, prefix=".card-kit-") as scratch:
        (kit := Path(scratch, NAME)).mkdir()
        shutil.copyfile(wheels_archive(python, work, preset), kit / f"{WHEELS}.tar.xz")
        shutil.copytree(ROOT / "infc", kit / "infc", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "deploy/card_kit_run.py", kit / "run")
        shutil.copy(ROOT / "docs/card-kit.md", kit / "README.md")
        artifacts: dict[str, Artifact] = {}
        for number, (name, model) in enumerate(models.items(), 1):
            click.echo(f"{number}/{len(models)} {name}")
            try:
                model.build(kit / ARTIFACTS / name)
                artifacts[name] = Artifact(kit / ARTIFACTS / name)
            except InfcError as error:
                click.echo(f"error: {error}", err=True)
        if not artifacts:
            raise InfcError("No artifact could be compiled.")
        contents = KitManifest(
            python=python,
            commit=commit(),
            toolchain=next(iter(artifacts.values())).manifest.toolchain,
            cards=tuple(cards),
            real_model=real_model,
            artifacts={name: artifact.checksum for name, artifact in artifacts.items()},
        )
        (kit / DESCRIPTION).write_text(contents.model_dump_json(indent=1))
        write_archive(kit, NAME, partial := Path(scratch, "archive"), min(1, preset))
        partial.replace(output)
    return [name for name in models if name not in artifacts]


@click.command(help=__doc__)
@click.option("--cards", required=True, help="Targets, with commas between them.")
@click.option("--python", required=True, help="Its version on the machine with the card, like 3.12.")
@click.option("--model", default="", help="A small real model, for its known answer.")
@click.option(
    "--only", default="", help="Patterns, with commas between them. Only their cases get artifacts."
)
@click.option(
    "--most-mb", "max_mb", type=float, default=55, show_default=True, help="A larger archive exits 1."
)
@click.option(
    "--xz-preset", type=click.IntRange(0, 9), default=6, help="For the wheels, when they are first packed."
)
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), required=True)
def main(cards: str, python: str, model: str, only: str, max_mb: float, xz_preset: int, output: Path) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if not re.fullmatch(r"3\.(1[1-9]|[2-9]\d)", python):
        raise click.UsageError(f"KIT_PYTHON is a version from 3.11, like 3.12, not {python!r}.")
    try:
        targets = list(dict.fromkeys(find_card(name.strip()) for name in cards.split(",")))
        patterns = tuple(filter(None, map(str.strip, only.split(","))))
        lacking = build(targets, python, model or None, patterns, output, xz_preset)
    except InfcError as error:
        raise click.UsageError(str(error)) from None
    click.echo(f"{output} has {(size := output.stat().st_size / 1e6):.1f} MB.")
    if lacking:
        raise click.ClickException(f"It lacks the cases of {', '.join(lacking)}, for the errors above.")
    if size > max_mb:
        raise click.ClickException(
            f"That is over {max_mb:g} MB. Take fewer CARDS or a smaller MODEL, or raise MOST_MB."
        )


if __name__ == "__main__":
    main()
