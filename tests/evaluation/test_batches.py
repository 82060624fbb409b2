"""``inputs``, and what is left of a batch once it has ended."""

import gc
import weakref
from collections import Counter, OrderedDict, UserDict, namedtuple
from dataclasses import dataclass
from operator import attrgetter, itemgetter

import pytest
import pytorch_lightning as pl
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError, SpearmanCorrCoef

from lightning_inputgrad import InputGradCallback
from lightning_inputgrad._utils import containers
from lightning_inputgrad._utils.containers import tensors_in
from tests.support.models import (
    GEOMETRIC_IMPORTS,
    Stream,
    as_batches,
    loader,
    module,
    points,
    score,
    trainer,
    true_score,
    true_slope,
)

Pair = namedtuple("Pair", "x label")


@dataclass
class Record:
    x: torch.Tensor
    label: torch.Tensor


@dataclass(slots=True)
class Slotted:
    x: torch.Tensor


class Plain:
    def __init__(self, x):
        self.x, self.itself = x, self


def graph(x):
    if not GEOMETRIC_IMPORTS:
        pytest.skip("PyTorch Geometric does not support this torch")
    from torch_geometric.data import Batch, Data

    return Batch.from_data_list([Data(pos=part, z=torch.arange(len(part))) for part in x.split(2)])


LABEL = torch.arange(4)
BATCHES = {
    "tensor": (lambda x: x, True, lambda batch: batch),
    "tuple": (lambda x: (LABEL, x), 1, itemgetter(1)),
    "negative index": (lambda x: [LABEL, x], -1, itemgetter(1)),
    "dict": (lambda x: {"x": x, "label": LABEL, "name": "a"}, "x", itemgetter("x")),
    "ordered dict": (lambda x: OrderedDict(x=x), ["x"], itemgetter("x")),
    "user dict": (lambda x: UserDict(x=x), "x", itemgetter("x")),
    "nested": (lambda x: {"a": [{"x": x}, LABEL]}, "a", lambda batch: batch["a"][0]["x"]),
    "named tuple": (lambda x: Pair(x, LABEL), "x", attrgetter("x")),
    "dataclass": (lambda x: Record(x, LABEL), "x", attrgetter("x")),
    "slots": (Slotted, True, attrgetter("x")),
    "object": (Plain, "x", attrgetter("x")),
    "graph": (graph, "pos", attrgetter("pos")),
    "whole graph": (graph, True, attrgetter("pos")),
}


@pytest.mark.parametrize("kind", BATCHES)
def test_marked_input_is_a_fresh_leaf(kind):
    build, inputs, pick = BATCHES[kind]

    def step(self, batch):
        assert type(batch) is type(stored)
        self.net(pick(batch)).sum().backward()
        return pick(batch).grad

    stored = build(points(4))
    slopes = trainer(pl, InputGradCallback(inputs)).predict(module(pl, step=step), as_batches(stored, stored))
    assert_close(slopes, [true_slope(points(4))] * 2)
    assert not pick(stored).requires_grad
    assert pick(stored).grad is None


@pytest.mark.parametrize("kind", BATCHES)
def test_marking_in_the_step_does_not_reach_the_data_set(kind):
    build, _, pick = BATCHES[kind]
    stored = build(points(4))
    model = module(pl, step=lambda self, batch: score(self.net, pick(batch)))
    assert_close(trainer(pl, InputGradCallback()).predict(model, as_batches(stored)), [true_score(points(4))])
    assert not pick(stored).requires_grad


def test_only_the_named_entry_is_marked():
    model = module(pl, step=lambda self, batch: [tensor.requires_grad for tensor in batch])
    assert trainer(pl, InputGradCallback(1)).predict(model, as_batches([points(1), points(1)])) == [[False, True]]


def test_stream_and_data_made_in_inference_mode():
    with torch.inference_mode():
        rows = points(5).split(2)
    scores = trainer(pl, InputGradCallback()).predict(module(pl), DataLoader(Stream(rows), batch_size=None))
    assert_close(torch.cat(scores), true_score(points(5)))


@pytest.mark.parametrize(
    ("batch", "inputs", "message"),
    [
        ({"pos": points(1), "z": LABEL}, "x", r"names 'x'.*\['pos', 'z'\]"),
        ((points(1),), 1, r"names 1.*\[0\]"),
        (Record(points(1), LABEL), "y", r"names 'y'.*\['x', 'label'\]"),
        (points(1), 0, "single tensor. Use `inputs=True`"),
        ({"z": LABEL}, "z", "torch.int64.*convert"),
    ],
)
def test_input_that_cannot_be_marked(batch, inputs, message):
    model = module(pl)
    with pytest.raises(ValueError, match=message):
        trainer(pl, InputGradCallback(inputs)).test(model, as_batches(batch))
    assert model.net.head.weight.requires_grad


@pytest.mark.parametrize("kind", BATCHES)
def test_predictions_hold_no_graph(kind):
    build, _, pick = BATCHES[kind]
    model = module(pl, step=lambda self, x: build(x.requires_grad_() * 2))
    (prediction,) = trainer(pl, InputGradCallback()).predict(model, loader(4, 4))
    assert not pick(prediction).requires_grad
    assert_close(pick(prediction), 2 * points(4))


