"""The api role: parses and validates requests, and formats responses.

It holds no state and no model files. A request passes through `worker`, `app` and `auth_middleware`
to a resource listed in `routes`, which opens an `inference_stream` over an `rpc_connection`. The
subpackages hold the resources and the code that they share.
"""
