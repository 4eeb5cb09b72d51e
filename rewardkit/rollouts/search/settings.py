"""The settings of a search over steps."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rewardkit.core.settings import Settings
from rewardkit.core.steps import BLANK_LINE, checked_separator


class SearchSettings(Settings):
    search: Literal["beam", "mcts"] | bool = Field(
        False, description="Sample a step at a time, guided by the reward. Alone, the flag means beam search."
    )
    beam_width: int | None = Field(
        None,
        ge=1,
        description="With --search beam, how many different partial responses are kept. By default --group-size.",
    )
    branches: int = Field(
        4, ge=2, description="With --search, the next steps that are sampled for each partial response."
    )
    separator: str = Field(BLANK_LINE, description="With --search, the regular expression between steps.")
    step_tokens: int | None = Field(None, ge=1, description="With --search, a step also ends after this many tokens.")
    max_depth: int | None = Field(
        None, ge=1, description="With --search, the most steps in a response. The last of them runs to its end."
    )
    token_budget: int | None = Field(
        None, ge=1, description="With --search, the most tokens to sample for one prompt, discarded ones included."
    )
    simulations: int = Field(32, ge=1, description="With --search mcts, the most nodes to expand for one prompt.")
    exploration: float = Field(1.25, ge=0, description="With --search mcts, the weight c of exploration in PUCT.")
    rollouts: int = Field(
        0, ge=0, description="With --search, value each new step by this many completions to the end of the response."
    )
    verifier: Any = Field(
        None, description="With --search, a reward for whole responses, such as math. --reward then only guides."
    )
    select: Any = Field("puct", description="With --search mcts, a child's priority: puct, or file.py:name.")
    evaluate: Any = Field("score", description="With --search, the estimate of a new node: score, or file.py:name.")
    backup: Any = Field("mean", description="With --search, a node's value from those below it: mean, or file.py:name.")
    prefix_cache_tokens: int | None = Field(
        None,
        ge=0,
        description="With --search, the most tokens whose keys and values the local generator keeps between steps. "
        "0 keeps none. By default half as many as one batch of sampling may hold.",
    )

    @field_validator("search")
    @classmethod
    def _true_is_beam(cls, search: str | bool) -> str | bool:
        return "beam" if search is True else search

    @model_validator(mode="after")
    def _each_search_setting_is_used(self) -> Self:
        if not self.search:
            self.refuse_unused(SEARCH_OPTIONS, "without `search`")
        elif self.search == "beam":
            self.refuse_unused(["simulations", "exploration", "select"], "unless `search` is mcts")
        else:
            self.refuse_unused(["beam_width"], "unless `search` is beam")
        checked_separator(self.separator)
        return self


SEARCH_OPTIONS = tuple(name for name in SearchSettings.model_fields if name != "search")
