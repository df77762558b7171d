"""GGUF files of random tensors that are no model, for tests of where bytes come from."""

import gguf
import numpy as np

BLOCKS = 4


def write_random_gguf(path, seed=0, rows=512, vocabulary=(), **writer_options):
    """Gives each tensor's bytes. Tensors are in the order of their kinds, so that no block is in one piece."""
    path.parent.mkdir(parents=True, exist_ok=True)
    generator, writer = np.random.default_rng(seed), gguf.GGUFWriter(path, "llama", **writer_options)
    writer.add_block_count(BLOCKS)
    writer.add_token_list(list(vocabulary) or ["a", "b"])
    # An odd number of blocks of 34 bytes, after which comes padding.
    shapes = {"token_embd": (rows, 8), "rope_freqs": (1, 1)}
    for kind, shape in {"attn_q": (rows + 1, 7), "ffn_up": (rows, 8)}.items():
        shapes |= {f"blk.{block}.{kind}": shape for block in range(BLOCKS)}
    tensors = {}
    for name, (height, blocks) in shapes.items():
        codes = generator.integers(0, 256, (height, blocks * 34), dtype=np.uint8)
        writer.add_tensor(f"{name}.weight", codes, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
        tensors[f"{name}.weight"] = codes.tobytes()
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tensors


def of_block(tensors, block):
    return {name: data for name, data in tensors.items() if name.startswith(f"blk.{block}.")}


def read_all(files, names):
    return {name: bytes(files.buffer(name)) for name in names}


def flipping(tensor_bytes):
    """Changes one bit of that tensor in a file's bytes."""
    return lambda data: data.replace(tensor_bytes, bytes([tensor_bytes[0] ^ 1]) + tensor_bytes[1:])
