"""The spec of a trained mixture."""

from typing import Self

from pydantic import Field, model_validator

from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import Builder, Origin
from rewardkit.core.reward import Reward
from rewardkit.core.settings import suggestion
from rewardkit.engine.distributed.context import device_of, resolve_precision
from rewardkit.reward_models.classifier import output_weights, place_for_scoring, renderer_as_trained
from rewardkit.reward_models.mixture.backbone import Backbone
from rewardkit.reward_models.mixture.heads import Heads, stored_tensors
from rewardkit.reward_models.mixture.items import Layout
from rewardkit.reward_models.mixture.reward import MixtureReward
from rewardkit.reward_models.spec import ModelSpec


class MixtureSpec(ModelSpec):
    """`weights`, or `label` for one head alone, take the router's place."""

    context: str | None = Field(None, min_length=1, description="A context that replaces every sample's own.")
    user: str | int | None = Field(None, description="A user id that replaces every sample's own.")

    @model_validator(mode="after")
    def _the_router_is_used(self) -> Self:
        if self.names_outputs:
            self.refuse_unused(["context", "user"], "beside `weights` or `label`, which replace the router")
        return self

    def builder(self, origin: Origin) -> Builder:
        source = self.open(origin)
        tensors = stored_tensors(source)
        layout = Layout.stored(source.manifest)
        fixed_weights = None
        if self.names_outputs:
            weights = output_weights(source, dict(enumerate(layout.heads)), self)
            fixed_weights = [weights.get(n, 0.0) for n in range(len(layout.heads))]
        if self.user is not None and str(self.user) not in layout.users:
            cure = suggestion(str(self.user), layout.users) or " Add them with train-rm --stage 2 --user-column NAME."
            raise InputError(f"{source.name} does not know the user {self.user!r}.{cure}")
        if self.context and not layout.context_column:
            raise InputError(
                f"{source.name} was never trained to read a context. Teach it with train-rm --stage 2 --context-column."
            )
        renderer = renderer_as_trained(source, self)

        def build() -> Reward:
            backbone = Backbone(
                source, resolve_precision(self.precision, device_of(source.device)), renderer.marks_response
            )
            place_for_scoring(backbone, source, renderer.max_length, self.micro_batch_tokens)
            return MixtureReward(source, renderer, backbone, Heads(tensors), fixed_weights, self.context, self.user)

        return build
