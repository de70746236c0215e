"""Removes terminal codes, progress bars and escaping from the lines of a log."""

import html
import json
import re
from collections.abc import Iterator

# `ESC[1;31m`, also as pagers and syslog spell it; a window's title; a change of character set
_TERMINAL_CODE = re.compile(
    r"(?:\x1b|␛|\ufffd|\^\[|#033)\[[0-9;?]{0,40}[A-Za-z]|\x1b\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|\x1b[()][A-Z0-9]"
    r"|\[(?:[0-9]{1,3};){0,6}[0-9]{1,3}m(?![a-z]{1,2}\])"  # a colour whose escape character was lost in pasting
)
# Controls, direction overrides and lone surrogates have no place in a report.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200b-\u200f\u202a-\u202e\u2066-\u2069\ufeff\ud800-\udfff]"
)
# `41%|████▏     | 41/100 [00:31<00:44,  1.32it/s]`
_BAR = re.compile(r"\d{1,3}%\|[^|\n]{0,400}\| ?[\d.kMG]{1,12}/[\d.kMG]{1,12} \[[^\[\]\n]{0,300}\]")
_BAR_LABEL = re.compile(r"[^\n:]{0,40}(?<!Error): *| *")  # `epoch 2: `
_RANK_TAG = re.compile(r"(?=\[rank\d{1,6}\]:)")
# Signs of a JSON string or a repr: `\n  File`, `\ntorch.OutOfMemoryError`, `\"`; but not the path `D:\new`
_IS_ESCAPED = re.compile(r"\\n(?![a-z])|\\n[a-z_.]{1,60}\.\w{0,40}Error|\\\"|\\u001[bB]|\\x1b")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[nrt\"'\\/])")
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t"}
_ENTITY = re.compile(r"&(?:lt|gt|quot|amp|nbsp|#\d{2,4}|#x[0-9a-fA-F]{2,4});")
# The shell names a fatal signal in the user's language. These are glibc's words.
_SIGNALS = {
    "Killed": "已杀死|已被杀死|已砍掉|強制結束|強制終了|죽었음|Getötet|Убито|Вбито|Processus arrêté"
    "|Terminado \\(killed\\)|Morto|Ucciso|Unicestwiony|Süreç durduruldu",
    "Bus error": "总线错误|匯流排錯誤|バスエラー|버스 오류|Bus-Zugriffsfehler|Ошибка шины|Erreur du bus|Error del bus"
    "|Erro no barramento|Errore di bus|Błąd szyny",
    "Segmentation fault": "段错误|程式記憶體區段錯誤|세그멘테이션 오류|Speicherzugriffsfehler|Ошибка сегментирования"
    "|Erreur de segmentation|Violación de segmento|Falha de segmentação|Errore di segmentazione",
}
_IN_ENGLISH = {word.replace("\\", ""): english for english, words in _SIGNALS.items() for word in words.split("|")}
# Alone on its line, or after a pid or a progress bar: `总线错误 (核心已转储)`, `run.sh: 行 4: 812 已杀死    python`
_SIGNAL = re.compile(rf"({'|'.join(_SIGNALS.values())})(?= *$|  | ?\()")
_BEFORE_SIGNAL = re.compile(r"(^\s*|\d |\])$")
DEEPEST_INDENT = 8
_FULL_WIDTH = str.maketrans("\uff1a\uff1b\uff0c\uff08\uff09", ":;,()")  # as CJK editors and translators write them
_TEXT_KEYS = ("log", "message", "msg", "text", "textPayload", "data")
DEEPEST_ESCAPING = 3


def clean_lines(line: str) -> Iterator[str]:
    """The lines that one line of a file stands for."""
    line = _from_json_record(line) if line.startswith('{"') and line.rstrip().endswith("}") else line
    for _ in range(DEEPEST_ESCAPING):
        if "\\" not in line or not _IS_ESCAPED.search(line):
            break
        line = _ESCAPE.sub(_unescape, line)
    if "&" in line:
        line = _ENTITY.sub(lambda match: html.unescape(match[0]), line)
    if "[" in line or "\x1b" in line:
        line = _TERMINAL_CODE.sub("", line)
    if not line.isprintable():
        line = _UNPRINTABLE.sub("", line.rstrip("\r")).replace("\xa0", " ").replace("\r\n", "\n").replace("\r", "\n")
    for part in line.split("\n"):
        if not part.isascii() and 'File "' not in part:  # a path stays as it is written
            part = part.translate(_FULL_WIDTH)
        part = _SIGNAL.sub(_with_english, part)
        for piece in _without_bars(part) if "%|" in part else (part,):
            # A rank's tag in mid-line: it wrote after an unfinished line, or the traceback was flattened.
            yield from filter(None, _RANK_TAG.split(piece)) if "[rank" in piece else (piece,)


def _with_english(signal: re.Match[str]) -> str:
    is_notice = _BEFORE_SIGNAL.search(signal.string[max(0, signal.start() - DEEPEST_INDENT) : signal.start()])
    return f"{signal[0]} ({_IN_ENGLISH[signal[0]]})" if is_notice else signal[0]


def _unescape(match: re.Match[str]) -> str:
    code = match[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, code)


def _without_bars(line: str) -> list[str]:
    *labels, last = _BAR.split(line)
    pieces = [piece for piece in labels if not _BAR_LABEL.fullmatch(piece)]
    return [*pieces, last] if last.strip() else pieces


def _from_json_record(line: str) -> str:
    """The text of one record of a JSON-lines log, such as Docker's."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return line
    if not any(isinstance(record.get(key), str) for key in _TEXT_KEYS) or any(
        isinstance(value, dict | list) and "Error" in str(value) for value in record.values()
    ):
        return line
    texts = [
        value for key, value in record.items() if isinstance(value, str) and (key in _TEXT_KEYS or "Error" in value)
    ]
    tag = f"[rank{record['rank']}]: " if type(record.get("rank")) is int else ""
    return "\n".join(tag + part for text in texts for part in text.removesuffix("\n").split("\n"))
