"""A stand-in for the vLLM package. `tests/vllm_contract` checks the same calls against the real one."""

import weakref
from types import SimpleNamespace

import torch.distributed
from engines import Engine

SamplingParams = dict
made = []


class LLM:
    def __init__(self, model, **options):
        self.engine = Engine(model)
        self.options = options
        self.asleep = set()
        if options.get("distributed_executor_backend") == "external_launcher":
            core = SimpleNamespace(model_executor=SimpleNamespace(shutdown=self.engine.cache.clear))
            finalizer = weakref.finalize(self, torch.distributed.destroy_process_group)
            self.llm_engine = SimpleNamespace(engine_core=SimpleNamespace(engine_core=core, _finalizer=finalizer))
        else:
            made.append(self)

    def generate(self, prompts, params, *, use_tqdm, lora_request):
        assert not self.asleep
        number = lora_request and lora_request.lora_int_id
        if number and number not in self.engine.adapters:
            self.engine.load_adapter(number, lora_request.lora_path)
        return [
            self._output(prompt["prompt_token_ids"], number, prompt_params)
            for prompt, prompt_params in zip(prompts, params, strict=True)
        ]

    def _output(self, prompt, adapter, params):
        ids, logprobs, reason = self.engine.sample(prompt, adapter, **params)
        tables = [
            {id: SimpleNamespace(logprob=value) for id, value in {sampled: logprob, **others}.items()}
            for sampled, logprob, others in zip(ids, logprobs, self.engine.top_logprobs, strict=True)
        ]
        return SimpleNamespace(outputs=[SimpleNamespace(token_ids=ids, logprobs=tables, finish_reason=reason)])

    def sleep(self, level):
        assert self.options["enable_sleep_mode"]
        self.asleep = {"weights", "kv_cache"}
        self.engine.model = None if level == 2 else self.engine.model

    def wake_up(self, tags=None):
        self.asleep -= set(tags or self.asleep)

    def collective_rpc(self, method, kwargs):
        assert (method, "weights" in self.asleep) == ("reload_weights", False)
        self.engine.load_weights(kwargs["weights_iterator"])

    def reset_prefix_cache(self):
        self.engine.cache.clear()
        return True
