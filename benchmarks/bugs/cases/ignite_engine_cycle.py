"""A sweep gives each trial a new model and a new engine, with one handler."""

import torch
from ignite.engine import Events, create_supervised_trainer


def check_loss(engine):
    if engine.state.output > 100:
        engine.terminate()


def workload():
    batches = [(torch.randn(8, 64), torch.randn(8, 64))]

    def trial():
        model = torch.nn.Linear(64, 64)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        trainer = create_supervised_trainer(model, optimizer, torch.nn.MSELoss())
        trainer.add_event_handler(Events.EPOCH_COMPLETED, check_loss)
        trainer.run(batches)

    return trial
