"""A reward model that vLLM hosts. Texts are rendered and tokenised here, so it reads the ids of a local run."""

from typing import Any, Self

from pydantic import Field, model_validator

from rewardkit.core import event_loop
from rewardkit.core.errors import GenerationError, InputError, ScoringError, Unavailable
from rewardkit.core.loading.specs import Builder, Origin
from rewardkit.core.types import Score
from rewardkit.engine.templates.settings import TemplateSettings
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.rendering import EncoderInput
from rewardkit.generation.hosted.endpoint import Refused
from rewardkit.generation.hosted.remote import BAD_REQUEST_STATUSES
from rewardkit.preference.disk_dataset import chunks
from rewardkit.reward_models.base import RenderedReward
from rewardkit.reward_models.classifier import ClassifierBuilder, score_of
from rewardkit.reward_models.spec import ModelSpec
from rewardkit.serving.servers import RemoteSpec, Servers

TEXTS_PER_REQUEST = 64


class VllmSpec(RemoteSpec, TemplateSettings):
    """The servers, and those options of a `ModelSpec` that say how a text is rendered and the outputs are read."""

    path: Any = Field(None, description="The model's config and tokenizer. By default, what the server loaded.")
    model: str | None = Field(None, description="The model's name on the server. By default, its only model.")
    tokenizer: Any = Field(None, description="A tokenizer to use in place of the model's own.")
    revision: str | None = Field(
        None, description="The branch, tag or commit of the model's config and tokenizer on the hub."
    )
    trust_remote_code: bool = Field(False, description="Whether to run Python code that comes with the model.")
    max_length: int | None = Field(
        None, description="The most tokens that the model reads of a prompt and its response."
    )
    label: str | int | None = Field(
        None, description="The name or index of the output to use, if the model has several."
    )
    weights: dict[str | int, float] | None = Field(
        None, description="A weight for each output, by name or index, for a weighted sum of them."
    )
    input: EncoderInput | None = Field(
        None,
        description="What an encoder reads: prompt and response as two segments, as one text, or the response alone.",
    )
    chat_template: bool | None = Field(None, description="Whether to format the text with the chat template.")
    normalize_reward: bool | None = Field(
        None, description="Whether to normalise an OpenRLHF model's score by its stored mean and standard deviation."
    )

    @model_validator(mode="after")
    def _is_a_valid_model_spec(self) -> Self:
        self._model_spec(self.path)
        return self

    def _model_spec(self, path: Any) -> ModelSpec:
        options = {name: getattr(self, name) for name in self.model_fields_set & ModelSpec.model_fields.keys()}
        return ModelSpec.parse(options | {"path": path}, "a reward of type vllm")

    def builder(self, origin: Origin) -> Builder:
        servers = Servers(self)
        card = self._model_card(servers)
        model_spec = self._model_spec(self.path or card.get("root") or card["id"])
        # The server holds the weights, so the model is not one of this run's.
        source = model_spec.open(Origin(origin.files))
        if source.manifest.get("kind", "bradley-terry") not in ("bradley-terry", "regression"):
            raise InputError(
                f"vLLM cannot run a {source.manifest['kind']} model as it was trained. Use rewardkit serve."
            )
        classifier = ClassifierBuilder(source, model_spec)
        if classifier.renderer.marks_response:
            raise InputError(f"{source.name} needs token types, which /classify cannot take. Use rewardkit serve.")
        if classifier.renderer.max_length > (
            server_length := card.get("max_model_len") or classifier.renderer.max_length
        ):
            raise InputError(
                f"the server reads {server_length:,} tokens. Set `max_length` to that, or raise its --max-model-len."
            )
        return lambda: VllmReward(classifier, servers, card["id"])

    def _model_card(self, servers: Servers) -> dict[str, Any]:
        """The model's entry in /v1/models, which must be the same on every server."""
        cards = []
        for endpoint in servers.endpoints:
            try:
                listed = event_loop.run(endpoint.get("/v1/models"))["data"]
                served = [card for card in listed if self.model in (None, card["id"])]
            except (GenerationError, KeyError, TypeError) as error:
                if isinstance(error, Refused) and error.status == 401:
                    raise InputError(str(error)) from None
                raise InputError(
                    f"{endpoint.url} is neither rewardkit serve nor vLLM ({error}). Give its address with no path."
                ) from None
            if len(served) != 1:
                raise InputError(f"{endpoint.url} serves {len(served)} such models. Name one with `model`.")
            cards += served
        if len({(card["id"], card.get("root")) for card in cards}) > 1:
            raise InputError(f"{', '.join(self.url)} serve different models. Give servers of one.")
        return cards[0]


class VllmReward(RenderedReward):
    def __init__(self, classifier: ClassifierBuilder, servers: Servers, model: str) -> None:
        super().__init__(classifier.source, classifier.renderer)
        self.weights = classifier.weights
        self.servers = servers
        self.model = model
        self._require_raw_logits()

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"servers": self.servers.spec.url, "labels": self.weights}

    def _scores(self, examples: list[Example]) -> list[Score]:
        requests = list(chunks(examples, TEXTS_PER_REQUEST))
        return [score for scores in self.servers.each(self._score_batch, requests) for score in scores]

    async def _score_batch(self, examples: list[Example]) -> list[Score]:
        """A batch that the server refuses is sent again one example at a time, so that only the bad ones fail."""
        try:
            return [score_of(self.source, self.weights, logits) for logits in await self._classify(examples, False)]
        except Unavailable as error:
            return [Score(None, str(error))] * len(examples)
        except Refused as error:
            if error.status not in BAD_REQUEST_STATUSES:
                raise ScoringError(str(error)) from None
            if len(examples) == 1:
                return [Score(None, str(error), response_fault=True)]
        return [score for example in examples for score in await self._score_batch([example])]

    async def _classify(self, examples: list[Example], use_activation: bool) -> list[list[float]]:
        ids = [example.prompt + example.responses[0] for example in examples]
        body = {"model": self.model, "input": ids, "add_special_tokens": False, "use_activation": use_activation}
        answer = await self.servers.post("/classify", body)
        try:
            by_index = {item["index"]: item["probs"] for item in answer["data"]}
            return [by_index[index] for index in range(len(ids))]
        except (KeyError, TypeError) as error:
            raise ScoringError(f"vLLM's /classify answered in an unknown form ({error!r}).") from error

    def _require_raw_logits(self) -> None:
        """A server that does not know `use_activation` ignores it, and its probabilities would pass for rewards."""
        probes = [self.renderer.encode("Is this good?", [response], {}) for response in ("Yes.", "No, no, no.", "?")]
        try:
            raw, activated = (
                event_loop.run(self._classify(probes, use_activation)) for use_activation in (False, True)
            )
        except GenerationError as error:
            raise InputError(f"{error} Start vLLM on a sequence classifier, with --runner pooling.") from None
        if len(raw[0]) != self.source.config.num_labels:
            raise InputError(f"the server gives {len(raw[0])} outputs, unlike {self.source.name}. Check `path`.")
        pairs = [
            pair
            for raw_row, activated_row in zip(raw, activated, strict=True)
            for pair in zip(raw_row, activated_row, strict=True)
        ]
        are_probabilities = all(0 <= value <= 1 and abs(value - other) < 0.01 for value, other in pairs)
        if are_probabilities and self.source.config.problem_type != "regression":
            raise InputError("this vLLM ignores use_activation, so it gives probabilities and not rewards. Upgrade it.")
