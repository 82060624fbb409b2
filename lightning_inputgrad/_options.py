"""Checks the options of the callback and the strategy, and merges them if a Trainer has several of those."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from pytorch_lightning import Trainer

from lightning_inputgrad._evaluation.freezing import parse_patterns
from lightning_inputgrad._evaluation.seams import STAGES, stage_of

Inputs = bool | int | str | Sequence[int | str] | None

_FLAGS = ("enable_grad", "ordered", "exact_sharding", "stop_at_shortest")
# These hold for the whole Trainer call, whatever `stages` says.
_FOR_ALL_STAGES = ("stop_at_shortest", "sync_timeout")


class Options(NamedTuple):
    """The merged options for one ``fit``, ``validate``, ``test`` or ``predict`` call."""

    # Whether this call's stage is among the `stages` of a callback or of the strategy.
    acts: bool
    inputs: tuple[str | int | bool, ...]
    keep_trainable: tuple[str, ...]
    enable_grad: bool | None = None
    seed: int | None = None
    ordered: bool = False
    exact_sharding: bool = True
    stop_at_shortest: bool = False
    sync_timeout: timedelta | None = None


class HasOptions:
    """Marks the callback and the strategy, so that each can find the others on a Trainer."""

    # What the user gave, as plain data so that pickles name nothing private.
    _inputgrad_options: dict[str, Any]

    def _set_options(
        self, inputs: Inputs, keep_trainable: str | Iterable[str], stages: str | Iterable[str], **others: Any
    ) -> None:
        given = {name: value for name, value in others.items() if value is not None}
        _check(given)
        self._inputgrad_options = {
            "inputs": _parse_inputs(inputs),
            "keep_trainable": parse_patterns(keep_trainable),
            "stages": _parse_stages(stages),
            **given,
        }


def holders_on(trainer: Trainer) -> list[HasOptions]:
    """Our strategy and our callbacks, in the order in which the Trainer sets them up."""
    candidates = (trainer.strategy, *trainer.callbacks)  # type: ignore[attr-defined]
    return [candidate for candidate in candidates if isinstance(candidate, HasOptions)]


def options_of(trainer: Trainer, stage: str) -> Options:
    """``inputs`` and ``keep_trainable`` add up. Of the others, a value that the user gave beats a default."""
    given_to_each = [holder._inputgrad_options for holder in holders_on(trainer)]  # noqa: SLF001
    acting = [options for options in given_to_each if stage in options["stages"]]
    given = {}
    for name in Options._field_defaults:
        values = {
            options[name] for options in (given_to_each if name in _FOR_ALL_STAGES else acting) if name in options
        }
        if len(values) > 1:
            raise ValueError(
                f"This Trainer's `InputGradCallback`s and strategy were given different values of `{name}`: "
                f"{', '.join(sorted(map(str, values)))}. Give the option to one of them only."
            )
        if values:
            given[name] = values.pop()
    _check(given)
    inputs = tuple(selector for options in acting for selector in options["inputs"])
    patterns = tuple(pattern for options in acting for pattern in options["keep_trainable"])
    return Options(bool(acting), inputs, patterns, **given)


def announcement(trainer: Trainer, options: Options) -> str:
    """The line that tells the user what the plugin does in this Trainer call."""
    stage = {"validate": "validation", "test": "testing", "predict": "prediction"}[stage_of(trainer)]
    if not options.acts:
        return f"InputGradCallback: leaves {stage} as it is, because that is not among its `stages`."
    exceptions = f" except {', '.join(options.keep_trainable)}" if options.keep_trainable else ""
    grad_mode = "lifts inference mode" if options.enable_grad is False else "keeps grad mode on"
    shards = "without padding" if options.exact_sharding else "with padding"
    ranks = f" It splits the loaders {shards}, and merges the ranks' results." if trainer.world_size > 1 else ""
    return f"InputGradCallback: in {stage}, it freezes the parameters{exceptions} and {grad_mode}.{ranks}"


def _check(given: dict[str, Any]) -> None:
    for name in _FLAGS:
        if not isinstance(given.get(name, True), bool):
            raise TypeError(f"Expected `{name}` to be True or False, but got {given[name]!r}.")
    seed = given.get("seed", 0)
    timeout = given.get("sync_timeout", timedelta.max)
    if not isinstance(seed, int) or isinstance(seed, bool):
        raise TypeError(f"Expected `seed` to be an int, but got {seed!r}.")
    if not isinstance(timeout, timedelta):
        raise TypeError(f"Expected `sync_timeout` such as `timedelta(minutes=5)`, but got {timeout!r}.")
    if timeout <= timedelta(0):
        raise ValueError(f"Expected `sync_timeout` to be positive, but got {timeout!r}.")
    if given.get("ordered") and given.get("exact_sharding") is False:
        raise ValueError(
            "`ordered=True` runs each batch of one process once, and `exact_sharding=False` pads the shards. "
            "Remove one of the two options."
        )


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
