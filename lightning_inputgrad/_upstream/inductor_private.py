"""Private parts of Inductor, torch's compiler, for ``fused=True``."""

from collections.abc import Callable
from typing import Any

import torch


def compile_for_any_length(
    function: Callable, count: int, dtype: torch.dtype, device: torch.device
) -> Callable[[list[Any]], object]:
    """Compile a function of ``count`` vectors of one length, which may write to them.

    The result takes a list of that length and the vectors, and checks nothing. It is Inductor's own: without the layers
    that ``torch.compile(dynamic=True)`` puts around it, a fused call is 1.1 to 1.3 times as fast.
    """
    from torch._inductor import compile_fx, config, decomposition, virtualized
    from torch.fx.experimental.proxy_tensor import make_fx

    options: dict[str, Any] = {"cpp.dynamic_threads": True, "size_asserts": False}
    # Inlining shared terms takes exponential time. As buffers, they are fused back into one loop.
    options |= {"realize_opcount_threshold": 5, "max_fusion_size": 4096, "cpp.max_horizontal_fusion_size": 4096}
    # Multiply-adds, which are quicker and round less.
    options["cpp.enable_floating_point_contract_flag"] = "fast"
    with torch.inference_mode(False), torch.no_grad(), config.patch(options):
        # Long enough for the compiler to plan for threads, and like no constant in the function.
        examples = [torch.empty(100_003, dtype=dtype, device=device) for _ in range(count)]
        traced = make_fx(function, tracing_mode="symbolic")(*examples)
        vectors = [node.meta["val"] for node in traced.graph.nodes if node.op == "placeholder"]
        mode = vectors[0].fake_mode
        inputs = [vectors[0].shape[0], *vectors]
        functional = torch.func.functionalize(lambda length, *vectors: traced(*vectors))
        with torch._guards.tracing(torch._guards.TracingContext(mode)), virtualized.V.set_fake_mode(mode):
            with mode:
                graph = make_fx(functional, decomposition.select_decomp_table())(*inputs)
            compiled: Any = compile_fx.compile_fx_inner(graph, inputs, is_inference=True)
    return lambda arguments: compiled.current_callable(arguments)
