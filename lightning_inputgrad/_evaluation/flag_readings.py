"""Guards a program that reads ``requires_grad`` of a frozen parameter, and so gets ``False``.

Reading alone is harmless, and gets a warning. But a program that then trains has probably chosen what to train by the
flag, and would silently leave out what we have frozen. That raises.
"""

from collections.abc import Callable
from types import FrameType
from weakref import WeakSet, WeakValueDictionary

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_inputgrad._upstream.torch_private import BackwardPass
from lightning_inputgrad._utils.graph import leaves_behind

# The attribute that marks the zeros with which `activations.py` stands in for frozen weights.
ZERO_MARK = "stands_for_frozen_weights"
_MESSAGE = (
    "This program has read `requires_grad` of parameters that lightning_inputgrad had frozen, and now trains or "
    "differentiates by others. A list of the trainable parameters would lack the frozen ones. Name those that should "
    "train in `keep_trainable`, such as `keep_trainable='*'`, or freeze them yourself with `requires_grad_(False)`."
)


class FlagReadings:
    """What the program has read during one freeze. Parameters go by their id."""

    def __init__(self, has_chosen: bool) -> None:
        # With `keep_trainable`, the user has said what trains.
        self._has_chosen = has_chosen
        # Is told the frame of each reading of a frozen flag.
        self.on_reading: Callable[[FrameType], None] | None = None
        # The parameters that were ever read as frozen, and those of them that the program has not set or thawed since.
        self.ever_misread: set[int] = set()
        self._misread: set[int] = set()
        # What may have been chosen beside those: parameters that were read as trainable, and optimizers built since.
        self._chosen: WeakValueDictionary[int, nn.Parameter] = WeakValueDictionary()
        self._optimizers: WeakSet[Optimizer] = WeakSet()

    def note_frozen(self, parameter: nn.Parameter, frame: FrameType) -> None:
        self.ever_misread.add(id(parameter))
        if not self._has_chosen:
            self._misread.add(id(parameter))
        if self.on_reading is not None:
            self.on_reading(frame)

    def note_trainable(self, parameter: nn.Parameter) -> None:
        self._chosen[id(parameter)] = parameter

    def note_decision(self, parameter: nn.Parameter) -> None:
        """The program has set this flag, or has given the parameter to an optimizer."""
        self._misread.discard(id(parameter))

    def note_optimizer(self, optimizer: Optimizer) -> None:
        if self._misread:
            self._optimizers.add(optimizer)

    def check_optimizer(self, optimizer: Optimizer) -> None:
        if self._misread and optimizer in self._optimizers:
            raise RuntimeError(_MESSAGE)

    def check_backward(self, backward_pass: BackwardPass) -> None:
        if not self._misread:
            return
        outputs = [output for output in backward_pass.outputs if isinstance(output, Tensor)]
        ends = backward_pass.inputs or leaves_behind(*outputs)
        if any(id(end) in self._chosen or hasattr(end, ZERO_MARK) for end in ends):
            raise RuntimeError(_MESSAGE)
