"""Forty lines of French, and the ways in which people save them."""

import csv
import io
import itertools
import json

_OPENINGS = [
    "Le garçon a oublié la crème près de la fenêtre.",
    "Où sont passées les élèves de cette école ?",
    "L’été dernier, nous étions très fatigués ; il faisait chaud.",
    'Ma sœur répète : "déjà Noël", à côté du théâtre.',
    "Après le dîner, la forêt paraît plus âgée.",
]
_ENDINGS = [
    "Ça ne m’étonne guère.",
    "Voilà une idée intéressante !",
    "Personne ne s’en est aperçu.",
    "Le médecin préfère attendre.",
    "C’était bien sûr une erreur.",
    "Elle achète du pâté à 3 €.",
    "Nous irons au marché demain.",
    "Il reçoit la même réponse.",
]
LINES = [" ".join(pair) for pair in itertools.product(_OPENINGS, _ENDINGS)]


def saved_forms(lines):
    """Each file's name and bytes."""
    table = io.StringIO()
    csv.writer(table, delimiter=";").writerows([("id", "texte"), *enumerate(lines)])
    return {
        "utf8.txt": "".join(f"{line}\n" for line in lines).encode(),
        "windows.txt": "".join(f"{line}\r\n" for line in lines).encode("cp1252"),
        "jsonl.txt": "".join(json.dumps({"text": line}) + "\n" for line in lines).encode(),
        "excel.csv": table.getvalue().encode("utf-16"),
    }
