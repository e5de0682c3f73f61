"""Rows of text as bytes."""

# Ends each string of a list. No UTF-8 has this byte, so any string may be in the list.
END = b"\xff"


def encode(text: str) -> bytes:
    return text.encode(
        errors="surrogatepass"
    )  # Python gives lone surrogates to file names that are not UTF-8


def decode(dtype: str, data: memoryview) -> str | bytes | list[str]:
    """One row of a text dtype. Raises `UnicodeDecodeError` for what no writer could have stored."""
    if dtype == "str":
        return str(data, "utf-8", "surrogatepass")
    if dtype == "bytes":
        return data.tobytes()
    *strings, rest = data.tobytes().split(END)
    if rest:
        raise UnicodeDecodeError("utf-8", rest, 0, len(rest), "a list's last string has no end")
    return [string.decode(errors="surrogatepass") for string in strings]
