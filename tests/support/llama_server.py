"""A real llama.cpp server for a Llama-style model from the hub."""

import json
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import gguf
import launchers
import torch
import transformers


def write_gguf(name, path):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    tokens = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    special = tokenizer.get_added_vocab()
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    fields = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": tokens,
        "token_types": [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens],
        "token_merges": list(map(" ".join, merges)),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": False,
        "chat_template": tokenizer.chat_template,
    }
    for field, value in fields.items():
        getattr(writer, f"add_{field}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.requires_grad_(False).named_parameters():
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring rows, where transformers rotates a head's two halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def running(program, name, folder):
    write_gguf(name, folder / "model.gguf")
    port = launchers.free_port()
    options = ["--host", "127.0.0.1", "--port", str(port), "-c", "1024", "-np", "2", "-t", "1"]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen([program, "-m", folder / "model.gguf", *options], stdout=log, stderr=log)
    try:
        for _ in range(600):
            assert server.poll() is None, (folder / "log").read_text()
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    write_gguf(*sys.argv[1:])
