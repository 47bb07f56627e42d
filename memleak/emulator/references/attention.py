"""Flash, memory-efficient and cuDNN's attention."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from memleak.emulator.references.registry import aten, gradients, random_states, reference

_EFFICIENT_ALIGNMENT = 32  # of the rows of its log-sum-exp


@dataclass
class _Attention:
    """One call, with its tensors laid out as batch, head, position, feature."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    dropout: float
    is_causal: bool
    scale: float | None

    def _suits_fused_kernel(self) -> bool:
        """The CPU's own choice, so that the values equal those of a run on the CPU."""
        return not self.dropout and self.query.shape[-1] == self.value.shape[-1]

    def _keys_for_each_head(self) -> tuple[Tensor, Tensor]:
        groups = self.query.shape[1] // self.key.shape[1]
        if groups == 1:
            return self.key, self.value
        return self.key.repeat_interleave(groups, 1), self.value.repeat_interleave(groups, 1)

    def _by_formula(self) -> Tensor:
        bias, is_causal = self.bias, self.is_causal
        if bias is not None and is_causal:  # the formula takes one or the other
            hidden = torch.ones(bias.shape[-2:], dtype=torch.bool).triu(1)
            bias, is_causal = bias.masked_fill(hidden, -torch.inf), False
        output: Tensor = aten._scaled_dot_product_attention_math(
            self.query, *self._keys_for_each_head(), bias, self.dropout, is_causal, scale=self.scale
        )[0]
        return output

    def forward(self) -> tuple[Tensor, Tensor | None, int]:
        """Return the output, the log-sum-exp if the backward pass needs it, and the dropout's number."""
        if not self._suits_fused_kernel():
            number = random_states.save() if self.dropout else 0
            return self._by_formula(), None, number
        output, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(
            self.query, *self._keys_for_each_head(), 0, self.is_causal, attn_mask=self.bias, scale=self.scale
        )
        return output, logsumexp, 0

    def backward(
        self, grad: Tensor, output: Tensor, logsumexp: Tensor, seed: Tensor, wants_bias: bool = False
    ) -> tuple[Tensor, ...]:
        if wants_bias or not self._suits_fused_kernel():
            inputs = [self.query, self.key, self.value, *([self.bias] if wants_bias else [])]
            leaves = [tensor.requires_grad_() for tensor in inputs if tensor is not None]
            number = int(seed.flatten()[0].item()) if self.dropout else None
            with contextlib.nullcontext() if number is None else random_states.restored(number):
                return gradients([self._by_formula()], [grad], leaves)
        by_position = logsumexp[..., : self.query.shape[2]].transpose(1, 2).contiguous().transpose(1, 2)
        for_query, *others = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, self.query, *self._keys_for_each_head(), output, by_position, 0, self.is_causal,
            attn_mask=self.bias, scale=self.scale,
        )  # fmt: skip
        heads = self.key.shape[1]
        if heads != self.query.shape[1]:
            others = [tensor.unflatten(1, (heads, -1)).sum(2) for tensor in others]
        return for_query, *others


def _flash(query: Tensor, key: Tensor, value: Tensor, dropout: float, causal: bool, scale: Any) -> _Attention:
    """Flash attention aligns its causal mask with the last key, where the others take the first."""
    rows, columns = query.shape[2], key.shape[2]
    if not causal or rows == columns:
        return _Attention(query, key, value, None, dropout, causal, scale)
    bias = query.new_full((rows, columns), -torch.inf).triu(columns - rows + 1)
    return _Attention(query, key, value, bias, dropout, False, scale)


@reference("_scaled_dot_product_flash_attention")
def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0,
    causal: bool = False,
    *_: Any,
    scale: Any = None,
) -> tuple[Any, ...]:
    output, logsumexp, number = _flash(query, key, value, dropout, causal, scale).forward()
    is_pair = aten._scaled_dot_product_flash_attention.default._schema.returns[6].name == "rng_state"
    return output, logsumexp, None, None, 0, 0, torch.tensor([number] * (1 + is_pair)), None, None


@reference("_scaled_dot_product_flash_attention_backward")
def flash_backward(grad: Tensor, *arguments: Any, scale: Any = None) -> tuple[Tensor, ...]:
    query, key, value, output, logsumexp, _, _, _, _, dropout, causal, seed, _ = arguments
    attention = _flash(query.detach(), key.detach(), value.detach(), dropout, causal, scale)
    return attention.backward(grad, output, logsumexp, seed)


@reference("_scaled_dot_product_efficient_attention")
def efficient(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, _: bool, dropout: float = 0,
    causal: bool = False, *, scale: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    output, logsumexp, number = _Attention(query, key, value, bias, dropout, causal, scale).forward()
    if logsumexp is not None:
        logsumexp = functional.pad(logsumexp, (0, -logsumexp.shape[-1] % _EFFICIENT_ALIGNMENT))
    return output, logsumexp, torch.tensor(number), None


@reference("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(grad: Tensor, *arguments: Any, scale: Any = None) -> tuple[Tensor | None, ...]:
    query, key, value, bias, output, logsumexp, seed, _, dropout, wanted, *causal = arguments
    attention = _Attention(query.detach(), key.detach(), value.detach(), bias, dropout, any(causal), scale)
    return (*attention.backward(grad, output, logsumexp, seed, bias is not None and wanted[3]), None)[:4]


@reference("_scaled_dot_product_cudnn_attention")
def cudnn(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_training: bool, dropout: float = 0,
    causal: bool = False, *_: Any, scale: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    output, logsumexp, number = _Attention(query, key, value, bias, dropout, causal, scale).forward()
    return output, logsumexp if is_training else None, None, None, 0, 0, torch.tensor(number), None, None


@reference("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(grad: Tensor, *arguments: Any, scale: Any = None) -> tuple[Tensor, ...]:
    query, key, value, output, logsumexp, seed, _, bias, _, _, _, _, dropout, causal = arguments
    attention = _Attention(query.detach(), key.detach(), value.detach(), bias, dropout, causal, scale)
    return attention.backward(grad, output, logsumexp.flatten(2), seed)
