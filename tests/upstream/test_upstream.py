"""Fails by name when torch, Lightning or torchmetrics changes something private that ``_upstream`` relies on."""

import importlib
import inspect
from operator import attrgetter
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from lightning_fabric import Fabric
from torchmetrics import SumMetric

from lightning_inputgrad._evaluation.seams import Participant
from lightning_inputgrad._upstream import lightning_private, torch_private
from tests.support.models import Stream, loader, module, points, trainer

NAMES = """
    torch.distributed.distributed_c10d._get_default_store  torch.distributed.distributed_c10d._tensor_to_object
    torch._C._disabled_torch_function_impl  torch._C._current_graph_task_id  torch._C._will_engine_execute_node
    torch._C._len_torch_function_stack  torch._C._are_functorch_transforms_active  torch._C._get_tracing_state
    torch._C._pop_torch_function_stack  torch._C._push_on_torch_function_stack  torch.utils._device.DeviceContext
    torch.utils._python_dispatch._push_mode  torch.utils._python_dispatch._pop_mode
    torch.autograd.forward_ad._current_level  torch._guards.tracing  torch._inductor
    torch.nn.modules.batchnorm._NormBase  torch.Tensor._make_wrapper_subclass  tensor._base  storage._cdata
    torch._C._autograd._get_sequence_nr  layer_norm._sequence_nr  torch._C._functions.AccumulateGrad
    torch._C._current_autograd_node  layer_norm_backward._saved_grad_out  layer_norm_backward._saved_input
    layer_norm_backward._saved_weight
    torch._C._dispatch_keys  torch._C._is_fwd_grad_enabled  torch._C._DisableTorchDispatch
    tensor._backward_hooks  torch.autograd.Variable._execution_engine
    cdist._saved_x1  cdist._saved_x2  cdist._saved_p  pdist._saved_self  pdist._saved_p
    logaddexp._saved_self  logaddexp._saved_other
    torch._dynamo.eval_frame.skip_code  torch._dynamo.utils.orig_code_map  module._compiled_call_impl
    torch.nn.modules.module._global_forward_hooks  torch.nn.modules.module._global_backward_pre_hooks
    torch.nn.modules.module._global_backward_hooks  module._backward_hooks  module._backward_pre_hooks
    operation._schema  operation._overloadname
    module._modules  module._parameters  compiled._orig_mod  loader._iterator  fabric._forward_module
    layer_norm._saved_input  layer_norm._saved_weight  layer_norm._saved_normalized_shape  layer_norm._saved_result2
    batch_norm._saved_input  batch_norm._saved_weight  batch_norm._saved_eps  batch_norm._saved_training
    torch._C._functions.CudnnBatchNormBackward0._saved_epsilon
    torch._C._functions.MiopenBatchNormBackward0._saved_epsilon
    attention._saved_query  attention._saved_key  attention._saved_value  attention._saved_attn_mask
    attention._saved_is_causal  attention._saved_scale
    trainer._accelerator_connector.use_distributed_sampler  trainer._checkpoint_connector  trainer._data_connector
    trainer._logger_connector  overrides._IndexBatchSamplerWrapper  exceptions._TunerExitException
    trainer.strategy._launcher  trainer._predict_impl  launchers._MultiProcessingLauncher  accelerators._IS_INTERACTIVE
    trainer.strategy._configure_launcher  torch.utils.data.dataloader._BaseDataLoaderIter
    loop._should_reload_val_dl
    loop._max_batches  loop._combined_loader._mode  loop._results.dataloader_idx  loop.inference_mode
    trainer.predict_loop._predictions  trainer.predict_loop.max_batches  trainer.fit_loop._data_fetcher
    fetcher.iterator  fetcher.batches  fetcher.done  fetcher.length
    entry.meta.reduce_fx  entry.value  entry.cumulated_batch_size  entry._computed  entry._forward_cache
    metric._computed  metric._forward_cache  metric._defaults  metric._reductions  metric._update_count
    metric._apply  metric._plot
""".split()  # noqa: SIM905
# How each function's parameters begin.
SIGNATURES = {
    "torch.autograd._engine_run_backward": "t_outputs",
    "metric._sync_dist": "dist_sync_fn process_group",
    "connector._parse_num_batches": "stage length limit_batches",
}
# How the parameters of each seam begin, where we read any.
SEAMS = {
    "batch": "batch batch_idx dataloader_idx dataloader_iter",
    "checkpoint": "weights_only",
    "log": "fx name value prog_bar logger on_step on_epoch reduce_fx enable_graph sync_dist sync_dist_fn "
    "sync_dist_group add_dataloader_idx batch_size metric_attribute rank_zero_only",
    "model_summary": "trainer pl_module",
    "validation_due": "data_fetcher",
    "prepare_loader": "dataloader shuffle mode",
    "all_gather": "tensor group sync_grads",
    "optimizer_step": "optimizer closure",
    "reduce": "tensor",
    "sigterm": "signum",
    "read_logs": "on_step",
    "training_batch": "data_fetcher",
    "transfer": "batch device dataloader_idx",
    "writer_indices": "batch_idx dataloader_idx",
}


