"""The rows of benches/src/pieces.rs that PyTorch is the peer of."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils import data

Step = Callable[[], object]
IMAGE, SEQUENCE = (48, 28, 28), (100, 192)


def block() -> nn.Module:
    return nn.TransformerEncoderLayer(192, 6, 768, 0.0, "gelu", batch_first=True, norm_first=True)


LAYERS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "linear": (lambda: nn.Linear(192, 500), SEQUENCE),
    "conv": (lambda: nn.Conv2d(48, 40, 5, padding=2), IMAGE),
    "conv1d": (lambda: nn.Conv1d(192, 100, 3), (192, 100)),
    "depthwise": (lambda: nn.Conv2d(48, 48, 3, groups=48), IMAGE),
    "conv_transpose": (lambda: nn.ConvTranspose2d(48, 24, 4, 2), IMAGE),
    "max_pool": (lambda: nn.MaxPool2d(3, 2, 1), IMAGE),
    "average_pool": (lambda: nn.AvgPool2d(2), IMAGE),
    "batch_norm": (lambda: nn.BatchNorm2d(48), IMAGE),
    "group_norm": (lambda: nn.GroupNorm(6, 48), IMAGE),
    "layer_norm": (lambda: nn.LayerNorm(192), SEQUENCE),
    "rms_norm": (lambda: nn.RMSNorm(192), SEQUENCE),
    "embedding": (lambda: nn.Embedding(5000, 192), (100,)),
    "dropout": (lambda: nn.Dropout(0.1), SEQUENCE),
    "gelu": (nn.GELU, SEQUENCE),
    "attention": (lambda: nn.MultiheadAttention(192, 6, batch_first=True), SEQUENCE),
    "block": (block, SEQUENCE),
    "block_bf16": (block, SEQUENCE),
    "lstm": (lambda: nn.LSTM(192, 128, batch_first=True), SEQUENCE),
    "gru": (lambda: nn.GRU(192, 128, batch_first=True), SEQUENCE),
}


def layer(name: str, batch: int) -> Step:
    make, example = LAYERS[name]
    dtype = torch.bfloat16 if name.endswith("bf16") else torch.float32
    module, x = make().to(dtype), torch.rand(batch, *example).to(dtype)
    if x.ndim == 4:
        module.to(memory_format=torch.channels_last)
        x = x.to(memory_format=torch.channels_last)
    x = (x * 5000).long() if name == "embedding" else x.requires_grad_()
    inputs = [tensor for tensor in (x, *module.parameters()) if tensor.requires_grad]

    def step() -> object:
        y = module(x, x, x, need_weights=False) if name == "attention" else module(x)
        y = y if isinstance(y, Tensor) else y[0]
        return torch.autograd.grad(y, inputs, y.detach())

    return step


def loader(batch: int) -> Step:
    """Index with whole batches, which is much faster than the default of one example at a time."""
    rows = data.TensorDataset(torch.rand(6400, 784), torch.randint(10, (6400,)))
    sampler = data.BatchSampler(data.RandomSampler(rows), 8 * batch, drop_last=True)
    batches = data.DataLoader(rows, batch_size=None, sampler=sampler)
    return lambda: sum(1 for _ in batches)


def weights(batch: int, loads: bool) -> Step:
    from safetensors.torch import load_file, save_file

    params = nn.ParameterList(torch.rand(128 * batch, 256) for _ in range(12))
    folder = tempfile.TemporaryDirectory()

    def path() -> Path:
        return Path(folder.name, "weights.safetensors")

    save_file(params.state_dict(), path())
    if loads:
        return lambda: params.load_state_dict(load_file(path()))
    return lambda: save_file(params.state_dict(), path())


def prepare(name: str, batch: int) -> Step:
    if name in LAYERS:
        return layer(name, batch)
    return loader(batch) if name == "loader" else weights(batch, name == "load")
