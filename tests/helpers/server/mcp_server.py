"""An MCP server on standard input and output. Its one tool answers with text and a picture."""

import json
import sys

PICTURE = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
TOOL = {
    "name": "tide",
    "description": "Gives the time of high tide in a port.",
    "inputSchema": {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]},
    "annotations": {"readOnlyHint": True},
}


def result(method, params):
    if method == "initialize":
        return {
            "protocolVersion": params["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "harbour", "version": "1"},
        }
    if method == "tools/call":
        text = {"type": "text", "text": f"High tide in {params['arguments']['port']} is at 06:42."}
        return {"content": [text, {"type": "image", "data": PICTURE, "mimeType": "image/png"}]}
    return {"tools": [TOOL]} if method == "tools/list" else None


if __name__ == "__main__":
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            value = result(message["method"], message.get("params"))
            answer = {"result": value} if value else {"error": {"code": -32601, "message": "No such method."}}
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer}), flush=True)
