"""The SQLite and PostgreSQL backends."""
