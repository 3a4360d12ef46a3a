"""Runs llama.cpp's converter on many folders, as it takes long to start: convert.py SOURCE FOLDER...

Each FOLDER gets a converted.gguf, in F32. It needs a process of its own, for its own version of the `gguf` package.
"""

import sys
from pathlib import Path


def main(source, *folders):
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    import conversion
    import gguf
    from conversion.base import ModelBase, ModelType, TextModel, get_model_architecture

    # It knows a pre-tokenizer by a hash of some token ids, so it knows none of a generated tokenizer.
    TextModel.get_vocab_base_pre = lambda *_: "unknown"
    for folder in folders:
        print(folder.name, file=sys.stderr)
        name = get_model_architecture(ModelBase.load_hparams(folder, False), ModelType.TEXT)
        kind = conversion.get_model_class(name)
        kind.no_mtp = True  # As its --no-mtp does.
        try: kind(folder, gguf.LlamaFileType.ALL_F32, folder / "converted.gguf", eager=True).write()
        except Exception as e: print("CONVFAIL", folder.name, repr(e)[:300], __import__("traceback").format_exc().splitlines()[-4:-1], file=sys.stderr)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
