"""Helpers for tests that write visits to a gallery without a recognizer."""

import os
import time
from collections import Counter
from contextlib import closing, contextmanager
from datetime import date
from unittest import mock

from edgereid_runtime.gallery.gallery import lock_repository
from edgereid_runtime.gallery.storage.factory import open_store
from edgereid_runtime.gallery.storage.writer import write_transaction
from edgereid_runtime.gallery.sync.mutations import CreateIdentity, apply_mutations


def commit_mutations(location, mutations):
    """Applies `mutations` to an existing gallery in one transaction."""
    with closing(open_store(location, None)) as store, write_transaction(store) as writer:
        apply_mutations(writer, ((mutation, 0) for mutation in mutations))


def create_people(location, identity_ids):
    """Creates unnamed identities that never expire."""
    commit_mutations(location, map(CreateIdentity, identity_ids))


def load_counts(gallery):
    """Returns the counts of all days, by `CountKey`."""
    with lock_repository(gallery) as repository:
        return sum((day.compute_counts() for day in repository.iter_daily_visits(date.min, date.max)), Counter())


@contextmanager
def use_time_zone(posix_zone):
    """Sets this process's local time zone."""
    try:
        with mock.patch.dict(os.environ, TZ=posix_zone):
            time.tzset()
            yield
    finally:
        time.tzset()
