"""The formulas of `gramfit.bounds`, which `gramfit.assess` also exports. lazy-loader reaches only submodules."""

from gramfit.bounds import cover_count, cover_fraction, expected_errors, vapnik_term, vc_dimension

__all__ = ["cover_count", "cover_fraction", "expected_errors", "vapnik_term", "vc_dimension"]
