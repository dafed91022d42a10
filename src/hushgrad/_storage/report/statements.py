"""What a report says in words, and when. It follows docs/guarantee.md."""

from collections.abc import Collection, Mapping

TRUST_MODEL = (
    "Central. Whoever runs the training is trusted with the data, and so are their computers. The guarantee holds "
    "against anyone who sees only what is published, even one who knows all the rest of the data."
)
# Each statement has the fact about a run on which it depends, or None if it is made of every run.
Statements = Mapping[str, tuple[str | None, str]]

ASSUMPTIONS: Statements = {
    "unit": (
        "item",
        "Each person has one item in the data. Someone who has k items is protected only at about k times ε.",
    ),
    "person": (
        "person",
        "All of a person's rows carry the same id. Someone with two ids counts as two people.",
    ),
    "public_size": (
        "public_size",
        "The size of the dataset is no secret. It stands in this report, and is not protected.",
    ),
    "public_start": (
        None,
        "The starting model was not made from this data, except by the runs that this report counts. Nor were its "
        "vocabulary and any other fixed input.",
    ),
    "given_labels": (
        "given_labels",
        "The names of the labels were known beforehand, and not read off this data.",
    ),
    "given_range": (
        "given_range",
        "The range of the values was known beforehand, and not read off this data.",
    ),
    "given_columns": (
        "given_columns",
        "The names of the columns, and any schema that was given, were known beforehand, and not read off this data.",
    ),
    "other_data": (
        "other_data",
        "The starting model comes from private training on other data, which the curator states has no one in "
        "common with this data. That training is listed below, and is not part of ε.",
    ),
    "no_other_training": (
        None,
        "Nothing but the runs that this report counts trained the model on this data.",
    ),
    "regular_code": (
        "own_code",
        "The training program treats each example by itself, and keeps or logs nothing of it. hushgrad enforces this "
        "within PyTorch, but cannot see what the program does around it.",
    ),
    "python_values": (
        "python_values",
        "The training loop got strings or other values that are not tensors, and made each example's input from that "
        "example alone. hushgrad cannot see that part.",
    ),
    "same_order": ("distributed", "Every process that took part held the same data, in the same order."),
    "lasting_order": (
        "correlated_noise",
        "The data kept its order throughout, and the run was not stopped and resumed because of its results.",
    ),
    "secret_key": (
        "unseeded",
        "Nobody learnt the random key behind the noise. It came from the operating system, and was never stored.",
    ),
    "fixed_plan": (
        "unfinished",
        "The run's length was not chosen from its results. If it stopped early because of them, the ε that holds is "
        "that of its whole plan.",
    ),
    "total_budget": (
        "earlier",
        "A later run may have been chosen from an earlier one's results. The ε then holds for any limit at or above "
        "it that was set before the first run, and that no further run will pass.",
    ),
}
NOT_COVERED: Statements = {
    "tuning": (
        None,
        "Other runs on the same data, such as trials that chose the settings. Each spends its own ε.",
    ),
    "diagnostics": (
        None,
        "What the curator saw while training: console messages, exact scores, running times and memory use.",
    ),
    "other_uses": (
        None,
        "Anything else that is computed from the data, and whatever the starting model knew.",
    ),
    "lost_steps": (
        "resumed",
        "Steps that a crash lost and that were taken again, if anything from them got out.",
    ),
    "floating_point": (
        None,
        "Attacks on the computer's rounding. The analysis is for exact numbers; in practice an example's influence "
        "can exceed its limit by 1 part in 1,000, and the noise ends at 9.4 standard deviations.",
    ),
}
CAUTIONS = {
    "no_noise": "This run has no privacy guarantee: a step had no noise, or next to none.",
    "seeded": "The noise came from a seed. Whoever knows or guesses the seed can remove the noise, and there is no "
    "guarantee against them. Nor is there one for two runs that share their noise through one seed.",
    "lazy_noise": "Embedding tables got their noise late. Only settled weights are protected, as in a checkpoint "
    "or at the end of training, and not the tables in memory between steps.",
    "correlated_noise": "The noise is correlated over the steps. The argument for its ε is hushgrad's own: it "
    "extends a published theorem (Choquette-Choo et al. 2023, arXiv 2306.08153), and has not been peer-reviewed.",
    "large_delta": "δ is not below one over the dataset's size, so it would allow publishing a whole record.",
}


def that_apply(statements: Statements, facts: Collection[str]) -> dict[str, str]:
    return {name: words for name, (fact, words) in statements.items() if fact is None or fact in facts}
