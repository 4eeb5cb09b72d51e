"""The spec of a judge: which model answers, and how it is reached."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from rewardkit.core.errors import InputError
from rewardkit.core.loading.imports import import_ours
from rewardkit.core.loading.specs import Builder, Origin, Spec
from rewardkit.core.loading.unloaded import left_out
from rewardkit.core.settings import PathText, describe
from rewardkit.core.storage.files import MANIFEST
from rewardkit.core.types import as_messages
from rewardkit.engine.artifacts.model_folder import model_fingerprint, read_manifest
from rewardkit.engine.model_settings import LoadingSettings
from rewardkit.engine.settings import SHORTEST_LIMIT, Precision
from rewardkit.engine.templates.options import KWARGS
from rewardkit.engine.templates.settings import BUNDLED
from rewardkit.generation.generator import Generator, Sampling
from rewardkit.generation.hosted.keys import OPENAI_KEY_VARIABLE, key_for
from rewardkit.generation.settings import ChatSettings
from rewardkit.generation.vllm.sharing import sharing_device
from rewardkit.judges.calls.cache import Cache
from rewardkit.judges.calls.client import JudgeClient
from rewardkit.judges.judge import JUDGES
from rewardkit.judges.settings import JudgeSettings

TOP_LOGPROBS = 20  # the most that OpenAI's and vLLM's servers give
BATCH_SIZES = {"local": 32, "vllm": 1024}
#: Left out of a judge's description, as stored fingerprints have no entry for this value.
_FIRST_VLLM_MEMORY_SHARE = 0.3
_LOCAL_MODEL_SETTINGS = ("tokenizer", "max_length", "precision", "trust_remote_code", "revision", "device")
#: The only settings that a model folder may store for its judge. Others could name a server, a key, a file or code.
_TRAINED_SETTINGS = {"mode", "rubric", "template", "max_new_tokens", "show_reasoning"}
#: A function that opens the generator, and one that gives its model's identity for the cache key.
GeneratorSource = tuple[Callable[[], Generator], Callable[[], Mapping[str, Any]]]


class JudgeModelSpec(LoadingSettings, ChatSettings, Spec):
    """The settings that every kind of judge shares: its model, sampling, cache and budget."""

    model: Any = Field(description="The judge's folder or hub id, or its name on the server.")
    system: str | None = Field(None, pattern=r"\S", description="A system prompt for the judge.")
    samples: int = Field(1, ge=1, description="The number of verdicts to sample for each question.")
    generator: Literal["local", "vllm", "openai"] = Field(
        "local",
        description="Where the judge runs: in this process, in vLLM, or on the OpenAI-compatible server at `base_url`.",
    )  # type: ignore[assignment]
    temperature: float | None = Field(
        None, ge=0, description="The sampling temperature: by default 0 for one sample, and 1 for several."
    )
    max_new_tokens: int = Field(512, ge=1, description="The most tokens that the judge may generate in one call.")
    seed: int = Field(0, ge=0, description="The seed for sampling from the judge.")
    cache: PathText | None = Field(
        None, description="A folder that keeps the judge's responses, so that no call is repeated."
    )
    budget_calls: int | None = Field(None, ge=1, description="The budget of calls to the judge, which needs a `cache`.")
    budget_tokens: int | None = Field(
        None, ge=1, description="The budget of prompt and completion tokens, which needs a `cache`."
    )
    request_timeout: float = Field(120.0, gt=0, description="Seconds to wait for the server to answer one request.")
    tokenizer: Any = Field(None, description="A tokenizer to use in place of the model's own.")
    max_length: int | None = Field(
        None, ge=SHORTEST_LIMIT, description="The context length, in tokens, of a judge that is not on a server."
    )
    precision: Precision = Field("auto", description="The floating-point precision in which the model runs.")
    trust_remote_code: bool = Field(False, description="Whether to run Python code that comes with the model.")

    @classmethod
    def parse(cls, values: Mapping[str, Any], owner: str) -> Self:
        if "api_key" in values:
            raise InputError(
                "a spec is saved with each run, so it cannot hold a key. Name its variable in `api_key_env`."
            )
        return super().parse({"generator": "openai" if values.get("base_url") else "local", **values}, owner)

    @model_validator(mode="after")
    def _each_setting_is_used(self) -> Self:
        if self.base_url:
            self.refuse_unused(_LOCAL_MODEL_SETTINGS, f"when `generator` is {self.generator}")
        if self.temperature == 0 and self.samples > 1:
            raise ValueError("at `temperature` 0 all samples are the same. Raise it, or remove `samples`.")
        if (self.budget_calls or self.budget_tokens) and self.cache is None:
            raise ValueError("a budget needs a `cache` folder, or what it paid for is lost when it runs out.")
        return self

    def located_model(self, origin: Origin) -> Any:
        return origin.locate(os.fspath(self.model)) if isinstance(self.model, str | os.PathLike) else self.model

    def client_builder(self, origin: Origin, alternatives: int = 0) -> Callable[[], JudgeClient]:
        """Check the settings, and return what builds the client. `alternatives` is the number of top log-probs."""
        model = self.located_model(origin)
        open_generator, identity = self._server_source(model) if self.base_url else self._local_source(model, origin)
        cache = None if self.cache is None else Cache(Path(self.cache).absolute())
        sampling = Sampling(self.max_new_tokens, self._temperature(), alternatives)
        is_batched = not self.base_url
        concurrency = BATCH_SIZES[self.generator] if is_batched else self.concurrency
        limits = {"calls": self.budget_calls, "tokens": self.budget_tokens}
        budget = {resource: limit for resource, limit in limits.items() if limit}

        def build() -> JudgeClient:
            generator = None if left_out.get() else open_generator()
            return JudgeClient(
                generator, identity(), concurrency, is_batched, sampling, self.seed, cache, budget, self.system
            )

        return build

    def description(self, **always: Any) -> dict[str, Any]:
        """The settings that differ from their defaults, and those that are always listed, `always` among them."""
        always_listed = always | {"generator": self.generator, "max_new_tokens": self.max_new_tokens, "seed": self.seed}
        # Checkpoints hold a fingerprint of this description, in which the usual variable has no entry.
        omitted = {"api_key_env"} if self.api_key_env == OPENAI_KEY_VARIABLE else set()
        if self.vllm_memory_share == _FIRST_VLLM_MEMORY_SHARE:
            omitted.add("vllm_memory_share")
        changed = self.model_dump(exclude_defaults=True, exclude={*omitted, "device"})
        return describe(changed) | always_listed | {"temperature": self._temperature()}

    def _temperature(self) -> float:
        return float(self.samples > 1) if self.temperature is None else self.temperature

    def _server_source(self, located_model: Any) -> GeneratorSource:
        from rewardkit.generation.hosted.chat import ChatGenerator

        url = self.base_url or ""
        model = str(self.model)
        key_for(url, self.api_key_env)  # a missing key is found before any other model is loaded
        weights = model_fingerprint(Path(located_model)) if os.path.isdir(str(located_model)) else None
        identity = {"url": url, "model": model, "weights": weights, "extra_body": self.extra_body}
        identity |= self.model_dump(include={KWARGS}, exclude_none=True)
        return lambda: ChatGenerator(model, self), lambda: identity

    def _local_source(self, model: Any, origin: Origin) -> GeneratorSource:
        # Found by name, so that nothing in this layer needs torch.
        text_model_class = import_ours("rewardkit.generation.from_text:TextModel")
        settings = self
        if self.chat_template_file not in (None, *BUNDLED):
            settings = self.model_copy(update={"chat_template_file": origin.locate(self.chat_template_file or "")})
        options = {name: getattr(self, name) for name in _LOCAL_MODEL_SETTINGS}
        try:
            lazy_model = text_model_class(settings, model, self.max_new_tokens, **options)
        except InputError as error:
            raise InputError(f"{error} For a judge on a server, give `base_url`.") from error
        origin.models.append(lazy_model.source)
        if self.system and not _shows_system_prompt(lazy_model.renderer):
            raise InputError(
                f"the chat template of {describe(model)} refuses a system turn, or leaves it out. Remove `system`, and "
                "put its text in `rubric`; or give a `chat_template_file` that has a system role."
            )

        def open_generator() -> Generator:
            with sharing_device(len(origin.models) > 1):
                return lazy_model.open()

        return open_generator, lazy_model.identity


def _shows_system_prompt(renderer: Any) -> bool:
    def tokens(system: str) -> list[int]:
        return renderer.render(as_messages(system, "system") + as_messages("A question?", "user"), [], {}).prompt

    try:
        return tokens("Be strict.") != tokens("Be kind to every one.")
    except InputError:
        return False


class JudgeSpec(JudgeSettings, JudgeModelSpec):
    """A language model that is prompted to rate or compare responses."""

    @model_validator(mode="after")
    def _the_generator_can_do_it(self) -> Self:
        if self.structured and not self.base_url:
            raise ValueError("`structured` needs a server that enforces a schema. Give `base_url`.")
        if self.reflections and self.base_url:
            raise ValueError(
                "`reflections` continues the judge's own tokens, which a server of chat completions cannot do. "
                "Remove `base_url` and load the model here, with `generator` local or vllm."
            )
        return self

    def builder(self, origin: Origin) -> Builder:
        model = self.located_model(origin)
        manifest = read_manifest(Path(model)) if isinstance(model, str) else {}
        spec = self._as_trained(model, manifest["judge"]) if manifest.get("judge") else self
        description = spec.description(mode=spec.mode)
        if manifest.get("judge") and "template_date" not in manifest and "show_reasoning" not in spec.model_fields_set:
            spec = spec.model_copy(update={"show_reasoning": True})  # as rewardkit 0.1.0 trained it
        build_client = spec.client_builder(origin, TOP_LOGPROBS * spec.weighted)
        return lambda: JUDGES[spec.mode](spec, build_client(), description)

    def _as_trained(self, model: str, trained: Any) -> Self:
        """This spec, with the prompt that `judge train` stored in the model's folder as its defaults."""
        if not isinstance(trained, dict) or trained.keys() - _TRAINED_SETTINGS or "mode" not in trained:
            raise InputError(
                f"in {Path(model, MANIFEST)}, `judge` must give a `mode`, and can hold only "
                f"{', '.join(sorted(_TRAINED_SETTINGS))}. "
                "Remove the rest, and put what you trust of it in a spec of your own."
            )
        overrides = {name: getattr(self, name) for name in self.model_fields_set}
        if overrides.get("mode", trained["mode"]) != trained["mode"]:
            raise InputError(f"{model} was trained as a {trained['mode']} judge. Remove `mode`.")
        return self.parse(trained | overrides, "a reward of type judge")
