"""Dialogues with reasoning and tools, for the tests of chat templates."""

SCHEMA = {"type": "object", "properties": {"town": {"type": "string", "description": "Where."}}, "required": ["town"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}}]
PROMPT = [{"role": "user", "content": "QUESTION-1"}]
RESULT = {"role": "tool", "tool_call_id": "call00001", "name": "weather", "content": "RESULT"}
AGAIN = {"role": "user", "content": "QUESTION-2"}


def assistant(content, reasoning=None, arguments=None):
    message = {"role": "assistant", "content": content} | ({"reasoning_content": reasoning} if reasoning else {})
    call = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return message | ({"tool_calls": [call]} if arguments else {})


DIALOGUES = {
    "plain": [assistant("ANSWER-1")],
    "multi-turn": [assistant("ANSWER-1"), AGAIN, assistant("ANSWER-2")],
    "reasoning": [assistant("ANSWER-1", "THOUGHT-1"), AGAIN, assistant("ANSWER-2", "THOUGHT-2")],
    "reasoning in the text": [assistant("<think>\nTHOUGHT-1\n</think>\n\nANSWER-1")],
    "tools": [assistant("", arguments={"town": "TOWN-1"}), RESULT, assistant("ANSWER-2")],
    "tools as JSON text": [assistant("", arguments='{"town": "TOWN-1"}'), RESULT, assistant("ANSWER-2")],
    "tools and reasoning": [assistant("", "THOUGHT-1", {"town": "TOWN-1"}), RESULT, assistant("ANSWER-2", "THOUGHT-2")],
}


PAIR = {"prompt": "Q", "chosen": "yes", "rejected": "no"}
CALLING = {"prompt": PROMPT, "chosen": DIALOGUES["tools"], "rejected": "No.", "tools": TOOLS}
REASONED = {"prompt": PROMPT, "chosen": [assistant("A", "right")], "rejected": "<think>wrong</think>A"}
