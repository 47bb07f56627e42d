"""A server adds an adapter with its own head for each job, and deletes it afterwards."""

import itertools
from collections import OrderedDict

import torch
from peft import LoraConfig, get_peft_model


def adapter():
    return LoraConfig(r=2, target_modules=["body"], modules_to_save=["head"])


def workload():
    base = torch.nn.Sequential(OrderedDict(body=torch.nn.Linear(32, 32), head=torch.nn.Linear(32, 32)))
    model = get_peft_model(base, adapter())
    for job in itertools.count():
        model.add_adapter(f"job{job}", adapter())
        model.delete_adapter(f"job{job}")
        yield
