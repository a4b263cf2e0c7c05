"""The recorded goldens: by fingerprint and case, a digest of each part of the workload."""

import hashlib
import json
from pathlib import Path

GOLDENS = Path(__file__).with_name("goldens.json")


def digests(parts):
    """JSON spells each float with the digits that give back its every bit."""
    spelled = {name: json.dumps(values, sort_keys=True) for name, values in parts.items()}
    return {name: hashlib.sha256(text.encode()).hexdigest()[:12] for name, text in spelled.items()}


def changed_parts(recorded, found):
    return sorted(name for name in recorded | found if recorded.get(name) != found.get(name))


def load(path=GOLDENS):
    return json.loads(path.read_text()) if path.exists() else {}


def save(goldens, path=GOLDENS):
    path.write_text(json.dumps(goldens, indent=1, sort_keys=True) + "\n")
