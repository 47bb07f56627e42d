"""The layers among Liger-Kernel's baselines. liger.py says what a kernel is."""

import torch
from torch import nn
from torch.nn import functional as F
from transformers import Llama4TextConfig, LlamaConfig
from transformers.models.llama import modeling_llama as llama
from transformers.models.llama4 import modeling_llama4 as llama4


def leaf(*shape, dtype):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def multiply_once():
    """A thread's first matrix product allocates cuBLAS's workspace, which stays."""
    return leaf(2, 2, dtype=torch.float32) @ torch.ones(2, 2)


def with_kept_gradient(layer, inputs, unused=None):
    """Forward and backward, with an output gradient that is made once."""
    gradient = torch.randn_like(inputs)
    return lambda unused=unused: layer(inputs).backward(gradient, retain_graph=True)


def in_mode(mode, forward, gradient_like=torch.randn_like):
    if mode == "forward":
        multiply_once().sum().backward()  # the script has timed the backward pass by now
        return forward
    if mode == "backward":
        output = forward()
        gradient = gradient_like(output)
        return lambda: output.backward(gradient, retain_graph=True)

    def both():
        output = forward()
        output.backward(gradient_like(output), retain_graph=True)

    return both


def mlp(dtype, mode, B, T, hidden_size, intermediate_size, hidden_act):
    inputs = leaf(B, T, hidden_size, dtype=dtype)
    config = LlamaConfig(hidden_size=hidden_size, intermediate_size=intermediate_size, hidden_act=hidden_act)
    layer = llama.LlamaMLP(config).to(dtype)
    return in_mode(mode, lambda: layer(inputs))


def softmax(dtype, N):
    """The script measures one row, whatever the table says of M. So does that of relu_squared."""
    inputs = leaf(N, dtype=dtype)
    return in_mode("full", lambda: inputs.softmax(-1), torch.ones_like)


def relu_squared(dtype, N):
    inputs = leaf(N, dtype=dtype)
    return in_mode("full", lambda: inputs.relu().square(), torch.ones_like)


def layer_norm(dtype, M, N):
    return with_kept_gradient(nn.LayerNorm(N), leaf(M, N, dtype=dtype), unused=nn.LayerNorm(N))


