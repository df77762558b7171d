"""Reads a gateway's `/metrics`."""

from prometheus_client.parser import text_string_to_metric_families


def scrape(gateway):
    """A function that sums the samples of one name that have the given labels."""
    response = gateway.http.get("/metrics")
    assert response.status_code == 200
    samples = [
        sample for family in text_string_to_metric_families(response.text) for sample in family.samples
    ]

    def value(name, **labels):
        return sum(
            s.value for s in samples if s.name == f"petalgate_{name}" and labels.items() <= s.labels.items()
        )

    return value
