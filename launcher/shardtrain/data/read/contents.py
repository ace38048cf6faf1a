"""Refuses a file whose first bytes show that it is not what its name says."""

import re
from pathlib import Path

import filetype

from shardtrain.core.errors import Refusal
from shardtrain.data.files import Format, format_of, named
from shardtrain.data.read.decoding import encoding_of, read_head

_AGAIN = "The download has probably failed, so download the data again."
_NOT_A_DATASET = "Name the data in its place, or leave the file out with a glob."
_SAVE_TOKENS = "Load it in Python, and save the tokens with numpy.save."
# What machine-learning tools write, which filetype does not know. Each has its name and the fix.
_SIGNATURES = {
    rb"version https://git-lfs\.github\.com/spec/": (
        "a Git LFS pointer",
        "Fetch the data with `git lfs pull`.",
    ),
    rb"/annex/objects/\w": ("a git-annex pointer", "Fetch the data with `git annex get`."),
    rb"PK\x03\x04.{26}[^\0]*/data\.pkl|\x80\x02\x8a\x0al\xfc\x9c": ("a torch.save archive", _SAVE_TOKENS),
    rb"PK\x03\x04.{26}[^\0]*\.npy": ("a NumPy .npz archive", _SAVE_TOKENS),
    rb"\x80[\x04\x05]\x95.{4}\0{4}|\x80[\x02\x03]([\]}(]q\0|cnumpy)": ("a Python pickle", _SAVE_TOKENS),
    rb'.{4}\0{4}\{"': ("a safetensors file", _SAVE_TOKENS),
    rb"\x89HDF\r\n": ("an HDF5 file", _SAVE_TOKENS),
    rb"LITPKDS": ("a LitGPT packed dataset, which has a header", _SAVE_TOKENS),
    rb"GGUF.\0{3}": ("a GGUF model", _NOT_A_DATASET),
    rb"MMIDIDX\0\0": (
        "a Megatron index",
        "Name its .bin file, and keep the two side by side as .bin and .idx.",
    ),
}
_BINARY_FORMATS: dict[bytes, Format] = {
    rb"PAR1\x15": "Parquet",
    rb"ARROW1\0\0|\xff{4}..\0\0.\0\0\0": "Arrow",
    rb"\x93NUMPY": "tokens",
}
# Other signatures are as short as two bytes, which the first token or word of real data can match.
_NOT_TEXT = "zip", "tar", "7z", "rar", "pdf", "png", "jpg", "sqlite", "docx", "xlsx", "ods", "odt", "epub"
_COMPRESSED = "gz", "bz2", "xz", "zst"
_MARKUP_SUFFIXES = {".html", ".htm", ".xhtml", ".xml", ".svg"}
_WEB_PAGE = re.compile(r"(?is)\s*(<!--.*?-->\s*)?(<!doctype html|<html[\s>]|(<\?xml[^>]*>\s*)?<Error>)")
_SERVER_ERROR = re.compile(
    r"(?i)([45]\d\d:? )?((entry |repository )?not found|forbidden|unauthorized|access denied|"
    r"invalid username or password|too many requests|internal server error|bad gateway)\W*"
)
_NOT_IN_TEXT = re.compile(r"[\0-\x08\x0e-\x1f\ufffd]")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"([^"\\\n]|\\.)*"\s*(,\s*"|\]\s*$)')


def check_content(path: Path, format: Format, encoding: str | None, *, is_chosen: bool) -> None:
    """With `is_chosen`, data.format gave the format. Then what only looks like another is read as asked."""
    if format == "tokens":
        with path.open("rb") as file:
            head = file.read(1 << 14)
    else:
        head = read_head(path)
    for pattern, (kind, fix) in _SIGNATURES.items():
        if re.match(pattern, head, re.DOTALL):
            raise Refusal(f"{named(path)} is {kind}. {fix}")
    for pattern, found in _BINARY_FORMATS.items():
        if re.match(pattern, head, re.DOTALL):
            if found != format:
                raise _other_format(path, found, format)
            return
    if not is_chosen:
        _check_binary(path, head, format)
        _check_text(path, head, format, encoding)


def _check_binary(path: Path, head: bytes, format: Format) -> None:
    kind = filetype.match(head, [k for k in filetype.types if k.extension in _NOT_TEXT + _COMPRESSED])
    if kind and format == "tokens" and kind.extension in _COMPRESSED:
        raise Refusal(f"{named(path)} is compressed, but token files are read in place. Unpack it first.")
    if kind and kind.extension in _NOT_TEXT:
        raise Refusal(
            f"{named(path)} is binary data ({kind.extension}, {kind.mime}), not {format}. Unpack an archive, "
            "save a spreadsheet as CSV and a document as text, or leave the file out with a glob."
        )


def _check_text(path: Path, head: bytes, format: Format, encoding: str | None) -> None:
    is_binary = format in ("tokens", "Parquet", "Arrow")
    text = head.decode("utf-8-sig" if is_binary else encoding_of(head, encoding), "replace")
    anyway = " To train on it as it is, set data.format=text." if format == "text" else ""
    is_markup = format == "text" and _MARKUP_SUFFIXES & {suffix.lower() for suffix in path.suffixes}
    if _WEB_PAGE.match(text) and not is_markup:
        raise Refusal(f"{named(path)} is a web page, not {format}. {_AGAIN}{anyway}")
    if _SERVER_ERROR.fullmatch(text):
        raise Refusal(f"{named(path)} holds only a server's error, {text.strip()!r}. {_AGAIN}{anyway}")
    if format != "JSON" and _JSON_START.match(text):
        raise _other_format(path, "JSON", format)
    # Rotated logs and repeated downloads are named like train.csv.1.
    meant = format_of(path.with_suffix("")) if path.suffix[1:].isdecimal() else "text"
    if format == "text" and meant != "text":
        raise _other_format(path, meant, format)
    if format == "tokens" and len(text) > 8 and not _NOT_IN_TEXT.search(text[:-1]):
        raise Refusal(
            f"{named(path)} holds text, not tokens: it begins with {text[:40]!r}. "
            "Download it again if that is an error message, or set data.format=text."
        )


def _other_format(path: Path, found: Format, format: Format) -> Refusal:
    is_text = format == "text" and found in ("JSON", "CSV", "TSV")
    anyway = ", or data.format=text to train on it as it is" if is_text else ""
    return Refusal(
        f"{named(path)} holds {found}, but would be read as {format}. "
        f"Rename it, or set data.format={found.lower()}{anyway}."
    )
