"""Black-box test of a deployment against a pinned spec and a version's reference cases."""

from pdscore.cli.client.deployment import Findings, check_deployment, read_spec

__all__ = ["Findings", "check_deployment", "read_spec"]
