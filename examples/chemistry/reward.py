"""Graded credit for a molecule: first that it is one, then its functional group and its number of carbons."""

from rdkit import Chem, RDLogger
from rdkit.Chem.Descriptors import NumRadicalElectrons

VALID, GROUP, CARBONS = 0.2, 0.4, 0.4
SMARTS = {
    "alcohol": "[CX4][OX2H]",
    "aldehyde": "[#6][CX3H]=O",
    "alkene": "C=C",
    "alkyne": "C#C",
    "amide": "[CX3](=O)[NX3]",
    "amine": "[CX4][NX3;!$(NC=O)]",
    "bromide": "[#6]Br",
    "carboxylic acid": "[CX3](=O)[OX2H]",
    "chloride": "[#6]Cl",
    "ester": "[CX3](=O)[OX2][#6]",
    "ether": "[CX4][OX2][CX4]",
    "fluoride": "[#6]F",
    "ketone": "[#6][CX3](=O)[#6]",
    "nitrile": "C#N",
    "thiol": "[CX4][SX2H]",
}
PATTERNS = {name: Chem.MolFromSmarts(smarts) for name, smarts in SMARTS.items()}
RDLogger.DisableLog("rdApp.*")  # it would report every invalid attempt


def score(completion: str, group: str, carbons: int) -> tuple[float, dict[str, bool]]:
    molecule = read_molecule(completion.strip())
    if molecule is None:
        return 0.0, {"valid": False, "group_right": False, "carbons_right": False, "solved": False}
    # No other group may be there, or one molecule with all of them would answer every task.
    group_right = [name for name, each in PATTERNS.items() if molecule.HasSubstructMatch(each)] == [group]
    off_by = abs(sum(atom.GetSymbol() == "C" for atom in molecule.GetAtoms()) - carbons)
    return VALID + GROUP * group_right + CARBONS / (1 + off_by), {
        "valid": True,
        "group_right": group_right,
        "carbons_right": not off_by,
        "solved": group_right and not off_by,
    }


def read_molecule(text: str) -> Chem.Mol | None:
    """One molecule and nothing else. RDKit alone would read "I think so" as iodine with a name."""
    molecule = Chem.MolFromSmiles(text) if len(text.split()) == 1 else None
    if molecule is None or len(Chem.GetMolFrags(molecule)) != 1 or NumRadicalElectrons(molecule):
        return None
    return molecule
