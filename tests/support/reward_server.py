"""`rewardkit serve`, in a thread or as the installed command."""

import json
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import uvicorn

from rewardkit.core.loading.specs import reward_builder
from rewardkit.serving.app import Service
from rewardkit.serving.settings import ServeSettings


@contextmanager
def hosting(app, port=0):
    with socket.create_server(("127.0.0.1", port)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off", ws="none"))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join(30)


def serving(reward, token="", port=0, **settings):
    return hosting(Service(reward_builder(reward), ServeSettings(reward=reward, **settings), token).app(), port)


def start(*flags):
    """The process, once it listens, and its address."""
    command = [Path(sys.executable).with_name("rewardkit"), "serve", *flags]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=Path(__file__).parent)
    for line in process.stderr:
        if match := re.search(r"serving .* at (\S+)", line):
            return process, match[1]
    raise AssertionError(f"the server ended with status {process.wait()}")


def call(url, body=None, **headers):
    """(status, answer). Bytes and iterators are sent as they are."""
    data = json.dumps(body).encode() if isinstance(body, dict | list) else body
    try:
        with urllib.request.urlopen(urllib.request.Request(url, data, headers), timeout=60) as answer:
            text = answer.read().decode()
            return answer.status, json.loads(text) if text.startswith("{") else text
    except urllib.error.HTTPError as error:
        with error:
            return error.code, json.load(error)["detail"]


def metric(url, name):
    return float(re.search(rf"^rewardkit_{re.escape(name)} (\S+)", call(f"{url}/metrics")[1], re.MULTILINE)[1])


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def vowels(sample):
    """As `tiny.vowels`, for a server that should start without torch."""
    return sum(map(sample.response.count, "aeiou")) + len(sample.response) / 100


def held(sample):
    """Until the file that the response names is there."""
    until(Path(sample.response).exists)
    return 7


def is_listening(url):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", int(url.rpartition(":")[2]))) == 0


def vllm_classifier(path, honours_activation=True):
    """Stands in for vLLM's /classify. `make test-vllm` checks the same fields against its own classes."""
    import fastapi
    import torch
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(path)
    app = fastapi.FastAPI()

    @app.get("/v1/models")
    def cards():
        return {"data": [{"id": "scorer", "root": path, "max_model_len": 256}]}

    @app.post("/classify")
    def classify(body: dict):
        assert body["model"] == "scorer"
        with torch.no_grad():
            outputs = [model(torch.tensor([ids])).logits[0] for ids in body["input"]]
        if body["use_activation"] or not honours_activation:
            outputs = [output.sigmoid() if len(output) == 1 else output.softmax(0) for output in outputs]
        return {"data": [{"index": n, "probs": output.tolist()} for n, output in enumerate(outputs)][::-1]}

    return hosting(app)
