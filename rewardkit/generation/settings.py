"""The settings of whatever samples responses."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import parse_qsl, urlsplit

from pydantic import BeforeValidator, Field, field_validator, model_validator

from rewardkit.core.settings import Repeatable, Settings
from rewardkit.core.storage.documents import parse_yaml
from rewardkit.engine.templates.settings import TemplateSettings

RETRIES = 4
AZURE_VERSION = "api-version"
_RESERVED_FIELDS = ("model", "messages", "n", "stream", "temperature", "seed")


def checked_url(url: str) -> str:
    """A server's address, with no trailing slash."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("write it as http://host:port")
    return url.rstrip("/")


def refuse_secrets(url: str) -> None:
    """Refuse an address that may hold a password or a key.

    Call it from a model validator, as the message of a field validator would quote the address.
    """
    parts = urlsplit(url)
    query = dict(parse_qsl(parts.query, keep_blank_values=True))
    if "@" in parts.netloc or parts.fragment or query.keys() - {AZURE_VERSION}:
        raise ValueError(
            f"a server's address is saved, so it cannot hold a password, or any query but `{AZURE_VERSION}`. "
            "Put a key in an environment variable, and name that with `api_key_env`."
        )


#: A list, or one text. Nothing in a text has a special meaning.
_Texts = Annotated[
    list[str], BeforeValidator(lambda texts: [texts] if isinstance(texts, str) else texts or []), Repeatable
]


class DecodingSettings(Settings):
    """Which tokens may be sampled, and where a response ends. Each command has its own `temperature`."""

    top_p: float = Field(
        1.0, gt=0, le=1, description="Sample only from the likeliest tokens whose probabilities add up to this."
    )
    top_k: int | None = Field(None, ge=0, description="Sample only from this many likeliest tokens. 0 is no limit.")
    stop: _Texts = Field(
        [], description="A response is finished once it has this text, which is taken literally. Repeat it for several."
    )
    include_stop: bool = Field(False, description="Keep the --stop string at the end of a response's text.")

    @property
    def masks_vocabulary(self) -> bool:
        return bool(self.top_k) or self.top_p < 1

    @property
    def stops_at_text(self) -> bool:
        return bool(self.stop)

    @property
    def needs_sampler_masks(self) -> bool:
        """Whether only the sampler can say which tokens it kept, as the trainer's weights have moved on."""
        return False

    @field_validator("stop")
    @classmethod
    def _are_not_empty(cls, strings: list[str]) -> list[str]:
        if "" in strings:
            raise ValueError("an empty text would stop every response. For a line break, write $'\\n' in a shell")
        return strings

    @model_validator(mode="after")
    def _each_decoding_setting_is_used(self) -> Self:
        if not self.stop:
            self.refuse_unused(["include_stop"], "without `stop`")
        return self


DECODING_SETTINGS = tuple(DecodingSettings.model_fields)


class GeneratorSettings(Settings):
    generator: Literal["local", "vllm", "vllm-server"] = Field(
        "local", description="What samples responses: the model itself, vLLM inside each process, or a vLLM server."
    )
    base_url: str | None = Field(
        None, description="The address of the server that samples responses. Separate several vLLM servers with commas."
    )
    api_key_env: str | None = Field(
        None,
        description="The environment variable that holds the server's key. "
        "Without it no key is sent, except OPENAI_API_KEY to OpenAI or to OPENAI_BASE_URL.",
    )
    request_timeout: float = Field(600.0, gt=0, description="Seconds to wait for the server to answer one request.")
    concurrency: int = Field(64, ge=1, description="Requests that each process has in flight to a server.")
    vllm_tensor_parallel: int = Field(
        1, ge=1, description="Devices that share one vLLM engine (its tensor_parallel_size)."
    )
    vllm_memory_share: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="The fraction of each device's memory that vLLM takes (its gpu_memory_utilization). "
        "By default, what the model and its rollouts need in training, and otherwise most of what is free.",
    )

    @field_validator("base_url", mode="before")
    @classmethod
    def _are_addresses(cls, urls: Any) -> Any:
        urls = urls.split(",") if isinstance(urls, str) else urls
        is_list = isinstance(urls, list | tuple) and urls
        return ",".join(dict.fromkeys(checked_url(str(url).strip()) for url in urls)) if is_list else urls

    @property
    def base_urls(self) -> list[str]:
        return self.base_url.split(",") if self.base_url else []

    @model_validator(mode="after")
    def _each_generator_setting_is_used(self) -> Self:
        if self.generator in ("local", "vllm"):
            server_settings = ["base_url", "api_key_env", "request_timeout", "concurrency"]
            self.refuse_unused(server_settings, f"when `generator` is {self.generator}")
        elif self.base_url is None:
            raise ValueError(f"`generator` is {self.generator}, so `base_url` is needed.")
        elif len(self.base_urls) > 1 and self.generator != "vllm-server":
            raise ValueError("only vLLM servers can share the sampling. Give one `base_url`, or choose vllm-server.")
        for url in self.base_urls:
            refuse_secrets(url)
        if self.generator != "vllm":
            self.refuse_unused(["vllm_tensor_parallel", "vllm_memory_share"], "unless `generator` is vllm")
        return self


class ChatSettings(TemplateSettings, GeneratorSettings):
    """Generator settings where `generator` may also be `openai`: any server of chat completions."""

    retries: int = Field(
        RETRIES, ge=0, description="Retries of a request after a time-out, rate limit or server error."
    )
    extra_body: dict[str, Any] | None = Field(
        None, description="JSON of fields to add to each request to an OpenAI-compatible server. null takes one out."
    )

    @field_validator("extra_body", mode="before")
    @classmethod
    def _from_a_flag(cls, value: Any) -> Any:
        return parse_yaml(value, "`extra_body`") if isinstance(value, str) else value

    @model_validator(mode="after")
    def _each_chat_setting_is_used(self) -> Self:
        if self.generator != "openai":
            self.refuse_unused(["retries", "extra_body"], f"when `generator` is {self.generator}")
        else:
            self.refuse_unused(["chat_template_file"], "on a server that applies its own chat template")
        if reserved := [name for name in _RESERVED_FIELDS if (self.extra_body or {}).get(name) is not None]:
            raise ValueError(f"`extra_body` cannot set `{reserved[0]}`. Remove it.")
        return self


#: These say where and how fast responses are sampled, so they may differ when a run is resumed.
FREE_ON_RESUME = set(GeneratorSettings.model_fields) - {"generator"}
