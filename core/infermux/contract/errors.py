"""Every error that infermux raises."""


class InfermuxError(Exception):
    """The base of every error that infermux raises."""


class ConfigError(InfermuxError, ValueError):
    """A setting, an option or a config file is wrong."""


class InputError(InfermuxError, ValueError):
    """A session cannot take this text, token, message or position. It is unchanged."""


class SessionFileError(InfermuxError):
    """A session cannot be saved to that file, or restored from it."""


class BackendUnavailableError(InfermuxError):
    """The backend is unknown, broken or lacks its runtime."""


class DeviceUnavailableError(InfermuxError):
    """The backend cannot run on that device on this machine."""


class ModelError(InfermuxError):
    """The model cannot be found, read, converted or stored."""


class ModelAccessError(ModelError):
    """The model is gated, private, or on a hub that cannot be reached."""


class UnsupportedFeatureError(InfermuxError):
    """The backend, device or model lacks what was asked for."""


class ContextOverflowError(InfermuxError):
    """The session would hold `needed` tokens, and may hold `limit`. It is unchanged."""

    #: Where an embedder or a reranker raises it, the text that has too many tokens.
    index: int | None = None

    def __init__(self, needed: int, limit: int) -> None:
        super().__init__(needed, limit)
        self.needed = needed
        self.limit = limit

    def __str__(self) -> str:
        return (
            f"The session needs room for {self.needed} tokens, but its limit is {self.limit}. Shorten the "
            "input, rewind, raise max_num_tokens, or chat with on_overflow='drop_oldest'."
        )


class SessionBusyError(InfermuxError):
    """Another call is using the session."""


class ClosedError(InfermuxError):
    """The engine, session or stream can no longer be used."""


class CancelledError(InfermuxError):
    """`cancel` ended a call that has no partial result to give."""


class InferenceError(InfermuxError):
    """The runtime failed, or gave logits that are not numbers."""


class CacheFullError(InfermuxError):
    """The decoder's pool of KV caches has no room. Nothing was changed."""


class reraised_as:
    """Turns a foreign exception into `kind`, with the original as its cause."""

    def __init__(self, kind: type[InfermuxError], message: str) -> None:
        self._kind = kind
        self._message = message

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, InfermuxError):
            return
        # Each Rust extension has its own class for a panic, and none is an `Exception`.
        if isinstance(error, Exception) or type(error).__name__ == "PanicException":
            raise self._kind(f"{self._message}: {describe(error)}") from error


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".removesuffix(": ")
