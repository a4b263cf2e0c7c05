"""All that was released is still there, and unchanged. Additions pass."""

import json
from collections import defaultdict
from pathlib import Path

import pytest

from tests.released import surface
from tests.released.routes import UNKNOWN
from tests.released.tree import ROOT
from tests.server.serving import serving
from tests.tiny import open_engine, tiny_tokenizer

HERE = Path(__file__).parent


def released_routes():
    """The bodies of each, by method and path."""
    routes = defaultdict(list)
    for line in (HERE / "routes.txt").read_text().splitlines():
        method, path, *body = line.split(" ", 2)
        routes[f"{method} {path}"] += map(json.loads, body)
    return routes


ROUTES = released_routes()


@pytest.fixture(scope="module")
def http(w0):
    with open_engine(w0, tokenizer=tiny_tokenizer()) as engine, serving(engine) as client:
        yield client


def test_names_arguments_fields_stats_commands_and_extras():
    present = set(surface.facts(ROOT))
    lost = [fact for fact in (HERE / "surface.txt").read_text().splitlines() if fact not in present]
    assert not lost, "no longer true:\n" + "\n".join(lost)


def faults(http, route, body):
    """What the server finds wrong with this body. An unknown field keeps the call from running."""
    response = http.request(*route.split(), json=body | UNKNOWN)
    assert response.status_code == 400, response.text
    problems = response.json()["message"].split("; ")
    assert [each for each in problems if "no_such_field" in each], problems
    return [each for each in problems if "no_such_field" not in each]


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_takes_its_method_and_its_fields(http, route):
    if not ROUTES[route]:
        assert http.request(*route.split()).status_code == 200
        return
    faults(
        http, route, {}
    )  # Before any body that could act, see that the unknown field is refused.
    found = {json.dumps(body): faults(http, route, body) for body in ROUTES[route]}
    assert {body: problems for body, problems in found.items() if problems} == {}


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"model_path": "a", "gone": 1}, "gone"),
        ({"model_path": "a", "load_format": "gone"}, "load_format"),
        ({"model_path": 1}, "model_path"),
        ({}, "model_path"),
    ],
)
def test_control_the_unknown_field_hides_no_other_fault(http, body, named):
    (problem,) = faults(http, "POST /update_weights_from_disk", body)
    assert named in problem
