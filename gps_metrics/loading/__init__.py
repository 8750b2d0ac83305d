"""From a name or a folder to a `Model`: the Hub, adapters, devices and dtypes."""
