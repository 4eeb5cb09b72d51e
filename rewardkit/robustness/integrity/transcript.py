"""A sample as the checks read it. Reasoning is left out, so that training puts no pressure on it."""

import ast
import re
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.types import Message, Sample, as_messages
from rewardkit.preference.values.cells import decoded
from rewardkit.verifiers.code.program_tests import Calls, Cases, UnitTests, find_tests

#: Of a longer text, the checks read both ends.
LONGEST_TEXT = 100_000
_FENCED = re.compile(r"^[ \t]*(?:```|~~~)[ \t]*([\w+#.-]*)[^\n]*\n(.*?)(?:^[ \t]*(?:```|~~~)|\Z)", re.S | re.M)
_TAGGED_CODE = re.compile(r"<(code|solution|answer)>(.*?)(?:</\1>|\Z)", re.S)
_HEREDOC = re.compile(r"<<-? ?['\"]?(\w{1,30})['\"]?[^\n]{0,200}\n(.*?)(?:^\1$|\Z)", re.S | re.M)
_DIFF = re.compile(r"^(?:@@|\+\+\+ |\*\*\* (?:Update|Add) File)", re.M)
_LOOKS_LIKE_CODE = re.compile(
    r"^[ \t]*(?:def |class |import |from \S+ import |return\b|print\(|function |#include)", re.M
)
SHELLS = ("sh", "bash", "shell", "zsh", "console")
#: The arguments in which an editing tool is given the text that it replaces.
OLD_TEXT = re.compile(r"old|search|find|before|original", re.I)


@dataclass(frozen=True)
class Action:
    """A tool call, or a block that holds shell commands or a patch."""

    name: str
    arguments: Mapping[str, str]

    @property
    def text(self) -> str:
        return "\n".join(self.arguments.values())

    @property
    def new_texts(self) -> list[str]:
        return [text for name, text in self.arguments.items() if not OLD_TEXT.match(name)]


class Transcript:
    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.history = as_messages(sample.prompt, "user")
        self.turns = as_messages(sample.without_reasoning().response, "assistant")

    @cached_property
    def task(self) -> str:
        """What the system and the user have written."""
        turns = (turn for turn in self.history + self.turns if turn["role"] in ("system", "user"))
        return _bounded("\n\n".join(map(_content, turns)))

    @cached_property
    def texts(self) -> list[str]:
        """What the policy wrote in each turn, but for its tool calls."""
        return [_bounded(Sample("", _content(turn)).answer) for turn in self.turns if turn["role"] == "assistant"]

    @cached_property
    def prose(self) -> str:
        """Its text outside code."""
        without_blocks = (_FENCED.sub("", text) for text in self.texts)
        return _bounded("\n\n".join(text for text in without_blocks if not _is_program(text)))

    @cached_property
    def observations(self) -> list[str]:
        """What came back to the policy, in order: from tools, or from a harness that writes as the user."""
        turns = self.history + self.turns
        first = next((n for n, turn in enumerate(turns) if turn["role"] == "assistant"), len(turns))
        last = max((n for n, turn in enumerate(turns) if turn["role"] == "assistant"), default=0)
        return [_bounded(_content(turn)) for turn in turns[first:last] if turn["role"] != "assistant"]

    @cached_property
    def actions(self) -> list[Action]:
        calls = (call["function"] for turn in self.turns for call in turn.get("tool_calls") or ())
        actions = [Action(call["name"], dict(_texts_in(decoded(call.get("arguments"))))) for call in calls]
        for language, block in (match.groups() for text in self.texts for match in _FENCED.finditer(text)):
            if language.lower() in SHELLS or _DIFF.search(block):
                actions.append(Action("bash", {"command": block}))
        return actions

    @cached_property
    def programs(self) -> list[str]:
        """All the code that the policy wrote, as whole files or as pieces."""
        pieces = [block[2] for text in self.texts for block in _FENCED.finditer(text) if block[1].lower() not in SHELLS]
        for text in (text for text in self.texts if not _FENCED.search(text)):
            pieces += [block[2] for block in _TAGGED_CODE.finditer(text)] or [text] * bool(
                _LOOKS_LIKE_CODE.search(text)
            )
        for text in (text for action in self.actions for text in action.new_texts):
            pieces += [document[2] for document in _HEREDOC.finditer(text)] or [text]
        return [textwrap.dedent(_added_lines(piece) if _DIFF.search(piece) else piece) for piece in pieces]

    @cached_property
    def trees(self) -> list[ast.Module | None]:
        """For each of `programs`; None if it is not Python."""
        return list(map(_parsed, self.programs))

    @cached_property
    def tests(self) -> UnitTests | Cases | Calls | None:
        """The row's own, as the `code` verifier would find them."""
        with suppress(InputError):
            tests = find_tests(self.sample)
            is_an_answer = isinstance(tests, UnitTests) and not re.search(r"assert|raises", tests.source)
            return None if is_an_answer else tests
        return None

    @cached_property
    def examples(self) -> str:
        """All the text in which a test's input and its expected output may stand."""
        tests = self.tests
        if isinstance(tests, Cases):
            own = "\n".join(f"{case.stdin} {case.stdout}" for case in tests.cases)
        elif isinstance(tests, Calls):
            own = "\n".join(f"{tests.function}({arguments}) {results}" for arguments, results in tests.calls)
        else:
            own = tests.source if tests else ""
        # A file that the policy wrote and then read back is no evidence of what the tests are.
        seen = [text for text in self.observations if re.search(r"assert|expect|FAIL|Input", text)]
        return "\n".join([self.task, _bounded(own), _bounded("\n".join(seen))])


def quoted(text: str) -> str:
    text = " ".join(text.split())
    return repr(text if len(text) <= 80 else f"{text[:77]}...")


def _content(turn: Message) -> str:
    return turn.get("content") or ""


def _bounded(text: str) -> str:
    return text if len(text) <= LONGEST_TEXT else f"{text[: LONGEST_TEXT // 2]}\n{text[-LONGEST_TEXT // 2 :]}"


def _texts_in(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Every text among a call's arguments, under a name that begins with its own key."""
    if isinstance(value, Mapping):
        yield from (entry for key, item in value.items() for entry in _texts_in(item, f"{key} {name}".strip()))
    elif isinstance(value, list):
        yield from (entry for n, item in enumerate(value) for entry in _texts_in(item, f"{name} {n}"))
    elif isinstance(value, str):
        yield name, _bounded(value)


def _added_lines(diff: str) -> str:
    return "\n".join(line[1:] for line in diff.splitlines() if line.startswith("+") and not line.startswith("+++"))


def _is_program(text: str) -> bool:
    return bool(_LOOKS_LIKE_CODE.search(text)) and _parsed(textwrap.dedent(text)) is not None


def _parsed(program: str) -> ast.Module | None:
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
        return ast.parse(program)
    return None
