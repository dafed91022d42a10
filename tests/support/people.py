"""A made-up table of patients, with a column of every kind."""

import csv
import datetime
import random

COPIED = ["Ward", "age", "fee", "seen on", "ill"]


def patients(count, seed=0):
    rng = random.Random(seed)
    rows = []
    for number in range(count):
        age = rng.randint(20, 79)
        rows.append(
            {
                "id": 1000 + number,
                "note": f"Ask for {rng.getrandbits(40):x}",
                "Ward": rng.choice(["North", "=South()", "<b>East</b>", "NA"]),
                "age": age,
                "fee": "0.00" if rng.random() < 0.7 else f"{rng.lognormvariate(5, 0.5):.2f}",
                "seen on": f"{datetime.date(2021, 1, 1) + datetime.timedelta(rng.randrange(700)):%d/%m/%Y}",
                "ill": "yes" if rng.random() < (0.9 if age >= 50 else 0.1) else "no",
            }
        )
    return rows


def write_csv(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
