"""Why an uploaded file cannot be heard."""

from stanchion_shared.errors import RequestError, bad_request

FORMATS = "wav, mp3, m4a, mp4, ogg, flac or webm"


def invalid_audio(complaint: str) -> RequestError:
    return bad_request(f"The file {complaint}.", param="file", code="invalid_audio")


def damaged(cause: str) -> RequestError:
    return invalid_audio(f"is damaged or incomplete ({cause}); send all of it, or export it again")


def too_long(max_seconds: int) -> RequestError:
    message = (
        f"The audio is longer than {max_seconds} seconds; split it, or start the server with a "
        "larger --max-audio-seconds."
    )
    return bad_request(message, param="file", code="audio_too_long")