def group_norm(dtype, M, C, H, channels_per_group):
    """The script runs forward and backward in each of its three modes."""
    layer, unused = (nn.GroupNorm(C // channels_per_group, C) for _ in range(2))
    return with_kept_gradient(layer, leaf(M, C, H, dtype=dtype), unused)


def rms_norm(dtype, M, H):
    return with_kept_gradient(llama.LlamaRMSNorm(H), leaf(M, H, dtype=dtype), unused=torch.ones(H))


def add_rms_norm(dtype, M, H):
    layer, inputs, residual = llama.LlamaRMSNorm(H), leaf(M, H, dtype=dtype), leaf(M, H, dtype=dtype)
    gradients = torch.randn_like(inputs), torch.randn_like(residual)

    def call(unused=[torch.ones(H) for _ in range(3)]):  # noqa: B006, B008
        total = inputs + residual
        torch.autograd.backward((layer(total), total), gradients)

    return call


def native_rms_norm(dtype, S, B, H):
    layer, inputs = nn.RMSNorm(H, eps=1e-6, dtype=dtype), leaf(S, B, H, dtype=dtype)

    def call():
        output = layer(inputs)
        output.sum().backward()

    return call


def chunked_swiglu(dtype, S, B, ffn_local):
    inputs = leaf(S, B, 2 * ffn_local, dtype=dtype)

    def call():
        inputs.grad = None
        gate, value = inputs.chunk(2, -1)
        output = F.silu(gate) * value
        output.sum().backward()

    return call


def _rotation(rotate, query, key):
    multiply_once()  # the transformers of that day made the angles with a matrix product
    gradients = torch.randn_like(query), torch.randn_like(key)
    return lambda: torch.autograd.grad(rotate(), (query, key), gradients, retain_graph=True)


def rope(dtype, T, H, num_q_heads, num_kv_heads):
    rotary = llama.LlamaRotaryEmbedding(LlamaConfig(hidden_size=H, num_attention_heads=num_q_heads))
    query, key = (
        leaf(1, T, heads, H // num_q_heads, dtype=dtype).transpose(1, 2)
        for heads in (num_q_heads, num_kv_heads)
    )
    positions = torch.arange(T)[None]
    cos, sin = rotary(key, positions)
    return _rotation(
        lambda kept=(rotary, positions): llama.apply_rotary_pos_emb(query, key, cos, sin), query, key
    )


def llama4_rope(dtype, T, H, num_q_heads, num_kv_heads):
    rotary = llama4.Llama4TextRotaryEmbedding(Llama4TextConfig(head_dim=H // num_q_heads))
    query, key = (leaf(1, T, heads, H // num_q_heads, dtype=dtype) for heads in (num_q_heads, num_kv_heads))
    positions = torch.arange(T)[None]
    angles = rotary(query, positions)
    return _rotation(lambda kept=(rotary, positions): llama4.apply_rotary_emb(query, key, angles), query, key)


def sparsemax(dtype, B, T, V):
    def project(scores):
        ordered, order = scores.sort(descending=True)  # noqa: RUF059
        sums = ordered.cumsum(-1)
        bounds = 1 + torch.arange(1, V + 1, device="cuda", dtype=dtype) * ordered
        chosen = bounds > sums
        count = chosen.sum(-1, keepdim=True).clamp(min=1)
        threshold = ((ordered * chosen).sum(-1, keepdim=True) - 1) / count
        return (scores - threshold).clamp(min=0)

    return with_kept_gradient(project, leaf(B * T, V, dtype=dtype))


def _convolved_attention(normalise, dtype, B, C, K, L):
    convolution, unused = (nn.Conv2d(C, C, K, padding=K // 2, dtype=dtype) for _ in range(2))

    def attend(scores):
        past = torch.ones(L, L, dtype=torch.bool, device="cuda").tril()
        lowest, zero = (torch.tensor(value, device="cuda", dtype=dtype) for value in (-1e9, 0.0))
        masked = scores.masked_fill(~past, lowest)
        weights, *kept = normalise(masked)  # noqa: RUF059
        return convolution(weights).masked_fill(~past, zero)

    return with_kept_gradient(attend, leaf(B, C, L, L, dtype=dtype), unused)


def multi_token_attention(**sizes):
    return _convolved_attention(lambda scores: [scores.softmax(-1)], **sizes)


def sparse_multi_token_attention(**sizes):
    def project(scores):
        ordered = scores.sort(descending=True).values
        sums = ordered.cumsum(-1)
        ranks = torch.arange(1, scores.shape[-1] + 1, device="cuda", dtype=scores.dtype)
        visible = ordered > -1e8
        chosen = (1 + ranks * ordered > sums) & visible
        count = chosen.sum(-1, keepdim=True)
        at_least_one = count.clamp(min=1)
        threshold = (sums.gather(-1, at_least_one - 1) - 1) / at_least_one.to(scores.dtype)
        threshold = torch.where(count == 0, torch.inf, threshold)
        return (scores - threshold).clamp(min=0), ordered, sums, visible, chosen

    return _convolved_attention(project, **sizes)


def neighborhood_attention(dtype, batch_size, seq_len, hidden_size, num_heads):
    """The window's width and dilation change the mask's values, and no size."""
    unused, (*projections, out) = ([nn.Linear(hidden_size, hidden_size) for _ in range(4)] for _ in range(2))

    def attend(hidden):
        query, key, value = (
            one(hidden).unflatten(-1, (num_heads, -1)).transpose(1, 2) for one in projections
        )
        scores = (query @ key.mT) * query.shape[-1] ** -0.5
        window = torch.ones(seq_len, seq_len, dtype=torch.bool, device="cuda")
        scores = scores.masked_fill(~window, -torch.inf)
        return out((scores.softmax(-1) @ value).transpose(1, 2).contiguous().flatten(2))

    return with_kept_gradient(attend, leaf(batch_size, seq_len, hidden_size, dtype=dtype), unused)


def experts(dtype, mode, T, E, H, intermediate_dim, K):
    inputs = leaf(T, H, dtype=dtype)
    # The script scales its weights, so the unscaled ones stay alive behind the graph.
    up = leaf(E, 2 * intermediate_dim, H, dtype=dtype) * 0.02
    down = leaf(E, H, intermediate_dim, dtype=dtype) * 0.02
    scores, chosen = torch.randn(T, E).topk(K)
    shares, chosen = scores.softmax(-1).to(dtype).requires_grad_(), chosen.int()

    def forward():
        total = torch.zeros_like(inputs)
        by_expert = F.one_hot(chosen.long(), E).permute(2, 1, 0)
        for (expert,) in by_expert.sum((1, 2)).nonzero():
            slots, tokens = by_expert[expert].nonzero(as_tuple=True)
            gate, value = F.linear(inputs[tokens], up[expert]).chunk(2, -1)
            output = F.linear(F.silu(gate) * value, down[expert]) * shares[tokens, slots, None]
            total.index_add_(0, tokens, output)
        return total

    return in_mode(mode, forward)
