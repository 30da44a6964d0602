"""HTTP code for all routes: request bodies and their limits, credentials, errors, WebSockets."""
