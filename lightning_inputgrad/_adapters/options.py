"""The options of the callback and the strategy, and their checks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from pytorch_lightning import Trainer

from lightning_inputgrad._core.freezing import parse_patterns

STAGES = ("validate", "test", "predict")

Inputs = bool | int | str | Sequence[int | str] | None


@dataclass(frozen=True)
class Options:
    inputs: tuple[str | int | bool, ...]
    keep_trainable: tuple[str, ...]
    stages: tuple[str, ...]
    enable_grad: bool = True  # also for pickles from before the option

    @classmethod
    def parse(
        cls, inputs: Inputs, keep_trainable: str | Iterable[str], stages: str | Iterable[str], enable_grad: bool
    ) -> "Options":
        _check_flag("enable_grad", enable_grad)
        return cls(_parse_inputs(inputs), parse_patterns(keep_trainable), _parse_stages(stages), enable_grad)


class RankOptions(NamedTuple):
    """What only the strategy takes."""

    exact_sharding: bool = True
    ordered: bool = False
    stop_at_shortest: bool = False

    def check(self) -> None:
        for name, value in self._asdict().items():
            _check_flag(name, value)
        if self.ordered and not self.exact_sharding:
            raise ValueError(
                "`ordered=True` runs each batch of one process once, and `exact_sharding=False` pads the shards. "
                "Remove one of the two options."
            )


class HasOptions:
    """Marks the callback and the strategy, so that each can find the other on a Trainer."""

    _inputgrad_options: Options

    @staticmethod
    def on(trainer: Trainer) -> list["HasOptions"]:
        """Those that the Trainer has. The first one acts for all."""
        candidates = (trainer.strategy, *trainer.callbacks)  # type: ignore[attr-defined]
        return [candidate for candidate in candidates if isinstance(candidate, HasOptions)]

    @classmethod
    def combined(cls, trainer: Trainer, stage: str) -> Options | None:
        """Everything that any of them asks for in ``stage``, or ``None`` if all leave it out."""
        asked = [holder._inputgrad_options for holder in cls.on(trainer)]  # noqa: SLF001
        asked = [options for options in asked if stage in options.stages]
        if not asked:
            return None
        inputs = tuple(selector for options in asked for selector in options.inputs)
        patterns = tuple(pattern for options in asked for pattern in options.keep_trainable)
        return Options(inputs, patterns, (stage,), any(options.enable_grad for options in asked))


def check_timeout(sync_timeout: object) -> None:
    if sync_timeout is None:
        return
    if not isinstance(sync_timeout, timedelta):
        raise TypeError(f"Expected `sync_timeout` such as `timedelta(minutes=5)`, but got {sync_timeout!r}.")
    if sync_timeout <= timedelta(0):
        raise ValueError(f"Expected `sync_timeout` to be positive, but got {sync_timeout!r}.")


def _check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"Expected `{name}` to be True or False, but got {value!r}.")


def _parse_inputs(inputs: Inputs) -> tuple[str | int | bool, ...]:
    if inputs is None or inputs is False:
        return ()
    if isinstance(inputs, (str, int)):
        return (inputs,)
    if isinstance(inputs, Sequence) and all(isinstance(i, (str, int)) and not isinstance(i, bool) for i in inputs):
        return tuple(inputs)
    raise TypeError(
        f"Expected `inputs` to be True, or a key, index or attribute name, or a list of them, but got {inputs!r}."
    )


def _parse_stages(stages: str | Iterable[str]) -> tuple[str, ...]:
    parsed = tuple(stages) if isinstance(stages, Iterable) and not isinstance(stages, str) else (stages,)
    if not parsed or any(stage not in STAGES for stage in parsed):
        raise ValueError(
            f"Expected `stages` to be one or more of {STAGES}, but got {stages!r}. "
            "'validate' includes the sanity check and validation inside `fit`."
        )
    return parsed
