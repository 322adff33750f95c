"""Write a reference family as the weightless checkpoint that it stands for."""

from pathlib import Path

from adapterkit.reference_models.twins.checkpoint import INDEX
from adapterkit.reference_models.twins.configs import write_json
from adapterkit.reference_models.twins.families import PARTS
from adapterkit.reference_models.twins.vocabulary import build_tokenizer, with_token_ids


def write_family(family: str, folder: Path) -> None:
    parts = PARTS[family]
    classes = {name: [part.library, part.class_name] for name, part in parts.items()}
    write_json(folder / INDEX, {"_class_name": family, "_diffusers_version": "0.38.0", **classes})
    tokenizers = {name: build_tokenizer(name) for name in {part.vocabulary for part in parts.values()} if name}
    for name, part in parts.items():
        files = {file: dict(content) for file, content in part.files.items()}
        if part.vocabulary and "config.json" in files:
            files["config.json"] = with_token_ids(files["config.json"], tokenizers[part.vocabulary])
        elif part.vocabulary:
            tokenizers[part.vocabulary].save_pretrained(folder / name)
        for file, content in files.items():
            write_json(folder / name / file, content)
