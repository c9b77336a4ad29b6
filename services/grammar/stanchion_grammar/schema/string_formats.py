"""The values of `format` that are enforced, each as regexes for its common, surely valid forms."""

_YEAR = "[1-9][0-9]{3}"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"([1-9][0-9]{_FOURTH}|([2468][048]|[13579][26])00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_MINUTE})"

_N = "[0-9]{1,5}"
_CLOCK_DURATION = f"T({_N}H({_N}M({_N}S)?)?|{_N}M({_N}S)?|{_N}S)"
_DAY_DURATION = f"({_N}Y({_N}M({_N}D)?)?|{_N}M({_N}D)?|{_N}D)"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = "[0-9a-fA-F]{1,4}"

# With a top-level domain of letters, so that it is not taken for an address. A label's limit of
# 63 characters and a name's of 253 are out of this one's reach.
_LABEL = "[a-zA-Z0-9](-?[a-zA-Z0-9]){0,23}"
_DOMAIN = rf"({_LABEL}\.){{1,4}}[a-zA-Z]{{2,16}}"
_LOOSE_DOMAIN = r"([a-zA-Z0-9]+(-[a-zA-Z0-9]+)*\.)+[a-zA-Z]{2,}"
_EMAIL = rf"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@{_LOOSE_DOMAIN}"

_URI_CHAR = "([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})"
_FRAGMENT = f"(#{_URI_CHAR}*)?"
_HOST = r"[a-zA-Z][a-zA-Z0-9]*(-[a-zA-Z0-9]+|\.[a-zA-Z][a-zA-Z0-9]*)*"
_PORT = "(:([1-9][0-9]{0,3}|[1-5][0-9]{4}))?"
_AFTER_SCHEME = f"//({_HOST}|{_IPV4}){_PORT}([/?]{_URI_CHAR}*)?{_FRAGMENT}"
_WEB_URI = f"https?:{_AFTER_SCHEME}"
_ANY_URI = f"[a-z][a-z0-9+]{{0,23}}:({_AFTER_SCHEME}|(///)?[a-zA-Z0-9]{_URI_CHAR}*{_FRAGMENT})"
_RELATIVE = f"/?([a-zA-Z0-9._~-]+([/?]{_URI_CHAR}*)?)?{_FRAGMENT}"
_POINTER = "(/([^~/]|~[01])*)*"


def _uuid(version: str) -> str:
    x = "[0-9a-fA-F]"
    return f"{x}{{8}}-{x}{{4}}-{version}{x}{{3}}-[89abAB]{x}{{3}}-{x}{{12}}"


def _ipv6() -> str:
    def groups(low: int, high: int) -> str:
        return f"{_GROUP}(:{_GROUP}){{{low - 1},{high - 1}}}"

    shortened = (
        (groups(left, left) if left else "")
        + "::"
        + (f"({groups(1, 7 - left)})?" if left < 7 else "")
        for left in range(8)
    )
    return "|".join((groups(8, 8), *shortened))


# A later form is used only if the schema's other keywords leave nothing of the earlier ones.
# Web addresses come first because pydantic gives `HttpUrl` the format "uri".
FORMATS: dict[str, tuple[str, ...]] = {
    "date": (_DATE,),
    "time": (_TIME,),
    "date-time": (f"{_DATE}T{_TIME}",),
    "duration": (f"P({_DAY_DURATION}({_CLOCK_DURATION})?|{_CLOCK_DURATION}|{_N}W)",),
    "email": (_EMAIL,),
    "idn-email": (_EMAIL,),
    "hostname": (f"{_DOMAIN}|localhost", _LABEL),
    "idn-hostname": (f"{_DOMAIN}|localhost", _LABEL),
    "ipv4": (_IPV4,),
    "ipv6": (_ipv6(),),
    "uri": (_WEB_URI, _ANY_URI),
    "iri": (_WEB_URI, _ANY_URI),
    "uri-reference": (f"{_WEB_URI}|{_RELATIVE}", _ANY_URI),
    "iri-reference": (f"{_WEB_URI}|{_RELATIVE}", _ANY_URI),
    "uri-template": (rf"(https?://{_HOST})?(/([a-zA-Z0-9._~?&=-]|\{{[+?&/#]?[a-zA-Z0-9_]+\}})*)*",),
    "json-pointer": (_POINTER,),
    "relative-json-pointer": (f"(0|[1-9][0-9]{{0,5}})(#|{_POINTER})",),
    "uuid": (_uuid("[1-8]"),),
    **{f"uuid{version}": (_uuid(str(version)),) for version in range(1, 9)},
}

# The standard defines these, so ignoring them as it does unknown ones would mislead.
UNENFORCEABLE_FORMATS = frozenset({"regex"})
