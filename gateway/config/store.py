"""The `store` section of config.yaml."""

from gateway.config.files import Section, Size


class StoreSettings(Section):
    max_size: Size = 2**30
