"""Which key a server is sent, if any."""

import os
from dataclasses import dataclass, field
from urllib.parse import parse_qs, urlsplit

from rewardkit.core.errors import InputError
from rewardkit.generation.settings import AZURE_VERSION

OPENAI_KEY_VARIABLE = "OPENAI_API_KEY"


@dataclass(frozen=True)
class Key:
    """An API key, and the environment variable that it is read from."""

    variable: str | None = None
    value: str = field(default="", repr=False)

    def headers(self, url: str) -> dict[str, str]:
        if not self.value:
            return {}
        # Azure reads a key from its own header, and an Entra token from the usual one.
        return {"Authorization": f"Bearer {self.value}"} | ({"api-key": self.value} if is_azure(url) else {})

    def advice(self) -> str:
        """What to do about a 401."""
        if self.value:
            return f"The key in {self.variable} was sent. Check it, or name another variable with `api_key_env`."
        if self.variable:
            return f"No key was sent. Set {self.variable}, or name another variable with `api_key_env`."
        return (
            "No key was sent. Name the environment variable that holds this server's key with `api_key_env`: "
            f"{OPENAI_KEY_VARIABLE} goes only to OpenAI and to OPENAI_BASE_URL."
        )


def key_for(url: str, api_key_env: str | None, default_variable: str | None = None) -> Key:
    """The key to send to `url`, which may be empty.

    It is read from `api_key_env`, or else from `default_variable`, which is meant for any server of one kind, or else
    from OPENAI_API_KEY if the server may have that.
    """
    variable = api_key_env or default_variable or (OPENAI_KEY_VARIABLE if gets_openai_credentials(url) else None)
    value = os.environ.get(variable, "").strip() if variable else ""
    if api_key_env and not value:
        # The setting is not shown, as it may be the key itself.
        raise InputError("`api_key_env` must name an environment variable that is set to the server's key.")
    if not value.isascii() or not value.isprintable():
        raise InputError(f"{variable} holds characters that no key has. Set it again.")
    return Key(variable, value)


def gets_openai_credentials(url: str) -> bool:
    return is_openai(url) or _location(url) == _location(os.environ.get("OPENAI_BASE_URL", "").strip())


def is_openai(url: str) -> bool:
    """Whether this is OpenAI's main address, or a regional one such as eu.api.openai.com."""
    scheme, host, _ = _location(url)
    return scheme == "https" and f".{host}".endswith(".api.openai.com")


def is_azure(url: str) -> bool:
    parts = urlsplit(url)
    return AZURE_VERSION in parse_qs(parts.query) or (parts.hostname or "").endswith(".openai.azure.com")


def _location(url: str) -> tuple[str, str, str]:
    """(scheme, host, path). The path counts, as one gateway may lead to several providers."""
    parts = urlsplit(url)
    host = parts.netloc.lower().removesuffix(":443" if parts.scheme == "https" else ":80")
    return parts.scheme, host, parts.path.rstrip("/").removesuffix("/v1")
