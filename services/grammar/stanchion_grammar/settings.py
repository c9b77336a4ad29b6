"""The grammar service's flags."""

from pydantic import ByteSize, Field

from stanchion_shared.settings import ServiceSettings


class GrammarSettings(ServiceSettings):
    grammar_timeout: float = Field(
        20, gt=0, description="seconds of CPU time that compiling one grammar may take"
    )
    grammar_memory: ByteSize = Field(
        ByteSize(1 << 30), gt=0, description="memory that compiling one grammar may take"
    )
    grammar_compilers: int = Field(
        2, ge=1, description="slow grammars compiled at once; quick ones do not wait for them"
    )
    grammar_cache_memory: ByteSize = Field(
        ByteSize(64 << 20), gt=0, description="memory for compiled grammars in each replica"
    )
    grammar_check_timeout: float = Field(
        2, gt=0, description="seconds of CPU time that validating one answer may take"
    )
