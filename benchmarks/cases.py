"""What the benchmark runs."""

from dataclasses import dataclass, field, replace
from typing import Any

SPILLWAY, DEFAULT, MMGP = "Spillway", "ComfyUI default", "mmgp"
PINNED, STAGED, FAST_DISK = "Spillway pinned", "Spillway staged", "ComfyUI --fast-disk"
# The first starts with an empty cache and stops early. The second, in a fresh process, finds its file.
PACKING, LOSSLESS = "Spillway lossless, first load", "Spillway lossless"
ROUTES = {SPILLWAY: "direct", PACKING: "direct", LOSSLESS: "direct", PINNED: "pinned", STAGED: "staged"}
FLAGS = {MMGP: ["--disable-dynamic-vram"], FAST_DISK: ["--fast-disk"]}
UNCHANGED, MORE_VRAM, LESS_VRAM = "no change", "2 GB more", "2 GB less"
ALL_IN_VRAM, AMPLE_RAM = "all in VRAM", "ram = auto"
STAGED_RAM = "2 GB"  # What the contender that stages has in place of `auto`.
STEPS = 10
STEPS_TIMED = 7  # The last ones. Every contender has settled by then.

Latents = dict[str, tuple[int, ...]]
IMAGES: Latents = {f"{pixels}x{pixels}": (1, 16, pixels // 8, pixels // 8) for pixels in (1024, 1536, 2048)}
SMALLEST_IMAGE = dict([next(iter(IMAGES.items()))])
FEWER_IMAGES = dict([*IMAGES.items()][:2])
SDXL_IMAGE: Latents = {"1024x1024": (1, 4, 128, 128)}
VIDEO: Latents = {"480p x 81": (1, 16, 21, 60, 104)}


@dataclass(frozen=True)
class Case:
    """One model, loaded once and sampled at each size. `free_gib` of None leaves the whole card free."""

    name: str
    model: str
    latents: Latents
    contenders: tuple[str, ...]
    free_gib: int | None = None
    lora: bool = False
    vram: str = "auto"
    ram: str = "auto"
    resident_case: str | None = None  # The same work with everything in VRAM.
    counts_memory: bool = False  # Empties torch's cache between steps, so its times mean nothing.
    from_disk: bool = False  # Spillway is told that the system has no more RAM than its budget.
    steps: int = STEPS
    weights: str = "as stored"
    shares_cache: bool = False  # An earlier case has encoded these weights, and timed that.
    compute: str = "as stock"
    compiled: bool = False  # Block by block, as KJNodes does it.
    beside: tuple[str, str] | None = None  # The case and contender that its speed-up is over, in a table of such.
    cfg: float = 1.0
    text_tokens: int = 512
    audio: tuple[int, ...] | None = None  # A second latent, for a model that makes sound too.

    def made_small(self) -> "Case":
        latent = *next(iter(self.latents.values()))[:-2], 4, 4
        return replace(self, latents={"small": latent}, text_tokens=8, steps=min(self.steps, 5))


BOTH = (SPILLWAY, DEFAULT)
STOCK_BF16 = "stock-bf16", DEFAULT
EXACT = (*BOTH, LOSSLESS)
SDXL = Case("sdxl", "sdxl", SDXL_IMAGE, BOTH, free_gib=4, cfg=7.0, text_tokens=77)
WAN = Case("wan", "wan", VIDEO, (SPILLWAY,), vram="2 GB", resident_case="wan-fits", steps=4)
LITTLE_RAM = Case("little-ram", "flux", SMALLEST_IMAGE, EXACT, free_gib=8, ram=STAGED_RAM)
DISK = replace(LITTLE_RAM, name="disk", contenders=(STAGED,), from_disk=True, steps=4)
INT4 = Case("marlin-int4", "flux", FEWER_IMAGES, (SPILLWAY,), free_gib=8, weights="int4", beside=STOCK_BF16)
# A name, whether it has a LoRA, and whether it is compiled.
EIGHT_BIT = (
    ("8-bit", False, False),
    ("8-bit-lora", True, False),
    ("8-bit-compiled", False, True),
    ("8-bit-compiled-lora", True, True),
)
# The first case also gives the load time and the private RAM, so it meets each process fresh.
CASES = (
    Case("bf16", "flux", IMAGES, (*EXACT, PACKING, MMGP, PINNED, STAGED, FAST_DISK), free_gib=8, resident_case="fits"),
    Case("2-gb-more", "flux", IMAGES, (SPILLWAY,), free_gib=10, resident_case="fits"),
    LITTLE_RAM,
    replace(LITTLE_RAM, name="little-ram-2-gb-more", contenders=(SPILLWAY,), free_gib=10),
    Case("lora", "flux", IMAGES, EXACT, free_gib=8, lora=True, resident_case="lora-fits"),
    Case("int8", "flux-int8", IMAGES, BOTH, free_gib=6, resident_case="int8-fits"),
    Case("fp8", "flux-fp8", SMALLEST_IMAGE, BOTH, free_gib=8),
    Case("fp8-lora", "flux-fp8", SMALLEST_IMAGE, BOTH, free_gib=8, lora=True),
    SDXL,
    Case("z-image", "z-image", SMALLEST_IMAGE, BOTH, free_gib=8),
    WAN,
    # Stock prefetches this model by block, and none of the others.
    Case("ltx", "ltx", {"512p x 97": (1, 128, 13, 16, 24)}, BOTH, free_gib=8, audio=(1, 8, 97, 16)),
    Case("fits", "flux", IMAGES, EXACT, resident_case="fits"),
    Case("lora-fits", "flux", IMAGES, (DEFAULT,), lora=True),
    Case("int8-fits", "flux-int8", IMAGES, (DEFAULT,)),
    Case("wan-fits", "wan", VIDEO, (DEFAULT,), steps=WAN.steps),
    Case("stock-bf16", "flux", FEWER_IMAGES, (DEFAULT,), free_gib=8, beside=STOCK_BF16),
    Case("stock-int8", "flux-int8", FEWER_IMAGES, (DEFAULT,), free_gib=8, beside=STOCK_BF16),
    replace(INT4, name="marlin-int8", weights="int8"),
    INT4,
    replace(INT4, name="marlin-int4-lora", lora=True, shares_cache=True),
    replace(INT4, name="little-ram-int4", latents=SMALLEST_IMAGE, ram=STAGED_RAM, shares_cache=True),
    *(
        Case(name, "flux", SMALLEST_IMAGE, (SPILLWAY,), 8, lora, compute="8-bit", compiled=compiled, beside=STOCK_BF16)
        for name, lora, compiled in EIGHT_BIT
    ),
    Case("compiled-fits", "flux", SMALLEST_IMAGE, (DEFAULT,), compiled=True, beside=STOCK_BF16),
    Case("compiled", "flux", SMALLEST_IMAGE, (SPILLWAY,), 8, compiled=True, beside=("compiled-fits", DEFAULT)),
    replace(SDXL, name="sdxl-8-bit", contenders=(SPILLWAY,), compute="8-bit", beside=("sdxl", SPILLWAY)),
    replace(WAN, name="wan-8-bit", compute="8-bit", beside=("wan", SPILLWAY)),
    Case("budget", "flux", SMALLEST_IMAGE, (SPILLWAY,), vram="4 GB", counts_memory=True),
    DISK,
    replace(DISK, name="disk-2-gb-more", free_gib=10),
    replace(DISK, name="disk-lossless", weights="lossless", shares_cache=True),
    # The model is ten times its VRAM and RAM together.
    replace(DISK, name="ten-times", free_gib=None, vram="1.2 GB", ram="1 GB"),
)
THIS_CHECKOUT, OTHER_CHECKOUT = "This checkout", "The other"
_CHECKOUTS = THIS_CHECKOUT, OTHER_CHECKOUT
AGAINST_CASES = (
    *(
        Case(f"against-{name}", "flux", IMAGES, _CHECKOUTS, free_gib=8, weights=weights)
        for name, weights in (("stored", "as stored"), ("lossless", "lossless"), ("int4", "int4"))
    ),
    Case("against-sdxl", "sdxl", SDXL_IMAGE, _CHECKOUTS, free_gib=4, cfg=7.0, text_tokens=77),
)
GGUF_PEER, GGUF_ENCODER = "ComfyUI-GGUF", "t5-Q5_K"
GGUF_CASES = (
    *(
        Case(kind + "-lora" * lora, f"flux-{kind}.gguf", SMALLEST_IMAGE, (SPILLWAY, GGUF_PEER), free_gib=8, lora=lora)
        for kind in ("Q4_K", "Q8_0")
        for lora in (False, True)
    ),
    *(
        Case(
            f"Q4_K-{name}",
            "flux-Q4_K.gguf",
            SMALLEST_IMAGE,
            (SPILLWAY,),
            8,
            lora,
            compute="8-bit",
            compiled=compiled,
            beside=("Q4_K" + "-lora" * lora, GGUF_PEER),
        )
        for name, lora, compiled in EIGHT_BIT
    ),
    Case(GGUF_ENCODER, f"{GGUF_ENCODER}.gguf", {}, (SPILLWAY, GGUF_PEER), free_gib=8),
    Case("bf16", "flux", SMALLEST_IMAGE, (ALL_IN_VRAM,)),
)
# For a case and contender, those that measure its forecast of each change. Each measures its own of no change.
MEASURED_BY = {
    ("bf16", SPILLWAY): {
        MORE_VRAM: ("2-gb-more", SPILLWAY),
        ALL_IN_VRAM: ("fits", SPILLWAY),
        "lossless": ("bf16", LOSSLESS),
        "int8": ("marlin-int8", SPILLWAY),
        "int4": ("marlin-int4", SPILLWAY),
        "8-bit": ("8-bit", SPILLWAY),
    },
    ("bf16", LOSSLESS): {ALL_IN_VRAM: ("fits", LOSSLESS), "int4": ("marlin-int4", SPILLWAY)},
    ("2-gb-more", SPILLWAY): {LESS_VRAM: ("bf16", SPILLWAY)},
    ("lora", SPILLWAY): {"lossless": ("lora", LOSSLESS), "int4": ("marlin-int4-lora", SPILLWAY)},
    ("little-ram", SPILLWAY): {
        MORE_VRAM: ("little-ram-2-gb-more", SPILLWAY),
        ALL_IN_VRAM: ("fits", SPILLWAY),
        AMPLE_RAM: ("bf16", SPILLWAY),
        "lossless": ("little-ram", LOSSLESS),
        "int4": ("little-ram-int4", SPILLWAY),
    },
    ("little-ram-2-gb-more", SPILLWAY): {LESS_VRAM: ("little-ram", SPILLWAY)},
    ("disk", STAGED): {
        MORE_VRAM: ("disk-2-gb-more", STAGED),
        ALL_IN_VRAM: ("fits", SPILLWAY),
        "lossless": ("disk-lossless", STAGED),
    },
    ("disk-2-gb-more", STAGED): {LESS_VRAM: ("disk", STAGED)},
}


@dataclass
class Result:
    case: str
    size: str
    contender: str
    first_step_seconds: float  # From the start of the run or, at a case's first size, of loading.
    step_seconds: list[float]
    digest: str
    private_ram_bytes: int
    vram_drop_bytes: int = 0
    stand_in_slowdown: float | None = None  # Of a matrix product. None on the whole card.
    encoding_seconds: float = 0.0  # A load with an empty cache, before the timed one.
    link_bytes_per_second: float | None = None
    read_bytes_per_second: float | None = None  # Of the page cache or the disk, for the staged route.
    report: dict[str, Any] = field(default_factory=dict)
    # The seconds that the panel expects of each change, and whether it would show them.
    forecasts: dict[str, tuple[float, bool]] = field(default_factory=dict)
