"""Opening a model's tokenizer, and loading its weights for a task."""

import copy
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from transformers.integrations import deepspeed
from transformers.models.auto import modeling_auto

from rewardkit.core.errors import InputError
from rewardkit.core.settings import Settings
from rewardkit.engine.kernels.overriding import overriding
from rewardkit.engine.kernels.rotary import short_context
from rewardkit.engine.model_settings import is_peft_model
from rewardkit.engine.models import multimodal, safe_loading
from rewardkit.engine.models.loading import own_code, published, quantised
from rewardkit.engine.models.loading.origin import ModelOrigin, is_on_hub
from rewardkit.engine.models.loading.published import Published
from rewardkit.engine.models.loading.unused_heads import listed, refuse_unused_head
from rewardkit.engine.models.quiet import quiet_transformers
from rewardkit.engine.settings import DEFAULT_MAX_LENGTH, LONGEST_WITH_REASONING
from rewardkit.engine.templates.chat_template import ChatTemplate
from rewardkit.engine.templates.options import TemplateOptions
from rewardkit.engine.templates.settings import TemplateSettings, chosen_template


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """New weights are made on the CPU from `seed`, and the caller's random state is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


#: Once another trainer asks for ZeRO-3, transformers makes every model in shards that only DeepSpeed can run.
_unsharded = overriding(deepspeed, "_hf_deepspeed_config_weak_ref", None)


class ModelSource(ModelOrigin):
    """A model's config and tokenizer, which are cheap, and the means to load its weights later."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        trust_remote_code: bool = False,
        revision: str | None = None,
        device: str | None = None,
    ) -> None:
        super().__init__(model, trust_remote_code, revision)
        #: The device that the user has named for it, if any.
        self.device = device
        if self._loaded is not None and tokenizer is None and not self.name:
            raise InputError("this model does not say where its tokenizer is. Pass tokenizer= beside it.")
        #: Whether a PeftModel's adapter is trained, and will still fit its base.
        self.keeps_own_adapter = False
        self._is_dequantised = quantised.take_scheme(self.config, self.name, is_stored=self._loaded is None)
        #: Set for a reward model that is not a stock classifier.
        self.published = published.recognise(self._weights, self.config, self.architectures, self.stored_names)
        if self.published in (Published.OPENRLHF, Published.TWO_LAYERS):
            self._use_stock_classifier()
        if tokenizer is None:
            tokenizer = self.name if Path(self.name, "tokenizer_config.json").exists() else self._weights
        is_name = isinstance(tokenizer, str | os.PathLike)
        self.tokenizer = self._open(transformers.AutoTokenizer, tokenizer) if is_name else copy.deepcopy(tokenizer)
        if is_name and self.published and own_code.has_unread_converter(self.tokenizer):
            self.tokenizer = self._open(transformers.TokenizersBackend, tokenizer)
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise InputError(f"{tokenizer} holds no tokenizer. Save one there, or name one with `tokenizer`.")
        if self._adapter:
            self._adopt_adapters_head(self._adapter)
        #: The options that the model was trained with here, unless `use_template` changes them.
        self.template_options = TemplateOptions.stored_in(self.manifest)

    @classmethod
    def of(cls, settings: Any, earlier_commit: str | None = None) -> "ModelSource":
        """The `model` of a command's settings. A resumed run keeps its `earlier_commit`, though the branch moves on."""
        revision = (is_on_hub(settings.model) and earlier_commit) or getattr(settings, "revision", None)
        device = getattr(settings, "device", None)
        return cls(settings.model, settings.tokenizer, settings.trust_remote_code, revision, device)

    @property
    def is_decoder(self) -> bool:
        kind = self.config.model_type
        if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or getattr(self.config, "is_encoder_decoder", False):
            return False
        if multimodal.is_multimodal(self.config):
            return True
        remote = bool(self.published) or "AutoModelForCausalLM" in (getattr(self.config, "auto_map", None) or {})
        return remote or (kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and kind != "xlnet")

    @property
    def architectures(self) -> list[str]:
        loaded: Any = self._loaded
        classes = [] if loaded is None else [loaded, loaded.get_base_model()] if is_peft_model(loaded) else [loaded]
        return [*(type(model).__name__ for model in classes), *(self.config.architectures or ())]

    @property
    def is_classifier(self) -> bool:
        return bool(self.published) or any(name.endswith("ForSequenceClassification") for name in self.architectures)

    @property
    def fits_adapters(self) -> bool:
        """Whether trained adapters are of use alone, as there is a base to put them on."""
        return self.is_stored or self.keeps_own_adapter

    @property
    def context(self) -> int:
        if getattr(self.config, "relative_attention", False) and not getattr(
            self.config, "position_biased_input", True
        ):
            return 1 << 30  # DeBERTa-v3 has no table of absolute positions to run out of
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None) or 1 << 30
        return positions if self.is_decoder else min(positions, self.tokenizer.model_max_length)

    def max_length(self, given: int | None, default: int | None = None) -> int:
        """By default the model's context, up to a limit that is higher where its chat template has reasoning."""
        if given is not None and given > self.context:
            raise InputError(f"`max_length` is {given}, but {self.name} reads at most {self.context} tokens. Lower it.")
        limit = LONGEST_WITH_REASONING if self.declares_reasoning else DEFAULT_MAX_LENGTH
        return given or min(short_context(self.config) or self.context, default or limit)

    @property
    def declares_reasoning(self) -> bool:
        if not self.is_decoder or not self.tokenizer.chat_template:
            return False
        return ChatTemplate(self.tokenizer, self.template_options).reasoning_format is not None

    def use_template(self, settings: TemplateSettings) -> None:
        """Take the template and the variables that `settings` give, over the model's own."""
        if settings.chat_template_file is None and not settings.chat_template_kwargs:
            return
        if not self.is_decoder:
            raise InputError(f"{self.name} is an encoder, and reads no chat template. Remove the settings for one.")
        tokenizer = self.tokenizer
        if settings.chat_template_file is not None:
            stock_template = tokenizer.get_chat_template() if tokenizer.chat_template else None
            tokenizer.chat_template = chosen_template(settings.chat_template_file, stock_template)
        kwargs = settings.chat_template_kwargs or {}
        if unread := [
            name for name in kwargs if not re.search(rf"\b{re.escape(name)}\b", str(tokenizer.chat_template))
        ]:
            raise InputError(f"no chat template of {self.name} reads `{unread[0]}`. Remove it from the kwargs.")
        self.template_options = replace(self.template_options, kwargs={**self.template_options.kwargs, **kwargs})

    def uses_chat_template(self, settings: Settings) -> bool:
        """Whether to use the chat template: as the settings say, or else as the model was trained here."""
        given = settings.model_dump(include={"chat_template"}, exclude_unset=True, exclude_none=True)
        has_template_file = isinstance(settings, TemplateSettings) and settings.chat_template_file is not None
        return given.get("chat_template", has_template_file or self.manifest.get("chat_template", True))

    def stop_ids(self) -> list[int]:
        """Every token that the tokenizer, the config or the generation config says ends a response."""
        try:
            with quiet_transformers():
                generation = getattr(self._loaded, "generation_config", None) or (
                    transformers.GenerationConfig.from_pretrained(self._weights, revision=self._revision)
                )
        except (OSError, ValueError):
            generation = self.config.get_text_config()
        declared = getattr(generation, "eos_token_id", None)
        ids = [self.tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
        return list(dict.fromkeys(id for id in ids if id is not None and id < len(self.tokenizer)))

    def load(self, task: str, **changes: Any) -> tuple[Any, list[str]]:
        """A new model for `task`, and the names of the weights that were newly initialised.

        Weights keep their stored type, so they are only mapped from their files until a `Placement` takes them.
        The model is in eval mode and stays there, even to train: dropout would make log-probs random.
        """
        if self.published in published.ONLY_SCORE:
            raise InputError(
                f"{self.name or 'the model'} is a {self.architectures[0]}, whose head no stock class can hold. It "
                "scores as a reward, with `trust_remote_code`, but cannot be trained, be a critic or be exported."
            )
        model, fresh, unused = self.load_unchecked(task, **changes)
        if self.published is Published.OPENRLHF and task == "SequenceClassification":
            published.adopt_value_head(self, model, fresh, unused)
        # `type: process` builds the head of Qwen's process model itself.
        builds_head = published.QWEN_PROCESS in self.architectures and task == "TokenClassification" and not changes
        if task != "CausalLM" and not builds_head:
            refuse_unused_head(self, model.base_model_prefix, fresh, unused)
        return model, fresh

    @_unsharded
    def load_unchecked(self, task: str, **changes: Any) -> tuple[Any, list[str], list[str]]:
        """As `load`, and with the names of the stored weights that the model has no place for."""
        dtype = self._files.dtype() if self.is_stored else torch.float32
        auto, config = self._class_and_config(task)
        config.update(changes)
        options: dict[str, Any] = {"dtype": dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
        options["use_kernels"] = False  # or, where `kernels` is installed, layers are swapped for code from the hub
        if getattr(config.get_text_config(), "attn_logit_softcapping", None):
            options["attn_implementation"] = "eager"  # SDPA would leave the cap out
        if self._loaded is None and multimodal.needs_text_class(self.config, task):
            multimodal_model, missing, _ = self.load_unchecked("CausalLM")
            refuse_missing_weights(self, missing, "Check the model's files.")
            with quiet_transformers():
                cls = type(self.skeleton(task))
                trunk = multimodal.text_trunk(multimodal_model).state_dict()
                model, info = cls.from_pretrained(None, config=config, state_dict=trunk, **options)
        elif self._loaded is None:
            options |= {"use_safetensors": not self._files.are_pickles(), "weights_only": True}
            if self._is_dequantised:
                config.quantization_config = dict(quantised.UNPACKING)
            model, info = self._open(auto, self._weights, config=config, **options)
        else:
            loaded: Any = copy.deepcopy(self._loaded).cpu()
            if is_peft_model(loaded):
                from rewardkit.engine.models.adapters.lora import merge

                loaded = merge(loaded.float())
            with quiet_transformers():
                cls = type(self.skeleton(task))
                model, info = cls.from_pretrained(None, config=config, state_dict=loaded.state_dict(), **options)
        if self._is_dequantised:
            quantised.forget_scheme(model)
        if dtype != torch.float32 or not own_code.is_stock(model):
            # Constants that a model works out for itself, such as Gemma's embedding scale, were rounded too. In a
            # model's own code, transformers 5 does not work them out at all.
            for module, exact in zip(model.modules(), self.skeleton(task).modules(), strict=True):
                module._buffers.update({name: exact._buffers[name] for name in module._non_persistent_buffers_set})
        fresh = sorted({*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])})
        unused = list(info["unexpected_keys"])
        if self._adapter:
            from rewardkit.engine.models.adapters.lora import (
                merge_stored_adapter,
                outputs_of_stored_head,
                unused_in_adapter,
            )

            model, fresh = merge_stored_adapter(model, self._adapter, fresh)
            # An adapter's head takes the place of any that its base has.
            unused = [] if outputs_of_stored_head(self._adapter) else unused
            unused += unused_in_adapter(model, self._adapter)
        return model.eval().requires_grad_(True), fresh, unused

    @_unsharded
    def skeleton(self, task: str) -> Any:
        """The model's modules and shapes, with no weights. With no `task`, those of its trunk."""
        if self.published is Published.OWN_CODE:
            with own_code.reporting_failure(self.name), quiet_transformers(), seeded(0):
                return own_code.build(self._own_class(), self.config)
        auto, config = self._class_and_config(task)
        if pad := getattr(text := config.get_text_config(), "pad_token_id", None):
            text.vocab_size = max(text.vocab_size, pad + 1)  # a pad token that training adds
        with init_empty_weights(include_buffers=False), quiet_transformers(), seeded(0):
            model = auto.from_config(config, dtype=torch.float32, trust_remote_code=self.trust_remote_code)
        model.tie_weights()
        return model

    def stored_weights(self, names: list[str]) -> list[torch.Tensor]:
        """Weights that the stock class has no place for."""
        tensors = self.stored_tensors()
        refuse_missing_weights(self, [name for name in names if name not in tensors], "Check the model's files.")
        return [tensors[name].clone() for name in names]

    def _class_and_config(self, task: str) -> tuple[Any, Any]:
        has_text_adapter = False
        if self._adapter:
            from rewardkit.engine.models.adapters.lora import is_of_text_model

            has_text_adapter = is_of_text_model(self._adapter)
        return multimodal.class_and_config(copy.deepcopy(self.config), task, has_text_adapter)

    def _own_class(self) -> Any:
        if self._loaded is not None:
            return type(self._loaded)
        if not self.trust_remote_code:
            raise InputError(f"{self.name} needs Python code that comes with it. {safe_loading.TRUST_IT}")
        reference = str(published.own_class(self.config, self.architectures))
        return own_code.import_class(reference, self._weights, self._revision, self.config)

    def _use_stock_classifier(self) -> None:
        if not own_code.is_stock(self.config) and self.config.model_type in transformers.CONFIG_MAPPING:
            self.config = self._open(transformers.CONFIG_MAPPING[self.config.model_type], self._weights)
        if own_code.is_stock(self.config):
            vars(self.config).pop("auto_map", None)
        self.config.num_labels = 1

    def _adopt_adapters_head(self, folder: str) -> None:
        """A base model's config knows nothing of a classifier that an adapter puts on it."""
        from rewardkit.engine.models.adapters.lora import outputs_of_stored_head

        if outputs := outputs_of_stored_head(folder):
            self.config.num_labels = outputs
            if names := self.manifest.get("rating_weights"):  # a regression model's kept checkpoint
                self.config.id2label = dict(enumerate(names))
                self.config.label2id = {name: index for index, name in enumerate(names)}
            self.config.architectures = ["PeftModelForSequenceClassification"]
            self.published = None
            if self.tokenizer.pad_token_id is not None:
                self.config.get_text_config().pad_token_id = self.tokenizer.pad_token_id


def refuse_missing_weights(source: ModelSource, fresh: list[str], cure: str) -> None:
    if fresh:
        raise InputError(
            f"{source.name or 'the model'} lacks the weights {listed(fresh)}, which would be random. {cure}"
        )
