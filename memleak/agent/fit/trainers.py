"""Follows the trainers of transformers and Lightning, and hurries them on to their validation and end."""

from typing import Any

import wrapt

_STEPS_AFTER = 2  # that follow a validation, which may have left the allocator's blocks in other places
_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_VALIDATION, _SAVE = "the trainer's validation", "the trainer's save"


class Trainers:
    def __init__(self) -> None:
        self.are_running = self.are_hurried = False
        self.missed: list[str] = []  # by a trainer that was hurried to its end
        self._scheduled, self._seen, self._hurried_steps = list[str](), set[str](), 0
        wrapt.register_post_import_hook(self._follow_transformers, "transformers.trainer_callback")
        for package in _LIGHTNING:
            wrapt.register_post_import_hook(self._follow_lightning, f"{package}.trainer.call")

    def hurry(self) -> None:
        self.are_hurried = self.are_running

    def unseen(self) -> list[str]:
        return [one for one in self._scheduled if one not in self._seen]

    def _after_step(self, *, validates: bool, saves: bool) -> None:
        self.are_running, self._scheduled = True, [_VALIDATION] * validates + [_SAVE] * saves
        self._hurried_steps += self.are_hurried

    def _end(self) -> None:
        self.missed += [_VALIDATION] * (self.are_hurried and _VALIDATION in self.unseen())
        self.are_running = self.are_hurried = False
        self._scheduled, self._seen, self._hurried_steps = [], set(), 0

    def _follow_transformers(self, module: Any) -> None:
        def call_event(call: Any, _: object, arguments: Any, keywords: Any) -> Any:
            control, (event, options) = call(*arguments, **keywords), arguments[:2]
            if event == "on_step_end":
                self._after_step(validates=options.eval_strategy != "no", saves=options.save_strategy != "no")
                if self._hurried_steps == 1:  # what comes after each epoch comes at the end by itself
                    control.should_evaluate |= options.eval_strategy == "steps"
                    control.should_save |= options.save_strategy == "steps"
                control.should_training_stop |= self._hurried_steps > _STEPS_AFTER
            elif event in ("on_evaluate", "on_save") and self.are_running:
                self._seen.add(_SAVE if event == "on_save" else _VALIDATION)
            elif event == "on_train_end":
                self._end()
            return control

        wrapt.wrap_function_wrapper(module.CallbackHandler, "call_event", call_event)

    def _follow_lightning(self, module: Any) -> None:
        def call_hooks(call: Any, _: object, arguments: Any, keywords: Any) -> None:
            call(*arguments, **keywords)
            trainer, event = arguments[:2]
            if event == "on_train_batch_end":
                self._after_step(
                    validates=trainer.enable_validation, saves=bool(trainer.checkpoint_callbacks)
                )
                if self.are_hurried:  # it saves before it stops, and validates if this epoch is due
                    trainer.should_stop, trainer.check_val_every_n_epoch = (
                        True,
                        trainer.check_val_every_n_epoch and 1,
                    )
            elif event in ("on_validation_end", "on_train_epoch_end") and self.are_running:
                self._seen.add(_VALIDATION if event == "on_validation_end" else _SAVE)
            elif event == "on_train_end":
                self._end()

        wrapt.wrap_function_wrapper(module, "_call_callback_hooks", call_hooks)
