"""The Python side of tests/interop: `peer.py FUNCTION ARGUMENTS…`.

A function that returns tensors has them saved at the path that is its last argument.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]
PROMPT = "The capital of France is"
SENTENCES = ["A cat sits on the mat.", "Hello", "Rust programs can train models on many devices."]


def photograph() -> Path:
    import skimage

    return Path(skimage.__file__).parent / "data/chelsea.png"


def language_model(name: str) -> Tensors:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    tokens = model.generate(prompt, max_new_tokens=64, do_sample=False)
    greedy = tokens[0, prompt.shape[1] :]
    text = torch.tensor(list(tokenizer.decode(greedy).encode()), dtype=torch.uint8)
    # The logits of GPT-2 reach 340, and over so many tokens PyTorch's own f32 values are up to
    # 1.2e-3 from its f64 ones. That error is mostly a shift, which the log-probabilities lack.
    whole = {"whole.tokens": tokens, "whole.output": model(tokens).logits.log_softmax(-1)}
    return whole | {
        "tokens": prompt,
        "output": model(prompt).logits,
        "greedy": greedy,
        "text": text,
    }


def encoder(name: str) -> Tensors:
    from transformers import AutoModel, AutoTokenizer

    batch = AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    output = AutoModel.from_pretrained(name)(**batch).last_hidden_state
    return {"tokens": batch.input_ids, "mask": batch.attention_mask, "output": output}


def classifier(name: str) -> Tensors:
    import timm
    from PIL import Image

    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = prepare(Image.open(photograph()))[None]
    images = torch.cat([images, images.flip(-1)])
    file = torch.tensor(list(photograph().read_bytes()), dtype=torch.uint8)
    return {"images": images.movedim(1, -1), "output": model(images), "file": file}


def read_back(folder: str, given: str) -> Tensors:
    """Run the model that gradlo has saved, which must leave no tensor missing or unused."""
    import transformers

    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    unused_pooler = {key for key in report["missing_keys"] if key.startswith("pooler.")}
    assert not set().union(*map(set, report.values())) - unused_pooler, report
    inputs = load_file(given)
    if "images" in inputs:
        return {"output": model(inputs["images"].movedim(-1, 1))[0]}
    extra: dict[str, Any] = {"token_type_ids": inputs["segments"]} if "segments" in inputs else {}
    return {"output": model(inputs["tokens"], attention_mask=inputs.get("mask"), **extra)[0]}


def reverse(path: str) -> Tensors:
    """Read our file, and flip each tensor."""
    return {
        name: torch.tensor(x.tolist()[::-1], dtype=x.dtype) for name, x in load_file(path).items()
    }


def events(folder: str) -> Tensors:
    """Return the steps and the values of each tag, as TensorBoard shows them."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    reader = EventAccumulator(folder).Reload()
    return {
        tag: torch.tensor([[at.step, *at.tensor_proto.float_val] for at in reader.Tensors(tag)])
        for tag in reader.Tags()["tensors"]
    }


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    _, function, *arguments, output = sys.argv
    results = globals()[function](*arguments)
    save_file({name: x.contiguous().clone() for name, x in results.items()}, output)
