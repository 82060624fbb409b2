"""Fails by name when torch, Lightning or torchmetrics drops something private that ``_upstream`` uses."""

import importlib
import re
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from lightning_fabric import Fabric
from torchmetrics import SumMetric

from lightning_inputgrad._upstream import lightning_private, torch_private
from tests.support.models import loader, module, trainer

NAMES = """
    torch.distributed.distributed_c10d._get_default_store  torch.distributed._broadcast_coalesced
    torch._C._disabled_torch_function_impl  torch.Tensor._make_wrapper_subclass  tensor._version
    module._modules  module._non_persistent_buffers_set  compiled._orig_mod  loader._iterator  fabric._forward_module
    layer_norm._saved_input  layer_norm._saved_weight  layer_norm._saved_normalized_shape  layer_norm._saved_result2
    batch_norm._saved_input  batch_norm._saved_weight  batch_norm._saved_eps  batch_norm._saved_training
    attention._saved_query  attention._saved_key  attention._saved_value  attention._saved_attn_mask
    attention._saved_is_causal  attention._saved_scale
    trainer._data_connector._prepare_dataloader  trainer._accelerator_connector.use_distributed_sampler
    trainer._logger_connector.on_epoch_end  overrides._IndexBatchSamplerWrapper
    loop._evaluation_step  loop._on_evaluation_end  loop._store_dataloader_outputs  loop._max_batches
    loop._is_sequential  loop._results.dataloader_idx  loop.inference_mode  loop.setup_data  loop.on_run_end
    trainer.predict_loop._predict_step  trainer.predict_loop._on_predict_end  trainer.predict_loop.max_batches
    entry.meta.reduce_fx  entry.value  entry.cumulated_batch_size  entry._computed
    metric._sync_dist  metric._computed  metric._forward_cache  metric._defaults  metric._reductions
    metric._apply  metric._plot
""".split()  # noqa: SIM905
# Used only where it exists.
OPTIONAL = {"_register_backward_hook"}


@pytest.fixture
def owners(pl):
    def log(self, x):
        self.log("value", 1.0)
        entries.append(lightning_private.logged_entry(lightning.test_loop._results, "test_step", "value", None))

    lightning, entries, x = trainer(pl), [], torch.ones(1, 1, 2, 2, requires_grad=True)
    lightning.test(module(pl, step=log), loader(1), verbose=False)
    return SimpleNamespace(
        torch=torch,
        tensor=x,
        module=torch.nn.Identity(),
        compiled=torch.compile(torch.nn.Identity(), backend="eager"),
        loader=loader(),
        fabric=Fabric(accelerator="cpu", devices=1).setup(torch.nn.Linear(1, 1)),
        layer_norm=F.layer_norm(x, [2]).grad_fn,
        batch_norm=F.batch_norm(x, None, None, training=True).grad_fn,
        attention=F.scaled_dot_product_attention(x, x, x).grad_fn,
        trainer=lightning,
        overrides=importlib.import_module(f"{pl.__name__}.overrides.distributed"),
        loop=lightning.test_loop,
        entry=entries[0],
        metric=SumMetric(),
    )


def test_private_names_exist(owners):
    missing = []
    for name in NAMES:
        try:
            attrgetter(name)(owners)
        except AttributeError:
            missing.append(name)
    assert missing == []


def test_autograd_nodes_keep_their_names(owners):
    compiled = torch.compile(lambda x: x.sin(), backend="aot_eager")(owners.tensor).grad_fn
    assert type(owners.batch_norm).__name__ in torch_private.BATCH_NORM_NODES
    assert type(owners.layer_norm).__name__ == torch_private.LAYER_NORM_NODE
    assert type(owners.attention).__name__ == torch_private.CPU_ATTENTION_NODE
    assert type(compiled).__name__ == torch_private.COMPILED_NODE


def test_each_private_name_is_listed():
    used = re.findall(
        r'[."](_[a-zA-Z]\w*)\b(?!\{)', "".join(map(Path.read_text, Path(torch_private.__file__).parent.glob("*.py")))
    )
    assert set(used) - {part for name in NAMES for part in name.split(".")} == OPTIONAL
