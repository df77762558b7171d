"""Every format, by the name that --tool-format and --reasoning-format take."""

from petalgate_common.chat_formats.families import (
    deepseek,
    gemma,
    glm,
    harmony,
    hermes,
    kimi,
    llama,
    minimax,
    mistral,
    qwen_xml,
)
from petalgate_common.chat_formats.spec import NO_REASONING, THINK

# Detection tries them in this order. Llama's calls have no marker, so they come last.
_FAMILIES = (hermes, qwen_xml, harmony, deepseek, glm, minimax, kimi, gemma, mistral, llama)

TOOL_FORMATS = {each.name: each for family in _FAMILIES for each in family.FORMATS}
REASONING_FORMATS = {
    each.name: each
    for each in (THINK, mistral.REASONING, *(each.reasoning for each in TOOL_FORMATS.values()), NO_REASONING)
    if each
}
# For a model whose template knows no tools.
BUILT_IN = hermes.HERMES
# For gateways and workers that know a format only as `WorkerState.call_format`.
BY_CALL_FORMAT = {
    "CALL_FORMAT_HERMES": hermes.HERMES,
    "CALL_FORMAT_LLAMA3": llama.LLAMA3,
    "CALL_FORMAT_MISTRAL": mistral.MISTRAL,
    "CALL_FORMAT_MISTRAL_ARGS": mistral.MISTRAL_ARGS,
}
