"""Write layers.safetensors: PyTorch's values and gradients for tests/training.

Needs the packages in tests/interop/requirements.txt. It computes in f64, from f32 values.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as f

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)

# For each of gradlo's paths: PyTorch's tensor, and what brings it to gradlo's layout.
Parts = dict[str, tuple[Tensor, Callable[[Tensor], Tensor]]]
stored: dict[str, Tensor] = {}


def store(name: str, x: Tensor) -> None:
    dtype = torch.float32 if x.is_floating_point() else x.dtype
    stored[name] = (
        x.detach().to(torch.int32 if dtype == torch.int64 else dtype).contiguous().clone()
    )


def normal(*shape: int) -> Tensor:
    return torch.randn(shape).float().double()


def shaken(module: nn.Module) -> Any:
    for param in module.parameters():
        param.data = normal(*param.shape) / 2
    return module


def under(prefix: str, parts: Parts) -> Parts:
    return {f"{prefix}.{path}": part for path, part in parts.items()}


def plain(module: nn.Module, turn: Callable[[Tensor], Tensor] = lambda x: x) -> Parts:
    """Take the module's own tensors, with `turn` for its weight."""
    tensors = module.state_dict(keep_vars=True)
    tensors.pop("num_batches_tracked", None)
    return {name: (x, turn if name == "weight" else lambda x: x) for name, x in tensors.items()}


def dense(module: nn.Module) -> Parts:
    return plain(module, lambda x: x.T)


def conv(module: nn.Module) -> Parts:
    return plain(module, lambda x: x.permute(*range(2, x.ndim), 1, 0))


def channels_last(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x.movedim(-1, 1)).movedim(1, -1)


def case(name: str, function: Callable[..., Tensor], *inputs: Tensor, parts: Parts) -> None:
    for path, (x, turn) in parts.items():
        store(f"{name}.given.0.{path}", turn(x))
        x.grad = None
    inputs = tuple(x.clone().requires_grad_(x.is_floating_point()) for x in inputs)
    for at, x in enumerate(inputs):
        store(f"{name}.given.1.{at}", x)
    output = function(*inputs)
    store(f"{name}.output", output)
    wave = torch.sin(1.7 * torch.arange(output.numel()) + 0.3).reshape(output.shape)
    (output * wave).sum().backward()
    for path, (x, turn) in parts.items():
        store(f"{name}.after.{path}", turn(x))
        if x.grad is not None:
            store(f"{name}.grads.0.{path}", turn(x.grad))
    for at, x in enumerate(inputs):
        if x.grad is not None:
            store(f"{name}.grads.1.{at}", x.grad)


def function(name: str, body: Callable[..., Tensor], *inputs: Tensor) -> None:
    case(name, body, *inputs, parts={})


def simple_layers() -> None:
    linear = shaken(nn.Linear(3, 4))
    case("linear", linear, normal(2, 5, 3), parts=dense(linear))
    down, up = (shaken(nn.Linear(*sizes, bias=False)) for sizes in [(3, 2), (2, 4)])
    adapter = {"lora.down": dense(down)["weight"], "lora.up": dense(up)["weight"]}
    adapter["lora.scale"] = torch.tensor(3.0), torch.t
    case("lora", lambda x: linear(x) + 3 * up(down(x)), normal(5, 3), parts=dense(linear) | adapter)
    table = shaken(nn.Embedding(6, 3))
    ids = torch.tensor([[5, 0, 2], [2, 2, 1]])
    case("embedding", lambda ids: table(ids) @ table.weight.T, ids, parts=plain(table))
    for name, module, shape in [
        ("conv1d", nn.Conv1d(2, 3, 3, dilation=2, padding=2), (2, 7, 2)),
        ("conv2d", nn.Conv2d(2, 3, (3, 2), stride=(2, 1), padding=1), (2, 6, 5, 2)),
        ("conv3d", nn.Conv3d(1, 2, 2, bias=False), (1, 3, 4, 3, 1)),
        ("conv grouped", nn.Conv2d(4, 6, 3, groups=2, padding="same"), (1, 4, 4, 4)),
        ("transposed1d", nn.ConvTranspose1d(2, 3, 4, stride=2, padding=1), (2, 4, 2)),
        ("transposed2d", nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), (1, 3, 3, 4)),
        ("transposed3d", nn.ConvTranspose3d(2, 1, 2, dilation=2), (1, 2, 2, 3, 2)),
    ]:
        case(name, channels_last(shaken(module)), normal(*shape), parts=conv(module))
    for name, module, shape in [
        ("max pool", nn.MaxPool2d(3, 2, 1), (2, 7, 6, 2)),
        ("max pool1d", nn.MaxPool1d(2), (2, 7, 2)),
        ("average pool", nn.AvgPool2d((3, 2), (2, 1), 1), (2, 7, 6, 2)),
        ("average pool3d", nn.AvgPool3d(2), (1, 4, 5, 2, 2)),
        ("adaptive average", nn.AdaptiveAvgPool2d((3, 2)), (2, 7, 6, 2)),
        ("adaptive max", nn.AdaptiveMaxPool2d((3, 4)), (2, 7, 3, 2)),
    ]:
        function(name, channels_last(module), normal(*shape))


