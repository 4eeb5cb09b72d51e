"""Stand-ins for vLLM's engine and server. They hold a real model, and go wrong as the real ones would."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import peft
import torch
import transformers
from safetensors.torch import load_file


class Engine:
    """Like a prefix cache, a prompt that it has seen keeps its old weights until the cache is reset."""

    def __init__(self, path):
        self.path = path
        self.lock = threading.Lock()
        self.model = self.fresh()
        self.adapters = {}
        self.cache = {}
        self.sampled = []

    def fresh(self):
        return transformers.AutoModelForCausalLM.from_pretrained(self.path, dtype=torch.float32)

    def load_weights(self, weights):
        self.model = self.fresh()
        weights = dict(weights)
        assert weights.keys() == load_file(f"{self.path}/model.safetensors").keys()
        assert not self.model.load_state_dict(weights, strict=False).unexpected_keys

    def load_adapter(self, name, path):
        self.adapters[name] = peft.PeftModel.from_pretrained(self.fresh(), path)

    @torch.no_grad()
    def sample(self, prompt, adapter, *, max_tokens, temperature, seed, stop_token_ids, **filters):
        assert filters["repetition_penalty"] == 1
        warpers = transformers.LogitsProcessorList()
        warpers += [transformers.TopKLogitsWarper(filters["top_k"])] if filters["top_k"] else []
        warpers += [transformers.TopPLogitsWarper(filters["top_p"])] if filters["top_p"] < 1 else []
        strings = filters.get("stop") or []
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.path) if strings else None

        def has_stopped(ids):
            return bool(set(ids) & set(stop_token_ids)) or any(string in tokenizer.decode(ids) for string in strings)

        with self.lock:
            model = self.cache.setdefault(tuple(prompt), self.adapters[adapter] if adapter else self.model)
            random = torch.Generator().manual_seed(seed)
            ids = []
            logprobs = []
            self.top_logprobs = []
            while len(ids) < max_tokens and not has_stopped(ids):
                logits = model(input_ids=torch.tensor([prompt + ids])).logits[0, -1] / (temperature or 1)
                distribution = warpers(None, logits[None])[0].log_softmax(0)
                ids.append(
                    int(
                        torch.multinomial(distribution.exp(), 1, generator=random)
                        if temperature
                        else distribution.argmax()
                    )
                )
                self.top_logprobs.append(
                    {int(id): float(distribution[id]) for id in distribution.topk(filters["logprobs"]).indices}
                )
                logprobs.append(float(distribution[ids[-1]]))
            self.sampled.append(ids)
        return ids, logprobs, "stop" if has_stopped(ids) else "length"


class VllmRoutes:
    def __init__(self, path):
        self.engine = Engine(path)
        self.calls = []
        self.version = "0.35.0"
        self.paused = False
        self.takes_weights = True
        self.config = {
            "model_config": {"logprobs_mode": "processed_logprobs"},
            "weight_transfer_config": {"backend": "nccl"},
            "lora_config": {"max_lora_rank": 8},
        }

    def __call__(self, path, body, headers):
        self.calls.append(path := path.partition("?")[0])
        if path == "/v1/completions":
            assert not self.paused
            ids, logprobs, reason = self.engine.sample(adapter=body["model"] != "base" and body["model"], **body)
            return 200, {
                "choices": [{"token_ids": ids, "logprobs": {"token_logprobs": logprobs}, "finish_reason": reason}]
            }
        if path == "/update_weights" and self.takes_weights:
            assert self.paused
            self.engine.load_weights(load_file(body["update_info"]["file"]))
        elif path == "/v1/load_lora_adapter":
            assert body["load_inplace"]
            self.engine.load_adapter(body["lora_name"], body["lora_path"])
        elif path == "/reset_prefix_cache":
            self.engine.cache.clear()
        self.paused = {"/pause": True, "/resume": False}.get(path, self.paused)
        return 200, {
            "/version": {"version": self.version},
            "/v1/models": {"data": [{"id": "base", "max_model_len": 256}]},
            "/server_info": {"vllm_config": self.config, "vllm_env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": True}},
            "/get_world_size": {"world_size": 1},
            "/reset_prefix_cache": {"success": True},
        }.get(path, {})


@contextmanager
def serving(routes):
    """`routes(path, body, headers)` gives a status and an answer."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, answer = routes(self.path, json.loads(body or "null"), self.headers)
            self.send_response(status)
            self.send_header("Content-Length", len(text := json.dumps(answer).encode()))
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(text)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
