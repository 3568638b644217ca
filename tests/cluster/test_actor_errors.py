"""What users are told when Ray ends or fails an actor."""

import errno

import pytest

from infc.errors import DeviceError

pytestmark = [pytest.mark.slow, pytest.mark.confined]


def test_each_of_rays_errors_is_given_its_own_cause(monkeypatch):
    import ray
    from ray import exceptions

    from infc.runtime.cluster.actors import ActorRef

    def in_task(cause):
        return exceptions.RayTaskError(
            "run", "Traceback", cause, proctitle="ray::Stage", pid=1, ip="127.0.0.1"
        )

    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr(ray, "get", fail)
    for error, phrase in [  # noqa: B007
        (exceptions.OutOfMemoryError("Task was killed"), "memory is nearly full. Lower --kv-memory"),
        (exceptions.OutOfDiskError("id"), "disk that it spills to"),
        (in_task(exceptions.OutOfDiskError("id")), "disk that it spills to"),
        (exceptions.ObjectStoreFullError("id"), "--object-store-memory"),
        (
            exceptions.RayActorError(None, "Traceback\nImportError: infc", True),
            "could not start: ImportError: infc",
        ),
        (exceptions.ActorDiedError(), "has ended"),
        (exceptions.RuntimeEnvSetupError("The agent is down."), "The agent is down."),
        (in_task(OSError(errno.ENOSPC, "No space left on device", "/cache")), "/cache: No space left"),
    ]:
        with pytest.raises(DeviceError, match=f"^Stage 1 on second .*{phrase}"):
            ActorRef(None, "Stage 1", "second").get(None)
