"""The name scopes of what autofit adds to a step. They last through tracing, and show in HLO and profiles."""

TILES_SCOPE = "autofit_tiles"
# A loop that makes no trip on usual inputs. Its memory counts, but not its time or its FLOPs.
FALLBACK_SCOPE = "autofit_fallback"
