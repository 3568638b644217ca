"""Chooses and starts the `EngineClient` that a configuration asks for."""

from functools import partial

from infc.runtime.cluster.connect import open_cluster
from infc.runtime.config import EngineConfig, PathLike
from infc.runtime.core.builder import build_core
from infc.runtime.core.client import EngineClient
from infc.runtime.devices.registry import Driver, DriverMaker
from infc.runtime.fleet.launcher import launch_fleet, plan_fleet
from infc.runtime.loading.loader import load_executor
from infc.runtime.loading.migration import open_artifact
from infc.runtime.speculation.corpus import open_corpus
from infc.utils.progress import Progress


def make_client(
    path: PathLike, config: EngineConfig, driver: Driver | DriverMaker | None, progress: Progress
) -> EngineClient:
    artifact = open_artifact(path, config.weights_from, progress)
    corpus = open_corpus(config.ngram_corpus, artifact, progress) if config.ngram_corpus else None
    if config.is_fleet:
        supervisors = plan_fleet(artifact, config, corpus, progress)
        cluster = open_cluster([each.artifact for each in supervisors], config, driver, progress)
        return launch_fleet(cluster, supervisors, config, progress)
    platform = open_cluster([artifact], config, driver, progress).platform(artifact)
    load = partial(
        load_executor,
        artifact,
        platform,
        threads=config.threads,
        expert_cache=config.expert_cache,
        progress=progress,
    )
    return build_core(artifact, config, load, corpus)
