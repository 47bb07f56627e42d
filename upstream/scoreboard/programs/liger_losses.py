"""The losses among Liger-Kernel's baselines. liger.py says what a kernel is."""

import torch
from liger_layers import leaf
from torch.nn import functional as F


def backward_of(loss, unused=None, retain_graph=False):
    return lambda unused=unused: loss().backward(retain_graph=retain_graph)


def cross_entropy(dtype, B, T, V):
    logits, labels = leaf(B * T, V, dtype=dtype), torch.randint(V, (B * T,))
    return backward_of(lambda: F.cross_entropy(logits, labels))


def kl_div(dtype, B, T, V):
    found, wanted = leaf(B * T, V, dtype=dtype).log_softmax(-1), torch.randn(B * T, V).softmax(-1)
    return backward_of(lambda: F.kl_div(found, wanted, reduction="batchmean"), retain_graph=True)


def tvd(dtype, B, T, V):
    found, wanted = leaf(B * T, V, dtype=dtype).softmax(-1), torch.randn(B * T, V).softmax(-1)
    return backward_of(lambda: ((found - wanted).abs() / 2).sum() / (B * T), retain_graph=True)


def _jensen_shannon(student, teacher, by_row=False):
    def divergence(side):
        if by_row:
            return F.kl_div(middle.log(), side, reduction="none", log_target=True).sum(-1)
        return F.kl_div(middle.log(), side, reduction="batchmean", log_target=True)

    student, teacher = student.float(), teacher.float()
    ends = (student, teacher) if by_row else (teacher, student)
    middle = torch.lerp(ends[0].exp(), ends[1].exp(), 0.5)
    return (0.5 * divergence(teacher) + 0.5 * divergence(student)).sum()


def jsd(dtype, B, T, V, by_row=False):
    student, teacher = leaf(B * T, V, dtype=dtype).log_softmax(-1), torch.randn(B * T, V).log_softmax(-1)
    return backward_of(lambda: _jensen_shannon(student, teacher, by_row), retain_graph=True)


def linear_jsd(dtype, BT, H, V):
    """Here Liger's module shares the weights."""
    student_head, teacher_head = leaf(V, H, dtype=dtype), leaf(V, H, dtype=dtype)
    student, teacher = leaf(BT, H, dtype=dtype), torch.randn(BT, H, dtype=dtype)

    def loss():
        logits = F.linear(student, student_head), F.linear(teacher, teacher_head)
        return _jensen_shannon(*((one / 1.0).log_softmax(-1) for one in logits))

    return backward_of(loss)


def linear_cross_entropy(dtype, BT, H, V):
    head, unused = leaf(V, H, dtype=dtype), leaf(V, H, dtype=dtype)
    hidden, labels = leaf(BT, H, dtype=dtype), torch.randint(V, (BT,))
    return backward_of(lambda: F.cross_entropy(F.linear(hidden, head), labels), unused)


def _log_likelihoods(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels[..., None]).squeeze(-1)


def preference(dtype, B, T, H, V):
    """ORPO, CPO and SimPO differ only in what they do with B numbers."""
    head, unused = leaf(V, H, dtype=dtype), leaf(V, H, dtype=dtype)
    hidden, labels = leaf(B, T, H, dtype=dtype), torch.randint(V, (B, T))

    def loss():
        narrow = hidden @ head.T
        logits = narrow.float()
        supervised = F.cross_entropy(logits[: B // 2].flatten(0, 1), labels[: B // 2].flatten())
        chosen, rejected = _log_likelihoods(logits, labels).mean(-1).chunk(2)
        return supervised - F.logsigmoid(chosen - rejected).mean()

    return backward_of(loss, unused)


def kto(dtype, B, T, H, V):
    policy, reference, *unused = (torch.nn.Linear(H, V, dtype=dtype) for _ in range(4))
    hidden, reference_hidden = (torch.randn(B, T, H, dtype=dtype) for _ in range(2))
    labels, liked = torch.randint(V, (B, T)), torch.arange(B) % 2 == 0

    def forward():
        narrow = hidden @ policy.weight.T + policy.bias
        logits = narrow.float()
        return _log_likelihoods(logits, labels).mean(-1), logits[liked], logits[~liked]

    def loss():
        found, *logits = forward()  # noqa: RUF059
        with torch.no_grad():
            wanted = _log_likelihoods(reference_hidden @ reference.weight.T + reference.bias, labels).mean(-1)
        return (found - wanted).sigmoid().mean()

    return backward_of(loss, unused)


def grpo(dtype, B, T, H, V):
    """Its two levels of importance sampling differ only in what they do with B * T numbers."""
    policy, reference, *unused = (leaf(V, H, dtype=dtype) for _ in range(4))
    hidden, reference_hidden = leaf(B, T, H, dtype=dtype), torch.randn(B, T, H, dtype=dtype)
    labels = torch.randint(V, (B, T, 1))

    def loss():
        logits = hidden @ policy.T
        found = logits.float().log_softmax(-1).gather(-1, labels)
        with torch.no_grad():
            reference_logits = reference_hidden @ reference.T
            wanted = reference_logits.float().log_softmax(-1).gather(-1, labels)
        return (wanted - found).exp().mean()

    return backward_of(loss, unused)


def _distillation(distance, dtype, BT, H, V):
    student_head, teacher_head, *unused = (leaf(V, width, dtype=dtype) for width in (H // 2, H) * 2)
    student, *copies = (leaf(BT, H // 2, dtype=dtype) for _ in range(3))
    teacher, labels = torch.randn(BT, H, dtype=dtype), torch.randint(V, (BT,))

    def forward():
        narrow = student @ student_head.T, teacher @ teacher_head.detach().T
        found, wanted = (one.float() for one in narrow)
        return found, wanted, F.cross_entropy(found, labels)

    def loss():
        found, wanted, supervised = forward()
        return 0.5 * supervised + 0.5 * distance(found.div_(1.0), wanted.div_(1.0))

    return backward_of(loss, (unused, copies))


def distill_jsd(**sizes):
    def distance(found, wanted):
        sides = found.log_softmax(-1), wanted.log_softmax(-1)
        middle = 0.5 * sides[0].exp() + 0.5 * sides[1].exp()
        logarithm = middle.log()
        return sum(F.kl_div(logarithm, side, reduction="batchmean", log_target=True) for side in sides) / 2

    return _distillation(distance, **sizes)


def distill_cosine(**sizes):
    def distance(found, wanted):
        return 1 - F.cosine_similarity(F.normalize(found, dim=-1), F.normalize(wanted, dim=-1), dim=-1).mean()

    return _distillation(distance, **sizes)
