"""The tools that an API defines and a client runs. A request has only their type, so their schemas are here."""

from infc.runtime.requests.conversation import Json


def _function(description: str, required: list[str], **properties: Json) -> Json:
    schema = {"type": "object", "properties": properties, "required": required}
    return {"description": description, "parameters": schema}


def _string(description: str) -> Json:
    return {"type": "string", "description": description}


def _integer(description: str) -> Json:
    return {"type": "integer", "description": description}


def _array(kind: str, description: str) -> Json:
    return {"type": "array", "items": {"type": kind}, "description": description}


def _enum(*names: str) -> Json:
    return {"type": "string", "enum": list(names), "description": "What to do."}


_TIMEOUT = _integer("The time limit, in milliseconds.")
_EDITS = {
    "path": _string("The path of the file or folder."),
    "view_range": _array("integer", "For view: the first and last line, counted from 1."),
    "file_text": _string("For create: the whole text of the file."),
    "old_str": _string("For str_replace: the text to replace, which must occur exactly once."),
    "new_str": _string("For str_replace: the text to put in its place."),
    "insert_line": _integer("For insert: the line after which to insert. 0 is the start."),
}
_INSERTED = _string("For insert: the text to insert.")
_EDITOR = "Views, creates and edits text files."
_EARLY_EDITOR = _function(
    _EDITOR,
    ["command", "path"],
    command=_enum("view", "create", "str_replace", "insert", "undo_edit"),
    **_EDITS | {"new_str": _string("For str_replace and insert: the new text.")},
)

RESPONSES_TOOLS = {
    "shell": _function(
        "Runs shell commands in order, and returns their output.",
        ["commands"],
        commands=_array("string", "The command lines."),
        timeout_ms=_TIMEOUT,
    ),
    "local_shell": _function(
        "Runs a program, and returns its output.",
        ["command"],
        command=_array("string", 'The program and its arguments, such as ["bash", "-c", "ls"].'),
        working_directory=_string("The folder to run it in."),
        timeout_ms=_TIMEOUT,
    ),
    "apply_patch": _function(
        "Creates, changes or deletes one file.",
        ["operation", "path", "diff"],
        operation=_enum("create_file", "update_file", "delete_file"),
        path=_string("The path of the file."),
        diff=_string(
            "For create_file, each line of the file with + before it. For update_file, hunks that each start with a "
            "line @@, followed by lines that start with a space (unchanged), - (removed) or + (added), with no line "
            "numbers. For delete_file, nothing."
        ),
    ),
    "tool_search": _function(
        "Finds more tools, which can then be called.", ["query"], query=_string("What the tool should do.")
    ),
}
_MESSAGES_TOOLS = {
    "text_editor_20241022": _EARLY_EDITOR,
    "text_editor_20250124": _EARLY_EDITOR,
    "text_editor": _function(
        _EDITOR,
        ["command", "path"],
        command=_enum("view", "create", "str_replace", "insert"),
        **_EDITS,
        insert_text=_INSERTED,
    ),
    "bash": _function(
        "Runs a command in a bash session that lasts between calls.",
        [],
        command=_string("The command line."),
        restart={"type": "boolean", "description": "Start the session again, instead of running a command."},
    ),
    "memory": _function(
        "Views and edits the notes under /memories, which last between conversations. View them before you start.",
        ["command"],
        command=_enum("view", "create", "str_replace", "insert", "delete", "rename"),
        **_EDITS,
        insert_text=_INSERTED,
        old_path=_string("For rename: the present path."),
        new_path=_string("For rename: the new path."),
    ),
    "wait": _function(
        "Waits until a tool that is still running has a result.",
        [],
        timeout_seconds=_integer("The longest time to wait."),
    ),
}


def messages_tool(kind: str) -> Json | None:
    """The function for one of Anthropic's types of tool, which end with the date of their version."""
    family, _, date = kind.rpartition("_")
    return _MESSAGES_TOOLS.get(kind) or _MESSAGES_TOOLS.get(family) if date.isdigit() else None


def arguments_of(item: Json) -> Json:
    """What the model would have written for a Responses item that calls one of these tools."""
    action = item.get("operation" if item["type"] == "apply_patch_call" else "action")
    fields = {name: value for name, value in action.items() if value} if isinstance(action, dict) else {}
    kind = fields.pop("type", None)
    fields |= {"operation": kind} if item["type"] == "apply_patch_call" else {}
    # In the schema's order, as the model had to write them, so that its answer stays cached.
    order = RESPONSES_TOOLS[item["type"].removesuffix("_call")]["parameters"]["properties"]
    return {name: fields[name] for name in order if name in fields} | fields


def item_fields(kind: str, arguments: Json) -> Json:
    """The fields of the Responses item for a call. A call that was cut short may lack any argument."""
    match kind:
        case "shell":
            return {"action": {"commands": []} | arguments}
        case "local_shell":
            return {"action": {"type": "exec", "command": [], "env": {}} | arguments}
        case "apply_patch":
            operation = {"type": arguments.get("operation", "update_file"), "path": arguments.get("path", "")}
            has_diff = operation["type"] != "delete_file"
            return {"operation": operation | ({"diff": arguments.get("diff", "")} if has_diff else {})}
    return {"execution": "client", "arguments": arguments}
