"""A server of 2025 with no SDK, which lists whatever is in a file: `bare_server.py TOOLS.json`."""

import json
import sys
from pathlib import Path

PAGE = 100

for line in sys.stdin:
    request = json.loads(line)
    params, reply = request.get("params", {}), {}
    tools = json.loads(Path(sys.argv[1]).read_text())
    match request["method"]:
        case "initialize":
            about = {"name": "bare", "version": "1"}
            reply["result"] = {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {"listChanged": True}},
                "serverInfo": about,
            }
        case "tools/list":
            start = int(params.get("cursor", 0))
            more = {"nextCursor": str(start + PAGE)} if start + PAGE < len(tools) else {}
            reply["result"] = {"tools": tools[start : start + PAGE], **more}
        case "tools/call":
            if params["name"] == "announce":
                print(json.dumps({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}))
            text = f"{params['name']} {json.dumps(params.get('arguments'))}"
            reply["result"] = {"content": [{"type": "text", "text": text}]}
        case _:
            reply["error"] = {"code": -32601, "message": "no such method"}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
