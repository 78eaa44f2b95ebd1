"""Settings as plain values, by which equal ones are told from others."""

from pydantic import BaseModel


def spelled_out(value: object) -> object:
    """Return each key's value, and whether it was given: one that was left out can be taken from a user's files."""
    if isinstance(value, BaseModel):
        return [[key, key in value.model_fields_set, spelled_out(own)] for key, own in value]
    if isinstance(value, dict):
        return [[key, spelled_out(own)] for key, own in value.items()]
    return list(map(spelled_out, value)) if isinstance(value, list) else repr(value)
