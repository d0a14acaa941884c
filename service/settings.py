"""The service's settings: keywords or command-line options first, then `PDSCORE_*` variables."""

from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError, field_validator
from pydantic_core import PydanticUseDefault
from pydantic_settings import BaseSettings, SettingsConfigDict

from pdscore.scoring.errors import SettingsError


class ServiceSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="PDSCORE_", env_ignore_empty=True, frozen=True)

    store: str | Path = "models"
    """A directory, or `s3://bucket/prefix`."""
    version: int | None = Field(default=None, ge=1)
    """The version to pin. If None, the service follows the champion and the canary."""
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    workers: int = Field(default=1, ge=1)
    ledger: str | None = Field(default=None, repr=False)
    """A SQLite file or a `postgresql://` URL. Defaults to a file next to the store directory."""
    behind_gateway: bool = False
    """Allow any host without API keys, because a gateway checks every caller."""
    access_log: bool = True
    api_keys: str = Field(default="", repr=False)
    """`caller:secret` entries, each with any scopes and grants, separated by commas."""
    api_keys_file: Path | None = None
    """A file of `api_keys` entries, which is reloaded while the service runs."""
    request_timeout: float = Field(default=30, gt=0, allow_inf_nan=False)
    """The timeout for receiving a complete request, in seconds."""

    def __init__(self, **overrides: Any) -> None:
        try:
            super().__init__(**overrides)
        except ValidationError as error:
            # pydantic's own message quotes the value, which may be a secret.
            first_error = error.errors()[0]
            name = str(first_error["loc"][0])
            source = name if name in overrides else f"PDSCORE_{name.upper()}"
            raise SettingsError(f"{source}: {first_error['msg']}.") from None

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_service_link(cls, port: object) -> object:
        """Ignore the `PDSCORE_PORT=tcp://…` that Kubernetes sets for a Service named pdscore."""
        if isinstance(port, str) and port.startswith(("tcp://", "udp://", "sctp://")):
            raise PydanticUseDefault
        return port
