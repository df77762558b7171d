"""The console's routes. `tests/browser` has the console itself."""

import asyncio
import html
import re
from html.parser import HTMLParser
from urllib.parse import urljoin

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petalgate.console import routes
from petalgate.console.markdown import MAX_CHARACTERS, render
from petalgate.pool.errors import OverloadedError

STRUCTURE = [
    "\n",
    "\n\n",
    "a",
    " ",
    "    ",
    "1",
    ". ",
    "- ",
    "-",
    "=",
    "> ",
    "# ",
    "```",
    "|",
    "*",
    "[a]",
    ": ",
    "$$",
]
MARKUP = [
    "<script>",
    "<img src=x onerror=f()>",
    "![a]",
    "[a]",
    "(javascript:f())",
    "(//b)",
    "<data:a>",
    '"',
    "`",
]


@pytest.fixture(scope="module")
def gateway(module_launch):
    return module_launch.gateway(api_key="k").using(None)


def html_of(text):
    rendered = render(text)
    return rendered.settled + rendered.open


def test_the_page_and_all_that_it_loads_come_from_the_gateway_without_a_key(gateway):
    page = gateway.http.get("/")
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert not re.search(r"unsafe|\*|:", policy)
    wanted, seen = set(re.findall(r'"console/([^"]+)"', page.text)), set()
    while wanted - seen:
        seen.add(name := min(wanted - seen))
        reply = gateway.http.get(f"/console/{name}")
        assert reply.status_code == 200, name
        assert ("javascript" in reply.headers["content-type"]) == name.endswith(".js")
        wanted |= {urljoin(name, path) for path in re.findall(r'from "(\.[^"]+)"', reply.text)}
    assert {"main.js", "api.js", "base.css", "chat/turn.js"} < seen


def test_a_file_is_found_without_its_folder(gateway):
    reply = gateway.http.get("/console/turn.js", follow_redirects=True)
    assert (reply.status_code, reply.url.path) == (200, "/console/chat/turn.js")


def test_an_unchanged_file_is_not_sent_again(gateway):
    tag = gateway.http.get("/console/main.js").headers["etag"]
    assert gateway.http.get("/console/main.js", headers={"If-None-Match": tag}).status_code == 304
    assert gateway.http.get("/console/api.js", headers={"If-None-Match": tag}).status_code == 200


@pytest.mark.parametrize("name", ["nothing.js", "..%2Froutes.py", "%00"])
def test_only_its_own_files_are_served(gateway, name):
    assert gateway.http.get(f"/console/{name}").json()["error"]["code"] == "not_found"


def test_rendering_needs_a_key_and_is_bounded(gateway):
    def post(text, key="k"):
        return gateway.http.post(
            "/console/markdown", json={"text": text}, headers={"Authorization": f"Bearer {key}"}
        )

    assert post("*a*").json() == {"settled": "", "settled_lines": 0, "open": "<p><em>a</em></p>\n"}
    assert post("*a*", key="other").status_code == 401
    assert post("a" * (MAX_CHARACTERS + 1)).json()["error"]["param"] == "text"


async def test_too_many_waiting_renders_are_refused():
    renderer = routes._Renderer()
    calls = [renderer.render("a") for _ in range(routes.MAX_WAITING_RENDERS + 1)]
    *served, refused = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(refused, OverloadedError)
    assert served == [await renderer.render("a")] * routes.MAX_WAITING_RENDERS


def test_a_link_opens_elsewhere_and_an_image_is_not_fetched():
    link = '<a href="https://a.example/" target="_blank" rel="noopener noreferrer nofollow">b</a>'
    assert html_of("![b](https://a.example/)") == f"<p>!{link}</p>\n"


@given(st.lists(st.sampled_from(STRUCTURE + MARKUP), max_size=20).map("".join))
def test_no_text_becomes_active_html(text):
    class Checker(HTMLParser):
        def handle_starttag(self, tag, attributes):
            assert tag not in ("script", "img")
            for name, value in attributes:
                assert not name.startswith("on")
                assert name != "href" or not value.startswith(("javascript:", "data:"))

    Checker().feed(html_of(text))


@settings(max_examples=200)
@given(st.lists(st.sampled_from(STRUCTURE), min_size=15, max_size=40))
def test_rendering_a_text_as_it_grows_equals_rendering_it_whole(pieces):
    settled = unsettled = ""
    for piece in pieces:
        rendered = render(unsettled := unsettled + piece)
        settled += rendered.settled
        unsettled = unsettled.split("\n", rendered.settled_lines)[-1]
    assert settled + rendered.open == html_of("".join(pieces))


def test_a_small_text_makes_no_huge_table_and_a_deep_one_loses_nothing():
    assert "<td>" not in render("|a" * 200 + "|\n" + "|-" * 200 + "|\n" + "x\n" * 200).open
    deep = render("".join("  " * depth + f"- <{depth}>\n" for depth in range(12)) + "\nafter")
    assert deep.open.endswith("&lt;11&gt;\n\nafter</pre>")


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 = 24, 2**3**4, (a+b)*(c+d)*(e), α*β*γ, 1~~2~~3",
        "__init__, _private_ and f(*args, **kwargs)",
        "**/*.py, */src/* and *.c*",
        r"\[ E = mc^2 \], \(x\), \{a\}, \\host\_share\*",
        "&lt; is <, and &#65; is A",
        "handlers[0](event) and <std::vector>",
        "a\n=\nb",
        "so\n$$\na\n- b\n> c\n$$",
        "| p | q |\n|---|---|\n| P(a|b) | c |",
    ],
)
def test_code_formulas_and_paths_keep_every_character(text):
    assert html.unescape(re.sub(r"<[^>]*>", "", html_of(text))).strip() == text


def test_markup_is_still_rendered_and_keeps_its_numbers_and_captions():
    assert html_of("*a*, (**b:**) ~~c~~ 是**重点**的") == (
        "<p><em>a</em>, (<strong>b:</strong>) <s>c</s> 是<strong>重点</strong>的</p>\n"
    )
    assert "<td>c</td>" in html_of("|a|b|\n|-|-|\n|1|c|")
    assert '<li value="7">' in html_of("1. a\n7. b")
    assert 'data-info="py main.py"' in html_of("```py main.py\n```")
