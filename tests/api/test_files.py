import base64
import io
import random

import docx
import openai
import pytest
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from bench.document_samples import make_zip
from tests.support.models import SMALL_MODEL
from tests.support.server import assert_error
from tiercel.documents import readers

FRENCH = "Le café est très chaud, et la crème brûlée coûte déjà 5 €.\nÀ bientôt !\n"
ENGLISH = "The log said “ok” and went on with a long line of ordinary text.\n"
RUSSIAN = "Съешь же ещё этих мягких французских булок, да выпей чаю.\n"
JAPANESE = "吾輩は猫である。名前はまだ無い。どこで生れたかとんと見当がつかぬ。\n"


def make_pdf(*pages, **options):
    """Return a PDF. Each page is its text, or None for an image-only page."""
    canvas = Canvas(file := io.BytesIO(), **options)
    for text in pages:
        if text is None:
            canvas.drawImage(ImageReader(Image.new("L", (50, 50))), 50, 50)
        else:
            canvas.drawString(50, 700, text)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def make_docx():
    document = docx.Document()
    document.add_heading("Zoë's plan", 1)
    document.add_paragraph("Buy a_b * 2 <now>.")
    cells = document.add_table(1, 2).rows[0].cells
    cells[0].text, cells[1].text = "tea", "3"
    document.save(file := io.BytesIO())
    return file.getvalue()


def upload_file(server, name, data):
    return server.http.post(
        "/v1/files", files={"file": (name, data)}, data={"purpose": "user_data"}
    )


HTML_PAGE = (
    "<meta charset=latin-1><style>p{}</style><script>x()</script><h1>Ça</h1><p>a &amp; b</p>"
)
READABLE_FILES = {
    "REPORT.PDF": (make_pdf("Café one", "Two"), "Café one\n\nTwo"),
    "misnamed.txt": (make_pdf("One", None), "One\n\n[Page 2 is an image, and was not read.]"),
    "plan.docx": (make_docx(), "# Zoë's plan\n\nBuy a_b * 2 <now>.\n\n| tea | 3 |\n| --- | --- |"),
    "page.HTM": (HTML_PAGE.encode("latin-1"), "# Ça\n\na & b"),
    "notes.md": (b"<html> is a tag\r\rEnd", "<html> is a tag\n\nEnd"),
    "excel.csv": ("naïve;b\r\n1;2\r\n".encode("utf-8-sig"), "naïve;b\n1;2\n"),
    "notepad.txt": (FRENCH.replace("\n", "\r\n").encode("utf-16"), FRENCH),
    "windows.txt": (FRENCH.encode("cp1252"), FRENCH),
    "русский.txt": (RUSSIAN.encode("cp1251"), RUSSIAN),
    "日本語.txt": (JAPANESE.encode("shift_jis"), JAPANESE),
    "damaged.log": (FRENCH.encode() + b"caf\xe9", FRENCH + "caf\ufffd"),
    "english.log": (ENGLISH.encode() + b"caf\xe9\n", ENGLISH + "caf\ufffd\n"),
    "letter.rtf": (rb"{\rtf1\ansi Gr\'fc\'dfe}", "Grüße"),
    "late.txt": (("plain " * 200_000 + "é").encode(), "plain " * 200_000 + "é"),
}


@pytest.mark.parametrize("name", READABLE_FILES)
def test_text_is_extracted(server, name):
    data, text = READABLE_FILES[name]
    file = server.client.files.create(file=(name, data), purpose="user_data")
    assert (file.filename, file.bytes) == (name, len(data))
    assert server.http.get(f"/v1/files/{file.id}/text").text == text
    assert server.client.files.content(file.id).content == data


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Name;Stadt;Betrag\nMüller;Köln;1.234,50 €\nGroß;Zürich;7,00 €\n"),
        ("cp1252", "Köln;172 €\n"),
        ("cp1252", "id,name,price\n1,Peña,£5\n2,Smith,£7\n"),
        ("cp1252", "name,size\nbolt,½\nnut,5µm\n"),
        ("cp1252", "città;età\nForlì;più\n"),
        ("cp1252", "navn;by\nSøren;Århus\n"),
        ("cp1252", "id;street\n" + "1;Main Street\n" * 5000 + "2;Straße\n"),
        ("cp1250", "imię;miasto\nPaweł;Łódź\nMałgorzata;Gdańsk\n"),
        ("iso8859-2", "Zażółć gęślą jaźń, proszę pana.\n"),
        ("cp1251", "имя;город\nИван;Москва\n"),  # noqa: RUF001
        ("cp1253", "όνομα;πόλη\nΓιώργος;Αθήνα\n"),  # noqa: RUF001
        ("cp1254", "ad;şehir\nAyşe;İstanbul\nÇağr\u0131;Muğla\n"),
        ("gbk", "姓名,城市\n张三,北京\n"),
    ],
    ids=lambda value: value[:12],
)
def test_csv_in_legacy_encoding_is_decoded(encoding, text):
    assert readers.read_document(text.replace("\n", "\r\n").encode(encoding), "") == text


