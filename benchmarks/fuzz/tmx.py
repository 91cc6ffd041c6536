"""A TMX file."""

import io
from collections import deque

from lmkiln.recipes.source import SourceConfig
from lmkiln.tasks.data.read.readers import read_rows
from lmkiln.tasks.data.read.streams import FileSlice

SOURCE = SourceConfig(name="s", files=["a.tmx"], source="en", target="ja")
TMX = """<?xml version="1.0" encoding="{}"?>
<!DOCTYPE tmx [<!ENTITY boat "ferry"><!ENTITY two "<hi>&boat; &boat;</hi>">]>
<tmx version="1.4"><header srclang="en"/><body>
<tu><tuv xml:lang="en-GB"><seg>The <bpt i="1">&lt;b></bpt>&two;<ept i="1">&lt;/b></ept><ph type="lb"/>left</seg></tuv>
<tuv lang="JA"><seg><g id="1">船</g><!-- a -->が<![CDATA[遅い]]><ph>x<sub>注</sub></ph></seg></tuv></tu>
<tu><prop type="x">y</prop><tuv xml:lang="en"><seg/></tuv></tu>
</body></tmx>"""
SEEDS = [TMX.format(name).encode(name) for name in ("utf-8", "utf-16", "shift_jis", "euc-jp", "iso-2022-jp")]
WORDS = [
    "<tu>",
    "</tu>",
    "<tu/>",
    "<seg>",
    "</seg>",
    "<hi>" * 50,
    "</hi>" * 50,
    ' xmlns="a"',
    "<?a b?>",
    "&two;",
    "&#0;",
]
WORDS += ['<!ENTITY u "<tu/>">', "&u;", '<!ENTITY % p "">', "%p;", ' SYSTEM "a"', "x:", "UTF-7", "UTF-32", "cp037"]


def run(data):
    file = FileSlice("a.tmx", "", "", "tmx", "", len(data), stream=io.BytesIO(data))
    deque(read_rows(file, SOURCE, []), maxlen=0)
