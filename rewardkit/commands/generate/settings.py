"""The settings of `generate`."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from rewardkit.commands.settings import (
    REWARD_HELP,
    SAMPLED_TOKENS_HELP,
    ConvertSettings,
    DryRunSettings,
    SampledModelSettings,
)
from rewardkit.core.settings import PathText
from rewardkit.core.steps import BLANK_LINE, checked_separator
from rewardkit.generation.settings import ChatSettings, DecodingSettings
from rewardkit.rollouts.episodes.settings import EpisodeSettings


class GenerateSettings(
    DryRunSettings, SampledModelSettings, EpisodeSettings, DecodingSettings, ChatSettings, ConvertSettings
):
    model: Any = Field(description="A folder or hub id; for an OpenAI-compatible server, the name that it serves.")
    output: PathText = Field(description="The .jsonl file to write. The same command again resumes an unfinished one.")
    overwrite: bool = Field(False, description="Replace the output file, and any unfinished work on it.")
    reward: Any = Field(None, description=REWARD_HELP)
    write: Literal["lists", "best", "pairs", "vote"] = Field(
        "lists",
        description="For each prompt: all its responses, the best one, the best and the worst as a pair, "
        "or the best of those whose final answer wins a vote.",
    )
    vote_weight: Literal["score", "sigmoid", "equal"] = Field(
        "score",
        description="With --write vote, the weight of a response's vote. sigmoid suits rewards that can be negative.",
    )
    search: bool = Field(
        False, description="Beam search: sample a step at a time, and keep the --group-size best partial responses."
    )
    branches: int = Field(
        4, ge=2, description="With --search, the next steps that are sampled for each partial response."
    )
    separator: str = Field(BLANK_LINE, description="With --search, the regular expression between steps.")
    group_size: int = Field(1, ge=1, description="The number of responses to sample for each prompt.")
    max_new_tokens: int | None = Field(
        None, ge=1, description=f"{SAMPLED_TOKENS_HELP} A hosted model gets 256, or 16,384 if it reasons."
    )
    temperature: float = Field(1.0, ge=0, description="The sampling temperature. 0 is greedy decoding.")
    seed: int = Field(0, ge=0, description="The random seed for sampling.")
    batch_size: int = Field(64, ge=1, description="Prompts that each process samples, and then scores, at a time.")
    generator: Literal["local", "vllm", "vllm-server", "openai"] = Field(  # type: ignore[assignment]
        "local", description="What samples: the model itself, vLLM, a vLLM server, or any OpenAI-compatible server."
    )

    @model_validator(mode="after")
    def _each_setting_is_used(self) -> Self:
        has_scores = self.reward is not None or self.environment is not None
        if self.has_episodes and (self.search or self.generator == "openai"):
            raise ValueError(
                "episodes are played token by token, which `search` and an OpenAI-compatible server are not. "
                "Use `generator` local, vllm or vllm-server, with no `search`."
            )
        if self.write in ("best", "pairs") and (not has_scores or self.group_size < 2):
            raise ValueError(f"`write` is {self.write}, which needs a `reward` and a `group_size` of at least 2.")
        if self.write == "vote" and self.group_size < 2:
            raise ValueError("`write` is vote, which needs a `group_size` of at least 2.")
        if self.write != "vote" or not has_scores:
            self.refuse_unused(["vote_weight"], "unless `write` is vote and there is a `reward`")
        if not self.search:
            self.refuse_unused(["branches", "separator"], "without `search`")
        elif self.reward is None:
            raise ValueError("`search` needs a `reward` that can score a partial response.")
        elif self.generator == "openai":
            raise ValueError("`search` continues a partial response, which such a server cannot. Choose vllm-server.")
        elif self.stop:
            raise ValueError("`search` samples a response in pieces, so it takes no `stop`. Remove one of them.")
        checked_separator(self.separator)
        if self.temperature == 0 and self.masks_vocabulary:
            raise ValueError("`top_p` and `top_k` have no effect at `temperature` 0. Remove them.")
        self.refuse_unused(
            sorted({"top_p", "top_k", "stop"}.intersection(self.extra_body or ())), "beside the one in `extra_body`"
        )
        if self.generator == "openai" and self.include_stop:
            raise ValueError("such a server does not say which string ended a response. Remove `include_stop`.")
        if self.generator == "openai":
            self.refuse_unused(
                ["tokenizer", "max_length", "chat_template", "trust_remote_code", "revision"], "on such a server"
            )
        if self.base_url:
            self.refuse_unused(["precision", "device"], "on a server")
        return self
