"""Writes a task for each functional group and number of carbons into data/, with one right answer."""

import json
import random
from pathlib import Path

DATA = Path(__file__).with_name("data")
SIZES = range(3, 9)
HELD_OUT_SIZES = 2  # of each group
# What ends a straight chain to give it the group.
ENDINGS = {
    "alcohol": "O",
    "aldehyde": "=O",
    "alkene": "=C",
    "alkyne": "#C",
    "amide": "(=O)N",
    "amine": "N",
    "bromide": "Br",
    "carboxylic acid": "(=O)O",
    "chloride": "Cl",
    "ester": "(=O)OC",
    "ether": "OC",
    "fluoride": "F",
    "ketone": "(=O)C",
    "nitrile": "#N",
    "thiol": "S",
}


def main() -> None:
    choose = random.Random(0)
    files: dict[str, list[dict[str, object]]] = {"train": [], "eval": []}
    for group, ending in ENDINGS.items():
        held_out = choose.sample(SIZES, HELD_OUT_SIZES)
        for carbons in SIZES:
            chain = "C" * (carbons - ending.replace("Cl", "").count("C"))
            row = {"group": group, "carbons": carbons, "smiles": chain + ending}
            files["eval" if carbons in held_out else "train"].append(row)
    DATA.mkdir(exist_ok=True)
    for name, rows in files.items():
        (DATA / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(f"data/{name}.jsonl: {len(rows)} rows")


if __name__ == "__main__":
    main()
