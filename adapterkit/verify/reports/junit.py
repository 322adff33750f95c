"""JUnit XML: a suite for each package and a case for each contract."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from adapterkit.terminal import one_line
from adapterkit.verify.reports import text
from adapterkit.verify.results import PackageReport, Report, Result


def render(report: Report) -> str:
    root = Element("testsuites", name="adapterkit", time=str(report.seconds))
    for package in report.packages:
        seconds = sum(result.seconds for result in package.results)
        suite = SubElement(root, "testsuite", name=one_line(package.name), time=f"{seconds:.3f}")
        properties = SubElement(suite, "properties")
        for name, value in (("description", package.description), ("device", report.device), ("seed", report.seed)):
            SubElement(properties, "property", name=name, value=one_line(str(value)))
        suite.extend([_case(result, package) for result in package.results])
        if package.refused:
            SubElement(suite, "system-out").text = "\n".join(one_line(f"refused {each}") for each in package.refused)
    if report.no_verdict:
        suite = SubElement(root, "testsuite", name="adapterkit", time="0")
        case = SubElement(suite, "testcase", classname="adapterkit", name="verify", time="0")
        SubElement(case, "error", message=one_line(report.no_verdict))
    for element in (root, *root):
        for count, tag in dict(tests="testcase", failures="failure", errors="error", skipped="skipped").items():
            element.set(count, str(len(element.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}'


def _case(result: Result, package: PackageReport) -> Element:
    case = Element("testcase", classname=one_line(package.name), name=one_line(result.id), time=str(result.seconds))
    if result.file:
        case.attrib.update(file=one_line(result.file), line=str(result.line or 1))
    message = one_line(result.message)
    if result.status == "failed":
        SubElement(case, "failure", message=message).text = text.details(result, package)
    elif result.status == "known":
        SubElement(case, "skipped", message=one_line(f"known failure: {result.reason}")).text = message
    elif result.status == "skipped":
        SubElement(case, "error" if result.error else "skipped", message=message)
    return case
