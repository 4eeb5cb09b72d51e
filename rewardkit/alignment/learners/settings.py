"""The settings of a reward model that goes on learning. This file must stay free of torch."""

from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from rewardkit.rollouts.settings import RolloutSettings


class LabelerSettings(RolloutSettings):
    #: The `Learner` classes that an algorithm trains beside the policy, by name.
    learner_classes: ClassVar[dict[str, Any]] = {}
    #: Whether one of those is the reward model, and so takes `reward_learning_rate`.
    trains_reward_model: ClassVar[bool] = False

    labeler: Any = Field(
        None,
        description="Keep training the reward model, on this verifier's or judge's labels for pairs of responses.",
    )
    label_budget: int | None = Field(
        None,
        ge=1,
        description="The most pairs that --labeler labels in the run. By default one for each prompt sampled.",
    )
    label_replays: int = Field(8, ge=1, description="How often the reward model trains on each label, on average.")
    reward_learning_rate: float | None = Field(
        None, gt=0, description="The reward model's learning rate, which is constant. By default that of train-rm."
    )

    @model_validator(mode="after")
    def _the_labeler_is_used(self) -> Self:
        if self.labeler is None:
            unused = ["label_budget", "label_replays"] + ["reward_learning_rate"] * (not self.trains_reward_model)
            self.refuse_unused(unused, "without `labeler`")
        elif self.trains_reward_model or self.reward_rules is None:
            raise ValueError("this algorithm trains on no reward model of yours, so it takes no `labeler`.")
        elif self.group_size < 2:
            raise ValueError("`labeler` compares two responses to a prompt, so `group_size` must be at least 2.")
        return self

    def learners(self) -> dict[str, Any]:
        labelled = {"reward_model": "rewardkit.alignment.learners.labelling:LabelledRewardModel"}
        return self.learner_classes | ({} if self.labeler is None else labelled)
