"""The errors that blame one field of a request, under the name that its protocol gives it."""

from stanchion_shared.errors import RequestError, bad_request


def bad_field(param: str, complaint: str, *, code: str = "invalid_value") -> RequestError:
    return bad_request(f"{param} {complaint}.", param=param, code=code)


def missing_field(param: str) -> RequestError:
    return bad_field(param, "is required", code="missing_required_parameter")


def unsupported_field(param: str, advice: str) -> RequestError:
    return bad_field(param, f"is not supported; {advice}", code="unsupported_parameter")
