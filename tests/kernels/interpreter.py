"""Makes Triton's interpreter quicker, and able to run fla's kernels."""

import builtins
import dataclasses

from triton.runtime import autotuner, interpreter


class _LoopIndex(int):
    """When compiled, a loop's index is a tensor, and fla widens it."""

    def to(self, _):
        return self


def adapt_interpreter():
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        """The interpreter patches `triton.language` anew at each call of a helper, which takes most of its time."""
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        if function.__module__.startswith("fla."):
            function.__globals__["range"] = lambda *bounds: [*map(_LoopIndex, builtins.range(*bounds))]
        return patch(function)

    def launch_anew(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew
    # It tests every integer operation for overflow, and ignores the result unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # fla times several forms of each kernel, which needs a card. Here the first form wins.
    autotuner.Autotuner._bench = lambda *_, **__: [0.0] * 3
