"""What the tests of text prompts and generation share."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

ROOT = Path(__file__).resolve().parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_NETWORK = {"HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}

# Like Qwen3's: thinking is switched off by closing it in the prompt.
THINKING_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>"
    "{% if enable_thinking is defined and not enable_thinking %}\n\n</think> {% endif %}{% endif %}"
)
CORPUS = (
    "the quick brown fox jumps over a lazy dog while seven wizards quietly box with five green frogs "
    "and some other animals watch from behind old trees near that river, naïve café 東京 🙂 user assistant"
)


def small_tokenizer(folder, template=THINKING_TEMPLATE):
    """A byte-level BPE of a few hundred tokens, in the files that a model's folder has."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = ["<|im_start|>", "<|im_end|>", "PAD"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.add_tokens(["added"])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def thinking_tokenizer(folder):
    """The real model's tokenizer, with a template that knows `enable_thinking` and trims content."""
    from huggingface_hub import hf_hub_download

    shutil.copy(hf_hub_download(MODEL, "tokenizer.json"), folder)
    settings = json.loads(Path(hf_hub_download(MODEL, "tokenizer_config.json")).read_text())
    settings["chat_template"] = THINKING_TEMPLATE.replace("m.content", "m.content | trim")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def ask(text, **more):
    return {"messages": [{"role": "user", "content": text}], **more}


def write_rows(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def load(out):
    """With stock `datasets`, and a cache of its own."""
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    return datasets.load_dataset(str(out), cache_dir=str(out.parent / "datasets-cache"))["train"]


def module_command(module, *arguments, python=sys.executable):
    return [str(python), "-m", module, *map(str, arguments)]


def run_module(module, *arguments, python=sys.executable, env=None):
    command = module_command(module, *arguments, python=python)
    return subprocess.run(command, cwd=ROOT, env=os.environ | (env or {}), capture_output=True, text=True)


def processes_naming(text):
    listing = subprocess.run(["ps", "-eww", "-o", "args"], capture_output=True, text=True, check=True).stdout
    return [line for line in listing.splitlines() if text in line]


SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
CONSTRAINED_ROWS = [
    ask("Is water wet?", response_format={"type": "json_schema", "json_schema": {"schema": SCHEMA}}),
    ask("Name a year.", structured_outputs={"regex": "(?P<century>19|20)[0-9]{2}"}),
    ask("Yes or no?", guided_choice=["yes", "no"]),
    ask("Left or right?", structured_outputs={"grammar": 'root ::= "go " ("left" | "right")'}),
    ask("Spell it out.", structured_outputs={"regex": "[0-9]{200}"}),
    ask("Anything.", structured_outputs={"grammar": "root ::= missing"}),
    ask("Anything.", structured_outputs={"regex": "("}),
    ask("Hi"),
]


def check_constrained(results):
    """The results of `CONSTRAINED_ROWS`, from either command and either engine."""
    schema, regex, choice, grammar, cut, bad_grammar, bad_regex, free = results
    assert [row["status"] for row in results] == [*["ok"] * 5, "failed", "failed", "ok"]
    assert [(row["complete"], row["valid"]) for row in results[:5]] == [
        *[(True, True)] * 3,
        (True, None),
        (False, False),
    ]
    assert json.loads(schema["captures"]) in ({"ok": True}, {"ok": False})
    assert json.loads(regex["captures"]) == {"century": regex["text"][:2]}
    assert choice["text"] in ("yes", "no") and grammar["text"] in ("go left", "go right")
    assert cut["text"].isdigit() and free["valid"] is None
    assert "grammar" in bad_grammar["error"].lower() and "does not compile" in bad_regex["error"]
