"""Builds the SQL conditions that select expired and unexpired rows."""

from edgereid_runtime.gallery.storage.clock import BOOT_COLUMNS, Boot, compute_expiry_cutoffs, should_persist_boot
from edgereid_runtime.gallery.storage.store import Sql, Store


class ExpiryClock:
    """Holds the clock state of one transaction.

    Attributes:
        persisted_boots: The rows of the table `boots`, oldest first.
        now: The current state of this boot.
        expiry_cutoffs: By boot number, the `expires` value up to which rows count as expired.
    """

    def __init__(self, store: Store, sql: Sql) -> None:
        self.persisted_boots = [Boot(*row) for row in sql.execute(f"SELECT {BOOT_COLUMNS} FROM boots ORDER BY number")]
        self.now = store.now(sql, self.persisted_boots[-1])
        earlier_boots = [boot for boot in self.persisted_boots if boot.number < self.now.number]
        self.expiry_cutoffs = compute_expiry_cutoffs([*earlier_boots, self.now])

    def needs_purge(self, earliest_expiry: float | None) -> bool:
        """Returns whether a row must be deleted now, or the clock must be persisted so that one expires on time."""
        if earliest_expiry is None:
            return False
        return earliest_expiry <= self.now.time or should_persist_boot(self.now, self.persisted_boots[-1])

    def get_remaining_ttl(self, boot: int | None, expires: float | None) -> float | None:
        """Returns the seconds until a row with these column values expires, or None if it never does."""
        return None if boot is None or expires is None else expires - self.expiry_cutoffs[boot]

    def build_unexpired_condition(self, table: str) -> str:
        """Returns the SQL condition that a row of `table` has not reached its own `expires`."""
        cases = " ".join(f"WHEN {boot} THEN {cutoff!r}" for boot, cutoff in self.expiry_cutoffs.items())
        return f"({table}.expires IS NULL OR {table}.expires > CASE {table}.boot {cases} END)"

    def build_unexpired_identity_condition(self) -> str:
        """Returns the SQL condition that a row of `people` has not expired, itself or with its enrolled templates."""
        enrolled_templates = f"""SELECT 1 FROM views own WHERE own.person = people.id AND own.camera IS NULL
            AND {self.build_unexpired_condition("own")}"""
        unexpired = self.build_unexpired_condition("people")
        return f"({unexpired} AND (people.enrolled = 0 OR EXISTS ({enrolled_templates})))"

    def build_unexpired_template_condition(self) -> str:
        """Returns the SQL condition that a row of `views`, joined to its row of `people`, has not expired."""
        unexpired = self.build_unexpired_condition("views")
        return f"({unexpired} AND (views.camera IS NULL OR {self.build_unexpired_identity_condition()}))"

    def build_expiry_changed_condition(self, previous: "ExpiryClock") -> str:
        """Returns the SQL condition that a row has expired since `previous`, or reappeared after a date correction."""
        ranges = []
        for boot, cutoff in self.expiry_cutoffs.items():
            low, high = sorted([previous.expiry_cutoffs.get(boot, previous.now.time), cutoff])
            ranges.append(f"(boot = {boot} AND expires > {low!r} AND expires <= {high!r})")
        return " OR ".join(ranges)
