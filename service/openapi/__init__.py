"""The OpenAPI spec: generic, or typed to one version's inputs."""

from pdscore.service.openapi.document import AppSpecs, build_spec

__all__ = ["AppSpecs", "build_spec"]
