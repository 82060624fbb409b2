"""Points from an error in an evaluation to the option that may cure it. An error gets one note at most."""

import re

from lightning_inputgrad._utils.patching import add_note

_NO_GRAPH = re.compile(r"does(n't| not) require grad|requires_grad=False")
_UNWANTED_GRAPH = re.compile(
    "that requires grad|requires_grad flags of leaf|don't support automatic differentiation|Cowardly refusing"
    "|backward through the graph a second time|created explicitly by the user|out of memory|can't allocate memory"
)
_FROZEN = (
    "The parameters are frozen, so only what is computed from a marked tensor, or by a layer inside your own "
    "`torch.enable_grad()` block, has a graph. Mark the input with `inputs=` or `requires_grad_()`. For a derivative "
    "by a parameter, name it in `keep_trainable`."
)
_FLAG_WAS_READ = "Your code has read `requires_grad` of a frozen parameter as False. `keep_trainable` leaves it True."
_GRAD_MODE_ON = (
    "Grad mode is on in steps, hooks and data loading. If your code relies on Lightning's `no_grad` and has its own "
    "`torch.enable_grad()` blocks, pass `enable_grad=False` to the callback. Otherwise `detach()` the tensor, or put "
    "that part under `torch.no_grad()`."
)
_GRAD_MODE_OFF = "With `enable_grad=False`, only what runs inside `torch.enable_grad()` has a graph."


def lacks_graph(error: BaseException) -> bool:
    """Whether this is one of torch's complaints about a tensor that requires no grad."""
    return isinstance(error, RuntimeError) and bool(_NO_GRAPH.search(str(error)))


def explain(error: BaseException, enable_grad: bool | None, has_block: bool, has_read_flag: bool) -> None:
    """Note the likeliest cause on ``error``, unless its message names an option already."""
    message = str(error)
    if lacks_graph(error) or "optimizer got an empty parameter list" in message:
        is_off = enable_grad is False and not has_block and lacks_graph(error)
        note = _GRAD_MODE_OFF if is_off else _FROZEN
    elif "keep_trainable" in message or "enable_grad=" in message or enable_grad is False:
        note = ""
    elif _UNWANTED_GRAPH.search(message) or (has_block and not has_read_flag):
        note = _GRAD_MODE_ON
    else:
        note = ""
    if has_read_flag and "keep_trainable" not in message + note:
        note = f"{note} {_FLAG_WAS_READ}".lstrip()
    if note:
        add_note(error, note)
