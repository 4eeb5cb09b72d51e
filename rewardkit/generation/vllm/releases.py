"""Which releases of vLLM are supported, and for which models."""

import os
import re
from importlib import metadata

from rewardkit.core.errors import InputError
from rewardkit.core.loading.extras import require

#: The releases that tests/vllm_contract passes on. pyproject.toml pins the same range.
OLDEST_RELEASE = (0, 26)
NEWEST_RELEASE = (0, 36)
#: Earlier releases import classes that transformers has since removed.
FIRST_TO_OPEN = {"mistral3": (0, 31)}
#: Earlier releases silently keep some of the old weights.
FIRST_TO_RELOAD = {"gpt_oss": (0, 36)}


def release_of(version: str) -> tuple[int, ...]:
    """(major, minor), as (0, 27) for "0.27.1"."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def installed_version() -> str:
    return metadata.version("vllm")


def check_version(version: str, subject: str) -> None:
    """Refuse an untested release, as vLLM's interface for new weights changes with each minor version."""
    if not OLDEST_RELEASE <= release_of(version) <= NEWEST_RELEASE:
        supported = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST_RELEASE, NEWEST_RELEASE))
        raise InputError(f"{subject} is vLLM {version}, and only {supported} are supported. Install one of those.")


def check_installed(purpose: str) -> None:
    require("vllm", "vllm", purpose)
    check_version(installed_version(), "the installed package")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")


def check_opens(model_type: str, version: str) -> None:
    major, minor = FIRST_TO_OPEN.get(model_type, OLDEST_RELEASE)
    if release_of(version) < (major, minor):
        raise InputError(f"vLLM {version} cannot open a {model_type} model. Install {major}.{minor} or later.")


def check_reloads(model_type: str, version: str) -> None:
    major, minor = FIRST_TO_RELOAD.get(model_type, OLDEST_RELEASE)
    if release_of(version) < (major, minor):
        raise InputError(
            f"vLLM {version} cannot take new weights for a {model_type} model. Install {major}.{minor} or later, "
            "or train with --lora-rank."
        )
