"""GPTQ, as AutoGPTQ, GPTQModel, Optimum and AutoRound write it."""

import re
from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import AfterValidator

from petalgate_worker.model.block_formats import integer_groups
from petalgate_worker.model.loading.quantization.config import (
    AnyCase,
    GroupSize,
    Options,
    QuantizationConfig,
    check_pattern,
)
from petalgate_worker.model.loading.quantization.method import (
    Codes,
    RepackedMatrix,
    integer_headers,
    unpack_codes,
)
from petalgate_worker.model.loading.quantization.stored import FLOATS, StoredModule

_CALIBRATION_KEYS = """
    act_group_aware amp autoround_version batch_size block_name_to_quantize cache_block_outputs damp_auto_increment
    damp_percent dataset enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input
    gradient_accumulate_steps hyb_act iters low_gpu_mem_usage lr meta method minmax_lr model_file_base_name
    model_name_or_path model_seqlen module_name_preceding_first_block mse nsamples pad_token_id provider
    quant_block_list scale_dtype seed seqlen to_quant_block_names tokenizer train_bs true_sequential
"""
_KERNEL_KEYS = "backend disable_exllama exllama_config max_input_length pack_impl use_cuda_fp16 use_exllama"
# AutoRound writes these even where `act_bits` is 16.
_ACTIVATION_KEYS = "act_data_type act_dynamic act_group_size act_sym"


def _pattern(rule: str) -> str:
    return rule.removeprefix("+:").removeprefix("-:")


def _check_rule(rule: str) -> str:
    check_pattern(_pattern(rule))
    return rule


class _Override(Options):
    ignored_keys: ClassVar = frozenset(_CALIBRATION_KEYS.split())

    # 16 leaves a module unquantised.
    bits: Literal[4, 8, 16] | None = None
    group_size: GroupSize | None = None
    desc_act: bool | None = None
    sym: bool | None = None


class GroupedConfig(QuantizationConfig):
    """The keys that GPTQ and AWQ share, since GPTQModel and transformers write both from one class."""

    ignored_keys: ClassVar = _Override.ignored_keys | {*_KERNEL_KEYS.split(), *_ACTIVATION_KEYS.split()}

    bits: int
    group_size: GroupSize = 128
    act_bits: Literal[16, 32] = 16
    sym: bool = False
    lm_head: bool = False
    data_type: Literal["int"] = "int"
    pack_dtype: Literal["int32"] = "int32"
    modules_in_block_to_quantize: list[list[str]] = []
    modules_to_not_convert: list[str] = []
    # The first pattern that matches a module changes its options or, after "-:", leaves it unquantised.
    dynamic: dict[Annotated[str, AfterValidator(_check_rule)], _Override] = {}

    def covers(self, module: StoredModule) -> bool:
        if self._for(module).bits == 16:
            return False
        if module.is_head:
            return self.lm_head
        chosen = tuple(name for names in self.modules_in_block_to_quantize for name in names)
        if chosen and not any(name.endswith(chosen) for name in module.stored_names):
            return False
        # AutoAWQ skips a name that contains an entry, but "mlp.gate" is not meant for "mlp.gate_proj".
        return not any(
            f".{entry.strip('.')}." in f".{name}."
            for entry in self.modules_to_not_convert
            for name in module.stored_names
        )

    def _for(self, module: StoredModule) -> Self:
        for rule, override in self.dynamic.items():
            if any(re.match(_pattern(rule), name) for name in module.stored_names):
                changes = {"bits": 16} if rule.startswith("-:") else override.model_dump(exclude_none=True)
                return self.model_copy(update=changes)
        return self


class GptqConfig(GroupedConfig):
    bits: Literal[4, 8]
    desc_act: bool = False
    static_groups: bool = False
    # Two names of one key.
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"], AnyCase] | None = None
    format: Annotated[Literal["gptq", "gptq_v2"], AnyCase] = "gptq"

    def linear_method(self, module: StoredModule) -> "GptqMatrix":
        config = self._for(module)
        # A "-:" pattern may match more than its writer meant, and the stored shapes are checked anyway.
        return GptqMatrix(module, config if config.bits in (4, 8) else self)


class GptqMatrix(RepackedMatrix):
    """Transposed. An int32 of `qweight` holds neighbouring columns, and one of `qzeros` neighbouring rows."""

    def __init__(self, module: StoredModule, config: GptqConfig) -> None:
        super().__init__(
            module,
            lambda size: integer_groups(config.bits, size),
            config.group_size,
            ("qweight", "qzeros", "scales", *(["g_idx"] if config.desc_act else [])),
            ("g_idx",),
            activation_order=config.desc_act and not config.static_groups,
        )
        self._config = config

    def _open(self) -> Codes:
        module, config, bits = self._module, self._config, self._config.bits
        words = module.map("qweight", ["I32"], (self._columns * bits // 32, self._rows))
        scales = module.map("scales", FLOATS, (self._groups, self._rows))
        packed_zeros = module.map("qzeros", ["I32"], (self._groups, -(-self._rows * bits // 32)))
        zeros = unpack_codes(packed_zeros, bits)[:, : self._rows]
        if (version := config.checkpoint_format or config.format) == "gptq":
            # Version 1 stores each zero point less one.
            zeros = (zeros + 1) & (2**bits - 1)
        if config.sym and not torch.all(zeros == 2 ** (bits - 1)):
            raise module.refusal(
                f"has zero points that are not symmetric when read as {version}; "
                "check sym and checkpoint_format in config.json"
            )
        groups = module.map("g_idx", ["I32", "I64"], (self._columns,)) if "g_idx" in module.suffixes else None
        return Codes(integer_headers(scales, zeros).T, lambda rows: unpack_codes(words.T[rows], bits), groups)
