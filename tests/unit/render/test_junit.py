from xml.etree import ElementTree

from render import samples
from render.samples import healthy, leaking, report

from memleak.render import junit
from memleak.render.text import describe
from memleak.system.text import printable


def suite_of(*results):
    return ElementTree.fromstring(junit.render(report(*results)).encode()).find("testsuite")


def outcome_of(case):
    return next((child.tag for child in case if child.tag in ("failure", "error", "skipped")), None)


def test_outcomes_follow_ok_and_the_verdict():
    suite = suite_of(*samples.every_status())
    outcomes = [outcome_of(case) for case in suite.iter("testcase")]
    assert outcomes == ["failure", None, None, None, "failure", "error", "error", "skipped", "failure"]
    assert suite.attrib == {"name": "memleak", "tests": "9", "failures": "3", "errors": "2", "skipped": "1"}


def test_inconclusive_is_never_a_pass():
    assert outcome_of(suite_of(healthy(verdict="inconclusive", ok=True)).find("testcase")) == "error"


def test_a_failure_holds_the_diagnosis():
    case = suite_of(leaking(rank=1)).find("testcase")
    assert case.attrib == {"classname": "train.py", "name": "train.py:faulty (rank 1)"}
    assert case.find("failure").get("message") == "Tensor memory on cpu grows by 4 MiB per step."
    assert case.find("failure").text == describe(leaking(rank=1))


def test_a_caught_fault_keeps_its_diagnosis():
    assert "train.py:31" in suite_of(leaking(ok=True, expected=["growth"])).findtext("testcase/system-out")


def test_metrics_and_the_environment_are_properties():
    suite = suite_of(samples.regressed())
    (properties,) = suite.findall("properties")
    values = {entry.get("name"): entry.get("value") for entry in properties}
    case = suite.find("testcase").get("name")
    assert (values[f"{case}::peak_bytes"], values[f"{case}::baseline.peak_bytes"]) == ("10485760", "8388608")
    assert values[f"{case}::verdict"] == "fail"
    assert suite.find("properties/property[@name='torch']").get("value") == "2.13.0+cpu"


def test_user_text_stays_text():
    case = suite_of(samples.awkward()).find("testcase")
    assert case.get("name") == printable(samples.AWKWARD)
    assert [child.tag for child in case] == ["failure"]


def test_every_character_makes_legal_xml():
    everything = "".join(map(chr, range(0x10100)))
    assert suite_of(healthy(verdict="error", reason=everything)).get("errors") == "1"


# The children and attributes that junit-10.xsd, the schema of xunit2, allows, of those that could be of use.
OUTCOME = (set(), {"type", "message"})
XUNIT2 = {
    "testsuites": ({"testsuite"}, {"name", "time", "tests", "failures", "errors"}),
    "testsuite": ({"properties", "testcase"}, {"name", "time", "tests", "failures", "errors", "skipped"}),
    "properties": ({"property"}, set()),
    "property": (set(), {"name", "value"}),
    "testcase": ({"skipped", "error", "failure", "system-out"}, {"name", "time", "classname"}),
    "system-out": (set(), set()),
} | dict.fromkeys(("skipped", "error", "failure"), OUTCOME)


def test_every_element_is_where_xunit2_allows_it():
    root = ElementTree.fromstring(junit.render(report(*samples.every_status(), samples.regressed())).encode())
    for element in root.iter():
        children, attributes = XUNIT2[element.tag]
        assert {child.tag for child in element} <= children and set(element.attrib) <= attributes
