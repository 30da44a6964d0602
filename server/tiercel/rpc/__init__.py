"""The RPC layer between roles: message types, framing, call tracking and TLS."""
