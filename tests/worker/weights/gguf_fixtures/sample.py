"""What the families' logprobs are of. It does not import `gguf`: the converter needs its own."""

import random
from pathlib import Path

FAMILIES = Path(__file__).with_name("families.tar.xz")
VOCAB_SIZE = 96
TOKENS = random.Random(0).choices(range(VOCAB_SIZE), k=70)
POSITIONS = [9, 50, 69]  # whose logprobs are kept
