"""Whether the positive numbers of a gridded flux are emission, which is "up", or uptake, which is "down"."""

import re
from typing import Any

from fipsdask.errors import InputError
from fipsdask.readers import netcdf

SIGNS = {"up": 1, "down": -1}
ASK = 'Say which way its positive numbers go, with positive = "up" for emission or "down" for uptake.'
NAMES = {
    "down": re.compile(r"downward|^minus tendency of atmosphere|out of (?:the )?atmosphere"),
    "up": re.compile(r"upward|(?<!minus )tendency of atmosphere .* emission"),
}
# Ecologists count these as positive, and so does CF, but transport modellers often turn them and keep the name.
PRODUCTION = re.compile(r"(?:primary|ecosystem|biome) producti|^(?:[gn]pp|n[eb]p)$")
SURFACE = r"(?:ocean|sea|water|land|soil|surface|ground|biosphere|ecosystem|vegetation)s?"
AIR = r"(?:atmosphere|air)"
TO, FROM = r"(?:(?:in)?to|towards?) (?:the )?", r"(?:from|out of) (?:the )?"
INWARD = rf"down(?:wards?)?|{TO}{SURFACE}|{FROM}{AIR}|{AIR}[ -]to[ -]{SURFACE}|(?:\w+ )?(?:uptake|sinks?|removals?)"
OUTWARD = (
    rf"up(?:wards?)?|{TO}{AIR}|{FROM}{SURFACE}|{SURFACE}[ -]to[ -]{AIR}"
    r"|(?:\w+ )?(?:emissions?|sources?|release|outgassing)"
)
LINKS = (
    r"values?|numbers?|sign|flux(?:es)?|direction|directed|is|are|an?|the|net|for|when|if|of|co2|carbon"
    r"|(?:mean|indicate|denote|represent)s?|(?:correspond|refer)s? to|(?:impl|signif)(?:y|ies)"
)
SENTENCES = (
    # "Positive values are fluxes into the biosphere", but not the middle of "emission positive uptake negative"
    re.compile(
        rf"(?P<sign>positive|negative)(?:[ =:]+(?:{LINKS}))*"
        rf"[ =:(]+(?:(?P<inward>{INWARD})|{OUTWARD})\b(?! (?:is |are )?(?:positive|negative))"
    ),
    re.compile(
        rf"\b(?:(?P<inward>{INWARD})|{OUTWARD}) (?:is|are) (?:counted |defined )?(?:as )?(?P<sign>positive|negative)"
    ),
)
# These speak of some of the values, and not of which way all are counted.
ASIDES = re.compile(
    r"negative (?:net |co2 |carbon )?(?:emissions?|sources?|flux(?:es)? (?:from|of))\b"
    r"|\b(?:negative|where)\b[^.;]*\b(?:set to|zeroed|removed|clipped|masked|replaced)\b"
)


def direction(file: Any, source: Any) -> str:
    """Return the direction that a variable counts as positive: up, unless it or its file says otherwise."""
    stated, standard, long = (netcdf.prose(source, key) for key in ("positive", "standard_name", "long_name"))
    named = next((way for way, words in NAMES.items() if words.search(standard)), None)
    if stated:
        given = stated.removesuffix("s").removesuffix("ward")
        if given not in SIGNS or named not in (None, given):
            against = f", but its standard_name says {named}" if named else ""
            raise InputError(f"{source.name!r} has positive = {stated!r}{against}. {ASK}")
        return given
    said = _said(source) | {named} if named else _said(source)
    if not said and (PRODUCTION.search(standard) or (NAMES["down"].search(long) and not NAMES["up"].search(long))):
        return "down"
    if not said and "down" in (said := _said(file)):
        maps = [each for each in file.variables.values() if each.dimensions == source.dimensions]
        if len(maps) > 1:
            raise InputError(f"Its attributes count uptake as positive, but may not mean {source.name!r}. {ASK}")
    if len(said) > 1:
        raise InputError(f"The descriptions of {source.name!r} count both emission and uptake as positive. {ASK}")
    if not said and any(map(PRODUCTION.search, (long, source.name.lower()))):
        raise InputError(f"{source.name!r} is a production, which files give with either sign. {ASK}")
    return said.pop() if said else "up"


def _said(holder: Any) -> set[str]:
    """Return the directions that the attributes of a variable or a file call positive."""
    text = netcdf.prose(holder, *(name for name in holder.ncattrs() if name.lower() not in ("history", "references")))
    text += f"; positive {netcdf.prose(holder, 'positive')}"
    text = ASIDES.sub(";", text.replace("+ve", "positive").replace("-ve ", "negative "))
    found = (each for sentence in SENTENCES for each in sentence.finditer(text))
    return {"down" if bool(each["inward"]) == (each["sign"] == "positive") else "up" for each in found}
