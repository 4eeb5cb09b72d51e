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
from rewardkit.engine.artifacts.run_folder import model_fingerprint, read_manifest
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

ALTERNATIVES = 20  # the most that OpenAI's and vLLM's servers give
BATCHES = {"local": 32, "vllm": 1024}
#: The default of rewardkit 0.1.0, so the fingerprints that it stored have no entry for this value.
_FIRST_VLLM_MEMORY_SHARE = 0.3
_OF_A_MODEL = ("tokenizer", "max_length", "precision", "trust_remote_code")
#: All that a model folder may say of its judge. Other settings could name a server, a key, a file or code.
_TAUGHT = {"mode", "rubric", "template", "max_new_tokens", "show_reasoning"}
#: What opens a generator, and what gives the identity of its model.
Start = tuple[Callable[[], Generator], Callable[[], Mapping[str, Any]]]


class AskingSpec(ChatSettings, Spec):
    """What every kind of judge has, whatever it is asked."""

    model: Any
    samples: int = Field(1, ge=1)
    generator: Literal["local", "vllm", "openai"] = "local"  # type: ignore[assignment]
    temperature: float | None = Field(None, ge=0)
    max_new_tokens: int = Field(512, ge=1)
    seed: int = Field(0, ge=0)
    cache: PathText | None = None
    budget_calls: int | None = Field(None, ge=1)
    budget_tokens: int | None = Field(None, ge=1)
    request_timeout: float = Field(120.0, gt=0)
    tokenizer: Any = None
    max_length: int | None = Field(None, ge=SHORTEST_LIMIT)
    precision: Precision = "auto"
    trust_remote_code: bool = False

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
            self.refuse_unused(_OF_A_MODEL, f"when `generator` is {self.generator}")
        if self.temperature == 0 and self.samples > 1:
            raise ValueError("at `temperature` 0 all samples are the same. Raise it, or remove `samples`.")
        if (self.budget_calls or self.budget_tokens) and self.cache is None:
            raise ValueError("a budget needs a `cache` folder, or what it paid for is lost when it runs out.")
        return self

    def located(self, origin: Origin) -> Any:
        return origin.locate(os.fspath(self.model)) if isinstance(self.model, str | os.PathLike) else self.model

    def plan_client(self, origin: Origin, alternatives: int = 0) -> Callable[[], JudgeClient]:
        model = self.located(origin)
        start, identity = self._for_a_server(model) if self.base_url else self._for_a_model(model, origin)
        cache = None if self.cache is None else Cache(Path(self.cache).absolute())
        sampling = Sampling(self.max_new_tokens, self._temperature(), alternatives)
        is_batched = not self.base_url
        at_once = BATCHES[self.generator] if is_batched else self.concurrency
        limits = {"calls": self.budget_calls, "tokens": self.budget_tokens}
        budget = {unit: limit for unit, limit in limits.items() if limit}

        def build() -> JudgeClient:
            generator = None if left_out.get() else start()
            return JudgeClient(generator, identity(), at_once, is_batched, sampling, self.seed, cache, budget)

        return build

    def shown(self, **always: Any) -> dict[str, Any]:
        """The settings that are not at their defaults, and some that always matter."""
        stated = always | {"generator": self.generator, "max_new_tokens": self.max_new_tokens, "seed": self.seed}
        # Checkpoints hold a fingerprint of this description, in which the usual variable has no entry.
        unsaid = {"api_key_env"} if self.api_key_env == OPENAI_KEY_VARIABLE else set()
        if self.vllm_memory_share == _FIRST_VLLM_MEMORY_SHARE:
            unsaid.add("vllm_memory_share")
        changed = self.model_dump(exclude_defaults=True, exclude=unsaid)
        return describe(changed) | stated | {"temperature": self._temperature()}

    def _temperature(self) -> float:
        return float(self.samples > 1) if self.temperature is None else self.temperature

    def _for_a_server(self, located: Any) -> Start:
        from rewardkit.generation.hosted.chat import ChatGenerator

        url = self.base_url or ""
        model = str(self.model)
        key_for(url, self.api_key_env)  # a missing key is found before any other model is loaded
        weights = model_fingerprint(Path(located)) if os.path.isdir(str(located)) else None
        identity = {"url": url, "model": model, "weights": weights, "extra_body": self.extra_body}
        identity |= self.model_dump(include={KWARGS}, exclude_none=True)
        return lambda: ChatGenerator(model, self), lambda: identity

    def _for_a_model(self, model: Any, origin: Origin) -> Start:
        # Found by name, so that nothing in this layer needs torch.
        text_model = import_ours("rewardkit.generation.from_text:TextModel")
        settings = self
        if self.chat_template_file not in (None, *BUNDLED):
            settings = self.model_copy(update={"chat_template_file": origin.locate(self.chat_template_file or "")})
        try:
            planned = text_model(settings, model, self.max_new_tokens, **{it: getattr(self, it) for it in _OF_A_MODEL})
        except InputError as error:
            raise InputError(f"{error} For a judge on a server, give `base_url`.") from error
        origin.models.append(planned.source)

        def start() -> Generator:
            with sharing_device(len(origin.models) > 1):
                return planned.open()

        return start, planned.identity


class JudgeSpec(JudgeSettings, AskingSpec):
    @model_validator(mode="after")
    def _a_schema_can_be_enforced(self) -> Self:
        if self.structured and not self.base_url:
            raise ValueError("`structured` needs a server that enforces a schema. Give `base_url`.")
        return self

    def builder(self, origin: Origin) -> Builder:
        model = self.located(origin)
        manifest = read_manifest(Path(model)) if isinstance(model, str) else {}
        spec = self._as_trained(model, manifest["judge"]) if manifest.get("judge") else self
        described = spec.shown(mode=spec.mode)
        if manifest.get("judge") and "template_date" not in manifest and "show_reasoning" not in spec.model_fields_set:
            spec = spec.model_copy(update={"show_reasoning": True})  # as rewardkit 0.1.0 taught it
        client = spec.plan_client(origin, ALTERNATIVES * spec.weighted)
        return lambda: JUDGES[spec.mode](spec, client(), described)

    def _as_trained(self, model: str, taught: Any) -> Self:
        """A judge that was trained here is asked as it was taught."""
        if not isinstance(taught, dict) or taught.keys() - _TAUGHT or "mode" not in taught:
            raise InputError(
                f"in {Path(model, MANIFEST)}, `judge` must give a `mode`, and can hold only "
                f"{', '.join(sorted(_TAUGHT))}. Remove the rest, and put what you trust of it in a spec of your own."
            )
        given = {name: getattr(self, name) for name in self.model_fields_set}
        if given.get("mode", taught["mode"]) != taught["mode"]:
            raise InputError(f"{model} was trained as a {taught['mode']} judge. Remove `mode`.")
        return self.parse(taught | given, "a reward of type judge")
