"""Download the CPU's default model by file name, which also works where a mirror cannot list its files."""

from huggingface_hub import hf_hub_download, model_info

from replay.backends.engine import TINY

FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "model.safetensors",
)

if __name__ == "__main__":
    commit = model_info(TINY.name).sha
    for name in FILES:
        hf_hub_download(TINY.name, name, revision=commit)
