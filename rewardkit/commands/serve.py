"""`rewardkit serve`."""

from typing import Any

from rewardkit.core.loading.extras import require
from rewardkit.core.loading.specs import reward_builder
from rewardkit.serving.listening import answer_until_stopped, bound_socket, server_token
from rewardkit.serving.settings import ServeSettings


def serve(reward: Any, **settings: Any) -> None:
    """Serve `reward` over HTTP, until SIGTERM or Ctrl-C. `load("http://host:port")` is its client."""
    config = ServeSettings.parse({"reward": reward, **settings}, "serve")
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        require(module, "serve", "rewardkit serve")
    token = server_token()
    with bound_socket(config, token) as listener:
        from rewardkit.serving.app import Service

        service = Service(reward_builder(config.reward), config, token)
        answer_until_stopped(service.app(), listener, service.reward.name)
