"""The rules that every format is translated to, and their text for xgrammar."""
