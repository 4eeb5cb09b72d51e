"""The spec of a trained mixture."""

from typing import Self

from pydantic import Field, model_validator

from rewardkit.core.loading.specs import Builder, Origin
from rewardkit.reward_models.spec import ModelSpec


class MixtureSpec(ModelSpec):
    """`weights`, or `label` for one head alone, take the router's place."""

    context: str | None = Field(None, min_length=1, description="For every sample, in place of its own.")
    user: str | int | None = Field(None, description="For every sample, in place of its own.")

    @property
    def is_routed(self) -> bool:
        return self.weights is None and self.label is None

    @model_validator(mode="after")
    def _the_router_is_used(self) -> Self:
        self.refuse_unused(["revision"], "on a folder")
        if not self.is_routed:
            self.refuse_unused(["context", "user"], "beside `weights` or `label`, which replace the router")
        return self

    def builder(self, origin: Origin) -> Builder:
        from rewardkit.reward_models.mixture.reward import plan_mixture

        return plan_mixture(self.open(origin), self)
