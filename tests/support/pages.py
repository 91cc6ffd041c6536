"""Web pages for tests."""

from support import prose


def article(seed):
    return prose(4, seed)


def page(paragraphs, head=""):
    """A page with a menu, a script and a footer around its article."""
    menu = "".join(f'<li><a href="/{name}">Menu {name}</a></li>' for name in ("home", "shop", "about"))
    body = "".join(f"<p>{paragraph}</p>" for paragraph in paragraphs)
    return (
        f"<!DOCTYPE html><html><head>{head}<script>var tracker = 1;</script></head><body><nav><ul>{menu}</ul></nav>"
        f"<main><article>{body}</article></main><footer>All rights reserved</footer></body></html>"
    )


def lines(text):
    return [line for line in text.split("\n") if line]
