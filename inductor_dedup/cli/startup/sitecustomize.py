"""Python runs this at start in each process beneath ``inductor-dedup run``.

Except under ``--expect-warm``, it imports nothing of the package until the process imports torch.
It must suit any Python 3.
"""

import importlib
import importlib.util
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_IS_SUPPORTED = sys.version_info >= (3, 10)


def _ours(module: str) -> Any:
    if importlib.util.find_spec("inductor_dedup") is None:  # this is another environment's Python
        path = os.path.join(os.path.dirname(os.path.dirname(_HERE)), "__init__.py")
        spec: Any = importlib.util.spec_from_file_location("inductor_dedup", path)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    return importlib.import_module("inductor_dedup." + module)


def _join() -> None:
    if _IS_SUPPORTED and "compile_worker" not in " ".join(sys.orig_argv[:2]):  # Inductor's own
        _ours("integrations").join_run()


class _AfterTorch:
    """Acts once the program has imported torch, so the variables that it sets before that count."""

    searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_join(module: Any) -> None:
                execute(module)
                _join()

            spec.loader.exec_module = execute_then_join
        return spec


sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
if _IS_SUPPORTED and os.environ.get("INDUCTOR_DEDUP_COLD_WORK"):
    _ours("cli.watching").watch(_HERE)
sys.meta_path.insert(0, _AfterTorch())
_this = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__) is None:
    sys.modules[__name__] = _this
else:
    importlib.import_module(__name__)  # the one that we came in front of
