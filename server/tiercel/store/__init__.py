"""Persistent state on SQLite or PostgreSQL: keys, the audit log, files and deployments."""
