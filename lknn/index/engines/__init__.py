"""An engine is a way to choose the rows that a query is compared with. `ENGINES` lists them."""

from lknn.index.engines.base import Engine
from lknn.index.engines.direct import Direct
from lknn.index.engines.inverted import Inverted
from lknn.index.engines.kdtree import KdTree
from lknn.index.engines.scans import Learned, Scan

ENGINES: dict[str, Engine] = {
    "scan": Scan(),
    "kdtree": KdTree(),
    "learned": Learned(),
    "inverted": Inverted(),
    "direct": Direct(),
}