def parameters(function):
    return " ".join(inspect.signature(function).parameters)


def seams_of(lightning):
    for call, stage in [("fit", "validate"), ("test", "test"), ("predict", "predict")]:
        lightning.state.fn = call
        yield from lightning_private.seams(lightning, stage).items()


@pytest.fixture
def owners(pl):
    def log(self, x):
        self.log("value", 1.0)
        entry = lightning_private.Logs(lightning.test_loop).entry(lightning_private.LogKey("test_step", "value", None))
        found.update(entry=entry, fetcher=lightning.test_loop._data_fetcher)

    lightning, found, x = trainer(pl, enable_model_summary=True), {}, torch.ones(1, 1, 2, 2, requires_grad=True)
    lightning.test(module(pl, step=log), torch.utils.data.DataLoader(Stream(points(1))), verbose=False)
    return SimpleNamespace(
        torch=torch,
        tensor=x,
        storage=x.untyped_storage(),
        operation=torch.ops.aten.add.Tensor,
        module=torch.nn.Identity(),
        compiled=torch.compile(torch.nn.Identity(), backend="eager"),
        loader=loader(),
        fabric=Fabric(accelerator="cpu", devices=1).setup(torch.nn.Linear(1, 1)),
        layer_norm=F.layer_norm(x, [2]).grad_fn,
        layer_norm_backward=torch.autograd.grad(F.layer_norm(x, [2]), x, x, create_graph=True)[0].grad_fn,
        batch_norm=F.batch_norm(x, None, None, training=True).grad_fn,
        attention=F.scaled_dot_product_attention(x, x, x).grad_fn,
        logaddexp=x.logaddexp(x).grad_fn,
        cdist=torch.cdist(x[0, 0], x[0, 0]).grad_fn,
        pdist=F.pdist(x[0, 0]).grad_fn,
        trainer=lightning,
        overrides=importlib.import_module(f"{pl.__name__}.overrides.distributed"),
        exceptions=importlib.import_module(f"{pl.__name__}.utilities.exceptions"),
        connector=importlib.import_module(f"{pl.__name__}.trainer.connectors.data_connector"),
        launchers=importlib.import_module(f"{pl.__name__}.strategies.launchers"),
        accelerators=importlib.import_module(f"{pl.__name__}.trainer.connectors.accelerator_connector"),
        loop=lightning.test_loop,
        metric=SumMetric(),
        **found,
    )


def test_private_names_exist(owners):
    importlib.import_module("torch._inductor")
    missing = []
    for name in NAMES:
        try:
            attrgetter(name)(owners)
        except AttributeError:
            missing.append(name)
    assert missing == []


def test_signatures(owners):
    for name, start in SIGNATURES.items():
        assert parameters(attrgetter(name)(owners)).startswith(start), name
    for seam, (owner, method) in seams_of(owners.trainer):
        assert parameters(getattr(owner, method)).startswith(SEAMS.get(seam, "")), seam


def test_autograd_nodes_keep_their_names(owners):
    compiled = torch.compile(lambda x: x.sin(), backend="aot_eager")(owners.tensor).grad_fn
    assert type(owners.batch_norm).__name__ in torch_private.BATCH_NORM_NODES
    assert type(owners.layer_norm).__name__ == torch_private.LAYER_NORM_NODE
    assert type(owners.layer_norm_backward).__name__ == torch_private.LAYER_NORM_BACKWARD_NODE
    assert type(owners.attention).__name__ == torch_private.CPU_ATTENTION_NODE
    assert type(owners.logaddexp).__name__ == torch_private.LOGADDEXP_NODE
    assert type(compiled).__name__ == torch_private.COMPILED_NODE


def test_each_seam_is_wrapped_and_each_wrapper_has_a_seam(owners):
    wrapped = {name for kind in Participant.__subclasses__() for name in vars(kind) if name.startswith("around_")}
    seams = {f"around_{seam}" for seam, _ in seams_of(owners.trainer)} | {"around_configure_ddp"}
    assert wrapped ^ seams <= {"around_teardown", "around_sigterm_broadcast"}