@pytest.fixture
def _no_garbage_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("_no_garbage_collector")
@pytest.mark.parametrize("stage", ["validate", "predict"])
def test_graph_of_an_output_is_freed_at_once(stage):
    earlier, alive = [], []

    def step(self, x):
        alive.append(sum(leaf() is not None for leaf in earlier))
        leaf = x.clone()
        earlier.append(weakref.ref(leaf))
        return {"score": score(self.net, leaf)}

    getattr(trainer(pl, InputGradCallback()), stage)(module(pl, step=step), loader(8, 2))
    assert alive == [0] * 4


@pytest.mark.usefixtures("_no_garbage_collector")
@pytest.mark.filterwarnings("ignore:Metric `SpearmanCorrcoef`")
@pytest.mark.parametrize("call", ["update", "forward"])
@pytest.mark.parametrize("kind", [MeanSquaredError, SpearmanCorrCoef])
def test_metric_keeps_no_batch_alive(kind, call):
    earlier, alive = [], []

    def step(self, x):
        alive.append(sum(leaf() is not None for leaf in earlier))
        leaf = x.clone()
        earlier.append(weakref.ref(leaf))
        getattr(self.metric, call)(score(self.net, leaf), x[:, 0])

    model = module(pl, step=step)
    model.metric = kind()
    trainer(pl, InputGradCallback()).test(model, loader(8), verbose=False)
    assert alive == [0] * 4
    assert_close(model.metric.compute(), kind()(true_score(points(8)), points(8)[:, 0]))


@pytest.mark.parametrize(
    ("batch", "path", "pick"),
    [
        ({"pde": {"x": points(1), "u": points(1)}}, "pde.x", lambda batch: batch["pde"]["x"]),
        ({"pde.x": points(1), "pde": {"x": points(1)}}, "pde.x", lambda batch: batch["pde.x"]),
        ([{"a.b": Record(points(1), points(1))}], "0.a.b.x", lambda batch: batch[0]["a.b"].x),
        ({"pde": [points(1), points(1)], "wall": None}, ["pde.-1", "wall.x"], lambda batch: batch["pde"][1]),
    ],
)
def test_dotted_path_marks_only_its_entry(batch, path, pick):
    def step(self, batch):
        return [tensor is pick(batch) for tensor in tensors_in(batch) if tensor.requires_grad]

    assert trainer(pl, InputGradCallback(path)).predict(module(pl, step=step), as_batches(batch)) == [[True]]


def test_with_several_loaders_one_must_have_the_name():
    def marked(inputs, step=lambda self, batch: [tensor.requires_grad for tensor in batch.values()]):
        loaders = [as_batches({"u": points(1)}), as_batches({"x": points(1)})]
        return trainer(pl, InputGradCallback(inputs)).predict(module(pl, step=step), loaders)

    assert marked("x") == [[[False]], [[True]]]
    with pytest.raises(ValueError, match="names 'y'"):
        marked("y")
    with pytest.raises(ValueError, match=r"names 'y'.*\['u'\]"):
        marked("y", lambda self, batch: self.net(batch["u"]).sum().backward())


def test_long_ring_of_objects_is_walked_once(monkeypatch):
    ring, opened, attributes_of = [Plain(None) for _ in range(3000)], Counter(), containers.attributes_of
    for node, neighbour in zip(ring, ring[1:] + ring[:1], strict=True):
        node.itself = neighbour
    monkeypatch.setattr(containers, "attributes_of", lambda own: opened.update([id(own)]) or attributes_of(own))
    samples = containers.map_tensors([Record(points(1), ring[0]) for _ in range(50)], torch.neg)
    assert {opened[id(node)] for node in ring} == {1}
    assert samples[-1].label is ring[0]

    ring[-1].x = points(4)
    model = module(pl, step=lambda self, batch: score(self.net, batch.x))
    assert_close(trainer(pl, InputGradCallback("x")).predict(model, as_batches(ring[-1])), [true_score(points(4))])
    assert not ring[-1].x.requires_grad


@pytest.mark.filterwarnings("ignore:Found `dataloader_iter`")
def test_step_that_takes_the_iterator():
    def test_step(self, dataloader_iter):
        seen.append(score(self.net, next(dataloader_iter)[0]))

    seen = []
    trainer(pl, InputGradCallback()).test(module(pl, test_step=test_step), loader(5), verbose=False)
    assert_close(torch.cat(seen), true_score(points(5)))
    with pytest.raises(ValueError, match="cannot mark batches"):
        trainer(pl, InputGradCallback(inputs=True)).test(module(pl, test_step=test_step), loader(5))


@pytest.mark.parametrize("inputs", [None, True])
def test_a_tensor_keeps_its_attributes(inputs):
    x = points(2)
    x.unit = "metre"
    model = module(pl, step=lambda self, x: x.unit)
    assert trainer(pl, InputGradCallback(inputs)).predict(model, as_batches(x)) == ["metre"]
