"""The known formats. The first whose fields a log has reads it, so those that show most come first."""

from cachecliff.traces.formats.hashes import BAILIAN, LMCACHE, MOONCAKE, WEKA
from cachecliff.traces.formats.lengths import LENGTHS, TURNS
from cachecliff.traces.formats.text import OPENAI, PROMPTS, SHAREGPT, WILDCHAT
from cachecliff.traces.formats.tokens import TOKENS

FORMATS = {
    format.name: format
    for format in (
        WEKA,
        BAILIAN,
        LMCACHE,
        MOONCAKE,
        TOKENS,
        SHAREGPT,
        WILDCHAT,
        OPENAI,
        PROMPTS,
        LENGTHS,
        TURNS,
    )
}
