"""Write models/: tiny random models as `transformers` saves them, with their outputs.

Needs the packages in tests/interop/requirements.txt.
"""

from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors.torch import save_file

FOLDER = Path(__file__).with_name("models")
TOKENS = torch.tensor([[3, 17, 9, 9, 1, 22, 5], [8, 2, 20, 11, 0, 0, 0]])
MASK = (torch.arange(7) < torch.tensor([[7], [4]])).long()
SEGMENTS = (torch.arange(7) > torch.tensor([[3], [1]])).long()

GPT2: dict[str, Any] = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 40}
LLAMA: dict[str, Any] = {
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 300,
}
BERT: dict[str, Any] = {
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 9,
}
for sizes in GPT2, LLAMA, BERT:
    sizes |= {"vocab_size": 23, "bos_token_id": None, "eos_token_id": None}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LINEAR = {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}
RESNET: dict[str, Any] = {"embedding_size": 4, "depths": [1, 2], "num_labels": 3}

CONFIGS = {
    "gpt2": (hf.GPT2LMHeadModel, GPT2),
    "gpt2-untied": (hf.GPT2LMHeadModel, GPT2 | {"tie_word_embeddings": False, "n_layer": 1}),
    "llama": (hf.LlamaForCausalLM, LLAMA | {"rope_parameters": LLAMA3, "head_dim": 8}),
    "mistral": (hf.MistralForCausalLM, LLAMA | {"rope_parameters": LINEAR, "sliding_window": 280}),
    "qwen2": (hf.Qwen2ForCausalLM, LLAMA | {"tie_word_embeddings": True}),
    "bert-masked": (hf.BertForMaskedLM, BERT),
    "bert-sequences": (hf.BertForSequenceClassification, BERT | {"num_labels": 3}),
    "bert-tokens": (hf.BertForTokenClassification, BERT | {"num_labels": 3}),
    "resnet-basic": (
        hf.ResNetForImageClassification,
        RESNET | {"layer_type": "basic", "hidden_sizes": [4, 6]},
    ),
    "resnet-bottleneck": (hf.ResNetForImageClassification, RESNET | {"hidden_sizes": [8, 12]}),
}


def outputs(name: str, model: Any) -> dict[str, torch.Tensor]:
    if name.startswith("resnet"):
        images = torch.randn(2, 3, 13, 16)
        return {"images": images.movedim(1, -1), "output": model(images).logits}
    given = {"tokens": TOKENS, "mask": MASK, "segments": SEGMENTS}
    if name == "bert-masked":
        return given | {"output": model.bert(TOKENS, MASK, SEGMENTS).last_hidden_state}
    if name.startswith("bert"):
        return given | {"output": model(TOKENS, MASK, SEGMENTS).logits}
    # The prompt of the long contexts is read in two pieces.
    prompt = torch.randint(23, (1, 9 if name.startswith("gpt2") else 139))
    greedy = model.generate(prompt, max_new_tokens=24, do_sample=False)[0, prompt.shape[1] :]
    return {"tokens": TOKENS, "output": model(TOKENS).logits, "prompt": prompt, "greedy": greedy}


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for name, (kind, options) in CONFIGS.items():
        model = kind(kind.config_class(**options)).eval()
        for key, x in model.state_dict().items():
            if x.is_floating_point():
                x.copy_(torch.rand_like(x) + 0.5 if "_var" in key else torch.randn_like(x) * 0.6)
        if name == "mistral":
            model.bfloat16()
        model.save_pretrained(FOLDER / name, max_shard_size="8KB" if name == "llama" else "1GB")
        (FOLDER / name / "generation_config.json").unlink(missing_ok=True)
        model = kind.from_pretrained(FOLDER / name, dtype=torch.float32).eval()
        results = {key: x.contiguous() for key, x in outputs(name, model).items()}
        save_file(results, FOLDER / name / "expected.safetensors")
