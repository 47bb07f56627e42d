"""Brings the document of an older capture up to the present schema."""

from typing import Any

_RENAMED = {
    "room": {"room": "free", "room_step": "step", "has_grown_plenty": "is_too_little"},
    "diagnoses": {"is_diagnosing": "is_busy", "own_seconds": "seconds"},
}


def from_schema_1(document: dict[str, Any]) -> dict[str, Any]:
    """It had flags for a role, and no groups of fields. Each group takes its own, and ignores the rest."""
    plan, status = document["plan"], document["status"]
    role = "script" if plan["is_script"] else "workload"
    if child := status["child"]:
        role = (
            "evaluation"
            if child.get("shared_depth") is not None
            else "helper"
            if child["is_helper"]
            else "trainer"
        )
        child = child | {"group": child["role"]}
    evidence = {key: one | {"lines": one, "holders": one} for key, one in status["evidence"].items()}
    status = status | {"evidence": evidence, "child": child}
    groups = {
        group: status | {new: status[old] for old, new in _RENAMED.get(group, {}).items() if old in status}
        for group in ("progress", "room", "diagnoses", "remains")
    }
    return document | {"plan": plan | {"role": role}, "status": status | groups}
