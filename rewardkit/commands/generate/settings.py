"""The settings of `generate`."""

from collections.abc import Callable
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
from rewardkit.generation.settings import ChatSettings, DecodingSettings
from rewardkit.rollouts.episodes.settings import EpisodeSettings
from rewardkit.rollouts.search.settings import SEARCH_OPTIONS, SearchSettings

#: The values of `write` that are made from a group of responses. All others are made from a search tree.
GROUP_OUTPUTS = ("lists", "best", "pairs", "vote")


class GenerateSettings(
    SearchSettings,
    DryRunSettings,
    SampledModelSettings,
    EpisodeSettings,
    DecodingSettings,
    ChatSettings,
    ConvertSettings,
):
    model: Any = Field(description="A folder or hub id; for an OpenAI-compatible server, the name that it serves.")
    output: PathText = Field(description="The .jsonl file to write. The same command again resumes an unfinished one.")
    overwrite: bool = Field(False, description="Replace the output file, and any unfinished work on it.")
    reward: Any = Field(None, description=REWARD_HELP)
    write: (
        Literal["lists", "best", "pairs", "vote", "trees", "values", "step-pairs", "prefixes"]
        | str
        | Callable[..., Any]
    ) = Field(
        "lists",
        description="For each prompt: all its responses, the best one, the best and the worst as a pair, "
        "or the best of those whose final answer wins a vote. With --search also: its tree, or rows made from that, "
        "which a function of your own may make too, as file.py:name.",
    )
    vote_weight: Literal["score", "sigmoid", "equal"] = Field(
        "score",
        description="With --write vote, the weight of a response's vote. sigmoid suits rewards that can be negative.",
    )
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
        if self.beam_width and "group_size" not in self.model_fields_set:
            self.group_size = self.beam_width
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
        if self.search:
            self._check_search()
        elif self.write not in GROUP_OUTPUTS:
            raise ValueError(f"without `search`, `write` is one of {', '.join(GROUP_OUTPUTS)}, and not {self.write}.")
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

    @property
    def stops_at_text(self) -> bool:
        return bool(self.stop or self.search)

    def _check_search(self) -> None:
        if self.reward is None:
            raise ValueError("`search` needs a `reward` that can score a partial response.")
        if self.generator == "openai":
            raise ValueError("`search` continues a partial response, which such a server cannot. Choose vllm-server.")
        if self.stop:
            raise ValueError("`search` samples a response in pieces, so it takes no `stop`. Remove one of them.")
        if self.group_size > (self.beam_width or self.group_size):
            raise ValueError("a beam search gives at most `beam_width` responses. Raise it, or lower `group_size`.")
        if self.generator != "local":
            self.refuse_unused(["prefix_cache_tokens"], "on vLLM, which has a prefix cache of its own")

    def plain(self) -> dict[str, Any]:
        """`search` holds what shapes the search, and is True for a plain one, as stored journals hold it.

        Its verifier and rules are left out: like its reward they may change, and the search is then made again.
        """
        values = super().plain()
        options = {name: values.pop(name) for name in SEARCH_OPTIONS if name not in ("branches", "separator")}
        names = ("beam_width", "step_tokens", "max_depth", "token_budget", "simulations", "exploration", "rollouts")
        shape = {name: options[name] for name in names if options[name] != type(self).model_fields[name].default}
        is_plain = self.search != "mcts" and not shape
        return values | {"search": bool(self.search) if is_plain else {"method": self.search, **shape}}
