"""Notes on the errors that frozen parameters or grad mode may have caused."""

import re

from lightning_inputgrad._utils.notes import add_note

_NO_GRAPH = re.compile(r"does(n't| not) require grad|requires_grad=False")
_FROZEN_NOTE = (
    "lightning_inputgrad has frozen the parameters, so only what is computed from a marked tensor has a graph. Mark "
    "the input with `inputs=` or `requires_grad_()`. For a derivative by a parameter, or by an activation that comes "
    "from integers such as tokens, name that layer in `keep_trainable`."
)
_UNWANTED_GRAPH = re.compile(
    "that requires grad|requires_grad flags of leaf|don't support automatic differentiation|Cowardly refusing"
    "|backward through the graph a second time|created explicitly by the user|out of memory|can't allocate memory"
)
_GRAD_MODE_ON_NOTE = (
    "lightning_inputgrad keeps grad mode on in steps, hooks and data loading. If your code relies on Lightning's "
    "`no_grad` and has its own `torch.enable_grad()` blocks, pass `enable_grad=False` to the callback or the strategy. "
    "Otherwise `detach()` the tensor, or put that part under `torch.no_grad()`."
)
_GRAD_MODE_OFF_NOTE = "With `enable_grad=False`, only what runs inside `torch.enable_grad()` has a graph."


def lacks_graph(error: BaseException) -> bool:
    """Whether this is one of torch's complaints about a tensor that requires no grad."""
    return isinstance(error, RuntimeError) and bool(_NO_GRAPH.search(str(error)))


def explain_freezing(error: BaseException) -> None:
    if lacks_graph(error) or "optimizer got an empty parameter list" in str(error):
        add_note(error, _FROZEN_NOTE)


def explain_grad_mode(error: BaseException, enable_grad: bool) -> None:
    if enable_grad and isinstance(error, RuntimeError) and _UNWANTED_GRAPH.search(str(error)):
        add_note(error, _GRAD_MODE_ON_NOTE)
    elif not enable_grad and lacks_graph(error):
        add_note(error, _GRAD_MODE_OFF_NOTE)
