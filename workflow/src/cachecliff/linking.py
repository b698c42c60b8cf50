"""Has LLVM optimise a `jit.program` once, as a whole. Imported only when one has to be compiled.

Left to itself, numba optimises each function and makes its machine code, and does so again inside every caller.
It also exports each, so every call passes all of a tuple's arrays, used or not. The source is the same either way.
"""

import gc
from typing import Any

from llvmlite import binding
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _Part(JITCodeLibrary):  # type: ignore[misc]
    """A function that only compiled code calls. Its code waits for the program, and is never run alone."""

    _final_module: Any

    def _optimize_functions(self, module: Any) -> None:
        """Only put its variables in registers, which shrinks it most for the least time."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                passes = binding.create_new_function_pass_manager()
                passes.add_sroa_pass()
                passes.add_instruction_combine_pass()
                passes.add_simplify_cfg_pass()
                passes.run(function, self._codegen._pass_builder())

    def finalize(self) -> None:
        self.module = self._final_module
        # numba still writes to the variable that points to the function's environment.
        names = (one.name for one in self.module.global_variables if "NumbaEnv" in one.name)
        self._final_module = binding.parse_assembly(
            "".join(f'@"{name}" = common global ptr null\n' for name in names)
        )
        self._finalize_final_module()


class _Whole(JITCodeLibrary):  # type: ignore[misc]
    def finalize(self) -> None:
        exported = {one.name for one in self._final_module.functions if not one.is_declaration}
        pending, seen = list(self._linking_libraries), set()
        while pending:
            if (library := pending.pop()) in seen:
                continue
            seen.add(library)
            if isinstance(library, _Part):
                self._final_module.link_in(library.module, preserve=True)
                pending += library._linking_libraries
            else:
                self._final_module.link_in(library._get_module_for_linking(), preserve=True)
        for one in self._final_module.functions:
            if not one.is_declaration and one.name not in exported:
                one.linkage = "internal"
        passes, builder = self._codegen._module_pass_manager(opt=2, loop_vectorize=False)
        passes.run(self._final_module, builder)
        self._finalize_final_module()
        self._exported = exported

    def _get_module_for_linking(self) -> Any:
        """Nothing links to a program, so its names are enough. The whole would be parsed at every start."""
        return binding.parse_assembly(
            "".join(f'define void @"{name}"() {{ ret void }}\n' for name in self._exported)
        )


def _pipeline(library: Any) -> Any:
    class Pipeline(Compiler):  # type: ignore[misc]
        def compile_extra(self, function: Any) -> Any:
            self.state.library = library(self.state.targetctx.codegen(), function.__qualname__)
            self.state.library.enable_object_caching()
            # Compiling makes millions of objects that all stay in use.
            collecting = gc.isenabled()
            gc.disable()
            try:
                return super().compile_extra(function)
            finally:
                if collecting:
                    gc.enable()

    return Pipeline


PART, WHOLE = _pipeline(_Part), _pipeline(_Whole)
