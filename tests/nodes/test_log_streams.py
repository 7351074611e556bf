import io
import sys

from app.logger import LogInterceptor

from spillway.nodes.log_streams import escape_what_cannot_be_written


def test_a_name_outside_the_logs_code_page_is_escaped(monkeypatch):
    file = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stderr", log := LogInterceptor(file))
    escape_what_cannot_be_written()
    print("café 日", file=log, end="", flush=True)
    assert file.buffer.getvalue() == b"caf\xe9 \\u65e5"
