"""The settings that hold for one machine only, and so need care when they pass to another."""

from llmgw.config.server import ServerConfig
from llmgw.proto.address import Address


def fixed_listeners(config: ServerConfig) -> list[str]:
    """The keys that name one of the machine's own addresses."""
    addresses = {
        key: Address.parse(getattr(config, key)) for key in ("listen", "admin_listen", "agent_listen")
    }
    return [key for key, address in addresses.items() if not (address.is_wildcard or address.is_loopback)]
