"""Runs llama.cpp's converter on several folders, and pays for its imports once.

The arguments are the converter's folder, and a JSON list of [pre-tokenizer's name, the converter's arguments].
"""

import json
import multiprocessing
import sys

sys.path.insert(0, sys.argv[1])

import conversion.base
import convert_hf_to_gguf
import transformers


def convert(pre_tokenizer, arguments):
    # The converter knows a pre-tokenizer by a hash of token ids, so it knows no tiny vocabulary's.
    conversion.base.TextModel.get_vocab_base_pre = lambda *_: pre_tokenizer
    sys.argv = [convert_hf_to_gguf.__file__, *arguments]
    convert_hf_to_gguf.main()


if __name__ == "__main__":
    # The first use of these imports much more.
    assert transformers.AutoTokenizer
    assert transformers.TokenizersBackend
    for job in json.loads(sys.argv[2]):
        # The converter keeps its options in its classes.
        child = multiprocessing.get_context("fork").Process(target=convert, args=job)
        child.start()
        child.join()
        if child.exitcode:
            sys.exit(f"the converter failed on {job}")
