"""The `audit` section of config.yaml."""

from gateway.config.files import Section


class AuditSettings(Section):
    console: bool = True
