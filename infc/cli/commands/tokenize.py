"""`infc tokenize`"""

import json
import sys

import click

from infc.cli.build_options import is_model
from infc.cli.options import ANY_PATH
from infc.errors import InfcError
from infc.utils.paths import user_path
from infc.utils.text import decode_text


@click.command()
@click.argument("model", type=ANY_PATH)
@click.option("--no-special", is_flag=True, help="Add no BOS or EOS.")
def command(model: str, no_special: bool) -> None:
    """Read a JSON string from each line of standard input, and print a JSON list of its token ids.

    MODEL is a model as for `infc compile`, a GGUF file with only a vocabulary, or an artifact.
    """
    from tokenizers import Tokenizer

    from infc.artifact.layout import TOKENIZER
    from infc.artifact.reader import Artifact

    if is_model(model):
        from infc.compiler.frontend.registry import open_tokenizer

        tokenizer = open_tokenizer(model)
    else:
        source = Artifact(user_path(model), to_run=False).text(TOKENIZER)
        tokenizer = Tokenizer.from_str(source) if source else None
    if tokenizer is None:
        raise InfcError(f"{model} has no tokenizer. Give a model, or an artifact of one, that has.")
    for number, line in enumerate(sys.stdin.buffer, 1):
        if not line.strip():
            continue
        try:
            text = json.loads(decode_text(line))
            text.encode()
        except (ValueError, AttributeError, RecursionError):
            raise InfcError(
                f'Line {number} is not a JSON string of valid Unicode. Send lines like "Hello\\n", with the quotes.'
            ) from None
        click.echo(json.dumps(tokenizer.encode(text, add_special_tokens=not no_special).ids))
