"""Modules that are on the stack only while something is compiled or imported."""

COMPILING = (
    *("torch._dynamo.convert_frame", "torch._inductor.compile_fx", "torch._inductor.async_compile"),
    *("torch._functorch._aot_autograd.graph_compile", "torch.utils.cpp_extension"),
    *("triton.compiler", "triton.runtime.autotuner"),
)
IMPORTING = ("importlib._bootstrap", "_frozen_importlib")
