"""The coordinator role: authenticates, limits, routes and audits requests."""
