"""Opens what releases up to 0.2 pickled. Their pickles name private modules, and hold the options in another form."""

import importlib
import sys
from types import ModuleType
from typing import Any

# Each old module, and the one that has its names now.
_MOVED = {
    "_adapters.callback": "",
    "_adapters.options": "._pickles",
    "_adapters.strategy": "",
    "_core.mode": "",
    "_ranks.gathering": "",
    "_ranks.rendezvous": "",
}
# What a strategy kept beside its `Options`, with the value that it had if the user gave none.
_STRATEGY_DEFAULTS = {"exact_sharding": True, "ordered": False, "stop_at_shortest": False, "sync_timeout": None}


class Options(dict):
    """Was a dataclass, and its fields are today's keys."""

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.update(fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def migrate_strategy(state: dict[str, Any]) -> dict[str, Any]:
    if isinstance(options := state["_inputgrad_options"], Options):
        state.pop("_coordinator", None)
        for name, default in _STRATEGY_DEFAULTS.items():
            if (value := state.pop(f"_{name}", default)) != default:
                options[name] = value
    return state


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> Any:
        new = _MOVED.get(self.__name__.partition(".")[2])
        if new is None or name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(f"lightning_inputgrad{new}"), name)


def register_old_modules() -> None:
    for old in _MOVED:
        for name in (f"lightning_inputgrad.{old}", f"lightning_inputgrad.{old.rpartition('.')[0]}"):
            sys.modules.setdefault(name, _Moved(name))
