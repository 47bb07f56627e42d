"""Workloads whose cause is easily mistaken for another."""

import ctypes
import time

import torch

import memleak

KEPT = []
malloc = ctypes.CDLL(None).malloc


@memleak.scenario(steps=128)
def hook_on_a_node():
    weight = torch.ones(3001, requires_grad=True)

    def step():
        hidden = weight.tanh()

        def record_norm(inputs, outputs):
            hidden.norm()

        hidden.grad_fn.register_hook(record_norm)
        hidden.sum().backward()

    return step


@memleak.scenario(steps=128)
def gradients_with_graphs():
    weight = torch.ones(3001, requires_grad=True)
    while True:
        weight.tanh().square().sum().backward(create_graph=True)
        yield


@memleak.scenario(steps=256)
def prefixes():
    while True:
        KEPT.append(torch.zeros(len(KEPT) + 1))
        yield


@memleak.scenario(steps=512)
def native():
    while True:
        torch.zeros(50_000)
        malloc(2048)
        yield


@memleak.scenario(steps=512)
def native_beside_a_log():
    while True:
        KEPT.append(len(KEPT) / 3)
        malloc(2048)
        yield


def no_native_leak():
    while True:
        torch.zeros(50_000).split(1000)
        yield


def compiled():
    double = torch.compile(lambda tensor: tensor * 2)
    while True:
        KEPT.append(double(torch.ones(3001)))
        yield


def compiled_and_healthy():
    def slow_compiler(graph, inputs):
        time.sleep(4)
        return graph

    double = torch.compile(lambda tensor: tensor * 2, backend=slow_compiler)
    return lambda: double(torch.ones(3001))


def slow_step():
    return lambda: time.sleep(0.2)
