import base64
import re
from html.parser import HTMLParser

import pytest
from drawn import png
from service.test_views import view

from coderuntime.service.previews import embedding

OUT = "http://elsewhere.invalid/"
DOT = "data:image/png;base64," + base64.b64encode(png()).decode()


@pytest.fixture(scope="module")
def new_database():
    return lambda: None


@pytest.fixture
def preview(served):
    """Has a task write the files, and gives the preview of the first, or the cause of its refusal."""

    def show(files):
        task = served.run(f"for pair in {files!r}.items(): caps.fs.write(*pair)")
        response = view(served, task, next(iter(files)))
        return response.text if response.is_success else response.json()["detail"]

    return show


def cells(page):
    return [re.findall(r"<t[hd]>(.*?)</t[hd]>", row, re.DOTALL) for row in page.split("<tr>")[1:]]


def test_a_pages_text_is_unchanged(preview):
    page = (
        '<!DOCTYPE html><html lang="en"><title>a &lt; b</title><body class="x">'
        '<p title="href=y">Write href="x" or &lt;link rel=x&gt; &amp; so on<br/><a href="#top">up</a></p>'
        '<style>p > a::after { content: "url(x.png)" } @media (width < 9em) {}</style>'
        '<svg viewbox="0 0 1 1"><use xlink:href="#m"/></svg><textarea>&lt;b&gt;</textarea>AT&amp;T'
    )
    assert preview({"a.html": page}) == page
    assert preview({"a.html": "<textarea><meta x></textarea><![if x]>1 < 2, AT&T"}) == (
        "<textarea>&lt;meta x&gt;</textarea>1 &lt; 2, AT&amp;T"
    )


def test_a_page_gets_the_pictures_and_stylesheets_of_its_own_task_only(preview, served):
    (served.root / "other.png").write_bytes(png(9))
    page = preview(
        {
            "site/a.html": '<link rel=Stylesheet href="css/a.css?v=1"><img src="../a%20b.png">'
            "<img src=/other.png>"
            "<p style=\"background: url('/a b.png')\"><svg><image href='../a b.png'/></svg>",
            "site/css/a.css": '@import "b.css" print; p { background: url(../../a%20b.png) }',
            "site/css/b.css": '@charset "latin1"; p::after { content: "é</style>" }'.encode("latin-1"),
            "a b.png": png(),
        }
    )
    assert page.count(DOT) == 4 == page.count("data:")
    assert '@media  print{@charset "latin1"; p::after { content: "é\\3c /style>" }}' in page


def test_what_a_page_embeds_is_bounded(preview, monkeypatch):
    monkeypatch.setattr(embedding, "MOST_BYTES", 3 * len(png()))
    assert preview({"a.html": "<img src=a.png>" * 9, "a.png": png()}).count(DOT) == 3
    monkeypatch.undo()
    assert len(preview({"a.html": "<link rel=stylesheet href=a.css>", "a.css": '@import "a.css";' * 50})) < 99


def test_a_preview_keeps_nothing_that_connects_or_runs(preview):
    link = f"<link rel=preconnect href={OUT}>"
    page = preview(
        {
            "a.html": f"""<meta http-equiv=refresh content="0; url={OUT}"><BASE href={OUT}>{link}
            <a href={OUT} ping={OUT} onclick=x>a</a><area HREF=" {OUT}"><img src={OUT} srcset={OUT}>
            <script>'{OUT}'</script><iframe src={OUT}></iframe><object data={OUT}></object><embed src={OUT}>
            <svg><a xlink:href={OUT}><set attributeName=href to={OUT} /></a><style>{link}</style></svg>
            <noscript><p title="</noscript>{link}"></noscript><!--><![CDATA[>{link}]]><title>{link}</title>
            <form action={OUT}><button formaction={OUT}></form><x<link {link} <p"x {link} <a href={OUT}"""
        }
    )
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attrs: tags.append((tag, *dict(attrs)))
    parser.feed(page)
    assert {name for tag in tags for name in tag[1:]} == {"title"}
    found = set(re.findall(r"<(\w+)", page))
    assert found == {"a", "area", "img", "svg", "style", "noscript", "p", "title", "form", "button"}


@pytest.mark.parametrize(
    ("declared", "text", "encoding"),
    [
        ("<meta charset=ISO-8859-1>", "Größe €", "cp1252"),
        ("", "Größe", "latin-1"),
        ("<!-- <meta charset=koi8-r> -->", "Größe", "utf-8"),
        ('<meta http-equiv="Content-Type" content="text/html; charset=Shift_JIS">', "売上①", "cp932"),
        ('<?xml version="1.0" encoding="koi8-r"?>', "Привет", "koi8-r"),
        ("<meta charset=latin1>", "Größe", "utf-16"),
        ("<meta charset=utf-16>", "Größe", "utf-8"),
    ],
)
def test_a_page_is_read_in_its_own_encoding(preview, declared, text, encoding):
    assert preview({"a.html": f"{declared}<p>{text}".encode(encoding)}) == f"<p>{text}"


@pytest.mark.parametrize(
    "saved",
    [
        'city,sum\nKöln,"1,5"\n<b>,"a\nb"\n'.encode(),
        'city;sum\r\nKöln;1,5\r\n\r\n<b>;"a\r\nb"'.encode("cp1252"),
        'city\tsum\nKöln\t1,5\n<b>\t"a\nb"\n'.encode("utf-16"),
        'sep=|\ncity|sum\nKöln|1,5\n<b>|"a\nb"\n'.encode("utf-8-sig"),
    ],
)
def test_a_csv_file_is_a_table_however_it_was_saved(preview, saved):
    assert cells(preview({"a.csv": saved})) == [["city", "sum"], ["Köln", "1,5"], ["&lt;b&gt;", "a\nb"]]


def test_a_long_file_shows_its_start_and_says_so(served):
    task = served.run("for name in ('a.csv', 'a.txt'): caps.fs.write(name, 'é,<\\n' * 220_000)")
    table, text = (view(served, task, name).text for name in ("a.csv", "a.txt"))
    assert len(cells(table)) == 1001 and "first 1,000 rows" in table
    assert "first 1 MiB" in text and "é,&lt;\n" * 200_000 in text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.xlsx", b"PK", "no preview of a .xlsx file"),
        ("a.txt", b"\x01\x00\x00\x80\xff", "not text"),
        ("a.html", b"<meta charset=klingon>", "unknown encoding, 'klingon'"),
        ("a.png", b"", "empty"),
        ("a.svg", b"<svg/>", "xmlns="),
        ("a.svg", b"<svg>" + bytes(200), "205 bytes, over the"),
    ],
)
def test_a_refusal_names_its_cause(preview, monkeypatch, name, content, cause):
    monkeypatch.setattr("coderuntime.service.previews.MOST_BYTES", 100)
    assert cause in preview({name: content})
