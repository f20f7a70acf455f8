"""The texts that are embedded. Stored heads were fitted on them, so they can never change."""

from compass.contract.request import Option, format_content


def format_option(option: Option) -> str:
    name, description = option.key.replace("_", " "), format_content(option.description)
    return f"{name}: {description}" if description else name
