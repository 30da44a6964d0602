"""Process infrastructure shared by the roles: supervision, logging, resource limits and queues."""
