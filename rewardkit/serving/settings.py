"""The settings of `serve`."""

from typing import Any

from pydantic import Field

from rewardkit.core.settings import Settings

TOKEN_VARIABLE = "REWARDKIT_TOKEN"


class ServeSettings(Settings):
    reward: Any = Field(description="The reward to serve: any spec.")
    host: str = Field("127.0.0.1", description=f"The address to listen on. Any but loopback needs {TOKEN_VARIABLE}.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on. 0 takes a free one.")
    allow_no_token: bool = Field(
        False, description="Listen on an address other than loopback with no token, so that anyone can call."
    )
    batch_size: int = Field(256, ge=1, description="Requests are gathered into batches of up to this many responses.")
    max_rows: int = Field(1024, ge=1, description="The most responses in one request. More get status 413.")
    max_body_mb: float = Field(16, gt=0, description="The most megabytes in one request. More get status 413.")
    max_queue: int = Field(4096, ge=1, description="The most responses waiting or being scored. More get status 429.")
    policy: Any = Field(
        None, description="For /get_reward, the model whose chat template queries are in. By default the reward's."
    )
    unscored: float | None = Field(
        None, description="For /get_reward, what a response earns if it cannot be scored. By default the request fails."
    )
