"""What has moved between vLLM's releases, under one name each."""

from types import SimpleNamespace

import fastapi
import vllm
from vllm.distributed.weight_transfer import nccl_engine
from vllm.model_executor.model_loader import reload

from rewardkit.generation.vllm.releases import release_of

RELEASE = release_of(vllm.__version__)
HAS_NCCL_SENDER = hasattr(nccl_engine, "NCCLTrainerInitInfo")

if RELEASE >= (0, 29):
    from vllm.entrypoints.launchers.api_server.routers import register_api_routers
    from vllm.entrypoints.serve.engine.protocol import ModelCard, ModelList, UsageInfo
else:
    from vllm.entrypoints.openai.api_server import build_app, make_arg_parser
    from vllm.entrypoints.openai.engine.protocol import ModelCard, ModelList, UsageInfo
    from vllm.utils.argparse_utils import FlexibleArgumentParser

# The class that names the arguments of `reload_weights`. Earlier workers only pass them on.
if RELEASE >= (0, 34):
    from vllm.v1.worker.gpu_worker import Worker as Reloader
else:
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner as Reloader

__all__ = ["ModelCard", "ModelList", "Reloader", "UsageInfo"]


def server_app():
    """With all the routes of `vllm serve`, and no engine behind them."""
    if RELEASE < (0, 29):
        return build_app(make_arg_parser(FlexibleArgumentParser()).parse_args([]), ("generate",))
    app = fastapi.FastAPI()
    app.state.args = SimpleNamespace()
    register_api_routers(app.state.args, app, ("generate",))
    return app


def reload_weights(config, model, weights):
    """What a worker does with the weights that it is sent."""
    if RELEASE >= (0, 32):
        from vllm.model_executor.model_loader.reload import inplace

        inplace.reload_weights(config, model, weights, None, True)
    else:
        reload.initialize_layerwise_reload(model)
        model.load_weights(weights)
        reload.finalize_layerwise_reload(model, config.model_config)
