"""A model on a pretrained base for llama.cpp and Ollama, by llama.cpp's own converter."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import cast

from raycap.errors import InputError
from raycap.files import read_json, write_json, writing
from raycap.locations import Location
from raycap.models.folder import read_description
from raycap.models.settings import Base

CONVERTER = "convert_hf_to_gguf.py"
_FILES = {"model.gguf": [], "mmproj.gguf": ["--mmproj"]}
_README = """\
# A captioner from raycap

It is {name} with a LoRA adapter merged in. That model's licence applies.

```sh
llama-mtmd-cli -m model.gguf --mmproj mmproj.gguf --jinja --temp 0 -n {pieces} --image photo.jpg -p {prompt}
ollama create captioner && ollama run captioner ./photo.jpg
```

It writes without raycap's search, tagger and look-up, so no name is guaranteed and none is barred.
"""
_MODELFILE = '''\
FROM ./model.gguf
FROM ./mmproj.gguf
TEMPLATE """{template}"""
PARAMETER temperature 0
PARAMETER repeat_penalty 1
PARAMETER num_predict {pieces}
PARAMETER stop {stop}
'''


def export_gguf(run: Location, out: Location) -> None:
    converter, config = _converter(), read_description(run)[0]
    from raycap.models.base import codec_of, processor_of
    from raycap.models.export import export

    with tempfile.TemporaryDirectory() as folder, writing(out) as scratch:
        export(run, merged := Path(folder, "captioner"))
        base = cast(Base, config.base)
        processor, pieces = processor_of(base.name, base.revision, base.picture_size), config.search.max_words
        if getattr(processor.image_processor, "do_image_splitting", None) is False:
            _without_tiles(merged / "processor_config.json")
        scratch.mkdir()
        for name, options in _FILES.items():
            command = [sys.executable, converter, merged, "--outtype", "f16", "--outfile", scratch / name]
            done = subprocess.run([*map(str, command), *options], capture_output=True, text=True, check=False)
            if done.returncode:
                reason = done.stderr.strip().rpartition("\n")[2]
                raise InputError(
                    f"{converter} failed ({reason}); update llama.cpp, and run `pip install sentencepiece`."
                )
        chat = [{"role": "user", "content": [{"type": "text", "text": "\0"}]}]
        before, after = processor.apply_chat_template(chat, add_generation_prompt=True).split("\0")
        # Ollama's prompt holds the photo. Ours follows as a string of Go's, so none of its signs is syntax.
        ours = json.dumps(base.prompt, ensure_ascii=False).replace('\\"', "\\u0022")
        template = f"{before}{{{{ .Prompt }}}}{'' if config.facts.columns else f'{{{{ {ours} }}}}'}{after}"
        stop = json.dumps(processor.tokenizer.decode([codec_of(base).end]))
        (scratch / "Modelfile").write_text(
            _MODELFILE.format(template=template, pieces=pieces, stop=stop), "utf-8"
        )
        readme = _README.format(name=Path(base.name).name, pieces=pieces, prompt=shlex.quote(base.prompt))
        if config.facts.columns:
            readme += (
                "\nReplace each name in braces with the photo's fact, and give Ollama that prompt too.\n"
            )
        (scratch / "README.md").write_text(readme, "utf-8")


def _without_tiles(file: Path) -> None:
    """llama.cpp ignores `do_image_splitting`, and cuts even a picture of one tile. At size 0 it cuts none."""
    config = read_json(file)
    config["image_processor"]["size"] = {"longest_edge": 0}
    write_json(file, config)


def _converter() -> Path:
    folders = [os.environ.get("LLAMA_CPP", ""), *os.get_exec_path()]
    for file in (Path(folder, CONVERTER).expanduser() for folder in folders if folder):
        if file.is_file():
            return file
    raise InputError(
        f"--format gguf needs llama.cpp's {CONVERTER}; run `git clone https://github.com/ggml-org/llama.cpp` "
        "and `pip install sentencepiece`, and set LLAMA_CPP to that folder."
    )
