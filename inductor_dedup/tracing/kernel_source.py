"""The two parts of a kernel's text that Inductor writes: its imports, and the kernel itself."""

from __future__ import annotations

from ..support.patching import exists, find_function

SOURCE_WITH_HELPERS = (
    "torch._inductor.codegen.wrapper:user_defined_triton_kernel_transitive_closure_source_code"
)
_IMPORTS = "torch._inductor.codegen.triton:gen_common_triton_imports"
_LATER_IMPORTS = "torch._inductor.codegen.triton:TritonKernel.gen_common_triton_imports"  # 2.11

source_with_helpers = find_function(SOURCE_WITH_HELPERS)
"""A jit function's source, followed by the helpers and globals that it reads."""

common_imports = find_function(_IMPORTS if exists(_IMPORTS) else _LATER_IMPORTS)
"""The lines at the top of every kernel's module."""
