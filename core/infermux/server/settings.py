"""Who may call the server, and how much they may ask."""

import ipaddress

import attrs

from infermux.contract.fields import setting

API_KEY_VARIABLE = "INFERMUX_API_KEY"


@attrs.frozen(kw_only=True)
class ServerSettings:
    host: str = setting("127.0.0.1", "The address to listen on.")
    port: int = setting(8000, "The port to listen on; 0 takes a free one.", minimum=0, maximum=65535)
    api_key: str | None = setting(None, f"Require this key. Default: ${API_KEY_VARIABLE}.")
    allow_host: tuple[str, ...] = setting((), "A name that the Host header may have, besides loopback.")
    allow_origin: tuple[str, ...] = setting((), "A web origin that may call, such as https://example.com.")
    name: str | None = setting(None, "The name that requests call the first model by. Default: its own.")
    max_sessions: int = setting(16, "Replies that are generated at once.", minimum=1, maximum=1024)
    max_queue: int = setting(256, "Further requests that may wait; more get 429.", minimum=0)
    max_body_bytes: int = setting(32 << 20, "A larger request gets 413.", minimum=1)
    max_held_bytes: int = setting(256 << 20, "What all requests' inputs may take; more get 429.", minimum=1)
    max_stored_bytes: int = setting(64 << 20, "Responses kept for previous_response_id.", minimum=0)
    max_loaded_bytes: int | None = setting(
        None, "Unload models to stay within this. Default, with several: half the memory.", minimum=1
    )
    idle_timeout: float | None = setting(
        None, "Unload a model after this many idle seconds. Default, with several: 900.", minimum=0
    )
    client_timeout: float = setting(60, "Seconds that a client may stall in sending or reading.", above=0)
    shutdown_timeout: int = setting(300, "Seconds that running replies get after SIGTERM.", minimum=0)
    truncate: bool = setting(False, "Cut a text that is past an embedder's or a reranker's window.")
    quiet: bool = setting(False, "Log only failures, and no line for each request.")

    def __attrs_post_init__(self) -> None:
        if not self.host.strip():
            raise ValueError("host is empty. Use 0.0.0.0 to listen on every address.")
        key = self.api_key
        if key is not None and not (key and all("!" <= character <= "~" for character in key)):
            raise ValueError("api_key must be one or more visible ASCII characters, without spaces.")
        for origin in self.allow_origin:
            if origin != "*" and (origin.count("/") != 2 or "://" not in origin):
                raise ValueError(f"allow_origin = {origin!r} is not of the form https://example.com[:port].")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
