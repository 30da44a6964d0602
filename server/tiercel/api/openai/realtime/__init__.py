"""/v1/realtime: a text conversation over a WebSocket."""
