"""What the compiler's fork server imports: the compiler, in a process without torch."""

from stanchion_shared.vocabulary.xgrammar_import import import_xgrammar

import_xgrammar()

from stanchion_grammar.compiler import handle  # noqa: E402

__all__ = ["handle"]
