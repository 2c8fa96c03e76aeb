"""Whether NetworkPolicy objects leave a pod a way out."""

from safemcp.audit.syntax._node import Node

_DNS_PORT = "53"


def governs_egress(spec: Node) -> bool:
    if spec["policyTypes"]:
        return "Egress" in spec["policyTypes"].texts
    return bool(spec["egress"].value)


def open_rules(spec: Node) -> list[Node]:
    """The egress rules that allow every address, other than for DNS alone."""
    return [rule for rule in spec["egress"] if _is_open(rule)]


def is_offline(policies: list[Node], workload: Node, labels: Node) -> bool:
    """`policies` are those that govern egress, and `labels` are the pod's."""
    selecting = [policy for policy in policies if _selects(policy, workload, labels)]
    return bool(selecting) and not any(open_rules(policy["spec"]) for policy in selecting)


def _is_open(rule: Node) -> bool:
    anywhere = not rule["to"].value or any(peer["ipBlock"]["cidr"].text.endswith("/0") for peer in rule["to"])
    ports = {port["port"].text for port in rule["ports"]}
    return anywhere and ports != {_DNS_PORT}


def _selects(policy: Node, workload: Node, labels: Node) -> bool:
    selector = policy["spec"]["podSelector"]
    return (
        policy["metadata"]["namespace"].text == workload["metadata"]["namespace"].text
        and all(labels[key].text == value.text for key, value in selector["matchLabels"].mapping.items())
        and all(_holds(expression, labels) for expression in selector["matchExpressions"])
    )


def _holds(expression: Node, labels: Node) -> bool:
    label = labels[expression["key"].text]
    is_listed = bool(label) and label.text in expression["values"].texts
    match expression["operator"].text:
        case "In":
            return is_listed
        case "NotIn":
            return not is_listed
        case "Exists":
            return bool(label)
        case _:  # DoesNotExist
            return not label
