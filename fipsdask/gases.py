"""The gases that are known by name, and which of them a text speaks of."""

import re

PLAIN = "CO2 CH4 N2O CO H2 COS SF6 NF3 SO2F2 CF4 C2F6 C3F8 C4F8 C2H6 C3H8 CCl4 CHCl3 CH2Cl2 CH3Cl CH3Br CH3I CH3CCl3"
# Names, not formulas, since a name such as HFC23 would parse as the formula of something else.
FORMULAS = {name.lower(): name for name in PLAIN.split()} | {
    "cfc11": "CCl3F",
    "cfc12": "CCl2F2",
    "cfc13": "CClF3",
    "cfc113": "C2Cl3F3",
    "cfc114": "C2Cl2F4",
    "cfc115": "C2ClF5",
    "hcfc22": "CHClF2",
    "hcfc141b": "C2H3Cl2F",
    "hcfc142b": "C2H3ClF2",
    "hfc23": "CHF3",
    "hfc32": "CH2F2",
    "hfc125": "C2HF5",
    "hfc134a": "C2H2F4",
    "hfc143a": "C2H3F3",
    "hfc152a": "C2H4F2",
    "hfc227ea": "C3HF7",
    "hfc236fa": "C3H2F6",
    "hfc245fa": "C3H3F5",
    "hfc365mfc": "C4H5F5",
    "hfc4310mee": "C5H2F10",
    "hfo1234yf": "C3H2F4",
    "hfo1234zee": "C3H2F4",
    "hcfo1233zde": "C3H2ClF3",
    "halon1211": "CBrClF2",
    "halon1301": "CBrF3",
    "halon2402": "C2Br2F4",
}
ALIASES = {
    "carbondioxide": "co2",
    "methane": "ch4",
    "nitrousoxide": "n2o",
    "carbonmonoxide": "co",
    "hydrogen": "h2",
    "carbonylsulfide": "cos",
    "ocs": "cos",
    "sulfurhexafluoride": "sf6",
    "nitrogentrifluoride": "nf3",
    "sulfurylfluoride": "so2f2",
    "carbontetrafluoride": "cf4",
    "pfc14": "cf4",
    "pfc116": "c2f6",
    "pfc218": "c3f8",
    "pfc318": "c4f8",
    "cc4f8": "c4f8",
    "ethane": "c2h6",
    "propane": "c3h8",
    "carbontetrachloride": "ccl4",
    "chloroform": "chcl3",
    "dichloromethane": "ch2cl2",
    "methylchloride": "ch3cl",
    "methylbromide": "ch3br",
    "methyliodide": "ch3i",
    "methylchloroform": "ch3ccl3",
    "ccl3f": "cfc11",
    "ccl2f2": "cfc12",
    "chclf2": "hcfc22",
    "chf3": "hfc23",
    "ch2f2": "hfc32",
    "hfo1233zde": "hcfo1233zde",
    "h1211": "halon1211",
    "h1301": "halon1301",
    "h2402": "halon2402",
    "radon": "rn",
    "rn222": "rn",
    "222rn": "rn",
    "ozone": "o3",
    "ammonia": "nh3",
}
KNOWN = {*FORMULAS, *ALIASES.values(), "nox", "no2", "so2", "nmvoc", "apo"}
HALOCARBON = re.compile(r"(?:h?cfc|hfc|hc?fo|hfe|pfc|halon)\d{2,4}[a-z]{0,3}")
FORMULA = re.compile(r"(?=.*\d)d?\d*(?:(?:cl|br|[cdhnofsi])\d*)+")  # also of isotopes: ch4c13, d14co2
COMPOUND = re.compile(r"(?:x|f[fg]?|emis?|flux)?(co2|ch4|n2o)(?:bio|ff|flux|dry)?")  # xch4, fgco2, EmisCH4, CO2bio
LONGEST_NAME = 4  # words, as in HFC-43-10-mee


def key(name: str | None) -> str:
    """Return one spelling for all those of a gas, such as "ch4" for "Methane" and "hfo1234zee" for "HFO-1234ze(E)"."""
    plain = "".join(_words(name or ""))
    return ALIASES.get(plain, plain)


def mentioned(text: str | None) -> set[str]:
    """Return the gases that a name or a description speaks of."""
    words, found = _words(re.sub(r"(?i)(?<![a-z])non[ _-]?[a-z0-9]+", " ", text or "")), set()
    while words:
        joined = {count: key("".join(words[:count])) for count in range(LONGEST_NAME, 0, -1)}
        count = next((count for count, name in joined.items() if name in KNOWN), 1)
        if joined[count] in KNOWN:
            found.add(joined[count])
        elif compound := COMPOUND.fullmatch(words[0]):
            found.add(compound[1])
        elif name := next((joined[count] for count in (1, 2) if HALOCARBON.fullmatch(joined[count])), None):
            found.add(name)
        words = words[count:]
    return found


def stated(species: str | None) -> set[str]:
    """Return the gas that an attribute such as `species` names. A word like "inert" or "tracer" names none."""
    name = key(species)
    # OpenGHG writes lists such as "['ch4', 'CH4']", whose words would join into a formula.
    if len(parts := re.split(r"[,;]", species or "")) > 1:
        return set().union(*map(stated, parts))
    return {name} if name in KNOWN or HALOCARBON.fullmatch(name) or FORMULA.fullmatch(name) else mentioned(species)


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", text.lower().translate(str.maketrans("₂₃₄₆", "2346")).replace("sulph", "sulf"))
