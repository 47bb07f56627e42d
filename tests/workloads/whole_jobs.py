"""Jobs whose first steps say little about the rest. Run it as `whole_jobs.py FUNCTION N`."""

import sys

import torch
from torch import nn

MIB = 1024**2


def scratch(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def layer(width=64):
    model = nn.Linear(width, width, device="cuda")
    return model, torch.optim.AdamW(model.parameters())


def train(model, optimizer, n):
    model(torch.ones(n, model.in_features, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def evaluates_first(n):
    model = nn.Linear(4096, 4096, device="cuda")  # 64 MiB, and four times that under AdamW
    with torch.no_grad():
        for _ in range(10):
            model(torch.ones(n, 4096, device="cuda"))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(10):
        train(model, optimizer, n)


def late_second_optimizer(n):
    small, large = layer(), layer(4096)
    step = 0
    while True:
        train(*(large if (step := step + 1) == 2000 else small), n)


def decodes_after_its_loop(n):
    model, _ = layer()
    with torch.no_grad():
        for _ in range(20):
            model(torch.ones(n, 64, device="cuda"))
    scratch(30 * n)


def validates_late(n, every=200):
    model, optimizer = layer()
    step = 0
    while True:
        train(model, optimizer, n)
        if (step := step + 1) % every == 0:
            report(n)


def report(n):
    with torch.no_grad():
        scratch(30 * n)


def validates_very_late(n):
    validates_late(n, every=10**9)


def validates_on_one_line(n):
    model, optimizer = layer()
    for step in range(1, 10**9):
        train(model, optimizer, n)
        if step % 10**8 == 0: report(n)  # fmt: skip  # noqa: E701


def unfreezes_very_late(n):
    model, optimizer = layer()
    model.weight.requires_grad = False
    for step in range(10**9):
        train(model, optimizer, n)
        if step == 10**8:
            model.weight.requires_grad = True


def has_a_larger_stage(n):
    model, optimizer = layer()
    for size in (n, 2**20):
        for _ in range(2000):
            train(model, optimizer, size)


def decodes_by_hand(n):
    (model, _), cache = layer(), scratch(0)
    with torch.no_grad():
        for _ in range(50):
            model(torch.ones(1, 64, device="cuda"))
            cache = torch.cat([cache, scratch(n)])


def lightning_validates_seldom(n):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = nn.Linear(4, 4)

        def training_step(self, batch):
            return self.model(batch).sum()

        def validation_step(self, _):
            scratch(300 * n)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    data = torch.utils.data.DataLoader(torch.zeros(64, 4))
    seldom = {"max_epochs": 10**6, "check_val_every_n_epoch": 10**5, "num_sanity_val_steps": 0}
    lightning.Trainer(logger=False, **seldom).fit(Task(), data, data)


def ends_slowly(n):
    model, optimizer = layer()
    for _ in range(10):
        train(model, optimizer, n)
    while True:
        scratch(1)


def small_sample(n):
    model, optimizer = layer()
    for _ in range(10):
        train(model, optimizer, min(n, 32))


def selects_by_value(n):
    model, optimizer = layer(2048)
    for _ in range(10):
        scores = model(torch.ones(n, 2048, device="cuda"))
        scores[scores > 0.5].sum().backward()
        optimizer.step()


def skips_an_expert(n):
    experts = nn.ModuleList(nn.Linear(64, 64, device="cuda") for _ in range(2))
    optimizer = torch.optim.AdamW(experts.parameters())
    for _ in range(10):
        out = experts[0](torch.ones(n, 64, device="cuda"))
        if out.detach().sum() > 0.5:
            out = experts[1](out)
        out.sum().backward()
        optimizer.step()


def leaks(n):
    model, optimizer = layer()
    kept = []
    while True:
        train(model, optimizer, n)
        kept.append(scratch(n))


def compiled(n):
    model, optimizer = layer()
    loss = torch.compile(lambda x: model(x).relu().sum(), backend="aot_eager")
    while True:
        loss(torch.ones(n, 64, device="cuda")).backward()
        optimizer.step()


def data_parallel(n):
    torch.distributed.init_process_group("nccl")
    torch.cuda.set_device(torch.distributed.get_rank() % torch.cuda.device_count())
    model, optimizer = layer()
    wrapped, group = nn.parallel.DistributedDataParallel(model), torch.distributed.new_group([0, 1])
    while True:
        wrapped(torch.ones(n, 64, device="cuda")).sum().backward()
        optimizer.step()
        torch.distributed.all_reduce(torch.ones(1, device="cuda"), group=group)


def generates(n, tokens=100):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 1024, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 64}
    with torch.device("cuda"):
        model = LlamaForCausalLM(LlamaConfig(**sizes)).eval()
    prompt = torch.ones(n, 2, dtype=torch.long, device="cuda")
    model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=0)


def trainer_validates_late(n):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(vocab_size=32_768, n_positions=64, n_embd=8, n_layer=1, n_head=1))
    data = [{"input_ids": torch.arange(64), "labels": torch.arange(64)}] * 64
    sizes = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": n}
    late = {"max_steps": 10**6, "eval_strategy": "steps", "eval_steps": 10**5, "save_steps": 10**5}
    options = TrainingArguments("out", **sizes, **late, report_to=[])
    Trainer(model, options, train_dataset=data, eval_dataset=data).train()
    print("the script has reached its end")


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(int, sys.argv[2:]))
