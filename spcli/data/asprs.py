"""The standard class codes of LAS files, as the ASPRS defines them."""

UNCLASSIFIED, GROUND, BUILDING, LOW_NOISE = 1, 2, 6, 7
VEGETATION, NOISE_CLASSES = (3, 4, 5), (7, 18)
ASPRS_NAMES = {
    0: "never classified",
    1: "unclassified",
    2: "ground",
    3: "low vegetation",
    4: "medium vegetation",
    5: "high vegetation",
    6: "building",
    7: "low noise",
    8: "key point",
    9: "water",
    10: "rail",
    11: "road surface",
    12: "overlap",
    13: "wire guard",
    14: "wire conductor",
    15: "transmission tower",
    16: "wire connector",
    17: "bridge deck",
    18: "high noise",
    19: "overhead structure",
    20: "ignored ground",
    21: "snow",
    22: "temporal exclusion",
}
