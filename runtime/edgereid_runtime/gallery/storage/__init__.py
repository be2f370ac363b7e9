"""Persists a gallery in SQLite or PostgreSQL: schema, migrations, transactions and expiry."""