def test_unsupported_encoding_is_rejected(server):
    response = upload_file(server, "a.log", RUSSIAN.encode("cp866"))
    assert_error(response, 400, code="file_corrupt", message_part="encoding is ambiguous")


UNREADABLE_FILES = {
    "locked.pdf": (make_pdf("Secret", encrypt="password"), 400, "file_encrypted"),
    "scan.pdf": (make_pdf(None), 400, "file_scanned"),
    "cut.pdf": (make_pdf("Text")[:300], 400, "file_corrupt"),
    "cut.docx": (make_docx()[:3000], 400, "file_corrupt"),
    "locked.docx": (
        b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16-le"),
        400,
        "file_encrypted",
    ),
    "archive.zip": (make_zip({"a.txt": "a"}), 400, "unsupported_file"),
    "noise.bin": (random.Random(0).randbytes(5000), 400, "unsupported_file"),
    "empty.txt": (b"", 400, "file_empty"),
    "huge.txt": (b"a" * (4 * 2**20 + 1), 413, "file_too_large"),
}


@pytest.mark.parametrize("name", UNREADABLE_FILES)
def test_unreadable_file_returns_specific_error_code(server, name):
    data, status, code = UNREADABLE_FILES[name]
    assert_error(upload_file(server, name, data), status, code=code, param="file")


def test_files_can_be_listed_retrieved_and_deleted(client):
    expiry = {"anchor": "created_at", "seconds": 3600}
    created = [
        client.files.create(file=(f"{i}.txt", b"text"), purpose="batch", expires_after=expiry)
        for i in range(3)
    ]
    assert created[0].expires_at == created[0].created_at + 3600
    assert list(client.files.list(purpose="batch", limit=2)) == created[::-1]
    assert client.files.retrieve(created[0].id) == created[0]
    for file in client.files.list(purpose="batch", limit=1, order="asc"):
        assert client.files.delete(file.id).deleted
    assert not list(client.files.list(purpose="batch"))
    with pytest.raises(openai.NotFoundError):
        client.files.content(created[0].id)


def test_invalid_form_is_rejected(server):
    post = server.http.post
    assert_error(post("/v1/files", json={}), 400, message_part="multipart")
    assert_error(post("/v1/files", files={"file": ("a", b"a")}), 400, param="purpose")
    assert_error(post("/v1/files", files={"file": (None, b"a")}), 400, param="file")
    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    assert_error(post("/v1/files", content=b"--x\r\nbroken", headers=headers), 400)


def test_file_can_be_attached_in_every_api(server):
    client, data = server.client, make_pdf("The password of the garden gate is marzipan.")
    question = "What is the password of the garden gate?"
    encoded = base64.b64encode(data).decode()
    stored = {"file_id": client.files.create(file=("gate.pdf", data), purpose="user_data").id}
    inline = {"filename": "gate.pdf", "file_data": f"data:application/pdf;base64,{encoded}"}

    def make_messages(part, text_type="text"):
        return [{"role": "user", "content": [part, {"type": text_type, "text": question}]}]

    options = {"model": SMALL_MODEL, "extra_body": {"temperature": 0}}
    source = {"type": "base64", "media_type": "application/pdf", "data": encoded}
    document = make_messages({"type": "document", "source": source})
    answers = [server.anthropic.messages.create(messages=document, max_tokens=30, **options)]
    answers = [answers[0].content[0].text]
    for file in (stored, inline):
        chat = client.chat.completions.create(
            messages=make_messages({"type": "file", "file": file}), **options
        )
        items = make_messages({"type": "input_file"} | file, "input_text")
        answers += [chat.choices[0].message.content]
        answers += [client.responses.create(input=items, **options).output_text]
    assert all("marzipan" in answer.lower() for answer in answers)
    assert len(set(answers[1:])) == 1


@pytest.mark.parametrize(
    ("file", "status", "message_part"),
    [
        ({"file_id": "file-absent"}, 404, "no file"),
        ({"file_data": "not base64!"}, 400, "base64"),
        ({"file_url": "http://127.0.0.1:1/a.pdf"}, 400, "does not fetch"),
        ({}, 400, "file_id"),
    ],
)
def test_invalid_file_part_is_rejected(server, file, status, message_part):
    messages = [{"role": "user", "content": [{"type": "file", "file": file}]}]
    response = server.http.post(
        "/v1/chat/completions", json={"model": SMALL_MODEL, "messages": messages}
    )
    assert_error(response, status, param="messages[0].content[0]", message_part=message_part)


@pytest.mark.parametrize("name", [b'filename="K\xf6ln.txt"', b"filename*=utf-7''+2AA-.txt"])
def test_non_utf8_file_name_is_rejected(server, name):
    body = b'--b\r\nContent-Disposition: form-data; name="file"; %b\r\n\r\nHi\r\n--b--\r\n' % name
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    response = server.http.post("/v1/files", content=body, headers=headers)
    assert_error(response, 400, param="file", message_part="UTF-8")
