"""Older formats of `checkpoint.json`, brought up to the present one."""

from typing import Any

from hushgrad._privacy.mechanisms import UNRECORDED


def upgraded(content: dict[str, Any], version: int) -> dict[str, Any]:
    """Bring `content` up to the present format. The checksum leaves `version` out, so it must agree with the keys."""
    if version != 1 + ("groups" in content["plan"]) + ("lineage" in content["ledger"]):
        raise ValueError(f"its keys are not those of format {version}")
    for upgrade in (_from_format_1, _from_format_2)[version - 1 :]:
        upgrade(content)
    return content


def _from_format_1(content: dict[str, Any]) -> None:
    """Add what format 1 lacks: correlated noise, private loss and earlier runs."""
    content["plan"] |= {"groups": 1, "decay": 0.0, "private_loss": None, "earlier": []}
    content["ledger"] |= {"losses": [], "prepaid_steps": 0, "restarts": [], "seed_fingerprint": None}


def _from_format_2(content: dict[str, Any]) -> None:
    """Move out the facts about the run that format 2 keeps among the model's state, and add those that it lacks."""
    ledger, state = content["ledger"], content["state"]
    steps = sum(steps for _, _, steps in ledger["phases"])
    # A run without a name takes that of its folder of tensors, which is as random.
    origin = state.pop("provenance", {"lineage": {content["folder"]: steps} if steps else {}})
    state.pop("independence", None)  # a diagnostic, which does not belong in what is published
    content["plan"] |= {"selection": None, "on_other_data": []}
    ledger |= {"lineage": origin["lineage"], "abandoned": {}, "distributed": True}
    ledger["backends"] = [UNRECORDED] if steps else []
    content |= {"date": origin.get("date"), "weights_sha256": origin.get("weights_sha256")}
