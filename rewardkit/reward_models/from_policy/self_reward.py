"""A policy's own judgement of a response, read from one token after its end (LaSeR, arXiv 2510.14943)."""

from typing import Any

from pydantic import Field

from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import Builder, Origin
from rewardkit.core.types import Score
from rewardkit.engine.models.loading.language_model import renderer_for
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.settings import LONGEST_FOR_REWARDS
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.reward_models.base import ModelReward
from rewardkit.reward_models.from_policy.frozen_policy import FrozenPolicySpec


class SelfRewardSpec(FrozenPolicySpec):
    """scale * (log p(token | prompt, response, stop token) - offset). The defaults are in the model's manifest."""

    path: Any = Field(description="The policy's folder or hub id.")
    token: str | None = Field(None, description="The token whose log-prob after the response gives the reward.")
    offset: float | None = Field(None, description="The constant that is subtracted from the token's log-prob.")
    scale: float = Field(0.1, gt=0, description="The factor on the log-prob, after `offset` is subtracted.")
    temperature: float = Field(
        1.0, gt=0, description="The softmax temperature at which the token's log-prob is computed."
    )

    def builder(self, origin: Origin) -> Builder:
        source = self.source(self.path, origin, self.tokenizer)
        trained = source.manifest.get("self_reward") or {}
        stored = {name: trained[name] for name in ("token", "offset", "scale", "temperature") if name in trained}
        spec = self.parse(stored | {name: getattr(self, name) for name in self.model_fields_set}, "a self-reward")
        if spec.offset is None or spec.token not in source.tokenizer.get_vocab():
            raise InputError(f"the self-reward of {source.name} needs an `offset`, and a `token` of its vocabulary.")
        max_length = source.max_length(self.max_length or source.manifest.get("max_length"), LONGEST_FOR_REWARDS)
        renderer = renderer_for(source, max_length, source.uses_chat_template(self))
        return lambda: SelfReward(source, self.open(source, max_length), renderer, spec)


class SelfReward(ModelReward):
    def __init__(self, source: ModelSource, network: Policy, renderer: PolicyRenderer, spec: SelfRewardSpec) -> None:
        super().__init__(source, network, renderer)
        self.spec = spec
        self.token_id = source.tokenizer.convert_tokens_to_ids(spec.token)

    def describe(self) -> dict[str, Any]:
        return super().describe() | self.spec.model_dump(include={"token", "offset", "scale", "temperature"})

    def _scores(self, examples: list[Example]) -> list[Score]:
        spec = self.spec
        questions = [Example(example.prompt + example.responses[-1], [[self.token_id]]) for example in examples]
        logprobs = self.network.infer(lambda batch: self.network(batch, spec.temperature).tolist(), questions)
        return [Score(spec.scale * (logprob - spec.offset)) for logprob in logprobs]
