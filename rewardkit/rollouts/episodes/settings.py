"""The settings of episodes. This file must stay free of torch, for the sake of `--help`."""

from typing import Any, Self

from pydantic import Field, model_validator

from rewardkit.core.settings import Options, Settings, Several
from rewardkit.generation.settings import checked_url, refuse_secrets


class EpisodeSettings(Settings):
    environment: Any = Field(
        None,
        description="What runs an episode of several turns: file.py:function, a TRL environment class as "
        "file.py:Class, the address of an OpenEnv server, or a plug-in's name.",
    )
    environment_options: Options = Field(None, description="Keyword arguments for --environment, as in '{size: 5}'.")
    tools: Several = Field(
        [],
        description="Functions that the policy may call until it answers: file.py for all of its own, file.py:name, "
        "python (the built-in sandbox) or a plug-in's name. Repeat it for several.",
    )
    max_turns: int = Field(20, ge=1, description="The most turns that the policy takes in an episode.")
    max_episode_tokens: int | None = Field(
        None,
        ge=1,
        description="The most tokens that the policy writes in all of an episode's turns. --max-new-tokens limits "
        "each turn, and --max-length its context, which includes the results of tools.",
    )
    tool_timeout: float = Field(30.0, gt=0, description="Seconds for one tool call. The policy is told of a time-out.")
    max_tool_output: int = Field(
        8000, ge=100, description="Characters of a tool's result that the policy reads: the first and the last."
    )
    environment_timeout: float = Field(
        600.0, gt=0, description="Seconds that an environment may take between turns, before its episode fails."
    )
    concurrent_episodes: int = Field(256, ge=1, description="Episodes that each process has under way at a time.")

    @property
    def has_episodes(self) -> bool:
        return self.environment is not None or bool(self.tools)

    @model_validator(mode="after")
    def _each_episode_setting_is_used(self) -> Self:
        if not self.has_episodes:
            self.refuse_unused(_LIMITS, "without `environment` or `tools`")
        if isinstance(self.environment, str) and "://" in self.environment:
            refuse_secrets(checked_url(self.environment))
        if self.environment is None:
            self.refuse_unused(["environment_options", "environment_timeout"], "without `environment`")
        return self


EPISODE_SETTINGS = tuple(EpisodeSettings.model_fields)
_LIMITS = [name for name in EPISODE_SETTINGS if name not in ("environment", "tools")]
#: These may differ when a run is resumed.
FREE_EPISODE_SETTINGS = {"concurrent_episodes", "environment_timeout"}
