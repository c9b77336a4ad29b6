"""The page at `/`, which polls /fleet."""

import base64
import hashlib
from importlib import resources


def assemble_page() -> tuple[str, dict[str, str]]:
    """One document, and headers with a policy by which only its own script and style apply."""
    folder = resources.files("stanchion_gateway.http") / "static"
    html = (folder / "index.html").read_text("utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; "
    for tag, names in (("style", ["page.css"]), ("script", ["client.js", "fleet.js", "chat.js"])):
        source = "\n".join((folder / name).read_text("utf-8") for name in names)
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{source}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        policy += f"{tag}-src 'sha256-{digest}'; "
    policy += "form-action 'none'; frame-ancestors 'none'"
    return html, {"content-security-policy": policy, "cache-control": "no-cache"}
