"""Regular languages: regexes become automata, which can be intersected and subtracted."""