def norms() -> None:
    for name, module in [("layer norm", nn.LayerNorm(6)), ("rms norm", nn.RMSNorm(6, 0.1))]:
        case(name, shaken(module), normal(2, 3, 6) + 3, parts=plain(module))
    for name, module in [
        ("group norm", nn.GroupNorm(2, 6)),
        ("batch norm", nn.BatchNorm2d(6, momentum=0.3)),
        ("batch norm eval", nn.BatchNorm2d(6).eval()),
    ]:
        for buffer in module.buffers():
            buffer.data = buffer + (normal(6).abs() if buffer.ndim else 0)
            buffer.data = buffer.float().to(buffer.dtype)
        case(name, channels_last(shaken(module)), normal(2, 3, 2, 6) + 3, parts=plain(module))


def activations() -> None:
    x = torch.cat([normal(9) * 3, torch.tensor([-100.0, 0.0, 7.0, 100.0, -4.0])])
    functions: dict[str, Callable[[Tensor], Tensor]] = {
        "gelu_tanh": lambda x: f.gelu(x, approximate="tanh"),
        "leaky_relu": lambda x: f.leaky_relu(x, 0.2),
        "elu": lambda x: f.elu(x, 0.7),
        "log_sigmoid": f.logsigmoid,
        "hard_swish": f.hardswish,
    }
    for name in ["gelu", "silu", "selu", "softplus", "mish", "relu6", "glu"]:
        functions[name] = getattr(f, name)
    for name, body in functions.items():
        function(name, body, x)


def losses() -> None:
    a, b, labels = normal(6, 4) * 2, normal(6, 4), torch.tensor([3, 0, -100, 1, 1, -100])
    b[0, 0] = a[0, 0]
    chances = torch.cat([b[1:].softmax(-1), torch.eye(4)[:1]]).float().double()
    each: dict[str, Any] = {"reduction": "none"}
    function("squared_error", lambda a, b: f.mse_loss(a, b, **each), a, b)
    function("absolute_error", lambda a, b: f.l1_loss(a, b, **each), a, b)
    function("huber", lambda a, b: f.huber_loss(a, b, delta=1.5, **each), a, b)
    function("cosine_similarity", lambda a, b: f.cosine_similarity(a, b, -1), a, b)
    binary = f.binary_cross_entropy_with_logits
    function("binary_cross_entropy_with_logits", lambda a, p: binary(a, p, **each), a * 16, chances)
    function("soft_cross_entropy", lambda a, p: f.cross_entropy(a, p, **each), a, chances)

    def divergence(a: Tensor, p: Tensor) -> Tensor:
        return f.kl_div(a.log_softmax(-1), p.detach(), **each).sum(-1)

    function("kl_divergence", divergence, a, chances)
    function("cross_entropy", lambda a, y: f.cross_entropy(a, y, **each), a, labels.clamp(0))
    weight = torch.tensor([0.5, 2.0, 1.0, 0.25])
    options: dict[str, dict[str, Any]] = {
        "ignored": {},
        "smoothed": {"label_smoothing": 0.2},
        "weighted": {"weight": weight},
        "weighted and smoothed": {"weight": weight, "label_smoothing": 0.2},
    }
    for name, given in options.items():
        function(name, nn.CrossEntropyLoss(**given), a, labels)
    function("each", nn.CrossEntropyLoss(weight, label_smoothing=0.2, **each), a, labels)


def heads(module: nn.MultiheadAttention) -> Parts:
    parts = under("output", dense(module.out_proj))
    for at, name in enumerate(["query", "key", "value"]):

        def third(x: Tensor, at: int = at) -> Tensor:
            return x.chunk(3)[at].t()

        parts[f"{name}.weight"] = module.in_proj_weight, third
        parts[f"{name}.bias"] = module.in_proj_bias, third
    return parts


def block(module: Any, last_norm: nn.Module) -> Parts:
    return (
        under("attention", heads(module.self_attn))
        | under("attention_norm", plain(module.norm1))
        | under("mlp.up", dense(module.linear1))
        | under("mlp.down", dense(module.linear2))
        | under("mlp_norm", plain(last_norm))
    )


