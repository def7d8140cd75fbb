"""CosyVoice3's text: the tokens that its makers add in code, and the pieces into which a long text is cut."""

CONTROL = "<|endofprompt|>", "<|endofsystem|>"
_SOUNDS = (
    "[breath] <strong> </strong> [noise] [laughter] [cough] [clucking] [accent] [quick_breath] <laughter> </laughter> "
    "[hissing] [sigh] [vocalized-noise] [lipsmack] [mn]"
)
_VOWELS, _CONSONANTS = (
    "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW",
    "B CH D DH F G HH JH K L M N NG P R S SH T TH V W Y Z ZH",
)
_PINYIN = (
    "a ai an ang ao b c ch d e ei en eng f g h i ian in ing iu ià iàn iàng iào iá ián iáng iáo iè ié iòng ióng iù "
    "iú iā iān iāng iāo iē iě iōng iū iǎ iǎn iǎng iǎo iǒng iǔ j k l m n o ong ou p q r s sh t u uang ue un uo uà "
    "uài uàn uàng uá uái uán uáng uè ué uì uí uò uó uā uāi uān uāng uē uě uī uō uǎ uǎi uǎn uǎng uǐ uǒ vè w x y z zh "
    "à ài àn àng ào á ái án áng áo è èi èn èng èr é éi én éng ér ì ìn ìng í ín íng ò òng òu ó óng óu ù ùn ú ún ā āi "
    "ān āng āo ē ēi ēn ēng ě ěi ěn ěng ěr ī īn īng ō ōng ōu ū ūn ǎ ǎi ǎn ǎng ǎo ǐ ǐn ǐng ǒ ǒng ǒu ǔ ǔn ǘ ǚ ǜ "
)
_ARPABET = sorted([*_CONSONANTS.split(), *(vowel + stress for vowel in _VOWELS.split() for stress in ("", *"012"))])
ADDED = [CONTROL[0], *_SOUNDS.split(), CONTROL[1], *(f"[{one}]" for one in (*_ARPABET, *_PINYIN.split()))]
"""In the order of their ids."""

PIECES = (150, 300), 80, 60, 20
"""For `clauses.joined`, as the makers cut a text. It was trained on up to 30 seconds."""
