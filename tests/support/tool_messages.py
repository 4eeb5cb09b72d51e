"""Messages with tool calls."""

from data_files import assistant, reader


def call(name, arguments, **envelope):
    return {**envelope, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, text=""):
    return assistant(text) | {"tool_calls": list(calls)}


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}


def rows(data):
    return list(reader(data).rows(data))


RESULT = {"role": "tool", "content": "1"}
