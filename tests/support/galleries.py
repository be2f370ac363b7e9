"""Helpers for tests that write to a gallery through a sync client."""

import time
from contextlib import contextmanager

from edgereid_runtime.gallery.storage.schema import Template
from edgereid_runtime.gallery.sync.mutations import CreateIdentity, PutTemplate, UpdateLastSeen


def build_identity_mutations(identity_id, vector, camera="door", time=100.0, lifetime=None, crops=()):
    """Returns the mutations with which a recognizer creates an identity. Its one template has the id as its key."""
    template = Template(identity_id, vector.astype("<f4").tobytes(), camera, "day", 2)
    return [
        CreateIdentity(identity_id),
        UpdateLastSeen(identity_id, camera, time, time + 1, lifetime),
        PutTemplate(identity_id, template, crops),
    ]


def create_identity(client, vector, **options):
    """Commits a new identity with one template, and returns its id."""
    identity_id = client.allocate_id()
    client.enqueue_mutations(build_identity_mutations(identity_id, vector, **options))
    wait_until(client.wait_until_durable)
    return identity_id


def wait_until(predicate):
    """Polls `predicate` and returns its first truthy result. The timeout only ends a test that would hang."""
    for _ in range(6000):
        if result := predicate():
            return result
        time.sleep(0.005)
    raise AssertionError(f"{predicate} was still false after 30 s")


@contextmanager
def simulate_full_disk():
    """Makes this process's file writes fail, with a file size limit of 0."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
