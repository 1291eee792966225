"""Tables and queries in SQLite and PostgreSQL."""
