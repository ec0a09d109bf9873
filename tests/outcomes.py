"""Reads the JSON that `build` and `smoke` print."""


def with_status(checks, status="passed"):
    """Each such check's detail, by its name."""
    return {check["name"]: check["detail"] for check in checks if check["status"] == status}


def published(done, name):
    [package] = (package for package in done["packages"] if package["package"] == name)
    assert package["published"]
    return package
