"""An MCP server of 2024, with no SDK: a banner on stdout, one tool a page, and schemas with no properties."""

import json
import os
import sys

names = sys.argv[1:]


def answer(method, params):
    if method == "initialize":
        about = {"name": "old", "version": "1"}
        return {"protocolVersion": "2024-11-05", "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        page = int(params.get("cursor", 0))
        more = {"nextCursor": str(page + 1)} if page + 1 < len(names) else {}
        return {"tools": [{"name": names[page], "inputSchema": {"type": "object"}}], **more}
    if method != "tools/call":
        return None
    if params["name"] == "die":
        sys.exit(1)
    if params["name"] == "garble":
        return {"content": 7}
    return {"content": [{"type": "text", "text": f"{params['name']} in {os.environ.get('PLACE')}"}]}


print("Welcome!", flush=True)
for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        result = answer(request["method"], request.get("params", {}))
        body = {"result": result} if result else {"error": {"code": -32601, "message": "no such method"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}), flush=True)
