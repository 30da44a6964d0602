"""An MCP server on standard input and output. Its one tool returns the first argument."""

import json
import sys

# Codex asks for approval of a tool unless it is read-only.
TOOL = {
    "name": "read_note",
    "inputSchema": {"type": "object"},
    "annotations": {"readOnlyHint": True},
}

for request in map(json.loads, sys.stdin):
    results = {
        "initialize": {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "notes", "version": "1"},
        },
        "tools/list": {"tools": [TOOL]},
        "tools/call": {"content": [{"type": "text", "text": sys.argv[1]}]},
    }
    if "id" in request:
        reply = {"error": {"code": -32601, "message": "Method not found"}}
        if request["method"] in results:
            reply = {"result": results[request["method"]]}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply), flush=True)
