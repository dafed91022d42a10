"""Run AIM or MST from the package dpmm, with its defaults. synthesis.py calls this, in an environment of its own.

python synthesis_peers.py METHOD BINNED.csv SCHEMA.json EPSILON DELTA OUTPUT.csv
"""

import json
import sys
from pathlib import Path

import pandas as pd
from dpmm.models.aim import AIMGM
from dpmm.models.mst import MSTGM
from numpy.random import RandomState

if __name__ == "__main__":
    method, data, schema, epsilon, delta, output = sys.argv[1:]
    table = pd.read_csv(data)
    domain = {name: len(column["values"]) for name, column in json.loads(Path(schema).read_bytes()).items()}
    model = {"aim": AIMGM, "mst": MSTGM}[method](
        epsilon=float(epsilon), delta=float(delta), domain=domain, random_state=RandomState(), n_jobs=1
    )
    model.fit(table)
    model.generate(len(table)).to_csv(output, index=False)
