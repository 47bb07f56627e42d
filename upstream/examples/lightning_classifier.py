"""Train a small classifier with Lightning. It knows nothing of memleak."""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FEATURES = 32
CLASSES = 100
BATCH = 16


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, CLASSES))

    def training_step(self, batch):
        features, labels = batch
        logits = self.layers(features)
        loss = nn.functional.cross_entropy(logits, labels)
        self.log("train_loss", loss)
        return {"loss": loss, "logits": logits.detach()}

    def validation_step(self, batch):
        features, labels = batch
        self.log("validation_loss", nn.functional.cross_entropy(self.layers(features), labels))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class KeepOutputs(lightning.Callback):
    """Collects the logits of every training batch, for a metric that is never computed."""

    def __init__(self):
        self.logits = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_index):
        self.logits.append(outputs["logits"].clone())


def batches(count):
    examples = TensorDataset(torch.randn(count * BATCH, FEATURES), torch.randint(CLASSES, (count * BATCH,)))
    return DataLoader(examples, batch_size=BATCH)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep-outputs", action="store_true")
    options = parser.parse_args()

    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        max_epochs=6,
        logger=False,
        enable_checkpointing=False,
        callbacks=[KeepOutputs()] if options.keep_outputs else [],
    )
    trainer.fit(Classifier(), batches(50), batches(4))


if __name__ == "__main__":
    main()
