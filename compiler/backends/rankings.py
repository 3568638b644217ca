"""Applies a tuning record to a job's configurations, for any back end."""

from infc.artifact.schema.kernels import TuningRanking
from infc.errors import InfcError
from infc.templates.jobs import KernelConfig, TuningJob


def is_current(job: TuningJob, record: TuningRanking | None) -> bool:
    """Whether a record measured today's templates. An older one guides the choice, but counts as an estimate."""
    return record is not None and record.templates == job.templates


def measured_configs(
    job: TuningJob, record: TuningRanking | None
) -> tuple[list[KernelConfig], list[KernelConfig]]:
    """Returns the record's finalists, fastest first, and all the configurations that were not found to be wrong.

    A record only picks among the job's own configurations, so none of its content reaches generated source.
    """
    if record is None:
        return [], list(job.configs)
    current = is_current(job, record)
    allowed = [config for config in job.configs if not (current and config.settings in record.wrong)]
    if not allowed:
        raise InfcError(
            f"Every configuration of {job.name} gave wrong numbers in `infc tune`. Run `infc selftest` there."
        )

    def agrees(config: KernelConfig, measured: dict[str, int]) -> bool:
        """Fields come and go with the templates. The estimate sets those that an older record does not know."""
        settings = config.settings
        if current or not (shared := settings.keys() & measured.keys()):
            return settings == measured
        return all(settings[name] == measured[name] for name in shared)

    found = (next((config for config in allowed if agrees(config, each)), None) for each in record.fastest)
    return list(dict.fromkeys(filter(None, found))), allowed
