"""Finds people, places and organisations in English text, with attention run by Regard.

    python examples/tag_entities.py "The United Nations met in Geneva."
    python examples/tag_entities.py --file article.txt
    python examples/tag_entities.py < article.txt

Prints a line for each entity: its characters, kind, score and text. The first run downloads the
model, dslim/bert-base-NER.
"""

import argparse
import sys
from pathlib import Path

import torch
import transformers

import regard.transformers

MODEL = "dslim/bert-base-NER"
OVERLAP = 64  # Tokens that neighbouring windows share, so that no entity is cut in two.
WINDOWS_A_BATCH = 8


def read_text() -> str:
    """The text that the command line names."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", help="the text; by default, standard input")
    parser.add_argument("--file", type=Path, help="a UTF-8 file that holds the text")
    arguments = parser.parse_args()
    if arguments.file and arguments.words:
        parser.error("give words or --file, not both")
    try:
        if arguments.file:
            text: str = arguments.file.read_bytes().decode()
        else:
            text = " ".join(arguments.words) if arguments.words else sys.stdin.read()
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {arguments.file or 'standard input'}: {error}")
    if not text.strip():
        parser.error("there is no text to tag")
    return text


def placement() -> tuple[str, torch.dtype]:
    """The GPU if Regard has a backend for this model there, else the CPU."""
    if torch.cuda.is_available() and "cuda:0" in regard.platforms():
        config = regard.Config(head_size=64, dtype="float16", attn_type="encoder_only")
        try:
            regard.select(config, platform="cuda:0")
        except regard.Unsupported as refusal:
            print(f"Using the CPU. {refusal}", file=sys.stderr)
        else:
            return "cuda:0", torch.float16
    return "cpu", torch.float32


def main() -> None:
    """Tags the text, in overlapping windows where it is longer than the model's limit."""
    text = read_text()
    device, dtype = placement()
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        MODEL, attn_implementation="regard", dtype=dtype
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        MODEL, model_max_length=model.config.max_position_embeddings
    )
    tagger = transformers.pipeline(
        "token-classification", model=model, tokenizer=tokenizer, device=device
    )
    with regard.transformers.record() as calls:
        entities = tagger(
            text, aggregation_strategy="first", stride=OVERLAP, batch_size=WINDOWS_A_BATCH
        )
    for entity in entities:
        start, end = int(entity["start"]), int(entity["end"])
        words = " ".join(text[start:end].split())
        print(f"{start}-{end}\t{entity['entity_group']}\t{entity['score']:.2f}\t{words}")
    backends = ", ".join(sorted({call.backend for call in calls}))
    print(f"Entities: {len(entities)}. Attention backend: {backends}.", file=sys.stderr)


if __name__ == "__main__":
    main()
