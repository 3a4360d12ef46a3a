"""Runs llama.cpp's converter on many folders, as it takes long to start: convert.py SOURCE FOLDER...

Each FOLDER gets a converted.gguf, in F32. It needs a process of its own, for its own version of the `gguf` package.
"""

import json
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
        print("Converting", folder.name, file=sys.stderr)
        settings = ModelBase.load_hparams(folder, False)
        if settings["model_type"] == "granitemoehybrid":
            # transformers renames these as it reads them, and the converter then finds no layer with attention.
            settings["layer_types"] = json.loads((folder / "config.json").read_text())["layer_types"]
        kind = conversion.get_model_class(get_model_architecture(settings, ModelType.TEXT))
        kind.no_mtp = True  # As its --no-mtp does.
        kind(folder, gguf.LlamaFileType.ALL_F32, folder / "converted.gguf", eager=True, hparams=settings).write()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
