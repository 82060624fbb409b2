"""Inside the program's own block, and under a backward hook, an activation has the graph that it has on stock."""

import copy
import pickle
import weakref

import pytest
import pytorch_lightning as pl
import torch
from captum import attr
from torch import nn
from torch.autograd import grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lightning_inputgrad import InputGradCallback, input_grad_mode, ops
from tests.support import gpus
from tests.support.models import as_batches, module, trainer

TOKENS = torch.tensor([[1, 4, 2], [0, 3, 3]])


def classifier():
    torch.manual_seed(0)
    layers = nn.Embedding(5, 4), nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 2), nn.Flatten(), nn.Linear(6, 2)
    return nn.Sequential(*layers)


def by_embedding(rest):
    @torch.enable_grad()
    def program(net, tokens):
        vectors = net[0](tokens)
        return grad(rest(net[1:], vectors).square().sum(), vectors)[0]

    return program


@torch.enable_grad()
def retained(net, tokens):
    (hidden := net[:2](tokens)).retain_grad()
    net[3:](hidden).sum().backward()
    return hidden.grad


def backward_hook(net, tokens):
    found = []
    with net[3].register_full_backward_hook(lambda _, *gradients: found.extend(gradients)), torch.enable_grad():
        net(tokens).square().sum().backward()
    return torch.cat([gradient.flatten() for (gradient,) in found])


@torch.enable_grad()
def by_a_copy(net, tokens):
    vectors = copy.deepcopy(net[0])(tokens)
    return grad(vectors.square().sum(), vectors)[0]


@torch.enable_grad()
def through_a_checkpoint(net, tokens):
    hidden = checkpoint(net[:4], tokens, use_reentrant=False)
    hidden.retain_grad()
    net[4:](hidden).square().sum().backward()
    return hidden.grad


def wrapped(wrap):
    @torch.enable_grad()
    def program(net, tokens):
        vectors = wrap(net[0])(tokens)
        return grad(net[1:](vectors).sum(), vectors)[0]

    return program


def exported(net, tokens):
    with torch.enable_grad():
        output = net(tokens)
        assert b"inputgrad" not in pickle.dumps(net)
    return torch.from_numpy((2 * output).cpu().numpy())


def captum(kind, layer, **options):
    return lambda net, tokens: kind(net, net[layer]).attribute(tokens, target=0, **options)


PROGRAMS = {
    "embedding": by_embedding(lambda net, vectors: net(vectors)),
    "second order": by_embedding(lambda net, vectors: ops.grad(net(vectors).square(), vectors)),
    "retained": retained,
    "backward hook": backward_hook,
    "copy": by_a_copy,
    "checkpoint": through_a_checkpoint,
    "compiled": wrapped(lambda layer: torch.compile(layer, backend="eager")),
    "exported": exported,
    "gradient times activation": captum(attr.LayerGradientXActivation, 3),
    "Grad-CAM": captum(attr.LayerGradCam, 3),
    "integrated gradients": captum(attr.LayerIntegratedGradients, 0, n_steps=3),
}


def predicted(program, *callbacks, **options):
    model = module(pl, classifier(), lambda self, tokens: program(self.net, tokens).detach())
    results = trainer(pl, *callbacks, **options).predict(model, as_batches(TOKENS, TOKENS.flip(1)))
    assert not callbacks or all(parameter.grad is None for parameter in model.parameters())
    return results


@pytest.mark.filterwarnings("error:.*global hooks", "ignore:Input Tensor")
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("enable_grad", [None, False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_equals_stock_lightning(name, enable_grad, accelerator):
    if name == "compiled" and gpus.is_simulated:
        pytest.skip("not run: torch's compiler does not work on the simulated GPU")
    ours = predicted(PROGRAMS[name], InputGradCallback(enable_grad=enable_grad), accelerator=accelerator)
    assert_close(ours, predicted(PROGRAMS[name], inference_mode=False))
    assert not nn.modules.module._global_forward_hooks


def test_without_a_trainer():
    with input_grad_mode(classifier()) as net:
        assert not net(TOKENS).requires_grad
        found = retained(net, TOKENS)
    assert_close(found, retained(classifier(), TOKENS))


@pytest.mark.parametrize("is_registered_before", [False, True])
def test_a_backward_hook_needs_no_block_and_ends_with_its_handle(is_registered_before):
    def register():
        return net[2].register_full_backward_pre_hook(lambda _, gradients: found.append(gradients[0]))

    net, found = classifier(), []
    net[2].inplace = False
    with register():
        net(TOKENS).sum().backward()
    handle = register() if is_registered_before else None
    with input_grad_mode(net):
        with handle or register():
            net(TOKENS).sum().backward()
        assert not net(TOKENS).requires_grad
    assert_close(found[1], found[0])


def test_a_layer_that_the_user_froze_has_no_graph():
    net = classifier()
    net[0].requires_grad_(False)
    with input_grad_mode(net), torch.enable_grad():
        assert [net[:end](TOKENS).requires_grad for end in (1, 2)] == [False, True]


def test_the_compiler_compiles_no_more_often_than_on_stock():
    def compilations(*callbacks, **options):
        def step(self, tokens):
            with torch.enable_grad():
                compiled(tokens)
            return compiled(tokens).detach()

        torch.compiler.reset()
        graphs, model = [], module(pl, classifier(), step)
        compiled = torch.compile(model.net, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        for _ in range(2):
            trainer(pl, *callbacks, **options).predict(model, as_batches(*[TOKENS] * 3))
        return len(graphs)

    assert compilations(InputGradCallback()) <= compilations(inference_mode=False)


def test_what_a_step_keeps_holds_no_activations():
    def step(self, tokens):
        assert not [reference for reference in storages if reference() is not None]
        with torch.enable_grad():
            hidden = self.net[:3](tokens)
            output = self.net[3:](hidden)
        storages.append(weakref.ref(hidden.untyped_storage()))
        self.kept.append({"probabilities": output.softmax(1)})

    storages, model = [], module(pl, classifier(), step)
    model.kept = []
    trainer(pl, InputGradCallback()).test(model, as_batches(*[TOKENS] * 3), verbose=False)
    assert len(storages) == 3
