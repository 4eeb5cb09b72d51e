"""Tools: from names, files and functions to their schemas, and to calls with limits on time and size."""

import inspect
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import PydanticUserError, TypeAdapter
from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from rewardkit.core.errors import InputError, first_line
from rewardkit.core.loading.imports import import_source, is_python_file
from rewardkit.core.loading.registry import Registry
from rewardkit.core.types import Message, Sample
from rewardkit.engine.tokens.turn_parser import MALFORMED_CALL
from rewardkit.rollouts.episodes.settings import EpisodeSettings
from rewardkit.rollouts.episodes.threads import CallThread, is_async
from rewardkit.rollouts.episodes.tools.calls import (
    ToolError,
    assigning_blame,
    result_text,
    with_checked_arguments,
)
from rewardkit.rollouts.episodes.tools.python_tool import PythonTool
from rewardkit.rollouts.episodes.tools.time_limit import TimeLimit
from rewardkit.rollouts.episodes.tools.workers import ToolWorkers

TOOLS = Registry[Any]("tool", "rewardkit.tools", {"python": PythonTool})
Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class Tool:
    #: In OpenAI's nested form.
    schema: dict[str, Any]
    #: None for a bare schema, whose calls the environment answers itself.
    run: Callable[[Arguments], Awaitable[Any]] | None = None

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]


class Toolbox:
    """Opens tools and runs their calls, for all the episodes of a process."""

    def __init__(self, settings: EpisodeSettings) -> None:
        self.time_limit = TimeLimit(settings.tool_timeout)
        self.max_output = settings.max_tool_output
        self._by_name: dict[str, list[Tool]] = {}
        self._workers: list[ToolWorkers] = []
        #: The functions that were opened by name.
        self.functions: list[Callable[..., Any]] = []

    def open(self, choices: Iterable[Any]) -> list[Tool]:
        """Each choice is a function, a JSON schema, or a name as `--tools` takes it."""
        tools = [tool for choice in choices for tool in self._tools_of(choice)]
        names = [tool.name for tool in tools]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"two tools are called `{repeated}`. Rename one.")
        return tools

    def of_function(self, function: Callable[..., Any], thread: CallThread | None = None) -> Tool:
        """It runs in this process: on the event loop if it is async, and otherwise on `thread` or a new one."""
        schema = schema_of(function)
        checked = with_checked_arguments(function)

        async def call(runner: CallThread, arguments: Arguments) -> Any:
            with assigning_blame(function.__name__):
                return await runner.call(checked, **arguments)

        async def run(arguments: Arguments) -> Any:
            with closing(CallThread()) as own_thread:
                runner = thread or own_thread
                return await self.time_limit.wait(call(runner, arguments), runner.native_id)

        return Tool(schema, run)

    async def answer(self, call: Mapping[str, Any], tools: Iterable[Tool]) -> tuple[Message, bool]:
        """The tool message for a call, and whether the call was at fault."""
        name = call["function"]["name"]
        message = {"role": "tool", "tool_call_id": call["id"], "name": name}
        try:
            result = await self._run(name, call["function"]["arguments"], {tool.name: tool for tool in tools})
            with assigning_blame(name):
                return message | {"content": result_text(result, self.max_output)}, False
        except ToolError as error:
            return message | {"content": result_text(f"Error: {error}", self.max_output)}, True

    async def close(self) -> None:
        for workers in self._workers:
            await workers.close()

    async def _run(self, name: str, arguments: Arguments, tools: Mapping[str, Tool]) -> Any:
        if name == MALFORMED_CALL:
            raise ToolError(f"the call cannot be read ({arguments.get('error')})")
        if name not in tools:
            raise ToolError(f"there is no tool `{name}`. There are: {', '.join(tools)}")
        if (run := tools[name].run) is None:
            raise InputError(f"the tool `{name}` was given as a schema, so it cannot be called. Give its function.")
        return await run(arguments)

    def _tools_of(self, choice: Any) -> list[Tool]:
        if isinstance(choice, Tool):
            return [choice]
        if isinstance(choice, Mapping):
            schema = dict(choice) if "function" in choice else {"type": "function", "function": dict(choice)}
            if not isinstance(schema["function"], Mapping) or "name" not in schema["function"]:
                raise InputError(f"the tool {choice!r:.80} has no `name`. Give a function, or its JSON schema.")
            return [Tool(schema)]
        if not isinstance(choice, str | os.PathLike):
            return [self.of_function(TOOLS.resolve(choice))]
        if (name := os.fspath(choice)) not in self._by_name:
            self._by_name[name] = self._named(name)
        return self._by_name[name]

    def _named(self, choice: str) -> list[Tool]:
        if choice == "python":
            python = PythonTool(self.time_limit.seconds).python
            return [Tool(schema_of(python), partial(_call_async, with_checked_arguments(python)))]
        if is_python_file(choice):
            source = choice
            functions = _public_functions(choice)
        else:
            function = TOOLS.resolve(choice)
            source, _, name = choice.rpartition(":")
            if not source:  # an entry point
                source = function.__module__
                name = function.__name__
            functions = {name: function}
        self.functions += functions.values()
        workers = ToolWorkers(source, self.time_limit, self.max_output)
        self._workers.append(workers)
        return [
            self.of_function(function) if is_async(function) else Tool(schema_of(function), partial(workers.call, name))
            for name, function in functions.items()
        ]


async def _call_async(function: Callable[..., Any], arguments: Arguments) -> Any:
    """For a function that keeps its own time limit."""
    with assigning_blame(function.__name__):
        return await function(**arguments)


def _public_functions(file: str) -> dict[str, Callable[..., Any]]:
    module = import_source(file)
    defined = [
        name
        for name, value in vars(module).items()
        if inspect.isfunction(inspect.unwrap(value)) and value.__module__ == module.__name__ and name[0] != "_"
    ]
    if not (names := getattr(module, "__all__", defined)):
        raise InputError(f"{file} defines no public function. Add one, or list imported ones in `__all__`.")
    return {name: getattr(module, name) for name in names}


def schema_of(function: Callable[..., Any]) -> dict[str, Any]:
    """As transformers and TRL write it. They need every argument in the docstring, and we do not."""
    if not inspect.isroutine(inspect.unwrap(function)):
        raise InputError(f"the tool {function!r:.60} is not a function or a method. Wrap it in one, with type hints.")
    function = function if inspect.ismethod(function) else inspect.unwrap(function)
    name = function.__name__
    cure = "If it is not a tool, start its name with _, or list the tools in `__all__`."
    parameters = inspect.signature(function).parameters.values()
    if untyped := [parameter.name for parameter in parameters if parameter.annotation is parameter.empty]:
        raise InputError(f"the tool {name} has no type hint for `{untyped[0]}`. Add one. {cure}")
    if any(parameter.annotation in (Sample, "Sample") for parameter in parameters):
        raise InputError(f"{name} takes a Sample, as a reward does. {cure}")
    with suppress(DocstringParsingException, TypeHintParsingException):
        return get_json_schema(function)
    try:
        schema = TypeAdapter(function).json_schema()  # type: ignore[arg-type]
    except PydanticUserError as error:
        raise InputError(f"the arguments of the tool {name} are not JSON ({first_line(error)}). {cure}") from None
    for argument in schema["properties"].values():
        argument.pop("title", None)
    schema.pop("additionalProperties", None)
    described = {"name": name, "description": inspect.getdoc(function) or "", "parameters": schema}
    return {"type": "function", "function": described}
