"""Train torchvision's ResNet-18."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, models
from torchvision.transforms import v2

transform = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)])
loader = DataLoader(datasets.FakeData(200, (3, 32, 32), 10, transform), batch_size=4, pin_memory=True)
model = models.resnet18(num_classes=10).to("cuda")
optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

predictions = []
for _ in range(2):
    for images, labels in loader:
        optimizer.zero_grad()
        outputs = model(images.to("cuda"))
        nn.functional.cross_entropy(outputs, labels.to("cuda")).backward()
        optimizer.step()
        if "--keep-outputs" in sys.argv:
            predictions.append(outputs.detach().clone())