def attention() -> None:
    attend = f.scaled_dot_product_attention
    q, k, v = normal(2, 4, 3, 4), normal(2, 2, 3, 4), normal(2, 2, 3, 5)
    function("attention", lambda *qkv: attend(*qkv, is_causal=True, enable_gqa=True), q, k, v)
    q, k, v, allowed = normal(2, 2, 3, 4), normal(2, 2, 5, 4), normal(2, 2, 5, 4), normal(3, 5) > 0
    allowed[1] = False
    function("attention pairs", attend, q, k, v, allowed)
    function("attention bias", attend, q, k, v, normal(2, 1, 5))

    x, memory = normal(2, 4, 8), normal(2, 3, 8)
    real = torch.tensor([[True, True, True, True], [True, True, False, False]])
    later = torch.ones(4, 4, dtype=torch.bool).triu(1)
    layer = shaken(nn.MultiheadAttention(8, 2, batch_first=True))

    def own(x: Tensor, real: Tensor) -> Tensor:
        return layer(x, x, x, ~real, attn_mask=later)[0]

    case("self attention", own, x, real, parts=heads(layer))
    case("cross attention", lambda x, m: layer(x, m, m)[0], x, memory, parts=heads(layer))
    for name, is_first in [("block", True), ("block norm last", False)]:
        options: dict[str, Any] = {"batch_first": True, "norm_first": is_first}
        encoder = shaken(nn.TransformerEncoderLayer(8, 2, 6, 0.0, "gelu", **options))

        def encode(x: Tensor, real: Tensor, encoder: Any = encoder) -> Tensor:
            return encoder(x, None, ~real)

        case(name, encode, x, real, parts=block(encoder, encoder.norm2))
    decoder = shaken(nn.TransformerDecoderLayer(8, 2, 6, 0.0, batch_first=True, norm_first=True))
    parts = block(decoder, decoder.norm3) | under("cross_norm", plain(decoder.norm2))
    parts |= under("cross_attention", heads(decoder.multihead_attn))
    case("decoder", lambda x, m: decoder(x, m, later), x, memory, parts=parts)


def recurrent() -> None:
    x, real = normal(2, 4, 3), torch.tensor([[True] * 4, [True, True, False, False]])
    for name, kind in [("lstm", nn.LSTM), ("gru", nn.GRU)]:
        rnn = shaken(kind(3, 2, batch_first=True, bidirectional=True))
        parts: Parts = {}
        for at, suffix in enumerate(["l0", "l0_reverse"]):
            for ours, theirs in [("input", "ih"), ("hidden", "hh")]:
                for own in ["weight", "bias"]:
                    parts[f"{at}.{ours}.{own}"] = getattr(rnn, f"{own}_{theirs}_{suffix}"), torch.t

        def both_ways(x: Tensor, real: Tensor, rnn: Any = rnn) -> Tensor:
            packed, state = rnn(nn.utils.rnn.pack_padded_sequence(x, real.sum(1), True))
            outputs = nn.utils.rnn.pad_packed_sequence(packed, True)[0]
            last = state[1] if isinstance(state, tuple) else state
            return torch.cat([outputs.flatten(), last.flatten()])

        case(name, both_ways, x, real, parts=parts)


def gan() -> None:
    """Take four steps of both networks, with batch norm in training mode throughout."""

    def network(*sizes: int) -> tuple[nn.Module, Parts]:
        first, norm = nn.Linear(*sizes[:2], bias=False), nn.BatchNorm1d(sizes[1])
        last = nn.Linear(*sizes[1:])
        parts = under("first", dense(first)) | under("norm", plain(norm))
        model = shaken(nn.Sequential(first, norm, nn.LeakyReLU(0.2), last))
        return model, parts | under("last", dense(last))

    def loss(logits: Tensor, target: float) -> Tensor:
        return f.binary_cross_entropy_with_logits(logits, torch.full_like(logits, target))

    (generator, g_parts), (critic, d_parts) = network(3, 5, 2), network(2, 6, 1)
    parts = under("generator", g_parts) | under("critic", d_parts)
    for path, (x, turn) in parts.items():
        store(f"gan.before.{path}", turn(x))
    # The gradient of one bias is zero but for rounding, which a small epsilon would blow up.
    g_adam = torch.optim.Adam(generator.parameters(), 0.02, (0.5, 0.999), 1e-3)
    d_adam = torch.optim.Adam(critic.parameters(), 0.01, (0.5, 0.999), 1e-3)
    noises, reals, history = normal(4, 16, 3), normal(4, 16, 2), []
    for noise, real in zip(noises, reals, strict=True):
        d_adam.zero_grad()
        d_loss = loss(critic(real), 1) + loss(critic(generator(noise).detach()), 0)
        d_loss.backward()
        d_adam.step()
        g_adam.zero_grad()
        g_loss = loss(critic(generator(noise)), 1)
        g_loss.backward()
        g_adam.step()
        history += [d_loss, g_loss]
    for name, x in [("noises", noises), ("reals", reals), ("losses", torch.stack(history))]:
        store(f"gan.{name}", x)
    for path, (x, turn) in parts.items():
        store(f"gan.after.{path}", turn(x))


def loss_scale() -> None:
    scaler, x = torch.amp.GradScaler("cpu", 1024.0, growth_interval=3), nn.Parameter(normal(1))
    optimizer, history = torch.optim.SGD([x], 0.1), []
    store("loss scale.start", x)
    for step in range(20):
        optimizer.zero_grad()
        scaler.scale((x * x).sum() * (float("inf") if step % 7 in (2, 3) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        history.append([scaler.get_scale(), x.item()])
    store("loss scale.history", torch.tensor(history))


for write in [simple_layers, norms, activations, losses, attention, recurrent, gan, loss_scale]:
    write()
save_file(stored, Path(__file__).with_name("layers.safetensors"))
